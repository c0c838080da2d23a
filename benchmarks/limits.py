"""Large fits, and errors beyond the limits, with capped worker memory: python -m benchmarks.limits"""

import time

from benchmarks import harness
from benchmarks.harness import run_fit
from benchmarks.memory import monitor_memory
from benchmarks.tables import STANDARD_TABLES, BenchmarkTable

# In ascending order of memory use, since a process seldom releases memory.
CASES = [
    ("an id as the group", STANDARD_TABLES["tall"], ["--group", "x0"]),
    ("70,000 features", BenchmarkTable("70000-features", 200, 70_000, "float32", file_count=1), []),
    ("1,000 groups, 100 features", BenchmarkTable("1000-groups", 200_000, 100, group_count=1000), []),
    ("100 groups, 4,096 features", BenchmarkTable("100-wide-groups", 20_000, 4096, "float32", group_count=100), []),
    ("3 groups, 8,192 features", BenchmarkTable("8192-features", 20_000, 8192, "float32", group_count=3), []),
]


def main() -> None:
    harness.start_spark(**{"spark.driver.memory": "1g", "spark.executor.pyspark.memory": "6g"})
    run_fit(STANDARD_TABLES["wide"].ensure_path(), ["v"])  # warms the session
    for title, table, arguments in CASES:
        for reader in ("arrow", "spark"):
            path, start_time = table.ensure_path(), time.perf_counter()
            with monitor_memory() as peaks:
                try:
                    outcome = f"gap {run_fit(path, table.features, '--reader', reader, *arguments)['gap']:.0e}"
                except RuntimeError as error:
                    outcome = str(error).strip().splitlines()[-1]
            memory = f"driver {peaks.driver:5,} MiB   worker {peaks.worker:5,} MiB"
            print(f"{title:<28}{reader:<7}{time.perf_counter() - start_time:6.1f} s   {memory}   {outcome}", flush=True)


if __name__ == "__main__":
    main()
