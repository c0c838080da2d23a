"""A Parquet directory after a failed job, and under concurrent readers and writers."""

import contextlib
import os
import resource
import subprocess
import sys
import time

import psutil
import pyarrow.parquet as pq
import pytest

from fairpca_spark.formats.parquet.rewrite.rewriter import ParquetRewriter
from fairpca_spark.spark.conf import override_sql_conf
from fairpca_spark.storage.filesystems import local
from fairpca_spark.storage.filesystems.filesystem import TaskFileSystem
from fairpca_spark.storage.filesystems.local import LocalTaskFileSystem
from fairpca_spark.storage.locks import LOCK_NAME
from tests.in_place_tables import (
    build_rows,
    raise_interrupt,
    read_table,
    run_after_staging,
    run_before_call,
    run_restore,
    write_days,
)
from tests.job_helpers import assert_job_fails, read_directory_bytes, run_job, write_parquet


def test_invalid_data_in_the_last_file_fails_before_the_first_commit(model, table):
    write_parquet(table / "day=9/part.parquet", {"id": [90], "a": [float("inf")], "b": [1.0]})
    original = read_directory_bytes(table)
    message = model.assert_transform_fails(table)
    assert "day=9/part.parquet" in message and "'a'" in message
    assert read_directory_bytes(table) == original
    model.transform(table, "--invalid", "skip")
    assert read_table(table / "day=9")["fair_pca"].to_pylist() == [None]
    assert model.transform(table, "--invalid", "skip")["files"] == 0


def test_running_tasks_of_a_failed_job_leave_no_staged_files(model, tmp_path):
    table = write_days(tmp_path / "table", range(100, 400))
    write_parquet(table / "day=100/bad.parquet", {"id": [0], "a": [float("nan")], "b": [1.0]})
    original = read_directory_bytes(table)
    model.assert_transform_fails(table)
    for _ in range(50):  # until the other task has finished its current file
        time.sleep(0.2)
        if not list(tmp_path.rglob("*.tmp")):
            break
    assert not list(tmp_path.rglob("*.tmp"))
    assert read_directory_bytes(table) == original


def test_rerun_reads_only_footers_on_the_executors(model, tmp_path, monkeypatch):
    table = write_days(tmp_path / "table", range(80))
    model.transform(table)
    for file in table.rglob("*.parquet"):
        content = file.read_bytes()
        footer_start = len(content) - 8 - pq.read_metadata(file).serialized_size
        file.write_bytes(bytes(footer_start) + content[footer_start:])
    opened_names, open_file = [], TaskFileSystem.open_file
    monkeypatch.setattr(
        TaskFileSystem, "open_file", lambda filesystem, name: opened_names.append(name) or open_file(filesystem, name)
    )
    assert model.transform(table)["finished_files"] == 80
    assert len(opened_names) == 1


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process, as only Linux can")
def test_write_to_a_full_disk_changes_nothing(spark, model, table):
    write_parquet(table / "day=9/part.parquet", build_rows(100, 200_000))
    original = read_directory_bytes(table)
    # Python ignores the signal, so that a write over this limit fails as one to a full disk does.
    workers = psutil.Process(spark.sparkContext._gateway.proc.pid).children(recursive=True)
    limits = [resource.prlimit(worker.pid, resource.RLIMIT_FSIZE) for worker in workers]
    for worker, (_, hard) in zip(workers, limits, strict=True):
        resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (len(original["day=9/part.parquet"]) + 5000, hard))
    try:
        result = run_job("transform", "--input", table, "--model", model.path, "--in-place")
    finally:
        for worker in psutil.Process(spark.sparkContext._gateway.proc.pid).children(recursive=True):
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, limits[0])
    assert (result.exit_status, "File too large" in result.stderr) == (1, True)
    assert read_directory_bytes(table) == original


