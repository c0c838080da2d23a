"""The JSON of the table property, without Spark."""

import json

import pytest

from fairpca_spark import InputError
from fairpca_spark.formats.delta_iceberg.table_property import TableProperty

PROPERTY = TableProperty({"old": "aa", "new": "bb"}, {"old": "cc"}, {"old": [("a",), ("s", "b")]})


def test_property_round_trips_with_its_stored_keys():
    assert json.loads(PROPERTY.to_json()) == {
        "format_version": 2,
        "columns": {"old": "aa", "new": "bb"},
        "replacing": {"old": "cc"},
        "features": {"old": [["a"], ["s", "b"]]},
    }
    assert TableProperty.from_json(PROPERTY.to_json()) == PROPERTY


def test_empty_property_is_unset():
    assert TableProperty.from_json(None).to_json() is None
    assert PROPERTY.remove_columns(["old", "new"], emptied=[]).to_json() is None


def test_emptied_column_stays_without_a_model_id():
    assert PROPERTY.remove_columns(["old"], emptied=["old"]) == TableProperty({"old": None, "new": "bb"}, {})


@pytest.mark.parametrize("word", ["secret", "Password", "TOKEN", "access", "êccess", "\token"])
def test_word_that_spark_redacts_is_escaped(word):
    table_property = TableProperty({f"my_{word}": "aa"}, {})
    assert word not in table_property.to_json()
    assert TableProperty.from_json(table_property.to_json()) == table_property


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "corrupt"), ("[]", "corrupt"), ('{"format_version": 2}', "corrupt"), ('{"format_version": 3}', "version 3")],
)
def test_corrupt_or_newer_property_is_rejected(text, cause):
    with pytest.raises(InputError, match=cause):
        TableProperty.from_json(text)
