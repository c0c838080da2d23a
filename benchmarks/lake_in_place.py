"""`transform --in-place` on Delta and Iceberg: a first run versus MLlib's overwrite, and a rerun versus a fit."""

import shutil

from pyspark.ml.functions import vector_to_array
from pyspark.sql import SparkSession

from benchmarks import harness
from benchmarks.harness import MODEL_PATH, measure_best_time, print_comparison, run_job
from benchmarks.tables import BenchmarkTable

_SHORT_JOB_REPEATS = 3  # The first runs of a job of seconds include warming the JVM up.


def benchmark_in_place(spark: SparkSession, table: BenchmarkTable, table_format: str, repeats: int) -> None:
    """`spark` needs the connector of `table_format`, and for Iceberg a catalog named `ice`."""
    name, features = "in_place" if table_format == "delta" else "ice.db.in_place", table.features

    def drop_table() -> None:
        spark.sql(f"DROP TABLE IF EXISTS {name}")
        # The session catalog is in memory, and so does not know what a killed run left.
        shutil.rmtree(f"{spark.conf.get('spark.sql.warehouse.dir').removeprefix('file:')}/in_place", ignore_errors=True)

    def create_table() -> None:
        drop_table()
        spark.read.parquet(table.ensure_path()).writeTo(name).using(table_format).create()

    def overwrite_with_mllib_scores() -> None:
        scored = harness.transform_mllib(mllib_model, spark.table(name), features)
        if table_format == "iceberg":  # It has no Vector type.
            scored = scored.withColumn("scores", vector_to_array("scores"))
        scored.write.format(table_format).mode("overwrite").option("overwriteSchema", "true").saveAsTable(name)

    def transform_in_place() -> int:
        return run_job("transform", "--input", f"table:{name}", "--model", MODEL_PATH, "--in-place")["rows"]

    create_table()
    mllib_model = harness.fit_mllib(spark.table(name), features)
    fit_seconds, _ = measure_best_time(lambda: harness.run_fit(f"table:{name}", features), _SHORT_JOB_REPEATS)
    mllib_seconds, _ = measure_best_time(overwrite_with_mllib_scores, repeats, create_table)
    first_run_seconds, _ = measure_best_time(transform_in_place, repeats, create_table)
    print_comparison(table.name, f"in place on {table_format.title()}", mllib_seconds, first_run_seconds)

    rerun_seconds, written_count = measure_best_time(transform_in_place, _SHORT_JOB_REPEATS)
    assert written_count == 0
    times = f"fit   {fit_seconds:6.2f} s   ours {rerun_seconds:6.2f} s {rerun_seconds / fit_seconds:6.1f} fits"
    print(f"{table.name:<12}{f'rerun in place on {table_format.title()}':<40}{times}", flush=True)
    drop_table()
