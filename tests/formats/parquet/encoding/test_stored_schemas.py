"""An append keeps pandas' footer entry valid, and accepts only entries that contain no other schema."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from fairpca_spark.formats.parquet.encoding.stored_schemas import find_unsupported_key
from tests.formats.parquet.append_helpers import append_scores, compute_score

pytestmark = pytest.mark.filterwarnings("ignore:The 'fastparquet' engine is deprecated")

VALUES = np.arange(20.0).reshape(10, 2)
EXPECTED_SCORES = list(map(compute_score, range(10)))
LABELS = {
    "text": ["a", "b"],
    "range": None,
    "floats": [0.5, 1.5],
    "dates": pd.to_datetime(["2026-01-01", "2026-01-02"]),
    "multi-index": pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]),
}


@pytest.mark.parametrize("engine", ["pyarrow", "fastparquet"])
@pytest.mark.parametrize("output_type", ["array", "columns"])
@pytest.mark.parametrize("labels", LABELS)
def test_pandas_reads_an_appended_file(labels, output_type, engine):
    index = [row**2 for row in range(10)]
    original = pd.DataFrame(VALUES, index=index, columns=LABELS[labels]).to_parquet()
    frame = pd.read_parquet(io.BytesIO(append_scores(original, output_type=output_type)), engine=engine)
    np.testing.assert_array_equal(frame.iloc[:, :2], VALUES)
    np.testing.assert_array_equal(frame.index, index)
    if output_type == "array":
        assert [None if score is None else list(score) for score in frame["fair"]] == EXPECTED_SCORES
    else:
        np.testing.assert_array_equal(frame["fair_0"], [score[0] if score else np.nan for score in EXPECTED_SCORES])


@pytest.mark.parametrize(
    ("key", "value", "is_supported"),
    [
        ("geo", json.dumps({"columns": {"id": {}, "shape": {}}}).encode(), True),
        ("org.apache.spark.timeZone", b"Europe/Paris", True),
        ("schema_version", b"3.1", True),
        ("provenance", b'{"job": "export", "sorted_by": "id"}', True),
        ("query", b"SELECT id, shape FROM parcels", True),
        ("schema_url", b"https://example.com/v1", True),
        ("iceberg.schema", b'{"fields": [{"name": "renamed"}]}', False),
        ("parquet.proto.descriptor", b'name: "Row"', False),
        ("layout", b"id:long,shape:binary", False),
        ("opaque", b"\xff\xfe", False),
    ],
)
def test_stored_schemas_that_may_hold_a_schema_are_unsupported(key, value, is_supported):
    assert find_unsupported_key({key.encode(): value}, ["id", "shape"]) == (None if is_supported else key)
