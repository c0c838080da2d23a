"""Time and peak memory at ten times the rows: python -m benchmarks.scale [--tables ...] [--readers ...]"""

import argparse
import os
import shutil
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import MODEL_PATH, OUTPUT_PATH, clear_output, measure_best_time, run_fit, run_job
from benchmarks.memory import PeakMemory, monitor_memory
from benchmarks.tables import STANDARD_TABLES, BenchmarkTable

READERS = ["arrow", "spark"]


def evict_page_cache(table: BenchmarkTable) -> None:
    """Only the smaller table would fit in the page cache, so both are read from disk."""
    clear_output()
    os.sync()
    for path in Path(table.ensure_path()).iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_table_job(job_name: str, reader: str, table: BenchmarkTable) -> None:
    if job_name == "fit":
        run_fit(table.ensure_path(), table.features, "--reader", reader)
    else:
        paths = ["--input", table.ensure_path(), "--model", MODEL_PATH, "--output", OUTPUT_PATH]
        run_job("transform", *paths, "--reader", reader)
        os.sync()  # Only the smaller output would fit in the page cache.


def measure_job(job_name: str, reader: str, table: BenchmarkTable, repeats: int) -> tuple[float, PeakMemory]:
    with monitor_memory() as peaks:
        return measure_best_time(
            partial(run_table_job, job_name, reader, table), repeats, partial(evict_page_cache, table)
        )[0], peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=STANDARD_TABLES, default=list(STANDARD_TABLES))
    parser.add_argument("--readers", nargs="+", choices=READERS, default=READERS)
    parser.add_argument("--repeats", type=int, default=1, help="for the larger table; the smaller has at least two")
    arguments = parser.parse_args()
    harness.start_spark(**{"spark.driver.memory": "2g"})
    for name in arguments.tables:
        small_table, large_table = STANDARD_TABLES[name], STANDARD_TABLES[name].scale_rows(10)
        for reader, job_name in product(arguments.readers, ("fit", "transform")):
            small_seconds, small_peaks = measure_job(job_name, reader, small_table, max(2, arguments.repeats))
            large_seconds, large_peaks = measure_job(job_name, reader, large_table, arguments.repeats)
            memory = (
                f"worker {small_peaks.worker:4} -> {large_peaks.worker:4} MiB   "
                f"JVM {small_peaks.jvm:4} -> {large_peaks.jvm:4} MiB"
            )
            times = f"{small_seconds:6.2f} s -> {large_seconds:6.2f} s ({large_seconds / small_seconds:4.1f}x)"
            print(f"{name:<12}{job_name:<10}{reader:<6}{times}   {memory}", flush=True)
        clear_output()
        shutil.rmtree(large_table.ensure_path())


if __name__ == "__main__":
    main()
