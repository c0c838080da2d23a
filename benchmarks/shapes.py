"""Other shapes and interfaces than the four standard tables: python -m benchmarks.shapes [CASE...]"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from pyspark.ml.feature import FeatureHasher
from pyspark.sql import SparkSession

from benchmarks import harness
from benchmarks.harness import (
    MODEL_PATH,
    OUTPUT_PATH,
    clear_output,
    measure_best_time,
    print_comparison,
    run_fit,
    run_job,
)
from benchmarks.mllib import benchmark_parquet, compare_frame_fits, compare_frame_transforms, compute_group_covariances
from benchmarks.tables import BENCHMARK_DIRECTORY, STANDARD_TABLES, BenchmarkTable, K

REPEATS = 2
SMALL_TABLE = BenchmarkTable("small", 10_000, 21)
MEDIUM_TABLE = BenchmarkTable("medium", 400_000, 48)
BARE_SPARK_SCRIPT = (
    "from pyspark.sql import SparkSession\n"
    "SparkSession.builder.config('spark.ui.enabled', 'false').getOrCreate().range(2).collect()"
)


def build_parquet_case(table: BenchmarkTable) -> Callable[[SparkSession], None]:
    return lambda spark: benchmark_parquet(spark, table, REPEATS)


def benchmark_small_files(spark: SparkSession) -> None:
    table = BenchmarkTable("5000-files", 1_000_000, 24, file_count=5000)
    benchmark_parquet(spark, table, REPEATS)
    seconds, _ = measure_best_time(
        lambda: run_job("transform", "--input", OUTPUT_PATH, "--model", MODEL_PATH, "--in-place"), REPEATS
    )
    print(f"{table.name:<12}in place again, with nothing to do: {seconds:.2f} s")


def benchmark_sparse_vectors(spark: SparkSession) -> None:
    path = str((BENCHMARK_DIRECTORY / "sparse").resolve())
    words = [f"cast(cast(pow(rand({seed}), 3) * 500 + id % 2 * 40 as int) as string) as w{seed}" for seed in range(20)]
    frame = spark.range(1_000_000, numPartitions=4).selectExpr(*words, "cast(id % 2 as string) as g")
    hasher = FeatureHasher(numFeatures=2048, inputCols=frame.columns[:-1], outputCol="v")
    hasher.transform(frame).select("v", "g").write.mode("ignore").parquet(path)
    frame, covariances = spark.read.parquet(path), compute_group_covariances(spark, path, ["v"])
    compare_frame_fits("sparse", "Vectors", frame, ["v"], covariances, REPEATS)
    compare_frame_transforms("sparse", "Vectors", frame, ["v"], REPEATS)


def build_format_case(name: str, **options: str) -> Callable[[SparkSession], None]:
    def benchmark_format(spark: SparkSession) -> None:
        path, features = str((BENCHMARK_DIRECTORY / f"medium-{name}").resolve()), MEDIUM_TABLE.features
        rows = spark.read.parquet(MEDIUM_TABLE.ensure_path())
        rows.write.format(name).options(**options).mode("ignore").save(path)
        # MLlib is given the schema of a CSV file, which saves it a pass.
        reader = (spark.read.schema(rows.schema) if name == "csv" else spark.read).format(name).options(**options)
        mllib_seconds, model = measure_best_time(lambda: harness.fit_mllib(reader.load(path), features), REPEATS)
        print_comparison(name, "fit", mllib_seconds, measure_best_time(lambda: run_fit(path, features), REPEATS)[0])
        scored = harness.transform_mllib(model, reader.load(path), features)
        mllib_seconds, _ = measure_best_time(lambda: scored.write.parquet(OUTPUT_PATH), REPEATS, clear_output)
        fairpca_seconds, _ = measure_best_time(
            lambda: run_job("transform", "--input", path, "--model", MODEL_PATH, "--output", OUTPUT_PATH),
            REPEATS,
            clear_output,
        )
        print_comparison(name, "transform and write", mllib_seconds, fairpca_seconds)

    return benchmark_format


def benchmark_audit_and_sweep(spark: SparkSession) -> None:
    faces = str(Path(os.environ["FAIRPCA_DATA"], "prepared/faces.parquet"))
    for name, path, features, group in [
        ("mid", STANDARD_TABLES["mid"].ensure_path(), "x*", "g"),
        ("faces", faces, "p*", "sex"),
    ]:
        columns = ["--input", path, "--features", features, "--group", group]
        jobs = {
            "fit -k 20": ["fit", *columns, "-k", 20, "--model", MODEL_PATH, "--overwrite"],
            "sweep -k 1:20": ["sweep", *columns, "-k", "1:20"],
            "audit": ["audit", "--input", path, "--model", MODEL_PATH],
        }
        seconds = {
            title: measure_best_time(lambda arguments=arguments: run_job(*arguments), 3)[0]
            for title, arguments in jobs.items()
        }
        print(
            f"{name:<12}"
            + "   ".join(
                f"{title} {duration:.2f} s ({duration / seconds['fit -k 20']:.1f}x)"
                for title, duration in seconds.items()
            )
        )


def benchmark_cold_start(spark: SparkSession) -> None:
    base_command = [sys.executable, "-m", "fairpca_spark", "fit"]
    fit_command = [
        *base_command,
        "--input",
        SMALL_TABLE.ensure_path(),
        "--features",
        "x*",
        "--group",
        "g",
        "-k",
        str(K),
        "--model",
        MODEL_PATH,
        "--overwrite",
    ]
    commands = {
        "fairpca fit": fit_command,
        "bare Spark start": [sys.executable, "-c", BARE_SPARK_SCRIPT],
        "--help": [*base_command, "--help"],
    }
    for title, command in commands.items():
        seconds, _ = measure_best_time(
            lambda command=command: subprocess.run(command, capture_output=True, check=True), 3
        )
        print(f"{'cold':<12}{title}: {seconds:.2f} s")


CASES = {
    "small": build_parquet_case(SMALL_TABLE),
    "groups": build_parquet_case(BenchmarkTable("50-groups", 1_000_000, 64, group_count=50)),
    "columns": build_parquet_case(BenchmarkTable("2000-cols", 20_000, 2000)),
    "one-file": build_parquet_case(BenchmarkTable("one-file", 3_000_000, 50, file_count=1)),
    "small-files": benchmark_small_files,
    "sparse": benchmark_sparse_vectors,
    "csv": build_format_case("csv", header="true"),
    "audit": benchmark_audit_and_sweep,
    "cold": benchmark_cold_start,
    "orc": build_format_case("orc"),
}

if __name__ == "__main__":
    session = harness.start_spark()
    harness.print_environment(session)
    for case in sys.argv[1:] or CASES:
        CASES[case](session)
