import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fairpca_spark.workflows.progress import report_progress
from tests.job_helpers import (
    FAIR_TABLE,
    assert_fit_fails,
    assert_fit_optimal,
    assert_job_fails,
    assert_job_succeeds,
    run_fit,
    run_job,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("work")


def test_caller_session_is_unchanged_after_job(spark):
    def get_state():
        level = spark.sparkContext._jvm.org.apache.logging.log4j.LogManager.getRootLogger().getLevel().name()
        return sorted(spark.sql("SET").collect()), level

    spark.sparkContext.setLogLevel("FATAL")
    expected_state = get_state()
    Path("t.csv").write_text("a,b,g\n2,0,a\n-2,0,a\n0,1,b\n0,-1,b\n")
    assert_fit_optimal("t.csv", "--output", "out")
    assert_fit_fails("t.csv", "-k", 9)
    assert get_state() == expected_state


JOB_IN_A_SCRIPT = """
from pyspark.sql import SparkSession
from fairpca_spark.cli import main
spark = SparkSession.builder.config("spark.ui.enabled", "false").getOrCreate()
assert main(["fit", "--input", "none", "--features", "a", "--no-groups", "-k", "1", "--model", "model"]) == 2
spark.stop()
"""


def test_script_with_default_log_level_prints_no_info_after_job():
    result = subprocess.run([sys.executable, "-c", JOB_IN_A_SCRIPT], capture_output=True, text=True, check=True)
    assert " INFO " not in result.stderr


def test_sweep_accepts_moments_glob_and_list_of_k():
    for day in (1, 2, 30):
        table = write_parquet(f"{day}.parquet", FAIR_TABLE | {"a": np.multiply(FAIR_TABLE["a"], day)})
        assert_job_succeeds(
            "fit", "--input", table, "--features", "a", "b", "--group", "g", "--save-moments", f"my days/{day}"
        )
    result = run_job("sweep", "--moments", "my days/?", "-k", "1,2", "--summary", "s.json")
    assert all(text in result.stdout for text in ("8 rows", "k = 1 and 2", "Wrote the summary to s.json")), (
        result.stderr
    )
    assert "is an input" in assert_job_fails(
        "fit", "--moments", "my days/?", "-k", 1, "--model", "my days/2", "--overwrite"
    )
    assert "not exist" in assert_job_fails("sweep", "--moments", "none/*", "-k", 1)


def test_fit_prints_group_table_and_writes_full_summary():
    table = write_parquet("f.parquet", FAIR_TABLE | {"g": ["a\x1b[2J", "a\x1b[2J", "b", "b"]})
    result = run_job("fit", "--input", table, "--features", "a", "b", "--group", "g", "-k", 1, "--model", "model")
    rows = [line.split()[:4] for line in result.stdout.splitlines() if line.startswith(("a\\x1b", "b "))]
    assert [[float(cell) for cell in row[1:]] for row in sorted(rows)] == [[2, 0, 0.8], [2, 1, 0.8]]
    assert "gap" in result.stdout
    summary = assert_fit_optimal(table)
    expected_keys = {
        "model_id",
        "k",
        "width",
        "objective",
        "value",
        "bound",
        "rows",
        "skipped_rows",
        "reader",
        "seconds",
        "groups",
    }
    assert expected_keys <= set(summary)
    assert {"group", "rows", "loss", "pca_loss", "error", "best_error"} <= set(summary["groups"][0])


def test_audit_enforces_max_loss_and_sweep_matches_fit():
    rows = np.random.default_rng(0).normal(size=(400, 3)) * [3, 2, 1]
    columns = {"a": rows[:, 0], "b": rows[:, 1], "c": rows[:, 2], "g": np.arange(400) % 2}
    value = run_fit(write_parquet("t.parquet", columns), "--features", "*", "--group", "g", k=2)["value"]
    sweep_summary = assert_job_succeeds(
        "sweep", "--input", "t.parquet", "--features", "*", "--group", "g", "-k", "1:3", "--report", "r.html"
    )
    assert [
        result["value"] for result in sweep_summary["results"] if (result["k"], result["method"]) == (2, "fair")
    ] == [pytest.approx(value, abs=1e-8)]
    gate = ["audit", "--model", "model", "--max-loss", 1, "--report", "r.html", "--input"]
    assert assert_job_succeeds(*gate, "t.parquet")["value"] == pytest.approx(value)
    for change in ({"a": columns["c"], "c": columns["a"]}, {"g": np.arange(400) % 3}, {"g": np.zeros(400)}):
        assert run_job(*gate, write_parquet("new.parquet", columns | change)).exit_status == 3
    del columns["c"]
    missing_column_result = run_job(*gate, write_parquet("new.parquet", columns))
    assert (missing_column_result.exit_status, "no column 'c'" in missing_column_result.stderr) == (2, True)


def test_credentials_are_redacted_in_report_summary_and_error():
    summary = assert_fit_optimal(
        write_parquet("f.parquet", FAIR_TABLE), "--option", "fs.s3a.secret.key=hunter2", "--report", "r.html"
    )
    output_text = str(summary) + Path("r.html").read_text() + assert_fit_fails("nosuchscheme://me:hunter2@host/t")
    assert "hunter2" not in output_text


def test_group_sql_with_reflection_is_rejected():
    job = [
        "fit",
        "--input",
        write_parquet("f.parquet", FAIR_TABLE),
        "--features",
        "a",
        "-k",
        1,
        "--model",
        "model",
        "--group-sql",
    ]
    result = run_job(*job, "reflect('java.lang.String', 'valueOf', g)")
    assert (result.exit_status, "reflection" in result.stderr) == (2, True)


def test_progress_prints_lines_if_stderr_is_not_terminal(spark, capsys):
    with report_progress(spark, "Scanning"):
        spark.range(1).foreach(lambda _: time.sleep(2.5))
    lines = capsys.readouterr().err
    assert lines.startswith("Scanning: ")
    assert "\r" not in lines
