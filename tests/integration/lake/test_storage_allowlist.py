"""Storage that only Spark may open: encryption zones, other filesystem classes and unknown options."""

import pytest

from fairpca_spark.storage.paths.hadoop import HadoopPath
from tests.in_place_tables import build_rows, write_days
from tests.integration.lake.remote_files import read_remote_files, upload_parquet
from tests.job_helpers import assert_job_fails, assert_job_succeeds, write_parquet
from tests.tables.test_output_swaps import build_transform_args

pytestmark = pytest.mark.integration

OVERLOAD_CLASS = "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme"


def create_encryption_zone(spark, hdfs, uri):
    zone = HadoopPath(spark, uri)
    zone.create_directory()
    zone.filesystem.createEncryptionZone(zone.java_path, hdfs.encryption_key)
    return zone


def assert_only_spark_reads(spark, model, table, row_count, output, expected_cause):
    original = read_remote_files(spark, table)
    assert expected_cause in model.assert_transform_fails(table)
    assert read_remote_files(spark, table) == original
    assert (
        assert_job_succeeds("transform", "--input", table, "--model", model.path, "--output", output)["reader"]
        == "spark"
    )
    model.assert_scored(spark.read.parquet(str(output)), range(row_count))


def assert_only_spark_writes(spark, model, source_directory, output):
    source = write_parquet(source_directory / "source.parquet", build_rows(0, 10))
    assert (
        assert_job_succeeds("transform", "--input", source, "--model", model.path, "--output", output)["reader"]
        == "spark"
    )
    model.assert_scored(spark.read.parquet(output), range(10))


@pytest.mark.parametrize("zone_path", ["", "/table/day=9"], ids=["above", "below"])
def test_file_in_an_encryption_zone_is_read_only_by_spark(spark, model, hdfs, hdfs_directory, tmp_path, zone_path):
    create_encryption_zone(spark, hdfs, hdfs_directory + zone_path)
    days = range(10) if zone_path else [0]  # With ten files, the executors read the footers.
    for day in days:
        upload_parquet(spark, f"{hdfs_directory}/table/day={day}/part.parquet", build_rows(day * 2, 2))
    assert_only_spark_reads(
        spark, model, f"{hdfs_directory}/table", 2 * len(days), tmp_path / "output", "encryption zone"
    )


def test_output_in_an_encryption_zone_is_written_by_spark(spark, model, hdfs, hdfs_directory, tmp_path):
    output = create_encryption_zone(spark, hdfs, hdfs_directory) / "new" / "output"
    assert_only_spark_writes(spark, model, tmp_path, output.uri)
    assert {
        output.filesystem.getFileStatus((output / name).java_path).isEncrypted() for name in output.list_files()
    } == {True}


@pytest.mark.parametrize("zone_path", ["/output", "/output/day=1", "/output/day=2"])
def test_output_with_its_own_encryption_zone_is_not_replaced(spark, model, hdfs, hdfs_directory, tmp_path, zone_path):
    create_encryption_zone(spark, hdfs, hdfs_directory + zone_path)
    output = upload_parquet(spark, f"{hdfs_directory}/output/day=1/part.parquet", build_rows(0, 2)).parent.parent
    job = build_transform_args(model, write_days(tmp_path / "source"), output.uri, "--overwrite")
    assert f"{zone_path}'" in assert_job_fails(*job).partition("encryption zone")[2]
    assert list(read_remote_files(spark, hdfs_directory)) == ["output/day=1/part.parquet"]


@pytest.mark.parametrize("option", ["fs.s3.enableServerSideEncryption", "fs.s3.cse.enabled"])
def test_emrfs_encryption_option_leaves_s3_to_spark(spark, model, create_bucket, set_hadoop_options, tmp_path, option):
    set_hadoop_options({"fs.s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem", option: "true"})
    root = f"s3://{create_bucket()}"
    upload_parquet(spark, f"{root}/table/part.parquet", build_rows(0, 10))
    assert_only_spark_reads(spark, model, f"{root}/table", 10, tmp_path / "output", option)
    assert_only_spark_writes(spark, model, tmp_path, f"{root}/output")


@pytest.mark.parametrize("scheme", ["s3", "hdfs", "file"])
def test_other_filesystem_class_is_left_to_spark(
    spark, model, hdfs_directory, create_bucket, set_hadoop_options, tmp_path, scheme
):
    root = f"s3://{create_bucket()}" if scheme == "s3" else hdfs_directory if scheme == "hdfs" else f"file:{tmp_path}"
    set_hadoop_options(
        {
            f"fs.{scheme}.impl": OVERLOAD_CLASS,
            f"fs.{scheme}.impl.disable.cache": str(scheme != "s3").lower(),
            "fs.viewfs.overload.scheme.target.s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem",
        }
    )
    upload_parquet(spark, f"{root}/table/part.parquet", build_rows(0, 10))
    assert_only_spark_reads(spark, model, f"{root}/table", 10, tmp_path / "scored", OVERLOAD_CLASS)
    assert_only_spark_writes(spark, model, tmp_path, f"{root}/output")
