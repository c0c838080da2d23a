"""Parse the command line and its TOML config file into a validated Request."""

import argparse
import difflib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from fairpca_spark import __version__
from fairpca_spark.core.errors import InputError
from fairpca_spark.workflows.option import Option, format_flag
from fairpca_spark.workflows.request import ALTERNATIVES, JOB_OPTIONS, JOBS, OPTIONS, Request

CONFIG_OPTION = Option(None, " ".join(JOBS), "a TOML file with these names as keys; flags win", "FILE", name="config")

_USAGES = {
    "fit": "--input SRC --features NAME_OR_GLOB... --group COLUMN... -k K --model DIR",
    "transform": "--input SRC --model DIR (--output DST | --in-place)",
    "audit": "--input SRC --model DIR",
    "sweep": "--input SRC --features NAME_OR_GLOB... --group COLUMN... -k 1:20",
    "restore": "--input SRC",
    "show": "--model DIR",
}
# The options that are in no section come first.
_HELP_SECTIONS = {
    "reading the input": "format option where invalid reader moments save_moments",
    "raw tables": "categorical_features min_category_rows impute weight_column no_weights",
    "groups": "group_sql no_groups keep_null_group min_group_rows group_table join_key",
    "the model": "min_explained_variance reference_model equalize_group_means nested whiten center objective normalize "
    "solver rounding",
    "the output": "output_format output_column output_type output_dtype reconstruction_error_column keep_columns "
    "drop_features replace_model",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\nSee {self.prog} --help.")


def parse_request(argv: Sequence[str]) -> Request:
    namespace, unknown_arguments = _build_parser().parse_known_args(argv)
    flags = vars(namespace)
    if unknown_arguments:
        raise InputError(
            f"{namespace.job} does not take {unknown_arguments[0]!r}.\nSee fairpca {namespace.job} --help."
        )
    config = _read_config(flags.pop("config"), namespace.job) if "config" in flags else {}
    overridden_names = {name for names in ALTERNATIVES if any(map(flags.get, names)) for name in names}
    config = {name: value for name, value in config.items() if name not in overridden_names}
    flags["option"] = dict([*config.get("option", ()), *flags.get("option", ())])
    return Request(**config | flags, given_names=frozenset(config | flags))


def find_summary_argument(argv: Sequence[str]) -> str | None:
    """Return the value of --summary, even if `parse_request` rejects `argv`."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for flag in ("--summary", "--config"):
        parser.add_argument(flag)
    namespace = parser.parse_known_args(argv)[0]
    return namespace.summary or (_load_toml(namespace.config).get("summary") if namespace.config else None)


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fairpca", description="Fair PCA on Spark.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__, help="show the version")
    subparsers = parser.add_subparsers(dest="job", metavar="JOB", required=True)
    for job, description in JOBS.items():
        subparser = subparsers.add_parser(
            job,
            help=description,
            usage=f"%(prog)s {_USAGES[job]} [options]",
            description=f"{description}.",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        sections: dict[str, Any] = {}
        for title, names in _HELP_SECTIONS.items():  # argparse omits the empty ones.
            sections |= dict.fromkeys(names.split(), subparser.add_argument_group(title))
        for option in [*JOB_OPTIONS[job].values(), CONFIG_OPTION]:
            section = sections.get(option.name, subparser)
            section.add_argument(format_flag(option.name), **_build_argument_settings(option))
    return parser


def _build_argument_settings(option: Option) -> dict[str, Any]:
    if isinstance(option.default, bool):
        action = "store_true" if option.name.startswith("no_") else argparse.BooleanOptionalAction
        return {"help": option.help, "action": action}
    return {
        "help": f"{option.help} (default: {option.default})" if option.default else option.help,
        "metavar": option.metavar or "|".join(option.choices),
        "type": partial(_parse_argument, option),
        **({"action": "extend", "nargs": "+"} if option.is_repeated else {}),
    }


def _parse_argument(option: Option, text: str) -> Any:
    try:
        return option.parse_value(text)
    except ValueError as expected:
        actual = "" if option.name == "option" else f", not {text!r}"  # A reader option may contain a secret.
        raise argparse.ArgumentTypeError(f"takes {expected}{actual}") from None


def _load_toml(path: str) -> dict[str, Any]:
    import tomli  # An install for serving lacks it, and can still run `fairpca show`.

    try:
        return tomli.loads(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise InputError(f"--config {path!r} is not UTF-8 text, as TOML must be. Save it with that encoding.") from None
    except (OSError, tomli.TOMLDecodeError) as error:
        raise InputError(f"Cannot read --config {path!r} as TOML: {getattr(error, 'strerror', error)}") from None


def _read_config(path: str, job: str) -> dict[str, Any]:
    """Return the values that `path` sets for `job`. Keys of other jobs are validated and then ignored."""
    values = {}
    for key, value in _load_toml(path).items():
        option = OPTIONS.get(key.replace("_", "-"))
        if option is None:
            matches = difflib.get_close_matches(key.lower(), OPTIONS, 1)
            raise InputError(
                f"Unknown key {key!r} in {path!r}." + (f" Did you mean {matches[0]!r}?" if matches else "")
            )
        if option.name in values:
            raise InputError(f"{path!r} sets {key.replace('_', '-')!r} twice.")
        try:
            values[option.name] = _parse_config_value(option, value)
        except ValueError as expected:
            raise InputError(f"The key {key!r} in {path!r} takes {expected}.") from None
    if job == "restore" and "where" in values:
        raise InputError(f"{path!r} sets 'where', and restore works on the whole table. Use --input without --config.")
    return {option.name: values[option.name] for option in JOB_OPTIONS[job].values() if option.name in values}


def _parse_config_value(option: Option, value: Any) -> Any:
    if isinstance(option.default, bool):
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    if option.name == "option" and isinstance(value, dict):
        value = [f"{key}={_format_scalar(item)}" for key, item in value.items()]
    if option.name == "k" and isinstance(value, list):
        value = ",".join(map(_format_scalar, value))
    if option.is_repeated:
        return [option.parse_value(_format_scalar(item)) for item in (value if isinstance(value, list) else [value])]
    return option.parse_value(_format_scalar(value))


def _format_scalar(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("a single value")
    return str(value).lower() if isinstance(value, bool) else str(value)