def test_rerun_finishes_interrupted_commits_and_deletes_staged_files(spark, model, table):
    names = set(read_directory_bytes(table))
    with run_before_call(LocalTaskFileSystem, "commit_file", raise_interrupt, call=3):
        assert run_job("transform", "--input", table, "--model", model.path, "--in-place").exit_status == 130
    partly_scored = spark.read.parquet(str(table))
    assert ("fair_pca" in partly_scored.columns, partly_scored.count()) == (False, 30)
    (table / "day=8").mkdir()
    for leftover in (LOCK_NAME, "day=2/.fairpca-dead.tmp", "day=8/.fairpca-dead.tmp"):
        (table / leftover).write_text("left by a killed job")
    assert model.transform(table)["files"] == 1
    assert set(read_directory_bytes(table)) == names
    model.assert_scored(read_table(table), range(10, 40))


def test_held_lock_exits_4_and_is_released_when_its_holder_is_killed(model, table):
    script = (
        "import fcntl, sys; lock = open(sys.argv[1], 'w'); fcntl.flock(lock, fcntl.LOCK_EX); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, table / LOCK_NAME]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert "Another fairpca job" in model.assert_transform_fails(table, status=4)
        holder.kill()
    with run_after_staging(lambda: assert_job_fails("restore", "--input", table, status=4)):
        assert model.transform(table)["files"] == 3


def test_job_that_lost_its_lock_commits_nothing(model, table):
    original = read_directory_bytes(table)
    with run_after_staging((table / LOCK_NAME).unlink):
        assert "lost its lock" in model.assert_transform_fails(table, status=4)
    assert {name: data for name, data in read_directory_bytes(table).items() if name.endswith(".parquet")} == original


def test_concurrent_changes_are_preserved(model, table):
    def write_concurrently():
        write_parquet(table / "day=1/part.parquet", build_rows(50, 10))
        (table / "day=2/part.parquet").unlink()
        write_days(table, [4])

    with run_after_staging(write_concurrently):
        assert "day=1/part.parquet' and 1 more" in model.assert_transform_fails(table, status=4)
    assert sorted(read_directory_bytes(table)) == [f"day={day}/part.parquet" for day in (1, 3, 4)]
    assert model.transform(table)["files"] == 2
    model.assert_scored(read_table(table), range(30, 60))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux exchanges two files")
@pytest.mark.parametrize("change", ["replace", "delete"])
def test_change_after_the_last_version_check_is_preserved(model, tmp_path, change):
    table = write_days(tmp_path / "table", [1])
    file, newer = table / "day=1/part.parquet", write_parquet(tmp_path / "newer.parquet", build_rows(50, 3))
    expected = {"day=1/part.parquet": newer.read_bytes()} if change == "replace" else {}
    with run_before_call(
        local, "exchange_files", lambda: os.replace(newer, file) if change == "replace" else file.unlink()
    ):
        model.assert_transform_fails(table, status=4)
    assert read_directory_bytes(table) == expected


def test_file_deleted_before_staging_exits_4(model, table):
    with run_before_call(ParquetRewriter, "stage_files", (table / "day=2/part.parquet").unlink):
        assert "day=2" in model.assert_transform_fails(table, status=4)


def test_existing_frame_reads_every_row_once_during_and_after_commits(spark, model, tmp_path):
    table = write_days(tmp_path / "table", (0, 1), 300_000, row_group_size=10_000, compression="none")
    assert pq.read_metadata(table / "day=0/part.parquet").num_row_groups == 30
    results = []
    with override_sql_conf(spark, {"spark.sql.files.maxPartitionBytes": "1m"}):
        frame = spark.read.parquet(str(table))

        def run_query():
            results.append(tuple(frame.selectExpr("count(*)", "sum(id)").first()))

        with run_before_call(LocalTaskFileSystem, "commit_file", run_query, call=2):
            model.transform(table)
        run_query()
        run_restore(table)
        run_query()
    assert results == [(600_000, sum(range(600_000)))] * 3
