"""The `arrow` reader gives Spark's moments on Delta and Iceberg tables after seeded, shuffled changes."""

import os
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from pyspark import TaskContext

from fairpca_spark.io.resolve import open_source
from fairpca_spark.spark.aggregation.aggregate import aggregate_moments
from fairpca_spark.spark.conf import override_sql_conf
from tests.integration.lake.evolving_table import DeltaTable, IcebergTable
from tests.job_helpers import assert_job_fails, run_fit
from tests.reader_helpers import assert_moments_match, assert_reader_matches_spark, build_decoder, collect_rows_by_group

pytestmark = pytest.mark.integration

HISTORY_COUNT = int(os.environ.get("FAIRPCA_HISTORIES", 1))


@pytest.fixture(params=[DeltaTable, IcebergTable], ids=["delta", "iceberg"])
def create_table(request, spark, name):
    return lambda directory, seed=0, **options: request.param(spark, f"{name}_{seed}", str(directory), seed, **options)


@pytest.mark.timeout(0)  # FAIRPCA_HISTORIES may ask for hundreds.
@pytest.mark.parametrize("seed", range(HISTORY_COUNT))
def test_readers_agree_after_each_change(create_table, tmp_path, seed):
    table = create_table(tmp_path / "a b%20", seed)
    versions = []
    for change in table.shuffle_changes():
        versions.append((table.read_version(), table.decoder))
        change()
        assert_reader_matches_spark(table.rows, table.decoder)
    assert_reader_matches_spark(table.rows.where("id % 3 > 0"), table.decoder)
    for version, decoder in random.Random(seed).sample(versions, 2):
        assert_reader_matches_spark(table.read_at_version(version), decoder)


def test_readers_agree_on_remote_storage(create_table, remote, tmp_path):
    table = create_table(remote, seed=1 + remote.startswith("hdfs"))
    first_version, first_decoder = table.read_version(), table.decoder
    assert_reader_matches_spark(table.rows, table.decoder)
    for change in table.shuffle_changes():
        change()
    assert_reader_matches_spark(table.rows, table.decoder)
    assert_reader_matches_spark(table.read_at_version(first_version), first_decoder)
    assert_scan_reads_one_snapshot(table, None, tmp_path)


def assert_scan_reads_one_snapshot(table, where, directory):
    """Commit an update while the scan's first task is running, and has not opened a file."""
    started, committed = (directory / f"{event}-{uuid.uuid4()}" for event in ("started", "committed"))

    def wait_for_file(path, is_cancelled=lambda: False):
        deadline = time.monotonic() + 300
        while not (path.exists() or is_cancelled()):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def scan_during_commit(reader):
        read_batches = reader.read_batches

        def read_after_commit(function, task_input):
            if TaskContext.get().partitionId() == 0:
                started.touch()
                wait_for_file(committed)
            return read_batches(function, task_input)

        return aggregate_moments(replace(reader, read_batches=read_after_commit), hash_rows=True)

    expected = collect_rows_by_group(table.rows.where(where or "true"), table.decoder)
    source = open_source(table.spark, f"table:{table.name}", where=where)
    with ThreadPoolExecutor(1) as pool:
        scan = pool.submit(source.run_scan, table.decoder, "arrow", scan_during_commit)
        wait_for_file(started, scan.done)
        table.update_rows()
        committed.touch()
    assert_moments_match(scan.result(), expected)


def test_table_without_optional_features(create_table, tmp_path):
    """Without deletion vectors Delta has no row index of its own."""
    table = create_table(tmp_path, is_basic=True)
    stale_frame = table.rows
    stale_frame.collect()
    assert_scan_reads_one_snapshot(table, None, tmp_path)
    assert_scan_reads_one_snapshot(table, "id % 3 > 0", tmp_path)
    assert_reader_matches_spark(stale_frame, table.decoder)
    if isinstance(table, DeltaTable):
        table.execute_sql("alter table {} set tblproperties ('delta.columnMapping.mode' = 'name')")
    table.swap_names()
    assert_reader_matches_spark(table.rows.where("c > 0"), table.decoder)


def test_default_of_an_added_column_is_read(create_table, tmp_path):
    table = create_table(tmp_path)
    table.add_default("extra")
    table.insert_rows()
    source = open_source(table.spark, f"table:{table.name}")
    for decoder in (build_decoder(["c", "extra"]), build_decoder(["c"], group="extra")):
        assert_moments_match(source.scan_moments(decoder, "auto", True), collect_rows_by_group(table.rows, decoder))


def test_jobs_read_by_pyarrow(create_table, work):
    table = create_table(work / "tables", is_basic=True)
    arguments = ["--features", "c", "v", "--group-sql", "id % 3", "--where", "day > 0"]
    summaries = [run_fit(source, *arguments) for source in (f"table:{table.name}", table.location)]
    expected = run_fit(table.location, *arguments, "--reader", "spark")
    for summary in summaries:
        assert (summary["reader"], summary["rows"]) == ("arrow", expected["rows"])
        assert summary["value"] == pytest.approx(expected["value"], rel=1e-9)
    message = assert_job_fails(
        "transform", "--input", table.location, "--model", "model", "--output", "out", "--reader", "arrow"
    )
    assert "--reader arrow cannot be used" in message


def test_shallow_clone_is_left_to_spark(spark, name, tmp_path):
    table = DeltaTable(spark, name, str(tmp_path), 0, is_basic=True)
    spark.sql(f"create table {name}_clone shallow clone {table.name}")
    assert_reader_matches_spark(spark.table(f"{name}_clone"), table.decoder, "spark")


def test_iceberg_files_that_pyarrow_may_misread_are_left_to_spark(spark, name, tmp_path):
    table = IcebergTable(spark, name, str(tmp_path), 0, is_basic=True)
    assert_reader_matches_spark(table.rows.select("c", "_file"), build_decoder(["c"], group="_file"))
    assert_reader_matches_spark(table.rows.select("_pos", "g"), build_decoder(["_pos"]), "spark")
    with override_sql_conf(spark, {"spark.sql.catalog.other.hadoop.fs.s3a.access.key": "made-up"}):
        assert_reader_matches_spark(table.rows, table.decoder, "spark")
    table.execute_sql("alter table {} set tblproperties ('write.format.default' = 'orc')")
    table.insert_rows()
    assert_reader_matches_spark(table.rows, table.decoder, "spark")

    imported = IcebergTable(spark, f"{name}_imported", str(tmp_path), 0, is_basic=True)
    imported.rows.write.parquet(f"{imported.location}/plain")
    imported.execute_sql(f"call {name}_imported.system.add_files('{{}}', '`parquet`.`{imported.location}/plain`')")
    imported.swap_names()
    assert_reader_matches_spark(imported.rows, imported.decoder, "spark")


def test_hive_table_and_its_view_are_read_by_pyarrow(spark, name):
    spark.sql(f"create table {name} (a double, g string, code char(3)) partitioned by (day int) stored as parquet")
    for day in (1, 2):
        spark.sql(f"insert into {name} partition (day = {day}) select sin(id * {day}), id % 2, id % 3 from range(50)")
    spark.sql(f"create view {name}_view as select a as b, code from {name} where a > 0")
    assert_reader_matches_spark(spark.table(name).where("day = 2"), build_decoder(["a"]))
    assert_reader_matches_spark(spark.table(f"{name}_view"), build_decoder(["b"], group="code"))
