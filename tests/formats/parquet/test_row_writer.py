"""Parquet that tasks write with pyarrow is the table that Spark's own writer gives."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairpca_spark.formats.parquet import row_writer
from fairpca_spark.spark.conf import override_sql_conf
from tests.job_helpers import assert_job_fails, assert_job_succeeds, run_fit

pytestmark = pytest.mark.usefixtures("work")

ROW_COUNT = 3600


def get_absolute_path(name):
    return str(Path(name).resolve())


def write_input(spark, file_format, **columns):
    generator = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "id": range(ROW_COUNT),
            "x0": generator.normal(size=ROW_COUNT),
            "x1": np.where(np.arange(ROW_COUNT) % 100 == 7, np.nan, generator.normal(size=ROW_COUNT)),
            "color": ["rare" if index == 5 else f"color {index % 3}" for index in range(ROW_COUNT)],
            "g": generator.choice(["a", "b"], ROW_COUNT),
            "zip code": [f"{index % 50:05}" for index in range(ROW_COUNT)],
        }
    )
    frame = spark.createDataFrame(rows).replace(float("nan"), None).selectExpr("*", *columns.values())
    frame.repartition(3).write.format(file_format).option("header", True).save(get_absolute_path("input"))


def list_writers(directory):
    return {pq.read_metadata(file).created_by.split()[0] for file in Path(directory).glob("*.parquet")}


def run_transform(output, *arguments):
    return assert_job_succeeds("transform", "--input", "input", "--model", "model", "--output", output, *arguments)


@pytest.mark.parametrize(
    ("file_format", "fit_arguments", "arguments"),
    [
        ("csv", ["--group", "g", "--invalid", "skip"], ["--invalid", "skip", "--output-type", "vector"]),
        ("csv", ["--group", "g", "--impute", "--categorical-features", "color"], ["--keep-columns", "id", "x1"]),
        ("json", ["--group-sql", "upper(g)", "--impute", "--center", "group"], ["--output-type", "columns"]),
        ("orc", ["--group", "g", "--impute"], ["--drop-features", "--reconstruction-error-column", "error"]),
        ("parquet", ["--group", "g", "--impute"], ["--where", "id % 3 > 0", "--output-dtype", "float32"]),
    ],
)
def test_output_equals_that_of_sparks_writer(spark, file_format, fit_arguments, arguments):
    nested = {} if file_format == "csv" else {"tags": "if(id % 2 = 0, array(id, null), null) as tags"}
    write_input(spark, file_format, **nested)
    run_fit("input", "--features", "x*", *fit_arguments, k=2)

    summary = run_transform("actual", *arguments)
    expected_summary = run_transform("expected", *arguments, "--reader", "spark")

    assert (list_writers("actual"), list_writers("expected")) == ({"parquet-cpp-arrow"}, {"parquet-mr"})
    assert Path("actual/_SUCCESS").exists()
    for key in ("rows", "skipped_rows", "unseen_category_rows"):
        assert summary[key] == expected_summary[key]
    actual, expected = (spark.read.parquet(get_absolute_path(name)).sort("id") for name in ("actual", "expected"))
    assert actual.schema == expected.schema
    pd.testing.assert_frame_equal(
        *(
            pq.read_table(name).flatten().to_pandas().sort_values("id", ignore_index=True)
            for name in ("actual", "expected")
        )
    )
    assert actual.count() == summary["rows"] + summary["skipped_rows"] > 0


def test_batches_are_grouped_into_row_groups_of_bounded_size(monkeypatch):
    monkeypatch.setattr(row_writer, "_ROW_GROUP_BYTES", 2000)
    batch = pa.RecordBatch.from_pydict({"x": np.arange(100, dtype=np.int32)})
    assert [table.num_rows for table in row_writer._group_batches([batch, batch[:0], *[batch] * 6], 4)] == [
        300,
        300,
        100,
    ]


def test_invalid_text_is_named_and_leaves_no_output(spark):
    write_input(spark, "csv")
    run_fit("input", "--features", "x*", "--group", "g", "--impute")
    Path("input/extra.csv").write_text("id,x0,x1,color,g,zip code\n1,oops,2,color 1,a,1\n")
    message = assert_job_fails("transform", "--input", "input", "--model", "model", "--output", "output")
    assert "Column 'x0' contains 'oops'" in message
    assert {path.name for path in Path().iterdir() if "output" in path.name and not path.name.endswith("lock")} == set()


def test_features_of_a_csv_table_in_the_catalog_keep_their_types(spark):
    spark.sql("create table typed_csv using csv as select id as x0, float(sin(id)) as x1, id % 2 as g from range(40)")
    run_fit("table:typed_csv", "--features", "x*", "--group", "g")
    assert_job_succeeds("transform", "--input", "table:typed_csv", "--model", "model", "--output", "output")
    assert pq.read_table("output").schema.types[:2] == [pa.int64(), pa.float32()]


def test_filter_that_selects_no_row_gives_an_empty_table_with_the_schema(spark):
    write_input(spark, "orc")
    run_fit("input", "--features", "x*", "--group", "g", "--impute")
    assert run_transform("output", "--where", "id < 0")["rows"] == 0
    assert spark.read.parquet(get_absolute_path("output")).columns == [
        *spark.read.orc(get_absolute_path("input")).columns,
        "fair_pca",
    ]


@pytest.mark.parametrize(
    ("settings", "columns", "writer"),
    [
        ({"spark.sql.parquet.compression.codec": "zstd"}, {}, "parquet-cpp-arrow"),
        ({"spark.sql.parquet.compression.codec": "zstd", "parquet.block.size": "1048576"}, {}, "parquet-mr"),
        ({"spark.sql.parquet.compression.codec": "zstd", "spark.sql.files.maxRecordsPerFile": "900"}, {}, "parquet-mr"),
        (
            {"spark.sql.parquet.compression.codec": "zstd", "spark.sql.parquet.writeLegacyFormat": "true"},
            {},
            "parquet-mr",
        ),
        ({"spark.sql.parquet.compression.codec": "zstd"}, {"day": "date'1500-01-01' as day"}, "parquet-mr"),
    ],
)
def test_other_settings_and_types_are_left_to_sparks_writer(spark, settings, columns, writer):
    write_input(spark, "orc", **columns)
    run_fit("input", "--features", "x*", "--group", "g", "--impute")
    with override_sql_conf(spark, settings):
        run_transform("output")
    assert list_writers("output") == {writer}
    assert pq.read_metadata(next(Path("output").glob("*.parquet"))).row_group(0).column(0).compression == "ZSTD"
