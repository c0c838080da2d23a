"""The schema and the footer entries of an output with --drop-features."""

import json
import os
from datetime import date
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import SparkSession

from fairpca_spark.formats.parquet.encoding.append_metadata import APPEND_METADATA_KEY
from fairpca_spark.spark.conf import override_sql_conf
from tests.job_helpers import FAIR_TABLE, assert_fit_optimal, assert_job_succeeds, run_job, write_parquet

pytestmark = pytest.mark.usefixtures("work")

OUTPUT = ["--output", "out", "--drop-features"]


@pytest.mark.parametrize(
    "columns", [{"id": [2**40] * 4}, {"id": pa.array([2] * 4, pa.int32()), "late": ["x"] * 4}], ids=["width", "late"]
)
def test_differing_kept_columns_are_written_with_one_schema(columns):
    write_parquet("t/1.parquet", FAIR_TABLE | {"id": pa.array([1] * 4, pa.int32())})
    second = pq.read_table(write_parquet("t/2.parquet", FAIR_TABLE | columns))
    assert_fit_optimal("t", *OUTPUT)
    written = pq.read_table("out")
    assert written.column_names == ["g", *columns, "fair_pca"]
    assert sorted(written["id"].to_pylist()) == [1] * 4 + second["id"].to_pylist()
    result = run_job("transform", "--input", "t", "--model", "model", *OUTPUT, "--overwrite", "--reader", "arrow")
    assert result.exit_status == 0
    assert "kept columns differ" in result.stderr


def test_footer_keeps_no_annotation():
    table = pa.Table.from_pandas(pd.DataFrame(FAIR_TABLE).astype({"g": "category"}))
    attributes = {"a": {"max": 123.456}}
    entries = {
        "pandas": json.dumps(table.schema.pandas_metadata | {"attributes": attributes}),
        "PANDAS_ATTRS": json.dumps(attributes),
        "a.max": "123.456",
    }
    pq.write_table(table.replace_schema_metadata(entries), "t.parquet")
    assert assert_fit_optimal("t.parquet", *OUTPUT)["reader"] == "arrow"
    file = Path("out/t.parquet")
    assert set(pq.read_metadata(file).metadata) == {b"ARROW:schema", b"pandas", APPEND_METADATA_KEY}
    assert set(pq.read_schema(file).metadata) == {b"pandas", APPEND_METADATA_KEY}
    assert b"123.456" not in file.read_bytes() + pq.read_schema(file).metadata[b"pandas"]
    assert pd.read_parquet(file)["g"].cat.categories.tolist() == ["a", "b"]


def test_legacy_dates_keep_their_calendar(spark):
    frame = spark.createDataFrame(pd.DataFrame(FAIR_TABLE)).selectExpr("*", "DATE '1000-01-01' AS day")
    with override_sql_conf(spark, {"spark.sql.parquet.datetimeRebaseModeInWrite": "LEGACY"}):
        frame.write.parquet(os.path.abspath("t"))
    assert_fit_optimal("t", *OUTPUT, "--reader", "arrow")
    assert [row.day for row in spark.read.parquet(os.path.abspath("out")).collect()] == [date(1000, 1, 1)] * 4


def test_drop_features_keeps_the_active_session(spark, model):
    table = write_parquet("table/part.parquet", {"id": [1], "a": [1.0], "b": [2.0]})
    assert_job_succeeds("transform", "--input", table, "--model", model.path, "--output", "scored", "--drop-features")
    assert SparkSession.active() is spark
