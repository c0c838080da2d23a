"""Parse stack traces, and remove the table values that exception messages quote.

Text is the only form of a failure that is the same for the driver, the JVM, a Python worker and Spark Connect.
"""

import re
import traceback

_MAX_MESSAGE_LENGTH = 400
_EXCEPTION_LINE = re.compile(
    r"\s*(?:: |Caused by: )?(?:(?:[a-z_][\w$]*\.)+[A-Z_][\w$]*|\w*(?:Exception|Error|Iteration))(?:[:(].*)?"
)
_PYTHON_FRAME_LINE = re.compile(r'\s+File ".*", line \d+.*')
_STRUCTURE_LINE = re.compile(
    r"\s+at [\w$./@<>-]+\(.*|\s+\.\.\. \d+ more|\s*Traceback \(most recent call last\):|JVM stacktrace:"
    r"|Driver stacktrace:|The above exception was the direct cause.*|During handling of the above exception.*"
)
_RECORD = re.compile(
    r"(Malformed records? (?:are|is) detected in \w+ \w+|Malformed CSV record|Parsed content|violated by row"
    r"|while processing row|Cannot parse the (?:field name|value)|Failed to parse a value|BadRecordException"
    r"|\[USER_RAISED_EXCEPTION\]|(?:jackson|univocity)\.[\w.]+Exception|CSV parse error).*"
)
# Greedy, since a value may contain quotes. Spark's messages also quote type names, after "type" and "to".
_QUOTED_VALUE = re.compile(r"""(?<![^\s(\[{=:,])(?:[bX]?(')|(?<!type )(?<!to )("))(?:.*(?:\1|\2)(?!\w)|.*)""")


def get_exception_lines(error: BaseException) -> list[str]:
    """Return `class: first line of the message` for `error` and each remote cause of it, outermost first."""
    description = "".join(traceback.format_exception_only(type(error), error))
    description = re.sub(r"^(\S+: )\s+", r"\1", description)  # A ParseException's message starts with a newline.
    first, *others = f"{description}\n{_get_jvm_trace(error)}".splitlines()
    return [line.strip().removeprefix(": ") for line in (first, *filter(_EXCEPTION_LINE.fullmatch, others))]


def summarize_message(message: str) -> str:
    """Return the first line of `message`, without a quoted record, the SQLSTATE and the position in the query."""
    line = _RECORD.sub(r"\1", message.strip().partition("\n")[0])
    return re.sub(r"\s*SQLSTATE: \w+.*|; line \d+ pos \d+;?", "", line)[:_MAX_MESSAGE_LENGTH]


def mask_quoted_values(message: str) -> str:
    return _QUOTED_VALUE.sub("***", message)


def format_traceback(error: BaseException) -> str:
    """Return the Python and JVM frames of `error`, and the first line of each message without its quoted values."""
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    if "JVM stacktrace:" not in text:
        text += _get_jvm_trace(error)
    lines = text.splitlines()
    kept_lines = []
    for previous, line in zip(["", *lines], lines, strict=False):
        is_source_line = line.startswith("    ") and _PYTHON_FRAME_LINE.fullmatch(previous)
        if is_source_line or _PYTHON_FRAME_LINE.fullmatch(line) or _STRUCTURE_LINE.fullmatch(line):
            kept_lines.append(line.replace("\t", "    "))
        elif _EXCEPTION_LINE.fullmatch(line):
            line = _RECORD.sub(r"\1", line)
            kept_lines.append(line if "[Errno " in line else mask_quoted_values(line))  # An OSError quotes a path.
    return "\n".join(kept_lines)


def _get_jvm_trace(error: BaseException) -> str:
    """PySpark's exceptions omit the JVM trace from their message. The attribute's name depends on the version."""
    return str(getattr(error, "_stackTrace", None) or getattr(error, "stackTrace", None) or "")
