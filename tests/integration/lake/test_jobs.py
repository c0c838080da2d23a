"""Fits, outputs, models and moments on S3, HDFS, Delta and Iceberg."""

import os
import subprocess
import sys

import pytest

from fairpca_spark import load_projection
from fairpca_spark.storage import directory_swap
from fairpca_spark.storage.paths.hadoop import HadoopPath
from tests.in_place_tables import build_frame, build_rows, raise_interrupt, run_before_call, write_days
from tests.integration.lake.remote_files import read_remote_files, upload_parquet
from tests.job_helpers import FAIR_TABLE, assert_job_fails, assert_job_succeeds, run_fit, run_job, write_parquet
from tests.tables.test_output_swaps import assert_partitions_keep_their_values, build_transform_args

pytestmark = pytest.mark.integration


def test_fit_from_files_and_from_stored_moments(spark, remote):
    for day, half in ((1, slice(0, None, 2)), (2, slice(1, None, 2))):
        upload_parquet(
            spark, f"{remote}/table/day={day}/part.parquet", {name: values[half] for name, values in FAIR_TABLE.items()}
        )
    scan = ("--input", f"{remote}/table", "--features", "a", "b", "--group", "g")
    fitted = assert_job_succeeds("fit", *scan, "-k", 1, "--model", f"{remote}/model")
    assert (fitted["reader"], fitted["value"]) == ("arrow", pytest.approx(0.8))
    for day in (1, 2):
        assert_job_succeeds("fit", *scan, "--where", f"day = {day}", "--save-moments", f"{remote}/moments/{day}")
    refit = ("fit", "--moments", f"{remote}/moments/1", f"{remote}/moments/2", "-k", 1, "--model", f"{remote}/model")
    assert "--overwrite" in assert_job_fails(*refit)
    assert assert_job_succeeds(*refit, "--overwrite")["value"] == pytest.approx(0.8)
    assert list(read_remote_files(spark, f"{remote}/model")) == ["metadata/generation=2"]
    assert assert_job_succeeds("audit", "--input", f"{remote}/table", "--model", f"{remote}/model")["rows"] == 4


def test_a_model_loads_with_no_jvm(spark, s3, hdfs, remote, tmp_path):
    source = write_parquet(tmp_path / "f.parquet", FAIR_TABLE)
    model_id = run_fit(source, "--features", "a", "b", "--group", "g", model=remote)["model_id"]
    uri = remote.replace(hdfs.uri, f"webhdfs://{hdfs.http_address}")
    code = "import sys, fairpca_spark as f; print(f.load_projection(sys.argv[1]).model_id, 'pyspark' in sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code, uri], env=os.environ | s3.environment, capture_output=True, text=True
    )
    assert loaded.stdout.split() == [model_id, "False"], loaded.stderr


@pytest.mark.parametrize("reader", ["arrow", "spark"])
def test_output_directory_is_written_and_replaced_whole_or_by_partition(spark, models, remote, reader):
    (first, second), source, output = models, f"{remote}/source", f"{remote}/out/scored"
    for day in (1, 2):
        upload_parquet(spark, f"{source}/day={day}/part.parquet", build_rows(day * 10, 10))
    with run_before_call(
        directory_swap,
        "swap_directories",
        lambda: assert_job_fails(*build_transform_args(first, source, output), status=4),
    ):
        assert assert_job_succeeds(*build_transform_args(first, source, output, "--reader", reader))["reader"] == reader
    written = read_remote_files(spark, f"{remote}/out")
    assert "already exists" in assert_job_fails(*build_transform_args(first, source, output))
    invalid_file = upload_parquet(spark, f"{source}/day=2/bad.parquet", {"id": [90], "a": [float("nan")], "b": [1.0]})
    assert_job_fails(*build_transform_args(second, source, output, "--overwrite", "--reader", reader))
    assert {
        name: data for name, data in read_remote_files(spark, f"{remote}/out").items() if name.startswith("scored/")
    } == written
    invalid_file.delete()

    assert_job_succeeds(*build_transform_args(second, source, output, "--overwrite", "--reader", reader))
    for day in (2, 3):
        upload_parquet(spark, f"{source}/day={day}/part.parquet", build_rows(day * 10, 5))
    assert_job_succeeds(
        *build_transform_args(second, source, output, "--overwrite", "--where", "day > 1", "--reader", reader)
    )
    second.assert_scored(spark.read.parquet(output), [*range(10, 25), *range(30, 35)])
    assert {name.split("/")[0] for name in read_remote_files(spark, f"{remote}/out")} == {"scored"}


def test_interrupted_s3_swap_is_completed_by_the_next_job(spark, models, s3_directory, tmp_path):
    (first, second), source, output = models, write_days(tmp_path / "source"), f"{s3_directory}/scored"
    assert_job_succeeds(*build_transform_args(first, source, output))

    def move_one_file_and_interrupt():
        (staged,) = (name for name in read_remote_files(spark, s3_directory) if ".tmp/sealed/day=1/" in name)
        moved = HadoopPath(spark, f"{output}/day=1/part.parquet")
        moved.parent.create_directory()
        HadoopPath(spark, f"{s3_directory}/{staged}").rename(moved)
        raise_interrupt()

    with run_before_call(directory_swap, "merge_directories", move_one_file_and_interrupt):
        assert run_job(*build_transform_args(second, source, output, "--overwrite")).exit_status == 130
    assert "already exists" in assert_job_fails(*build_transform_args(second, source, output))
    second.assert_scored(spark.read.parquet(output), range(10, 40))
    assert sorted(read_remote_files(spark, s3_directory)) == [f"scored/day={day}/part.parquet" for day in (1, 2, 3)]


