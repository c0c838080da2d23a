import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.job_helpers import (
    FAIR_TABLE,
    assert_fit_fails,
    assert_fit_optimal,
    assert_job_fails,
    assert_job_succeeds,
    read_directory_bytes,
    write_parquet,
)

parametrize_readers = pytest.mark.parametrize("reader", ["arrow", "spark"])
TRANSFORM = ["transform", "--input", "t", "--model", "model"]


@pytest.fixture(autouse=True)
def fit_model(work):
    for day in (1, 2):
        write_parquet(f"t/day={day}/part.parquet", FAIR_TABLE)
    assert_fit_optimal("t")


def test_parquet_output_files_start_with_the_input_bytes():
    assert_job_succeeds(*TRANSFORM, "--output", "out")
    copies = read_directory_bytes("out")
    assert all(copies.pop(name).startswith(content) for name, content in read_directory_bytes("t").items())
    assert not copies


@parametrize_readers
def test_where_replaces_only_its_partitions(reader):
    job = [*TRANSFORM, "--output", "out", "--overwrite", "--reader", reader]
    for day in (1, 2, 2):
        assert_job_succeeds(*job, "--where", f"day = {day}")
    assert sorted(pq.read_table("out")["day"].to_pylist()) == [1] * 4 + [2] * 4
    before = read_directory_bytes("out")
    assert "only partition columns" in assert_job_fails(*job, "--where", "a > 0")
    assert "only partition columns" in assert_job_fails(*job, "--where", "day = 1 AND rand() < 0.5")
    assert "fair_pca" in assert_job_fails(*job, "--where", "day = 2", "--output-type", "columns")
    assert_fit_optimal("t", "--center", "group")
    assert "another model" in assert_job_fails(*job, "--where", "day = 2")
    assert read_directory_bytes("out") == before


@parametrize_readers
def test_the_old_output_stays_until_the_new_one_is_complete(work, reader):
    assert_job_succeeds(*TRANSFORM, "--output", "out")
    os.chmod("out", 0o700)
    invalid_file = write_parquet("t/day=3/part.parquet", FAIR_TABLE | {"a": [1.0, 1.0, 1.0, None]})
    before = read_directory_bytes(work)
    assert "--overwrite" in assert_job_fails(*TRANSFORM, "--output", "out")
    assert "'a' contains null" in assert_job_fails(*TRANSFORM, "--output", "out", "--overwrite", "--reader", reader)
    assert read_directory_bytes(work) == before
    write_parquet(invalid_file, FAIR_TABLE)
    assert_job_succeeds(*TRANSFORM, "--output", "out", "--overwrite", "--reader", reader)
    assert (pq.read_table("out").num_rows, os.stat("out").st_mode & 0o777) == (12, 0o700)


def test_input_or_foreign_directory_is_never_replaced(work):
    os.symlink("t", "link")
    for name in ("papers/thesis.docx", "repository/.git/HEAD", "lake/one/part.parquet", "file.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("precious")
    before = read_directory_bytes(work)
    for path in (
        "t",
        ".",
        "t/day=1",
        "t/new",
        "link",
        "link/new",
        "papers",
        "repository",
        "lake",
        "file.txt",
        "file.txt/x",
    ):
        assert_job_fails(*TRANSFORM, "--output", path, "--overwrite")
        assert_fit_fails("t", "--model", path, "--overwrite")
    assert_job_fails(*TRANSFORM, "--output", "model", "--overwrite")
    assert_job_fails(*TRANSFORM, "--output", "new", "--summary", "t/day=1/part.parquet", "--overwrite")
    assert_job_fails(*TRANSFORM, "--output", "new", "--summary", "file.txt")
    assert_fit_fails("t", "--model", "new", "--output", "new/rows")
    assert read_directory_bytes(work) == before


def test_output_that_contains_a_linked_input_file_is_rejected():
    write_parquet("out/part.parquet", FAIR_TABLE)
    os.symlink(os.path.abspath("out/part.parquet"), "t/day=1/linked.parquet")
    assert "is an input" in assert_job_fails(*TRANSFORM, "--output", "out", "--overwrite")


def test_model_path_outside_input_glob_is_accepted():
    assert_fit_optimal("t/day=*", "--model", "t/model")
    assert "is an input" in assert_fit_fails("t/day=*", "--model", "t/day=3")


def test_output_types_and_dropped_features(spark, work):
    def write_output(*options):
        assert_job_succeeds(*TRANSFORM, "--output", "out", "--overwrite", *options)
        return dict(spark.read.parquet(str(work / "out")).dtypes)

    assert write_output("--output-type", "vector")["fair_pca"] == "vector"
    assert write_output("--output-type", "columns", "--drop-features") == {
        "g": "string",
        "fair_pca_0": "double",
        "day": "int",
    }
    assert "cannot store" in assert_job_fails(*TRANSFORM, "--output", "out.csv", "--output-type", "array")
    assert "already has a column 'g'" in assert_job_fails(*TRANSFORM, "--output", "new", "--output-column", "G")
