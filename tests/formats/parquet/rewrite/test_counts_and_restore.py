"""The row counts of a transform in place on Parquet, and the restore of one result among several."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairpca_spark.formats.parquet.encoding.thrift_codec import decode_struct, encode_struct
from tests.formats.parquet.append_helpers import encode_parquet, split_footer, with_footer
from tests.in_place_tables import build_rows, read_table, run_restore
from tests.job_helpers import assert_job_succeeds, read_directory_bytes, run_fit, run_job, write_parquet


def test_rows_and_skipped_rows_count_the_files_of_this_run(model, table):
    model.transform(table, "--where", "day = 1")
    write_parquet(table / "day=4/part.parquet", {"id": [40, 41, 42], "a": [None, 6.0, None], "b": [7.0, 8.0, 9.0]})
    summary = model.transform(table, "--invalid", "skip")
    assert (summary["rows"], summary["skipped_rows"]) == (21, 2)
    assert (len(read_table(table)), read_table(table)["fair_pca"].null_count) == (33, 2)
    write_parquet(table / "day=5/part.parquet", {"id": [50], "a": [float("nan")], "b": [1.0]})
    summary = model.transform(table, "--invalid", "skip")
    assert (summary["rows"], summary["skipped_rows"], read_table(table)["fair_pca"].null_count) == (0, 1, 3)


def test_row_group_counts_override_a_footer_total_of_zero_rows(model, work):
    body, footer = split_footer(encode_parquet(pa.table(build_rows(0, 6))))
    fields = decode_struct(footer, {})
    fields[3] = 0  # FileMetaData.num_rows
    (work / "table").mkdir()
    (work / "table/part.parquet").write_bytes(with_footer(body, encode_struct(fields)))
    assert run_fit("table", "--features", "a", "b", "--no-groups")["rows"] == 6
    assert (
        assert_job_succeeds("transform", "--input", "table", "--model", model.path, "--output", "output")["rows"] == 6
    )
    assert model.transform("table")["rows"] == 6
    for directory in ("output", "table"):
        model.assert_scored(read_table(directory), range(6))
        assert pq.read_metadata(f"{directory}/part.parquet").num_rows == 6


@pytest.mark.parametrize(("removed", "kept"), [("fair_pca", "fair_pca_2"), ("fair_pca_2", "fair_pca")])
def test_restore_removes_only_the_named_result(spark, model, table, removed, kept):
    original = read_directory_bytes(table)
    model.transform(table)
    model.transform(table, "--output-column", "fair_pca_2")
    assert assert_job_succeeds("restore", "--input", table, "--output-column", "absent")["files"] == 0
    summary = assert_job_succeeds("restore", "--input", table, "--output-column", removed)
    assert (summary["columns"], summary["files"], summary["files_of_other_writers"]) == ([removed], 3, 0)
    assert spark.read.parquet(str(table)).columns == ["id", "a", "b", kept, "day"]
    model.assert_scored(read_table(table), range(10, 40), kept)
    assert model.transform(table, "--output-column", kept)["finished_files"] == 3
    run_restore(table)
    assert read_directory_bytes(table) == original


def test_restore_leaves_an_output_without_features_unchanged(model, table, tmp_path):
    output = tmp_path / "output"
    assert_job_succeeds("transform", "--input", table, "--model", model.path, "--output", output, "--drop-features")
    original = read_directory_bytes(output)
    assert run_restore(output)["columns"] == []
    assert read_directory_bytes(output) == original


@pytest.mark.parametrize("destination", [["--in-place"], ["--output", "scored"]], ids=["in place", "output"])
def test_stdout_reports_that_every_row_was_skipped(model, work, destination):
    write_parquet("invalid/part.parquet", {"a": [float("nan")] * 3, "b": [1.0] * 3})
    result = run_job("transform", "--input", "invalid", "--model", model.path, "--invalid", "skip", *destination)
    assert "No row got scores; 3 invalid rows skipped and left null" in result.stdout
