"""Keep credentials out of reports and messages. Ambiguous text is redacted."""

import re
from collections.abc import Mapping

_MASK = "***"

# A secret may contain `/` or `@` unescaped, as AWS keys do, so user info runs to the last `@`.
_USER_INFO = re.compile(
    r"""(?P<start>(?P<scheme>[a-z0-9]{1,16})://)
        (?P<user> [^\s/:\[]*:\S*           # user:secret
                | [^\s/:\[]*:(?!\d)[^\n@]*  # a secret with a space in it
                | [^\s/]+                   # a token alone
        )@""",
    re.IGNORECASE | re.VERBOSE,
)
_ORACLE_LOGIN = re.compile(r"(jdbc:oracle:\w+:)[^\s@]\S*@", re.IGNORECASE)
_URI = re.compile(r"(?:://|\bjdbc:)(?:\{[^}\n]*\}|\S)+", re.IGNORECASE)
_WEB_QUERY = re.compile(r"""(https?://[^\s?#]*[?#])\S*[^\s'".,:)]""", re.IGNORECASE)
# Outside HTTP URIs, a `?` with no `=` after it is a glob.
_PARAMETERS = re.compile(r"""([?#;])[^=/]*=.*?(?=['".,:)]*$)""")
_CONTAINER_SCHEMES = ("abfs", "abfss", "wasb", "wasbs")

_NON_SECRET_READER_OPTIONS = re.compile(
    r"""header|sep|delimiter|quote|escape|comment|encoding|charset|linesep|locale|timezone|mode|multiline|compression
    |(infer|merge|enforce)schema|samplingratio|(null|nan|empty)value|(positive|negative)inf
    |(date|timestamp|timestampntz)format|(datetime|int96)rebasemode|ignore(leading|trailing)whitespace
    |ignore(corrupt|missing)files|basepath|pathglobfilter|recursivefilelookup|modified(before|after)
    |(version|timestamp)asof|snapshot-id|as-of-timestamp|branch|tag""",
    re.IGNORECASE | re.VERBOSE,
)


def redact_text(text: str) -> str:
    """Return `text` without the user info, query strings and parameters of any URIs in it."""
    text = _WEB_QUERY.sub(rf"\1{_MASK}", _USER_INFO.sub(_redact_user_info, text))
    text = _ORACLE_LOGIN.sub(rf"\1{_MASK}@", text)
    return _URI.sub(lambda uri: _PARAMETERS.sub(rf"\1{_MASK}", uri[0], count=1), text)


def _redact_user_info(match: re.Match[str]) -> str:
    if match["scheme"].lower() in _CONTAINER_SCHEMES and re.fullmatch(r"[a-z0-9$-]+", match["user"]):
        return match[0]
    # With an `@` inside a query, the match includes the `?`. Keep one, so that the rest of the query is redacted.
    return f"{match['start']}{_MASK}{'?=' if re.search('[?;]', match['user']) else '@'}"


def redact_settings(settings: Mapping[str, object]) -> dict[str, object]:
    """Redact a job's options. A reader option keeps its value only if it is known not to be a secret."""
    return {name: _redact_value(value, name == "option") for name, value in settings.items()}


def _redact_value(value: object, is_reader_option: bool = False) -> object:
    if isinstance(value, Mapping):
        return {
            redact_text(str(key)): _redact_value(item) if _NON_SECRET_READER_OPTIONS.fullmatch(str(key)) else _MASK
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redact_value(item, is_reader_option) for item in value]
    if is_reader_option and value is not None:
        return _MASK
    return value if isinstance(value, int | float | None) else redact_text(str(value))
