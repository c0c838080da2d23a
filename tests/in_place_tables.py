"""Small tables whose scores are known, and the jobs that change them in place."""

import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairpca_spark import load_projection
from fairpca_spark.formats.parquet.rewrite.rewriter import ParquetRewriter
from tests.job_helpers import PCA_TABLE, assert_job_fails, assert_job_succeeds, write_parquet


def build_rows(first_id, row_count):
    """The features are functions of the id, so that any reader can verify a row."""
    ids = np.arange(first_id, first_id + row_count)
    return {"id": ids, "a": (ids % 7).astype(float), "b": (ids % 11).astype(float)}


def build_frame(spark, first_id, row_count, day=None):
    frame = spark.range(first_id, first_id + row_count, numPartitions=1)
    frame = frame.selectExpr("id", "cast(id % 7 as double) a", "cast(id % 11 as double) b")
    return frame if day is None else frame.selectExpr("*", f"cast({day} as int) as day")


def write_days(directory, days=(1, 2, 3), count=10, **options):
    for day in days:
        write_parquet(Path(directory, f"day={day}", "part.parquet"), build_rows(day * count, count), **options)
    return directory


class Model:
    def __init__(self, directory, *options, data=PCA_TABLE, k=1):
        self.path = Path(directory, "model")
        source = write_parquet(Path(directory, "fitted.parquet"), data)
        options = options or ("--no-groups",)
        self.id = assert_job_succeeds(
            "fit", "--input", source, "--features", "a", "b", "-k", k, "--model", self.path, *options
        )["model_id"]

    def transform(self, table, *options):
        return assert_job_succeeds("transform", "--input", table, "--model", self.path, "--in-place", *options)

    def assert_transform_fails(self, table, *options, status=2):
        return assert_job_fails(
            "transform", "--input", table, "--model", self.path, "--in-place", *options, status=status
        )

    def compute_scores(self, ids):
        ids = np.asarray(ids)
        return load_projection(self.path).project(np.column_stack([ids % 7, ids % 11]).astype(float))

    def assert_scored(self, table, ids, column="fair_pca"):
        """`table`, of Arrow or Spark, has each of these rows once, with its old values and this model's scores."""
        table = sort_by_id(table)
        assert table["id"].to_pylist() == sorted(ids)
        assert table["a"].to_pylist() == [row_id % 7 for row_id in sorted(ids)]
        np.testing.assert_allclose(table[column].to_pylist(), self.compute_scores(sorted(ids)), atol=1e-12)


def fit_two_models(directory):
    return Model(directory / "first"), Model(directory / "second", data={"a": [1.0, 2.0, 9.0], "b": [5.0, 3.0, 1.0]})


def sort_by_id(table):
    return (
        table if isinstance(table, pa.Table) else pa.Table.from_pylist([row.asDict() for row in table.collect()])
    ).sort_by("id")


def run_restore(table):
    return assert_job_succeeds("restore", "--input", table)


def read_table(directory):
    """Return all rows below `directory`, with the union of the files' columns."""
    files = sorted(Path(directory).rglob("*.parquet"))
    return pa.concat_tables([pq.ParquetFile(file).read() for file in files], promote_options="default")


def get_file_identities(directory):
    """Return each file's inode and ctime, which change even if it is replaced by an identical copy."""
    return {
        file: (os.stat(file).st_ino, os.stat(file).st_ctime_ns) for file in Path(directory).rglob("*") if file.is_file()
    }


@contextmanager
def run_before_call(owner, method, action, call=1):
    """Run `action` before call number `call` of `owner.method`, to simulate another writer or a crash."""
    original, calls = getattr(owner, method), []

    def call_after_action(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            action()
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, call_after_action)
        yield
    assert len(calls) >= call


def run_after_staging(action):
    return run_before_call(ParquetRewriter, "commit_files", action)


def raise_interrupt():
    raise KeyboardInterrupt
