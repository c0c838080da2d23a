"""Fair PCA versus MLlib's PCA in one warm session: python -m benchmarks.mllib [--tables ...] [--parts ...]"""

import argparse
import shutil

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from benchmarks import harness
from benchmarks.harness import MODEL_PATH, OUTPUT_PATH, clear_output, measure_best_time, print_comparison, run_job
from benchmarks.tables import STANDARD_TABLES, BenchmarkTable, K
from fairpca_spark import FairPCA, load_projection
from fairpca_spark.core.analysis.problem import Problem
from fairpca_spark.core.decoding.decoder import Decoder
from fairpca_spark.core.options import FitOptions
from fairpca_spark.io.resolve import open_source


def compute_group_covariances(
    spark: SparkSession, source: str, features: list[str], where: str | None = None
) -> list[np.ndarray]:
    harness.run_fit(source, features)
    projection = load_projection(MODEL_PATH)
    decoder = Decoder(projection.features, projection.grouping)
    return Problem.from_moments(
        open_source(spark, source, where=where).scan_moments(decoder, "auto", False), FitOptions()
    ).matrices


def format_losses(covariances: list[np.ndarray], mllib_basis: np.ndarray, fair_basis: np.ndarray) -> str:
    mllib_loss, fair_loss = (harness.compute_worst_loss(covariances, basis) for basis in (mllib_basis, fair_basis))
    return f"worst loss {mllib_loss:.4f} -> {fair_loss:.4f}"


def benchmark_parquet(spark: SparkSession, table: BenchmarkTable, repeats: int) -> None:
    path, features = table.ensure_path(), table.features
    mllib_seconds, model = measure_best_time(lambda: harness.fit_mllib(spark.read.parquet(path), features), repeats)
    fairpca_seconds, _ = measure_best_time(lambda: harness.run_fit(path, features), repeats)
    note = format_losses(
        compute_group_covariances(spark, path, features), model.pc.toArray(), load_projection(MODEL_PATH).basis
    )
    print_comparison(table.name, "fit on Parquet", mllib_seconds, fairpca_seconds, note)

    def write_mllib_scores() -> None:
        harness.transform_mllib(model, spark.read.parquet(path), features).write.parquet(OUTPUT_PATH)

    def copy_input_to_output() -> None:
        clear_output()
        shutil.copytree(path, OUTPUT_PATH)

    mllib_seconds, _ = measure_best_time(write_mllib_scores, repeats, clear_output)
    fairpca_seconds, _ = measure_best_time(
        lambda: run_job("transform", "--input", path, "--model", MODEL_PATH, "--output", OUTPUT_PATH),
        repeats,
        clear_output,
    )
    print_comparison(table.name, "transform and write", mllib_seconds, fairpca_seconds)
    fairpca_seconds, _ = measure_best_time(
        lambda: run_job("transform", "--input", OUTPUT_PATH, "--model", MODEL_PATH, "--in-place"),
        repeats,
        copy_input_to_output,
    )
    print_comparison(table.name, "transform in place", mllib_seconds, fairpca_seconds)


def build_input_frames(spark: SparkSession, table: BenchmarkTable) -> dict[str, tuple[DataFrame, list[str]]]:
    """Return DataFrames that only Spark can read, since a sample is an operator of its own. This one has every row."""
    frame = spark.read.parquet(table.ensure_path()).sample(1.0)
    vectors = harness.add_vector_column(frame, table.features).select(F.col("vector").alias("v"), "g")
    return {"arrays" if table.array_type else "columns": (frame, table.features), "Vectors": (vectors, ["v"])}


def benchmark_frame_fits(spark: SparkSession, table: BenchmarkTable, repeats: int) -> None:
    covariances = compute_group_covariances(spark, table.ensure_path(), table.features)
    for input_type, (frame, features) in build_input_frames(spark, table).items():
        compare_frame_fits(table.name, input_type, frame, features, covariances, repeats)


def benchmark_frame_transforms(spark: SparkSession, table: BenchmarkTable, repeats: int) -> None:
    for input_type, (frame, features) in build_input_frames(spark, table).items():
        compare_frame_transforms(table.name, input_type, frame, features, repeats)


def compare_frame_fits(
    name: str, input_type: str, frame: DataFrame, features: list[str], covariances: list[np.ndarray], repeats: int
) -> None:
    mllib_seconds, mllib_model = measure_best_time(lambda: harness.fit_mllib(frame, features), repeats)
    fairpca_seconds, fair_model = measure_best_time(
        lambda: FairPCA(k=K, inputCols=features, groupCol="g").fit(frame), repeats
    )
    losses = format_losses(covariances, mllib_model.pc.toArray(), fair_model.pc.toArray())
    note = f"{losses}, by {fair_model.summary['reader']}"
    print_comparison(name, f"FairPCA.fit, {input_type}", mllib_seconds, fairpca_seconds, note)


def compare_frame_transforms(name: str, input_type: str, frame: DataFrame, features: list[str], repeats: int) -> None:
    def evaluate_frame(scored: DataFrame) -> None:
        scored.write.format("noop").mode("overwrite").save()

    # The time of a transform does not depend on the model's numbers, so both are fitted to a few rows.
    sample = frame.limit(200).localCheckpoint()
    mllib_model = harness.fit_mllib(sample, features)
    fair_model = FairPCA(k=K, inputCols=features, noGroups=True).fit(sample)
    mllib_seconds, _ = measure_best_time(
        lambda: evaluate_frame(harness.transform_mllib(mllib_model, frame, features)), repeats
    )
    fairpca_seconds, _ = measure_best_time(lambda: evaluate_frame(fair_model.transform(frame)), repeats)
    print_comparison(name, f"model.transform, {input_type}", mllib_seconds, fairpca_seconds)


PARTS = {"parquet": benchmark_parquet, "frame-fit": benchmark_frame_fits, "frame-transform": benchmark_frame_transforms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=STANDARD_TABLES, default=list(STANDARD_TABLES))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=2, help="each time is the best of this many runs")
    parser.add_argument("--scale", type=float, default=1, help="a factor on every table's rows")
    arguments = parser.parse_args()
    tables = [STANDARD_TABLES[name].scale_rows(arguments.scale) for name in arguments.tables]
    for table in tables:
        table.ensure_path()
    spark = harness.start_spark()
    harness.print_environment(spark)
    for part in arguments.parts:
        for table in tables:
            PARTS[part](spark, table, arguments.repeats)


if __name__ == "__main__":
    main()
