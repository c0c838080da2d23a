"""`--output` and `--overwrite` on Hive, Delta and Iceberg tables, on HDFS and on S3."""

import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from fairpca_spark.formats.delta_iceberg.sink import TransactionalSink
from fairpca_spark.spark.conf import override_sql_conf
from fairpca_spark.spark.internals import CatalogEntry
from fairpca_spark.storage import directory_swap
from fairpca_spark.storage.locks import lock_if_reachable
from fairpca_spark.storage.paths.hadoop import HadoopPath
from fairpca_spark.tables.catalog.table import CatalogTable
from tests.in_place_tables import build_frame, build_rows, raise_interrupt, read_table, run_before_call, write_days
from tests.integration.lake.remote_files import read_remote_files, upload_parquet
from tests.integration.tcp_forwarder import forward_tcp
from tests.job_helpers import (
    assert_job_fails,
    assert_job_succeeds,
    read_directory_bytes,
    run_fit,
    run_job,
    write_parquet,
)
from tests.tables.test_output_safety import assert_second_model_is_rejected, get_counts, write_invalid_rows
from tests.tables.test_output_swaps import build_transform_args

pytestmark = pytest.mark.integration

COLUMNS = "id bigint, a double COMMENT 'age', b double, day int, fair_pca array<double>"


@dataclass
class Output:
    argument: str
    sql_name: str
    options: tuple


@pytest.fixture
def source(tmp_path):
    return write_days(tmp_path / "source", (1, 2))


@pytest.fixture(params=["parquet", "delta path", "delta", "iceberg"])
def output(request, name, tmp_path):
    options = ("--output-format", request.param.split()[0])
    if request.param == "delta path":
        return Output(tmp_path / "out", f"delta.`{tmp_path}/out`", options)
    sql_name = f"ice.{name}" if request.param == "iceberg" else name
    return Output(f"table:{sql_name}", sql_name, options)


def load_table(spark, sql_name):
    CatalogTable.from_name(spark, sql_name).refresh()
    return spark.table(sql_name)


def describe_table(spark, sql_name):
    return str(spark.sql(f"DESCRIBE EXTENDED {sql_name}").collect())


def test_table_output_counts_rows_and_rejects_invalid_overwrites(spark, models, source, output):
    model = models[0]
    assert_second_model_is_rejected(
        models, source, output.argument, lambda: load_table(spark, output.sql_name), *output.options
    )
    job = build_transform_args(model, source, output.argument, "--overwrite", "--invalid", "skip")
    write_invalid_rows(source / "day=2/invalid.parquet", 3)
    assert get_counts(assert_job_succeeds(*job, "--where", "day = 2")) == (10, 3)
    assert "differ in column 'a'" in assert_job_fails(*job, "--where", "day = 2", "--drop-features")
    shutil.rmtree(source / "day=1")
    assert "'day=1'" in assert_job_fails(*job, "--where", "day >= 1")
    empty = write_parquet(source.with_name("empty") / "day=1/part.parquet", build_rows(0, 0)).parents[1]
    assert "no rows" in assert_job_fails(*build_transform_args(model, empty, output.argument, "--overwrite"))
    model.assert_scored(load_table(spark, output.sql_name).where("id < 90"), range(10, 30))

    (source / "day=2/part.parquet").unlink()
    assert get_counts(assert_job_succeeds(*job)) == (0, 3)
    assert [row.fair_pca for row in load_table(spark, output.sql_name).collect()] == [None] * 3


