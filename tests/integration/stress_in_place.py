"""Kill in-place jobs at seeded random points, while a reader and an appender use the table.

    python -m tests.integration.stress_in_place [--kills 30] [--seed 0]

The jobs run in a cycle: transform, replace the model, restore. SIGKILL goes to the job's driver and its Python
workers, the only processes that write the files. The JVM, shared with the reader, is kept because it starts slowly.
"""

import argparse
import contextlib
import os
import random
import select
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import psutil
from pyspark import SparkContext
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from tests.in_place_tables import build_rows, fit_two_models, read_table, run_restore
from tests.job_helpers import read_directory_bytes, run_job, write_parquet

FILE_COUNT = 40
ROWS_PER_FILE = 1000
TIMEOUT_SECONDS = 120
JOB_GROUP = "in place"


class StressTable:
    def __init__(self, directory):
        self.directory = directory
        self.originals = {}
        for _ in range(FILE_COUNT):
            self.append_file()

    def append_file(self):
        number = len(self.originals)
        file = self.directory / f"day={number % 5}" / f"part-{number:04}.parquet"
        temporary_file = write_parquet(
            file.with_name(".appending"),
            build_rows(number * ROWS_PER_FILE, ROWS_PER_FILE),
            row_group_size=ROWS_PER_FILE // 8,
        )
        content = temporary_file.read_bytes()
        temporary_file.rename(file)
        self.originals[file] = content

    def list_staged_files(self):
        return list(self.directory.parent.glob(f".{self.directory.name}.fairpca-in-place/*.tmp"))

    def list_inodes(self):
        return [os.stat(file).st_ino for file in list(self.originals)[:FILE_COUNT]]

    def assert_original_bytes_kept(self):
        for file, content in list(self.originals.items()):
            assert file.read_bytes().startswith(content), f"{file} has lost its old bytes"


def run_append_loop(table, stop_event):
    while not stop_event.wait(4):
        table.append_file()


def run_read_loop(spark, table, models, stop_event, counts):
    """Each frame is read twice, so that the second read uses lengths and byte ranges that may be stale."""
    # The features repeat after 77 ids.
    expected_scores = [model.compute_scores(np.arange(77))[:, 0] for model in models]
    score_conditions = [
        f"abs(fair_pca[0] - array({', '.join(f'{x:.17e}' for x in scores)})[cast(id % 77 as int)]) < 1e-9"
        for scores in expected_scores
    ]
    is_valid_row = f"a = id % 7 AND b = id % 11 AND (fair_pca IS NULL OR {' OR '.join(score_conditions)})"
    while not stop_event.is_set():
        min_file_count = len(table.originals)
        frame = spark.read.schema("id long, a double, b double, fair_pca array<double>").parquet(str(table.directory))
        file_count = len(frame.inputFiles())
        for _ in range(2):
            try:
                row_counts = frame.selectExpr("count(*)", f"count_if({is_valid_row})", "count(DISTINCT id)").first()
            except Exception as error:  # A restored file is shorter than the frame expects.
                assert "FAILED_READ_FILE" in str(error) or "SparkException" in str(error), error
                counts["reported read errors"] += 1
            else:
                assert file_count >= min_file_count and tuple(row_counts) == (file_count * ROWS_PER_FILE,) * 3, (
                    f"read {row_counts} from {file_count} files"
                )
                counts["correct reads"] += 1
            stop_event.wait(1)


def run_job_loop(directory, first_id, step):
    """Run jobs in the child process until it is killed. Print each step number and wait for a line on stdin."""
    gateway = launch_gateway()
    java_context = gateway.jvm.JavaSparkContext(gateway.jvm.org.apache.spark.SparkContext.getOrCreate())
    context = SparkContext(gateway=gateway, jsc=java_context, master="local[2]", appName="stress")
    SparkSession(context)
    context.setJobGroup(JOB_GROUP, "")
    transform = ["transform", "--input", directory / "table", "--in-place", "--model"]
    jobs = [
        [*transform, directory / "first/model"],
        [*transform, directory / "second/model", "--replace-model", first_id],
        ["restore", "--input", directory / "table"],
    ]
    for number in count(step):
        print(number, flush=True)
        sys.stdin.readline()
        result = run_job(*jobs[number % len(jobs)])
        assert result.exit_status == 0, result.stderr


