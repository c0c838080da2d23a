"""Which files of a directory are the table."""

import pytest

from tests.job_helpers import (
    FAIR_TABLE,
    assert_fit_fails,
    assert_fit_optimal,
    assert_job_fails,
    read_directory_bytes,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("work")


def test_subdirectory_that_spark_ignores_is_rejected_and_glob_reads_it():
    write_parquet("t/part.parquet", FAIR_TABLE)
    write_parquet("t/backup/part.parquet", FAIR_TABLE)
    before = read_directory_bytes("t")
    assert "t/backup'" in assert_fit_fails("t")
    assert assert_fit_optimal("t/*")["rows"] == 8
    assert "t/backup'" in assert_job_fails("transform", "--input", "t", "--model", "model", "--in-place")
    assert read_directory_bytes("t") == before
    assert assert_fit_optimal("t", "--option", "recursiveFileLookup=true")["rows"] == 8


def test_directory_with_only_nested_files_is_read(work):
    write_parquet("t/2023/part.parquet", FAIR_TABLE)
    write_parquet("t/2024/01/part.parquet", FAIR_TABLE)
    (work / "t/README.md").write_text("notes")
    assert assert_fit_optimal("t")["rows"] == 8


def test_path_cached_by_caller_is_read_with_appended_rows(spark, work):
    write_parquet("t/1.parquet", FAIR_TABLE)
    cached = spark.read.parquet(str(work / "t")).cache()
    try:
        assert cached.count() == 4
        write_parquet("t/2.parquet", FAIR_TABLE)
        assert assert_fit_optimal("t", "--reader", "spark")["rows"] == 8
    finally:
        cached.unpersist()
