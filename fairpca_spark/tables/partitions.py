"""Partitions: their values in `key=value` directory names, and which of them a filter selects."""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any
from urllib.parse import unquote

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.fields import quote_identifier
from fairpca_spark.spark.sql import apply_filter, get_column
from fairpca_spark.tables.source import Source

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
PartitionKey = tuple[str | None, ...]
"""The values of the partition columns, as text."""

DIRECTORY_COLUMN = "__fairpca_directory"
_KEY_COLUMN = "__fairpca_partition"


def parse_partition_path(directory: str, encoding: str = "utf-8") -> dict[str, str | None]:
    return {
        unquote(key, encoding): None if value == _NULL_VALUE else unquote(value, encoding)
        for key, separator, value in (segment.partition("=") for segment in directory.split("/"))
        if key and separator
    }


def is_partition_path(directory: str) -> bool:
    return all(re.fullmatch("[^=]+=.*", segment) for segment in directory.split("/") if segment)


def list_non_partition_directories(files: Iterable[str]) -> list[str]:
    """Return the directories of the relative paths `files` that are not of the form `key=value/...`, sorted."""
    return sorted(directory for directory in set(map(posixpath.dirname, files)) if not is_partition_path(directory))


def _parse_integer(text: str, bit_count: int) -> int:
    return int(text) if int(text).bit_length() < bit_count else 0


def _parse_double(text: str) -> float:
    # Outside this range Spark would write an exponent.
    return float(text) if 1e-3 <= abs(float(text)) < 1e7 else 0.0


# In order of preference. A parser returns zero for a value out of its range, which then fails the round trip.
_PARSERS: dict[T.DataType, Callable[[str], Any]] = {
    T.IntegerType(): partial(_parse_integer, bit_count=32),
    T.LongType(): partial(_parse_integer, bit_count=64),
    T.DoubleType(): _parse_double,
    T.DateType(): date.fromisoformat,
}


def infer_partition_type(texts: Collection[str]) -> T.DataType:
    """A column gets a type other than string only if every value round-trips as text."""
    return next(
        (data_type for data_type, parse in _PARSERS.items() if texts and _can_round_trip(texts, parse)), T.StringType()
    )


def parse_partition_value(text: str | None, data_type: T.DataType) -> Any:
    return None if text is None else _PARSERS.get(data_type, str)(text)


def _can_round_trip(texts: Iterable[str], parse: Callable[[str], Any]) -> bool:
    try:
        return all(str(parse(text)) == text for text in texts)
    except ValueError:
        return False


def build_key_column(names: list[str]) -> Column:
    return F.array(*(get_column(name).cast("string") for name in names)).alias(_KEY_COLUMN)


@dataclass(frozen=True)
class PartitionScope:
    """The partitioning and the filter of the rows that a sink will write."""

    schema: T.StructType
    """The input's partition columns."""
    where: str | None
    selects_whole_partitions: bool

    @classmethod
    def from_source(cls, source: Source) -> "PartitionScope":
        return cls(source.partition_schema, source.where, source.filters_whole_partitions)


def build_partition_frame(
    spark: SparkSession, schema: T.StructType, partitions: Mapping[str, Mapping[str, object]]
) -> DataFrame:
    """Return DIRECTORY_COLUMN and the values of `schema` for each directory. A JSON literal needs no Python worker."""
    rows = json.dumps(
        [{DIRECTORY_COLUMN: directory, **values} for directory, values in partitions.items()], default=str
    )
    records = F.from_json(
        F.lit(rows), T.ArrayType(T.StructType([T.StructField(DIRECTORY_COLUMN, T.StringType()), *schema]))
    )
    return spark.range(1, numPartitions=1).select(F.inline(records))


def select_directories(partitions: DataFrame, where: str) -> set[str]:
    """Return the directories that `where` selects in a result of `build_partition_frame`."""
    return {row[0] for row in apply_filter(partitions, where).select(DIRECTORY_COLUMN).collect()}


def reject_missing_partitions(
    scope: PartitionScope, existing: DataFrame, written: Collection[PartitionKey], output: object
) -> None:
    """Raise InputError if `scope.where` selects a partition of `existing` that is not in `written`."""
    names = scope.schema.names
    # The filter is evaluated with the input's types, which may differ from the output's.
    typed = (
        F.expr(f"try_cast({quote_identifier(name)} AS {scope.schema[name].dataType.simpleString()})").alias(name)
        for name in names
    )
    selected = apply_filter(existing.select(build_key_column(names), *typed), scope.where)
    for (key,) in selected.select(_KEY_COLUMN).distinct().collect():
        if tuple(key) not in written:
            partition = "/".join(
                f"{name}={'NULL' if text is None else text}" for name, text in zip(names, key, strict=True)
            )
            raise InputError(
                f"--where selects the partition {partition!r} of {output!r}, but the input has no rows for it, so its "
                "old rows would stay. Delete that partition from the output, or exclude it in --where."
            )
