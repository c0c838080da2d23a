"""Parquet files with the types, codecs and indexes that pyarrow, Polars and fastparquet write."""

import os
from datetime import datetime, time, timezone
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairpca_spark import load_projection
from tests.job_helpers import (
    FAIR_LOSS,
    FAIR_TABLE,
    assert_fit_fails,
    assert_fit_optimal,
    assert_job_fails,
    assert_job_succeeds,
    read_directory_bytes,
    run_fit,
    run_job,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("work")

MATRIX = np.column_stack([FAIR_TABLE["a"], FAIR_TABLE["b"]])
IDS = {"id": [0, 1, 2, 3]}
TRANSFORM = ["transform", "--input", "t", "--model", "model"]


def write_day_partitions(columns, **options):
    for day in (1, 2):
        write_parquet(f"t/day={day}/part.parquet", columns, row_group_size=3, **options)


def assert_scores(table):
    """`table` has each row of MATRIX twice, identified by `id`."""
    ids = table["id"].to_pylist()
    assert sorted(ids) == sorted(IDS["id"] * 2)
    np.testing.assert_allclose(table["fair_pca"].to_pylist(), MATRIX[ids] @ load_projection("model").basis, atol=1e-12)


def assert_optimal(summary):
    assert [(group["rows"], round(group["loss"], 9)) for group in summary["groups"]] == [(4, FAIR_LOSS)] * 2


def test_tensors_and_list_views_are_array_features():
    columns = {"g": FAIR_TABLE["g"], **IDS}
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(MATRIX.reshape(4, 1, 2))
    list_view = getattr(pa, "list_view", pa.large_list)  # new in pyarrow 16
    write_parquet("t/1.parquet", {"x": tensors, **columns}, row_group_size=3)
    write_parquet("t/2.parquet", {"x": pa.array(MATRIX.tolist(), list_view(pa.float64())), **columns})
    for reader in ("spark", "arrow"):
        assert_optimal(run_fit("t", "--features", "x", "--group", "g", "--reader", reader))
    assert_job_succeeds(*TRANSFORM, "--in-place")
    assert pq.read_table("t/1.parquet")["x"].combine_chunks().equals(tensors)
    assert_scores(pq.read_table("t", columns=["id", "fair_pca"]))


def test_sql_reads_float16_arrays():
    vectors = pa.array(list(np.vstack([MATRIX, [9, 9]]).astype(np.float16)))
    write_day_partitions({"x": vectors, "g": [*FAIR_TABLE["g"], "a"], "id": range(5)})
    selection = ["--where", "id < 4 AND day > 0"]
    assert_optimal(run_fit("t", "--features", "x", "--group-sql", "upper(g)", *selection, "--output", "out"))
    written = pq.read_table("out")
    assert_scores(written)
    assert written["x"].to_pylist() == MATRIX[written["id"].to_pylist()].tolist()
    assert "input_file" in assert_job_fails(*TRANSFORM, "--output", "other", "--where", "input_file_name() LIKE '%1%'")


def test_sql_reads_codecs_that_spark_lacks():
    others = {
        "instant": pa.array([datetime(2024, 1, 2, tzinfo=timezone.utc), None] * 2, pa.timestamp("ns", "UTC")),
        "local": pa.array([datetime(2024, 1, 2, 3), None] * 2, pa.timestamp("us")),
        "tags": pa.array([[("k", 1)], None, [], [("m", None)]], pa.map_(pa.string(), pa.int64())),
        "nested": [{"codes": [1, None], "price": Decimal("1.50")}, None, {"codes": None, "price": None}, None],
        "raw": [b"\0", None, b"", b"x"],
    }
    categories = {"g": pa.array(FAIR_TABLE["g"]).dictionary_encode()}
    write_parquet("t/brotli.parquet", FAIR_TABLE | IDS | categories | others, compression="brotli", row_group_size=3)
    frame = pd.DataFrame(FAIR_TABLE | IDS)
    frame[:2].to_parquet("t/lz4.parquet", engine="fastparquet", compression="LZ4")
    frame[2:].to_parquet("t/snappy.parquet", index=False)
    arguments = ["--features", "a", "b", "--group-sql", "upper(g)", "--where", "id >= 0"]
    assert_optimal(run_fit("t", *arguments, "--output", "out"))
    written = pq.read_table("out")
    assert_scores(written)
    rows = pq.read_table("t/brotli.parquet").select(["id", *others]).to_pylist()
    rows[0]["instant"] = rows[2]["instant"] = datetime(2024, 1, 2)  # Spark writes INT96, which has no time zone.
    assert all(row in written.select(["id", *others]).to_pylist() for row in rows)


def test_drop_features_keeps_every_other_type(spark):
    others = {
        "at": pa.array([1, 2, None, 2**60 + 1], pa.timestamp("ns")),
        "time": pa.array([1, 2, 3, None], pa.time64("ns")),
        "wait": pa.array([1, None, 3, 4], pa.duration("s")),
    }
    write_day_partitions(FAIR_TABLE | IDS | others, write_page_index=True, compression="none")
    assert_fit_optimal("t")
    summary = assert_job_succeeds(*TRANSFORM, "--output", "out", "--drop-features", "--reader", "arrow")
    assert (summary["reader"], summary["rows"]) == ("arrow", 8)
    assert_scores(pq.read_table("out"))
    for day in (1, 2):
        file = Path(f"out/day={day}/part.parquet")
        assert pq.ParquetFile(file).read().drop(["fair_pca"]).equals(pa.table({"g": FAIR_TABLE["g"]} | IDS | others))
        assert np.float64(-2).tobytes() not in file.read_bytes()
    assert duckdb.sql("SELECT sum(id), count(fair_pca) FROM 'out/*/*.parquet'").fetchall() == [(12, 8)]
    filtered = spark.read.schema("id long, fair_pca array<double>").parquet(os.path.abspath("out")).where("id = 3")
    assert [len(row.fair_pca) for row in filtered.collect()] == [1, 1]
    message = assert_job_fails(*TRANSFORM, "--output", "other", "--drop-features", "--where", "id > 0")
    assert "column 'at', of type timestamp[ns]" in message
    assert "--reader arrow" in message


def test_drop_features_of_every_column_and_of_an_index():
    Path("t").mkdir()
    pd.DataFrame(FAIR_TABLE).set_index("a").drop(columns="g").to_parquet("t/1.parquet", row_group_size=3)
    write_parquet("t/2.parquet", pa.table(FAIR_TABLE).drop(["g"]))
    run_fit("t", "--features", "a", "b", "--no-groups", "--output", "out", "--drop-features")
    expected = MATRIX @ load_projection("model").basis
    for file in ("out/1.parquet", "out/2.parquet"):
        for engine in ("pyarrow", "fastparquet"):
            written = pd.read_parquet(file, engine=engine)
            assert list(written) == ["fair_pca"]
            np.testing.assert_allclose(written["fair_pca"].tolist(), expected, atol=1e-12)


def test_drop_features_reports_what_only_spark_writes():
    point = pa.StructArray.from_arrays([FAIR_TABLE["a"], FAIR_TABLE["b"], IDS["id"]], ["a", "b", "id"])
    write_day_partitions({"point": point, "wait": pa.array([1] * 4, pa.duration("s"))})
    run_fit("t", "--features", "point.a", "point.b", "--no-groups")
    job = [*TRANSFORM, "--output", "out", "--drop-features"]
    assert "some fields of the struct 'point'" in assert_job_fails(*job, "--reader", "arrow")
    assert "durations as integers in their stored unit: 'wait'" in run_job(*job).stderr
    assert_scores(pq.read_table("out").flatten().rename_columns(["id", "wait", "fair_pca", "day"]))


def test_sql_reads_nanosecond_timestamps_in_a_file_with_a_time_column():
    instants = pa.array([datetime(2024, 1, day) for day in (1, 1, 2, 2)], pa.timestamp("ns"))
    write_day_partitions(FAIR_TABLE | {"at": instants, "time": [time(1)] * 4})
    assert_optimal(run_fit("t", "--features", "a", "b", "--group-sql", "day(at)"))


def test_polars_int128_is_kept():
    Path("t").mkdir()
    large = pl.Series([1, None, -(2**100), 2**100], dtype=pl.Int128)
    frame = pl.DataFrame(FAIR_TABLE | IDS | {"large": large}).with_columns(nested=pl.concat_list("large"))
    for name in ("1", "2"):
        frame.write_parquet(f"t/{name}.parquet", row_group_size=2)
    original = read_directory_bytes("t")
    assert_optimal(assert_fit_optimal("t", "--reader", "spark"))
    assert assert_fit_optimal("t", "--output", "out", "--drop-features")["reader"] == "arrow"
    assert_job_succeeds(*TRANSFORM, "--in-place")
    assert assert_job_succeeds(*TRANSFORM, "--in-place")["finished_files"] == 2
    for directory, expected in (("out", frame.drop("a", "b")), ("t", frame)):
        written = pl.read_parquet(f"{directory}/*.parquet")
        assert written.drop("fair_pca").equals(pl.concat([expected] * 2))
        assert written.schema["large"] == pl.Int128
        assert_scores(written.select("id", "fair_pca").to_arrow())
    assert_job_succeeds("restore", "--input", "t")
    assert read_directory_bytes("t") == original


def test_glob_skips_unnamed_indexes_with_a_note():
    Path("t").mkdir()
    frame = pd.DataFrame(FAIR_TABLE, index=[5, 100, 7, 3000])
    frame.to_parquet("t/fastparquet.parquet", engine="fastparquet")
    frame.rename_axis("__null_dask_index__").to_parquet("t/dask.parquet")
    result = run_job("fit", "--input", "t", "--features", "*", "--group", "g", "-k", 1, "--model", "model")
    assert "row index: '__null_dask_index__', 'index'" in result.stderr
    assert [feature.name for feature in load_projection("model").features] == ["a", "b"]
    assert run_fit("t/fastparquet.parquet", "--features", "*", "index", "--group", "g")["features"] == 3
    frame.reset_index().to_parquet("column.parquet", engine="fastparquet")
    assert run_fit("column.parquet", "--features", "*", "--group", "g")["features"] == 3


def test_duplicate_names_that_are_not_features():
    write_day_partitions(
        pa.table([*FAIR_TABLE.values(), IDS["id"], ["x"] * 4, [1] * 4], names=[*FAIR_TABLE, "id", "note", "note"])
    )
    assert_optimal(assert_fit_optimal("t", "--where", "id >= 0"))
    assert_job_succeeds(*TRANSFORM, "--output", "out", "--drop-features")
    tables = [pq.ParquetFile(file).read() for file in Path("out").rglob("*.parquet")]
    assert tables[0].column_names == ["g", "id", "note", "note", "fair_pca"]
    assert_scores(pa.concat_tables(tables))
    assert "More than one column" in assert_fit_fails("t", "--features", "note")


def test_file_without_a_feature_is_named():
    write_day_partitions(FAIR_TABLE | IDS)
    assert_fit_optimal("t")
    write_parquet("t/day=3/old.parquet", {"a": [1.0], "id": [9]})
    for destination in (["--output", "out"], ["--output", "out", "--reader", "spark"], ["--in-place"]):
        message = assert_job_fails(*TRANSFORM, *destination)
        assert "day=3/old.parquet' has no column 'b'" in message
        assert "--exclude" not in message
    assert assert_job_succeeds(*TRANSFORM, "--in-place", "--where", "day < 3")["rows"] == 8
    assert assert_job_succeeds(*TRANSFORM, "--in-place", "--invalid", "skip")["skipped_rows"] == 1
    assert pq.read_table("t/day=3/old.parquet")["fair_pca"].to_pylist() == [None]
    assert_scores(pq.read_table("t", filters=[("day", "<", 3)]))