def wait_for_kill_point(table, inodes, rng, job):
    """Staging and swapping are short, so most kill points depend on the job's progress and not on time."""
    phase, file_index = rng.choice(["any", "staging", "swapping"]), rng.randrange(FILE_COUNT)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    if phase == "any":
        time.sleep(rng.uniform(0, 2))
        return
    stale_files, file = set(table.list_staged_files()), list(table.originals)[file_index]
    while job.poll() is None and not _has_pending_output(job):
        if (
            len(set(table.list_staged_files()) - stale_files) > file_index
            if phase == "staging"
            else os.stat(file).st_ino != inodes[file_index]
        ):
            return
        assert time.monotonic() < deadline, "the job hangs"
        time.sleep(0.005 if phase == "staging" else 0.0002)


def _has_pending_output(job):
    return bool(select.select([job.stdout], [], [], 0)[0])


def kill_driver_and_workers(job, spark):
    assert job.poll() is None, "the job exited before it was killed"
    job.kill()
    for daemon in psutil.Process(spark.sparkContext._gateway.proc.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            for worker in daemon.children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
    spark.sparkContext.cancelJobGroup(JOB_GROUP)


def read_next_step(job):
    line = job.stdout.readline()
    assert line, "the job exited before it was killed"
    return int(line)


def run_and_kill_job(spark, directory, table, first_id, step, rng, counts):
    """Return the step to run again."""
    client = spark.sparkContext._gateway.gateway_parameters
    environment = os.environ | {
        "PYSPARK_GATEWAY_PORT": str(client.port),
        "PYSPARK_GATEWAY_SECRET": client.auth_token,
        "TMPDIR": str(directory),
    }
    command = [sys.executable, "-m", __spec__.name, "--work", str(directory), first_id, str(step)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=environment) as job:
        try:
            step = read_next_step(job)
            if rng.random() < 0.5:  # The rerun finishes, and the kill is for the job after it.
                stale_files = table.list_staged_files()
                job.stdin.write(b"\n")
                step = read_next_step(job)
                assert not any(file.exists() for file in stale_files), "a rerun left a killed run's files"
                counts["finished reruns"] += 1
            inodes = table.list_inodes()
            job.stdin.write(b"\n")
            wait_for_kill_point(table, inodes, rng, job)
            kill_driver_and_workers(job, spark)
        finally:
            job.kill()
    swapped_count = sum(old != new for old, new in zip(inodes, table.list_inodes(), strict=True))
    counts["kills"] += 1
    counts["kills that left staged files"] += bool(table.list_staged_files())
    counts["kills between swaps"] += 0 < swapped_count < FILE_COUNT
    table.assert_original_bytes_kept()
    return step


def run_stress_test(directory, kill_count, seed):
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m",
        "spark.python.worker.reuse": "false",  # The next job must not get a killed worker.
        "spark.python.daemon.module": "tests.integration.preloaded_daemon",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.files.maxPartitionBytes": "16k",
        "spark.sql.files.openCostInBytes": "0",
        "spark.sql.files.maxPartitionNum": "4",
        "spark.log.level": "OFF",
    }
    spark = SparkSession.builder.master("local[3]").config(map=settings).getOrCreate()
    table, models = StressTable(directory / "table"), fit_two_models(directory)
    stop_event, counts = threading.Event(), Counter()
    rng, step = random.Random(seed), 0
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(run_append_loop, table, stop_event),
            pool.submit(run_read_loop, spark, table, models, stop_event, counts),
        ]
        try:
            while counts["kills"] < kill_count and not any(future.done() for future in futures):
                step = run_and_kill_job(spark, directory, table, models[0].id, step, rng, counts)
        finally:
            stop_event.set()
    for future in futures:
        future.result()
    time.sleep(2)  # for tasks that were cancelled
    if step % 3 == 2:
        run_restore(table.directory)
    model = models[step % 3 == 1]
    model.transform(table.directory, *(["--replace-model", models[0].id] if step % 3 == 1 else []))
    model.assert_scored(read_table(table.directory), range(len(table.originals) * ROWS_PER_FILE))
    run_restore(table.directory)
    assert read_directory_bytes(table.directory) == {
        str(file.relative_to(table.directory)): old for file, old in table.originals.items()
    }
    assert counts["correct reads"]
    spark.stop()
    print(
        *(f"{number} {label}" for label, number in counts.items()),
        f"{len(table.originals) - FILE_COUNT} files appended",
        sep="\n",
    )
    print("Every row occurs once, and restore recovered every file byte for byte.")


if __name__ == "__main__":
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "PYTHONWARNINGS": "ignore"}
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        run_job_loop(Path(arguments.work[0]), arguments.work[1], int(arguments.work[2]))
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_stress_test(Path(temporary_directory), arguments.kills, arguments.seed)