@pytest.mark.parametrize("format", ["json", "orc"])
def test_counts_of_other_file_formats(spark, model, source, tmp_path, format):
    write_invalid_rows(source / "day=2/invalid.parquet", 3)
    job = build_transform_args(
        model, source, tmp_path / "out", "--invalid", "skip", "--output-format", format, "--overwrite"
    )
    assert get_counts(assert_job_succeeds(*job)) == (20, 3)
    assert get_counts(assert_job_succeeds(*job, "--where", "day = 2")) == (10, 3)
    assert spark.read.format(format).load(str(tmp_path / "out")).where("fair_pca IS NULL").count() == 3


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_view_is_refreshed_and_protects_its_table(spark, model, name, tmp_path, format):
    table = f"ice.{name}" if format == "iceberg" else name
    build_frame(spark, 0, 200).writeTo(table).using(format).create()
    spark.sql(f"CREATE VIEW {name}_all AS SELECT * FROM {table} WHERE id >= 0")
    spark.sql(f"CREATE VIEW {name}_none AS SELECT * FROM {table} WHERE false")
    spark.sql(f"CACHE TABLE {name}_all")
    location = CatalogTable.from_name(spark, table).location
    # By its path, so that the session's caches of the table's name learn nothing.
    build_frame(spark.newSession(), 200, 400).write.format(format).mode("append").save(location.uri)
    for view in (f"{name}_all", table):
        assert run_fit(f"table:{view}", "--features", "a", "b", "--no-groups", model=tmp_path / "model")["rows"] == 600
    for view in (f"{name}_all", f"{name}_none"):
        assert "is an input" in assert_job_fails(
            *build_transform_args(model, f"table:{view}", f"table:{table}", "--overwrite")
        )
    assert load_table(spark, table).count() == 600
    spark.sql(f"UNCACHE TABLE {name}_all")


def test_alias_of_the_input_uri_is_rejected(spark, model, remote):
    upload_parquet(spark, f"{remote}/t/day=1/part.parquet", build_rows(0, 5))
    expected = read_remote_files(spark, remote)
    alias = remote.replace("127.0.0.1", "localhost").replace("s3a://", "s3://")
    with override_sql_conf(spark, {"fs.s3.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem"}):
        for path in (f"{alias}/t", f"{alias}/t/day=1", f"{alias}/t/new", alias):
            assert "is an input" in assert_job_fails(*build_transform_args(model, f"{remote}/t", path, "--overwrite"))
        job = build_transform_args(model, f"{remote}/t", f"{remote}/new")
        assert "is the same as" in assert_job_fails(*job, "--summary", f"{alias}/new/summary.json")
        assert read_remote_files(spark, remote) == expected
        assert_job_succeeds(*build_transform_args(model, f"{remote}/t", f"{alias}/t_scored"))
    model.assert_scored(spark.read.parquet(f"{remote}/t_scored"), range(5))


def test_input_under_the_default_port_is_rejected(spark, model, hdfs, hdfs_directory):
    upload_parquet(spark, f"{hdfs_directory}/t/part.parquet", build_rows(0, 5))
    expected, host = read_remote_files(spark, hdfs_directory), "127.0.0.2"
    with forward_tcp((host, 8020), ("127.0.0.1", int(hdfs.uri.rpartition(":")[2]))):
        explicit, implicit = (hdfs_directory.replace(hdfs.uri, f"hdfs://{host}{port}") for port in (":8020", ""))
        job = build_transform_args(model, f"{explicit}/t", f"{implicit}/t", "--overwrite", "--reader", "spark")
        assert "is an input" in assert_job_fails(*job)
    assert read_remote_files(spark, hdfs_directory) == expected