@pytest.mark.parametrize("table_type", ["delta path", "delta table", "iceberg table"])
def test_transactional_table_as_output_and_as_input(spark, models, table_type, name, tmp_path):
    (first, second), format, source = models, table_type.split()[0], write_days(tmp_path / "source", (1, 2))
    table = {"delta path": f"delta.`{tmp_path}/scored`", "delta table": name, "iceberg table": f"ice.db.{name}"}[
        table_type
    ]
    output = tmp_path / "scored" if table_type == "delta path" else f"table:{table}"
    spark.sql("CREATE NAMESPACE IF NOT EXISTS ice.db")
    assert_job_succeeds(*build_transform_args(first, source, output, "--output-format", format))
    assert "already exists" in assert_job_fails(*build_transform_args(first, source, output))
    assert first.id in assert_job_fails(
        *build_transform_args(second, source, output, "--overwrite", "--where", "day = 2")
    )
    invalid_file = write_parquet(source / "day=2/bad.parquet", {"id": [90], "a": [float("nan")], "b": [1.0]})
    assert_job_fails(*build_transform_args(second, source, output, "--overwrite"))
    first.assert_scored(spark.table(table), range(10, 30))
    invalid_file.unlink()

    assert_job_succeeds(*build_transform_args(second, source, output, "--overwrite"))
    assert second.id in assert_job_fails(
        *build_transform_args(first, source, output, "--overwrite", "--where", "day = 2")
    )
    write_days(source, [3])
    assert_job_succeeds(*build_transform_args(second, source, output, "--overwrite", "--where", "day >= 2"))
    second.assert_scored(spark.table(table), range(10, 40))

    spark.sql(f"DELETE FROM {table} WHERE id = 10")
    run_fit(output, "--features", "*", "--exclude", "id", "--group", "day", model=tmp_path / "model")
    assert [feature.name for feature in load_projection(tmp_path / "model").features] == ["a", "b"]
    assert_job_succeeds(*build_transform_args(first, output, tmp_path / "copy", "--output-column", "again"))
    first.assert_scored(spark.read.parquet(str(tmp_path / "copy")), range(11, 40), "again")
    assert len(list((tmp_path / "copy").glob("day=*"))) == 3
    assert "is an input" in assert_job_fails(
        *build_transform_args(first, output, output, "--overwrite", "--output-column", "again")
    )


@pytest.mark.parametrize("table_type", ["delta path", "delta table", "iceberg table"])
def test_table_types_never_truncate_new_partition_values(spark, model, table_type, name, tmp_path):
    table = {"delta path": f"delta.`{tmp_path}/scored`", "delta table": name, "iceberg table": f"ice.{name}"}[
        table_type
    ]
    output = tmp_path / "scored" if table_type == "delta path" else f"table:{table}"
    options = ("--output-format", table_type.split()[0])
    assert_partitions_keep_their_values(spark, model, tmp_path / "source", output, table, *options)


def test_iceberg_output_with_evolved_partitioning_gets_no_duplicate_rows(spark, model, name, tmp_path):
    table, source = f"ice.{name}", write_days(tmp_path / "source")
    assert_job_succeeds(*build_transform_args(model, source, f"table:{table}", "--output-format", "iceberg"))
    spark.sql(f"ALTER TABLE {table} ADD PARTITION FIELD bucket(2, id)")
    for where in ("day > 1", "day = 2"):
        assert_job_succeeds(*build_transform_args(model, source, f"table:{table}", "--overwrite", "--where", where))
        model.assert_scored(spark.table(table), range(10, 40))


def test_column_name_that_delta_forbids_is_rejected(spark, model, tmp_path):
    source = write_parquet(tmp_path / "t.parquet", build_rows(0, 2) | {"First Name": ["x", "y"]})
    assert "column" in assert_job_fails(
        *build_transform_args(model, source, tmp_path / "out", "--output-format", "delta")
    )


def test_iceberg_table_is_read_by_path(spark, name, tmp_path):
    build_frame(spark, 0, 80, "id % 2").writeTo(f"ice.db.{name}").partitionedBy("day").create()
    spark.sql(f"DELETE FROM ice.db.{name} WHERE id < 6")
    directory = f"{spark.conf.get('spark.sql.catalog.ice.warehouse')}/db/{name}"
    assert run_fit(directory, "--features", "a", "b", "--group", "day", model=tmp_path / "model")["rows"] == 74
    assert_job_succeeds("transform", "--input", directory, "--model", tmp_path / "model", "--output", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("day=*"))) == 2
    assert "whose log" in assert_job_fails("audit", "--input", f"{directory}/data", "--model", tmp_path / "model")


def test_csv_is_written_to_remote_parquet_by_pyarrow(spark, remote, tmp_path):
    (tmp_path / "table.csv").write_text("a,b,g\n2,0,a\n-2,0,a\n0,1,b\n0,-1,b\n")
    arguments = ["--features", "a", "b", "--group", "g", "--output", f"{remote}/output"]
    run_fit(tmp_path / "table.csv", *arguments, model=tmp_path / "model")
    assert any(b"parquet-cpp-arrow" in content for content in read_remote_files(spark, f"{remote}/output").values())
    scores = [abs(row.fair_pca[0]) for row in spark.read.parquet(f"{remote}/output").collect()]
    assert scores == pytest.approx([2 * 0.8**0.5] * 2 + [0.2**0.5] * 2)


def test_model_that_only_spark_can_open_is_shown(hdfs_directory, tmp_path):
    table = write_parquet(tmp_path / "table.parquet", FAIR_TABLE)
    summary = run_fit(table, "--features", "a", "b", "--group", "g", model=f"{hdfs_directory}/model")
    assert assert_job_succeeds("show", "--model", f"{hdfs_directory}/model")["model_id"] == summary["model_id"]
