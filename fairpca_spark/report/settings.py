"""A job's or a model's options as text, without credentials."""

from collections.abc import Mapping
from typing import Any

from fairpca_spark.report.redact import redact_settings
from fairpca_spark.report.text import escape_control_characters, format_label


def format_settings(settings: dict[str, object]) -> dict[str, list[str]]:
    formatted = {
        escape_control_characters(name).replace("_", "-"): _format_setting(value)
        for name, value in redact_settings(settings).items()
    }
    return {name: items for name, items in formatted.items() if items}


def _format_setting(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [escape_control_characters(f"{key}={item}") for key, item in value.items()]
    if isinstance(value, list):
        return [text for item in value for text in _format_setting(item)]
    if isinstance(value, bool):
        return ["yes" if value else "no"]
    return [] if value is None else [format_label(str(value))]