@pytest.mark.parametrize("reader", ["arrow", "spark"])
def test_hdfs_replacement_keeps_restrictive_permissions(spark, model, source, hdfs_directory, reader):
    output, staging_modes = HadoopPath(spark, f"{hdfs_directory}/out"), []
    assert_job_succeeds(*build_transform_args(model, source, output.uri))
    for path, permissions in dict(output.iter_permissions()).items():
        (output / path).set_mode(0o700 if permissions.is_directory else 0o600)

    def get_modes(pattern):
        statuses = output.filesystem.globStatus((output.parent / pattern).java_path)
        return {status.getPermission().toString() for status in statuses}

    for options in ((), ("--where", "day >= 2")):
        with run_before_call(directory_swap, "swap_directories", lambda: staging_modes.extend(get_modes(".out.*.tmp"))):
            assert_job_succeeds(
                *build_transform_args(model, source, output.uri, "--overwrite", "--reader", reader, *options)
            )
        assert get_modes("out") | get_modes("out/day=*") | set(staging_modes) == {"rwx------"}
        assert get_modes("out/*/*") == {"rw-------"}
        write_days(source, [3])
    (output / "day=1/_keep/notes.txt").touch()
    assert "day=1/_keep/notes.txt" in assert_job_fails(*build_transform_args(model, source, output.uri, "--overwrite"))


