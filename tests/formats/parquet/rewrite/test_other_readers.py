"""pandas, Polars and DuckDB on a Parquet directory during and after a transform in place."""

import json
import shutil
import stat
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairpca_spark import load_projection
from fairpca_spark.formats.parquet.encoding import stored_schemas
from fairpca_spark.formats.parquet.encoding.footer import Footer
from fairpca_spark.formats.parquet.rewrite import rewriter
from fairpca_spark.formats.parquet.rewrite.rewriter import ParquetRewriter
from tests.in_place_tables import build_rows, read_table, run_after_staging, run_before_call, run_restore, write_days
from tests.job_helpers import assert_job_succeeds, read_directory_bytes

pytestmark = pytest.mark.filterwarnings("ignore:The 'fastparquet' engine is deprecated")

ICEBERG_SCHEMA = json.dumps({"type": "struct", "fields": [{"id": 1, "name": "id", "type": "long"}]})


def write_with_entries(file, entries):
    file.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(build_rows(0, 5)).replace_schema_metadata(entries), file)


def set_footer_entry(file, key, value):
    content = file.read_bytes()
    footer = Footer(pa.BufferReader(content))
    footer.set_value(key, value)
    file.write_bytes(content[: footer.start] + footer.to_bytes())


def test_a_file_with_an_unknown_schema_is_refused_in_place_and_copied_by_spark(model, tmp_path):
    table, output = tmp_path / "table", tmp_path / "output"
    write_with_entries(table / "part.parquet", {"iceberg.schema": ICEBERG_SCHEMA})
    original = read_directory_bytes(table)
    message = model.assert_transform_fails(table)
    assert "part.parquet" in message and "'iceberg.schema'" in message
    assert read_directory_bytes(table) == original
    assert (
        assert_job_succeeds("transform", "--input", table, "--model", model.path, "--output", output)["reader"]
        == "spark"
    )
    model.assert_scored(read_table(output), range(5))


def test_footers_of_the_first_release_are_repaired_or_refused(model, tmp_path):
    file = tmp_path / "table/part.parquet"
    write_with_entries(file, {"source": "nightly export of the CRM"})
    original = file.read_bytes()
    model.transform(file.parent)
    assert pq.read_metadata(file).metadata[b"source"] == b"nightly export of the CRM"
    integer_labels = pa.Table.from_pandas(pd.DataFrame(np.eye(2))).schema.metadata[stored_schemas.PANDAS_KEY]
    set_footer_entry(file, stored_schemas.PANDAS_KEY, integer_labels)
    assert [model.transform(file.parent)["files"] for _ in range(2)] == [1, 0]
    for engine in ("pyarrow", "fastparquet"):
        assert list(pd.read_parquet(file, engine=engine)) == ["id", "a", "b", "fair_pca"]
    set_footer_entry(file, b"iceberg.schema", ICEBERG_SCHEMA.encode())
    assert "restore" in model.assert_transform_fails(file.parent)
    run_restore(file.parent)
    assert file.read_bytes() == original


def test_version_2_pages_of_the_first_release_are_repaired(spark, tmp_path):
    table = tmp_path / "table"
    shutil.copytree(Path(__file__).with_name("version_2_pages"), table)
    job = ["transform", "--input", table / "rows", "--model", table / "model", "--in-place"]
    assert [assert_job_succeeds(*job)["files"] for _ in range(2)] == [1, 0]
    frame = pd.read_parquet(table / "rows/part.parquet", engine="fastparquet")
    np.testing.assert_allclose(frame["fair_pca"].tolist(), load_projection(table / "model").project(frame))


def test_polars_reads_during_a_run_and_after_a_kill(spark, model, table, tmp_path, monkeypatch):
    staging_directory, names, row_counts = tmp_path / ".table.fairpca-in-place", set(read_directory_bytes(table)), []

    def count_rows():
        row_counts.append(len(pl.scan_parquet(table).collect()))

    def kill_job():
        monkeypatch.setattr(ParquetRewriter, "delete_staged_files", lambda _: None)  # SIGTERM runs no cleanup.
        raise KeyboardInterrupt

    with run_before_call(rewriter, "run_tasks", count_rows), run_after_staging(kill_job):
        model.assert_transform_fails(table, status=130)
    monkeypatch.undo()
    count_rows()
    assert row_counts == [30, 30]
    assert len(list(staging_directory.iterdir())) == 3
    assert not staging_directory.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    assert spark.read.option("recursiveFileLookup", True).parquet(str(tmp_path)).count() == 30
    assert spark.read.option("recursiveFileLookup", True).parquet(f"{tmp_path}/*").count() == 30
    model.transform(table)
    assert (list(tmp_path.iterdir()), set(read_directory_bytes(table))) == ([table], names)


def test_files_are_staged_inside_where_no_sibling_directory_can_be_created(model, tmp_path):
    table, staged = write_days(tmp_path / ("t" * 250)), []
    with run_after_staging(lambda: staged.extend(table.glob("day=*/.fairpca-*.tmp"))):
        model.transform(table)
    assert len(staged) == 3
    assert list(tmp_path.rglob("*.tmp")) == []
    model.assert_scored(read_table(table), range(10, 40))


@pytest.mark.parametrize("unscored_day", [1, 3])
def test_each_reader_has_an_option_for_a_partition_without_scores(model, table, unscored_day):
    model.transform(table, "--where", f"day != {unscored_day}")
    query = "SELECT id, fair_pca FROM read_parquet(?, union_by_name = true)"
    polars_schema = pl.read_parquet_schema(table / "day=2/part.parquet")
    arrow_schema = pq.read_schema(table / "day=2/part.parquet").append(pa.field("day", pa.int32()))
    results = [
        duckdb.execute(query, [f"{table}/*/*.parquet"]).fetchall(),
        pl.scan_parquet(table, schema=polars_schema, missing_columns="insert")
        .select("id", "fair_pca")
        .collect()
        .rows(),
        pd.read_parquet(table, schema=arrow_schema)[["id", "fair_pca"]].itertuples(index=False),
    ]
    scores = model.compute_scores(range(40))[:, 0]
    expected = {row: None if row // 10 == unscored_day else pytest.approx(scores[row]) for row in range(10, 40)}
    for result in results:
        assert {row: None if score is None else score[0] for row, score in result} == expected


def test_file_with_field_ids_is_refused_in_place(model, tmp_path):
    """PyIceberg writes no iceberg.schema entry."""
    fields = [
        pa.field(name, pa.float64(), metadata={"PARQUET:field_id": str(index)}) for index, name in enumerate("ab")
    ]
    pq.write_table(pa.table([[1.0], [2.0]], pa.schema(fields)), tmp_path / "part.parquet")
    assert "field ids" in model.assert_transform_fails(tmp_path / "part.parquet")
