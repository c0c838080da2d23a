"""What each option adds to a job's time, on a small and a large table: python -m benchmarks.options"""

import shutil
from functools import partial

from pyspark.sql import SparkSession

from benchmarks import harness
from benchmarks.harness import MODEL_PATH, OUTPUT_PATH, SCRATCH_DIRECTORY, clear_output, measure_best_time, run_job
from benchmarks.tables import BENCHMARK_DIRECTORY, BenchmarkTable, K

REPEATS = 2
TABLES = [BenchmarkTable("options-small", 20_000, 30, group_count=3), BenchmarkTable("options", 600_000, 150)]
REFERENCE_PATH = SCRATCH_DIRECTORY / "reference"
TRANSFORM_OPTIONS = [
    ["--reconstruction-error-column", "error"],
    ["--output-dtype", "float32"],
    ["--keep-columns", "id"],
]


def ensure_tables(spark: SparkSession, table: BenchmarkTable) -> tuple[str, str]:
    """Return the path of `table` with an id, a weight and a category, and that of its group table."""
    path, groups_path = (str(BENCHMARK_DIRECTORY.resolve() / f"{table.name}-{name}") for name in ("rows", "groups"))
    rows = spark.read.parquet(table.ensure_path()).selectExpr("*", "monotonically_increasing_id() as id")
    rows.selectExpr("*", "1 + id % 3 as weight", "string(id % 20) as category").write.mode("ignore").parquet(path)
    spark.read.parquet(path).select("id", "g").write.mode("ignore").parquet(groups_path)
    return path, groups_path


def benchmark_options(spark: SparkSession, table: BenchmarkTable) -> None:
    path, groups_path = ensure_tables(spark, table)
    fit_options = [
        ["--weight-column", "weight"],
        ["--impute"],
        ["--categorical-features", "category"],
        ["--group-table", groups_path, "--join-key", "id"],
        ["--min-explained-variance", 0.5],
        ["--equalize-group-means"],
        ["--nested"],
        ["--whiten"],
        ["--reference-model", REFERENCE_PATH],
    ]
    common_arguments = ["--input", path, "--model", MODEL_PATH, "--overwrite"]
    fit_arguments = ["fit", *common_arguments, "--features", "x*", "--group", "g"]

    def time_job(arguments: list, options: list) -> float:
        k_arguments = ["-k", K] if arguments[0] == "fit" and "--min-explained-variance" not in options else []
        return measure_best_time(partial(run_job, *arguments, *k_arguments, *options), REPEATS, clear_output)[0]

    time_job(fit_arguments, [])
    shutil.copytree(MODEL_PATH, REFERENCE_PATH, dirs_exist_ok=True)
    transform_arguments = ["transform", *common_arguments, "--output", OUTPUT_PATH]
    for arguments, option_lists in ((fit_arguments, fit_options), (transform_arguments, TRANSFORM_OPTIONS)):
        seconds = {options[0]: time_job(arguments, options) for options in option_lists}
        default_seconds = time_job(arguments, [])  # last, when the JVM is warm
        print(f"{table.name:<15}{arguments[0]:<40}{default_seconds:6.2f} s")
        for name, option_seconds in seconds.items():
            print(f"{table.name:<15}{name:<40}{option_seconds / default_seconds:6.1f}x", flush=True)
    shutil.rmtree(REFERENCE_PATH)


if __name__ == "__main__":
    session = harness.start_spark()
    for benchmark_table in TABLES:
        benchmark_options(session, benchmark_table)
