"""Every row is measured, counted as skipped, or rejected, and stored moments never count one twice."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from fairpca_spark import FairPCA, FairPCAModel, InputError, load_projection
from tests.job_helpers import assert_job_fails, assert_job_succeeds, run_fit, run_job, write_parquet

pytestmark = pytest.mark.usefixtures("work")

COLUMNS = ["--features", "x*", "--group", "g"]


def generate_columns(row_count, seed=0, is_discrete=False):
    generator = np.random.default_rng(seed)
    rows = generator.integers(2, size=(3, row_count)) * 1.0 if is_discrete else generator.normal(size=(3, row_count))
    labels = np.resize(["a", "b"], row_count).tolist()
    return {"id": np.arange(row_count), **{f"x{index}": row for index, row in enumerate(rows)}, "g": labels}


def write_incomplete_table():
    """Groups a and b have 60 rows each, of which 3 of a are invalid. Another 80 have no group, 1 of them invalid."""
    columns = generate_columns(200)
    columns["g"][120:] = [None] * 80
    columns["x0"][[0, 2, 4, 199]] = np.nan
    for index in range(2):
        write_parquet(f"t/{index}.parquet", {name: values[index::2] for name, values in columns.items()})
    return columns


def get_counts(summary):
    return {group["group"]: (group["rows"], group["skipped_rows"]) for group in summary["groups"]}


@pytest.mark.parametrize("reader", ["arrow", "spark"])
def test_skipped_rows_are_counted_by_group_and_lead_verdict(reader):
    write_incomplete_table()
    options = ["--invalid", "skip", "--reader", reader, "--summary", "s.json"]
    result = run_job("fit", "--input", "t", *COLUMNS, "-k", 1, "--model", "model", *options)
    summary = json.loads(Path("s.json").read_text())
    assert get_counts(summary) == {"a": (57, 3), "b": (60, 0)}
    assert (summary["rows"], summary["skipped_rows"], summary["null_group_rows"]) == (117, 83, 80)
    assert "\n\n40% of the rows (80) have no group and were not measured" in result.stdout
    assert run_job("audit", "--input", "t", "--model", "model", "--max-loss", 9, *options).exit_status == 5
    audit_summary = assert_job_succeeds(
        "audit", "--input", "t", "--model", "model", "--max-loss", 9, "--keep-null-group", *options[:4]
    )
    assert (get_counts(audit_summary)["(null)"], audit_summary["gate"], audit_summary["null_group_rows"]) == (
        (79, 1),
        "passed",
        80,
    )


def test_null_group_is_fitted_scored_and_optional_in_audit():
    columns = write_incomplete_table()
    assert "--keep-null-group" in assert_job_fails("fit", "--input", "t", *COLUMNS, "-k", 1, "--model", "model")
    summary = run_fit("t", *COLUMNS, "--keep-null-group", "--invalid", "skip", "--center", "group", "--output", "out")
    assert get_counts(summary) == {"(null)": (79, 1), "a": (57, 3), "b": (60, 0)}
    rows = np.column_stack([columns[f"x{index}"][120:199] for index in range(3)])
    projection = load_projection("model")
    expected = (rows - rows.mean(axis=0)) @ projection.basis
    np.testing.assert_allclose(pq.read_table("out").sort_by("id")["fair_pca"].to_pylist()[120:199], expected)
    np.testing.assert_allclose(projection.project(rows, [None] * 79), expected)
    complete = write_parquet("complete.parquet", generate_columns(200))
    assert list(get_counts(assert_job_succeeds("audit", "--input", complete, "--model", "model", "--max-loss", 9))) == [
        "a",
        "b",
    ]


def test_estimator_keeps_null_group(spark, work):
    write_incomplete_table()
    frame = spark.read.parquet(str(work / "t"))
    FairPCA(k=1, inputCols=["x*"], groupCol="g", keepNullGroup=True, invalid="skip").fit(frame).save(str(work / "m"))
    summary = FairPCAModel.load(str(work / "m")).audit(frame, maxLoss=9)
    assert (get_counts(summary)["(null)"], summary.violations) == ((79, 1), [])


def test_estimator_rejects_pandas_frame_and_suggests_conversion():
    with pytest.raises(InputError, match=r"not pandas\.DataFrame.*createDataFrame"):
        FairPCA(k=1, inputCols=["x*"], groupCol="g").fit(pd.DataFrame(generate_columns(10)))


def test_series_is_projected_by_name():
    run_fit(write_parquet("t.parquet", generate_columns(100)), *COLUMNS)
    projection, frame = load_projection("model"), pd.DataFrame(generate_columns(3))
    expected = projection.project(frame)[0]
    np.testing.assert_allclose(projection.project(frame[["g", "x2", "x0", "x1"]].iloc[0]), expected)
    np.testing.assert_allclose(projection.project(pd.Series(frame.filter(like="x").to_numpy()[0])), expected)
    with pytest.raises(InputError, match="no column 'x1'"):
        projection.project(frame[["x2", "x0", "id"]].iloc[0])


def test_group_whose_rows_are_all_skipped_is_rejected_by_name():
    columns = generate_columns(200)
    columns["g"][:40], columns["x1"][:40] = ["c"] * 40, np.nan
    table = write_parquet("t.parquet", columns)
    assert "'c' (40)" in assert_job_fails(
        "fit", "--input", table, *COLUMNS, "-k", 1, "--model", "model", "--invalid", "skip"
    )


def save_moments(name, source, *options):
    assert_job_succeeds("fit", "--input", source, *COLUMNS, "--save-moments", name, *options)
    return name


def merge_moments(*names):
    return assert_job_succeeds("fit", "--moments", *names, "-k", 1, "--model", "model", "--overwrite")


def assert_overlap_rejected(*names):
    assert "count twice" in assert_job_fails("fit", "--moments", *names, "-k", 1, "--model", "rejected")


@pytest.mark.parametrize("is_discrete", [False, True])
def test_overlapping_moments_are_rejected_and_disjoint_ones_merge(work, is_discrete):
    for day in (1, 2):
        write_parquet(f"t/day={day}/part.parquet", generate_columns(100, day, is_discrete))
        save_moments(f"day{day}", "t", "--where", f"day = {day}")
    assert merge_moments("day*")["rows"] == 200
    assert FairPCAModel.load(str(work / "model")).summary.source == {"moments": [f"{work}/day1", f"{work}/day2"]}
    assert_overlap_rejected("day*", save_moments("whole", "t"))
    write_parquet("t/day=1/late.parquet", generate_columns(4, 3, is_discrete))
    assert_overlap_rejected("day1", save_moments("late", "t/day=1"))
    for name, condition in {"low": "id < 50", "high": "id >= 50", "wider": "id < 55"}.items():
        save_moments(name, "t/day=2/part.parquet", "--where", condition)
    assert merge_moments("low", "high", "late")["rows"] == 204
    assert_overlap_rejected("wider", "high")


def test_moments_of_reused_path_merge_and_those_of_copy_do_not():
    for day in (1, 2):
        save_moments(f"day{day}", write_parquet("landing/part.parquet", generate_columns(100, day)))
    assert merge_moments("day1", "day2")["rows"] == 200
    shutil.copytree("landing", "copy")
    write_parquet("copy/late.parquet", generate_columns(4, 3))
    assert_overlap_rejected("day2", save_moments("copied", "copy"))


def test_moments_of_catalog_table_partitions(spark):
    days = [pd.DataFrame(generate_columns(100, day, is_discrete=True)).assign(day=day) for day in (1, 2)]
    spark.createDataFrame(days[0]).write.partitionBy("day").saveAsTable("accounting")
    try:
        save_moments("baseline", "table:accounting")
        spark.createDataFrame(days[1]).write.insertInto("accounting")
        assert merge_moments("baseline", save_moments("new", "table:accounting", "--where", "day = 2"))["rows"] == 200
        assert_overlap_rejected("new", save_moments("whole", "table:accounting"))
    finally:
        spark.sql("DROP TABLE accounting")


def test_summary_names_its_source():
    summary = run_fit(
        write_parquet("t.parquet", generate_columns(100)), *COLUMNS, "--where", "g != 'ftp://user:secret@host'"
    )
    assert summary["source"] == {"input": "t.parquet", "where": "g != 'ftp://***@host'"}