def test_a_killed_task_publishes_no_temporary_file(model, source, tmp_path):
    code = (
        "import sys; from pyspark.sql import SparkSession; from fairpca_spark.cli import main\n"
        "SparkSession.builder.master('local[1,2]').config('spark.ui.enabled', 'false')"
        ".config('spark.python.daemon.module', 'tests.integration.lake.crashing_daemon').getOrCreate()\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    job = build_transform_args(model, source, tmp_path / "out", "--summary", tmp_path / "summary.json")
    variables = {"CRASH_RECORD": str(tmp_path / "crashed"), "PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, "-c", code, *map(str, job)]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "crashed").exists()
    assert sorted(read_directory_bytes(tmp_path / "out")) == ["day=1/part.parquet", "day=2/part.parquet"]
    model.assert_scored(read_table(tmp_path / "out"), range(10, 30))
    assert get_counts(json.loads((tmp_path / "summary.json").read_text())) == (20, 0)


@pytest.mark.parametrize("storage", ["USING parquet", "STORED AS PARQUET"])
def test_an_interrupted_hive_overwrite_keeps_the_table(spark, models, source, name, storage):
    (first, second), output = models, f"table:{name}"
    spark.sql(f"CREATE TABLE {name} ({COLUMNS}) {storage} PARTITIONED BY (day) COMMENT 'people'")
    assert_job_succeeds(*build_transform_args(first, source, output, "--overwrite", "--where", "day = 1"))
    assert first.id in assert_job_fails(
        *build_transform_args(second, source, output, "--overwrite", "--where", "day = 2")
    )
    created = CatalogTable(spark, (name,)).details["Created Time"]
    with run_before_call(directory_swap, "swap_directories", raise_interrupt):
        assert run_job(*build_transform_args(second, source, output, "--overwrite")).exit_status == 130
    first.assert_scored(load_table(spark, name), range(10, 20))
    with run_before_call(CatalogEntry, "clear_statistics", raise_interrupt):  # just after the swap
        assert run_job(*build_transform_args(second, source, output, "--overwrite")).exit_status == 130
    assert "no model id" in assert_job_fails(
        *build_transform_args(first, source, output, "--overwrite", "--where", "day = 2")
    )

    assert_job_succeeds(*build_transform_args(second, source, output, "--overwrite"))
    second.assert_scored(load_table(spark, name), range(10, 30))
    details = CatalogTable(spark, (name,)).details
    assert (details["Comment"], details["Created Time"]) == ("people", created)
    comments = [spark.table(name).schema[column].metadata["comment"] for column in ("a", "fair_pca")]
    assert comments == ["age", f"fairpca model {second.id}"]


def test_a_hive_overwrite_that_cannot_keep_the_table_is_rejected(spark, model, source, name):
    spark.sql(f"CREATE TABLE {name} ({COLUMNS}) USING parquet CLUSTERED BY (id) INTO 2 BUCKETS")
    assert "bucketed" in assert_job_fails(*build_transform_args(model, source, f"table:{name}", "--overwrite"))
    assert_job_succeeds(*build_transform_args(model, source, f"table:{name}_2"))
    message = assert_job_fails(
        *build_transform_args(model, source, f"table:{name}_2", "--overwrite", "--output-type", "columns")
    )
    assert "refuses the new columns" in message
    model.assert_scored(load_table(spark, f"{name}_2"), range(10, 30))


def test_a_staging_table_that_is_the_only_copy_survives_a_failed_rerun(spark, model, source, name):
    """Release 0.1.0 left this state when it was killed between its drop and its rename."""
    leftover = f"{name}_fairpca_new_0123abcd"
    build_frame(spark, 0, 5).write.saveAsTable(leftover)
    invalid = write_invalid_rows(source / "day=2/invalid.parquet", 1)
    assert_job_fails(*build_transform_args(model, source, f"table:{name}", "--overwrite"))
    assert load_table(spark, leftover).count() == 5
    invalid.unlink()
    assert_job_succeeds(*build_transform_args(model, source, f"table:{name}", "--overwrite"))
    assert not spark.catalog.tableExists(leftover)


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_other_columns_keep_the_comments_and_properties(spark, model, source, name, format):
    table = f"ice.{name}" if format == "iceberg" else name
    definition = "PARTITIONED BY (day) COMMENT 'people' TBLPROPERTIES (team = 'risk')"
    spark.sql(f"CREATE TABLE {table} (id int, a double COMMENT 'age', day int) USING {format} {definition}")
    if format == "delta":
        spark.sql(f"ALTER TABLE {table} ADD CONSTRAINT positive CHECK (id > 0)")
    assert_job_succeeds(*build_transform_args(model, source, f"table:{table}", "--overwrite"))
    model.assert_scored(spark.table(table), range(10, 30))
    expected = ["'people'", "'age'", "team=risk", *(["positive=id > 0"] if format == "delta" else [])]
    assert [text for text in expected if text not in describe_table(spark, table)] == []


@pytest.mark.parametrize("format", ["delta", "iceberg"])
def test_a_new_model_keeps_the_layout(spark, models, name, tmp_path, format):
    (first, second), table = models, f"ice.{name}" if format == "iceberg" else name
    build_frame(spark, 0, 10).selectExpr("*", "timestamp_seconds(id * 50000) ts").write.parquet(f"{tmp_path}/source")
    columns = "id bigint NOT NULL, a double, b double, ts timestamp, fair_pca array<double>"
    if format == "iceberg":
        properties = "TBLPROPERTIES ('write.spark.accept-any-schema' = 'true')"
        spark.sql(f"CREATE TABLE {table} ({columns}) USING iceberg PARTITIONED BY (days(ts)) {properties}")
        spark.sql(f"ALTER TABLE {table} WRITE ORDERED BY a")
        expected = ["days(ts)", "sort-order=a ASC"]
    else:
        spark.sql(f"CREATE TABLE {table} ({columns}) USING delta CLUSTER BY (a)")
        expected = ['clusteringColumns=[["a"]]']

    def build_job(model, *options):
        return build_transform_args(model, tmp_path / "source", f"table:{table}", "--overwrite", *options)

    for model in (first, second):
        assert_job_succeeds(*build_job(model))
    assert "would reset" in assert_job_fails(*build_job(first, "--drop-features"))
    write_invalid_rows(tmp_path / "source/invalid.parquet", 1)
    assert_job_fails(*build_job(first))
    written = load_table(spark, table)
    second.assert_scored(written, range(10))
    assert written.schema["fair_pca"].metadata["comment"] == f"fairpca model {second.id}"
    assert not written.schema["id"].nullable
    assert [text for text in expected if text not in describe_table(spark, table)] == []


def test_append_only_and_generated_delta_tables_are_rejected(spark, model, source, name):
    assert_job_succeeds(*build_transform_args(model, source, f"table:{name}", "--output-format", "delta"))
    spark.sql(f"ALTER TABLE {name} SET TBLPROPERTIES (delta.appendOnly = true)")
    for options in ((), ("--where", "day = 1")):
        assert "delta.appendOnly" in assert_job_fails(
            *build_transform_args(model, source, f"table:{name}", "--overwrite", *options)
        )
    assert spark.sql(f"DESCRIBE HISTORY {name}").count() == 2

    delta = spark._jvm.io.delta.tables.DeltaTable
    column = delta.columnBuilder(spark._jsparkSession, "twice").dataType("bigint").generatedAlwaysAs("id * 2").build()
    delta.create(spark._jsparkSession).tableName(f"{name}_2").addColumn("id", "bigint").addColumn(column).execute()
    assert "generation" in assert_job_fails(*build_transform_args(model, source, f"table:{name}_2", "--overwrite"))


def test_iceberg_accept_any_schema_works_and_write_audit_publish_is_rejected(spark, models, source, name):
    (first, second), table = models, f"ice.{name}"
    assert_job_succeeds(*build_transform_args(first, source, f"table:{table}", "--output-format", "iceberg"))
    properties = "'write.spark.accept-any-schema' = 'true', 'write.wap.enabled' = 'true'"
    spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ({properties})")
    for options in ((), ("--where", "day = 1")):
        assert_job_succeeds(*build_transform_args(first, source, f"table:{table}", "--overwrite", *options))
    for key in ("spark.wap.branch", "spark.wap.id"):
        with override_sql_conf(spark, {key: "audit"}):
            assert key in assert_job_fails(*build_transform_args(second, source, f"table:{table}", "--overwrite"))
    first.assert_scored(load_table(spark, table), range(10, 30))
    assert spark.table(table).schema["fair_pca"].metadata["comment"] == f"fairpca model {first.id}"


def test_iceberg_partition_overwrite_detects_a_replacement_by_another_writer(spark, models, source, name):
    (first, second), table = models, f"ice.{name}"
    for model, target in ((first, table), (second, f"{table}_other")):
        assert_job_succeeds(*build_transform_args(model, source, f"table:{target}", "--output-format", "iceberg"))
    job = build_transform_args(first, source, f"table:{table}", "--overwrite", "--where", "day = 1")
    with run_before_call(
        TransactionalSink, "overwrite_partitions", spark.table(f"{table}_other").writeTo(table).replace
    ):
        assert run_job(*job).exit_status == 4
    second.assert_scored(spark.table(table), range(10, 30))


def test_iceberg_output_with_its_data_path_in_the_input_is_rejected(spark, model, source, name):
    spark.sql(f"CREATE TABLE ice.{name} ({COLUMNS}) USING iceberg TBLPROPERTIES ('write.data.path' = '{source}/data')")
    assert "keeps files in" in assert_job_fails(
        *build_transform_args(model, source, f"table:ice.{name}", "--overwrite")
    )
    assert not (source / "data").exists()


def test_table_that_hadoop_cannot_connect_to_is_written_without_a_lock(spark, caplog):
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        directory = HadoopPath(spark, f"hdfs://127.0.0.1:{unconnected.getsockname()[1]}/table")
        with lock_if_reachable(lambda: directory, "table") as check_lock:
            check_lock()
    assert "Working without a lock" in caplog.text


def test_iceberg_branch_is_never_written(spark, models, source, name):
    (first, second), table = models, f"ice.db.{name}"
    spark.sql("CREATE NAMESPACE IF NOT EXISTS ice.db")
    assert_job_succeeds(*build_transform_args(first, source, f"table:{table}", "--output-format", "iceberg"))
    spark.sql(f"ALTER TABLE {table} CREATE BRANCH audit")
    branch = f"table:{table}.branch_audit"
    assert "is a branch" in assert_job_fails(
        *build_transform_args(first, source, branch, "--overwrite", "--where", "day = 1")
    )
    assert "is a branch" in second.assert_transform_fails(branch, "--replace-model", first.id)
    first.assert_scored(spark.table(f"{table}.branch_audit"), range(10, 30))
