"""Partition paths and their value types, without Spark."""

from datetime import date

import pytest
from pyspark.sql import types as T

from fairpca_spark.tables.partitions import (
    infer_partition_type,
    is_partition_path,
    list_non_partition_directories,
    parse_partition_path,
    parse_partition_value,
)


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("", {}),
        ("backup/=1", {}),
        ("year=2024/day=01", {"year": "2024", "day": "01"}),
        ("a%3Db=c%2Fd=e", {"a=b": "c/d=e"}),
        ("city=%C3%A9", {"city": "é"}),
        ("empty=/null=__HIVE_DEFAULT_PARTITION__", {"empty": "", "null": None}),
    ],
)
def test_partition_path_is_parsed(directory, expected):
    assert parse_partition_path(directory) == expected


def test_partition_path_is_decoded_with_the_given_encoding():
    assert parse_partition_path("city=%C3%A9", "latin-1") == {"city": "Ã©"}


def test_every_segment_of_a_partition_path_has_a_key():
    assert all(map(is_partition_path, ["", "day=", "year=2024/day=1"]))
    assert not any(map(is_partition_path, ["=1", "backup", "day=1/backup"]))
    files = ["top.csv", "old/1.csv", "old/2.csv", "day=1/1.csv", "day=1/backup/1.csv"]
    assert list_non_partition_directories(files) == ["day=1/backup", "old"]


@pytest.mark.parametrize(
    ("texts", "data_type", "values"),
    [
        (["0", "-2147483647"], T.IntegerType(), [0, 1 - 2**31]),
        (["1", "2147483648"], T.LongType(), [1, 2**31]),
        (["0.0", "0.001", "-2.5"], T.DoubleType(), [0.0, 0.001, -2.5]),
        (["2024-02-29"], T.DateType(), [date(2024, 2, 29)]),
    ],
)
def test_type_is_inferred_from_values_that_round_trip(texts, data_type, values):
    assert infer_partition_type(texts) == data_type
    assert [parse_partition_value(text, data_type) for text in [*texts, None]] == [*values, None]


@pytest.mark.parametrize(
    "texts", [[], ["007"], ["+1"], ["1", "1.5"], ["1.50"], ["0.0001"], ["nan"], [str(2**63)], ["2023-02-29"]], ids=repr
)
def test_values_that_do_not_round_trip_stay_strings(texts):
    assert infer_partition_type(texts) == T.StringType()
    assert [parse_partition_value(text, T.StringType()) for text in texts] == texts
