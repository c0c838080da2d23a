"""The footer entry that records the columns appended to a file, their models, and the original length and hash."""

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from fairpca_spark.core.errors import parse_stored_json

APPEND_METADATA_KEY = b"fairpca_spark.appended"
FORMAT_VERSION = 2

PartitionValues = tuple[tuple[str, str | None], ...]
"""Pairs of a partition column's lowercase name and its value as text, sorted by name."""

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class AppendedResult:
    """One model's result: its `--output-column` name, and the top-level columns written for it."""

    name: str
    columns: tuple[str, ...]
    model_id: str
    partition_values: PartitionValues = ()
    """The values that the model read. They are inputs of the scores, but change when the file is moved."""


@dataclass(frozen=True)
class AppendMetadata:
    """A tool that rewrites a file may copy this entry. `appended` is then still valid, but the original bytes are gone.

    So truncate a file only to the length that `append.find_original_length` returns.
    """

    original_length: int
    original_sha256: str
    appended: tuple[AppendedResult, ...]
    # The offset at which the footer was written. A footer at another offset has a copy that another tool made.
    footer_start: int = field(default=0, compare=False)
    format_version: int = field(default=FORMAT_VERSION, compare=False)

    @property
    def column_names(self) -> set[str]:
        return {column for entry in self.appended for column in entry.columns}

    def to_json(self) -> bytes:
        stored = {
            "format_version": FORMAT_VERSION,
            "original_length": self.original_length,
            "original_sha256": self.original_sha256,
            "appended": [asdict(entry) | {"partition_values": dict(entry.partition_values)} for entry in self.appended],
            "footer_start": self.footer_start,
        }
        return json.dumps(stored).encode()


def parse_append_metadata(text: bytes, file_columns: Collection[str]) -> AppendMetadata:
    """Parse the footer entry `text`, and omit the columns that are not in `file_columns`."""
    subject = f"the footer entry {APPEND_METADATA_KEY.decode()}"
    with parse_stored_json(text, FORMAT_VERSION, subject, "Restore the file from a copy.") as stored:
        return AppendMetadata(
            _require_type(stored["original_length"], int),
            _require_type(stored["original_sha256"], str),
            restrict_to_columns(map(_parse_result, _require_type(stored["appended"], list)), file_columns),
            _require_type(stored["footer_start"], int),
            _require_type(stored["format_version"], int),
        )


def restrict_to_columns(appended: Iterable[AppendedResult], columns: Collection[str]) -> tuple[AppendedResult, ...]:
    """Return `appended` with only `columns`, and without the results that have none of them."""
    present = set(columns)
    entries = (replace(entry, columns=tuple(name for name in entry.columns if name in present)) for entry in appended)
    return tuple(entry for entry in entries if entry.columns)


def _parse_result(stored: dict[str, Any]) -> AppendedResult:
    columns = tuple(_require_type(name, str) for name in _require_type(stored["columns"], list))
    values = _require_type(stored.get("partition_values", {}), dict)  # absent in format version 1
    partition_values = tuple((key, None if text is None else _require_type(text, str)) for key, text in values.items())
    return AppendedResult(
        _require_type(stored["name"], str), columns, _require_type(stored["model_id"], str), partition_values
    )


def _require_type(value: object, expected_type: type[_Value]) -> _Value:
    if not isinstance(value, expected_type) or (isinstance(value, int) and value < 0):
        raise TypeError(f"unexpected {value!r}")
    return value
