"""`--output` to a directory or a metastore table: locking, and the swap of old files for complete new ones."""

import uuid
from pathlib import Path
from urllib.parse import urlparse

import pytest

from fairpca_spark.storage import directory_swap
from fairpca_spark.tables.catalog.table import CatalogTable
from fairpca_spark.tables.files.sink import DirectorySink
from tests.in_place_tables import build_rows, read_table, run_before_call, write_days
from tests.job_helpers import assert_job_fails, assert_job_succeeds, read_directory_bytes, write_parquet


@pytest.fixture
def table(tmp_path):
    return write_days(tmp_path / "table")


def build_transform_args(model, source, output, *options):
    return "transform", "--input", source, "--model", model.path, "--output", output, *options


def test_concurrent_writer_exits_4_and_rerun_recovers_from_a_killed_job(model, table, tmp_path):
    output = tmp_path / "outputs/scored"
    write_parquet(output.with_name(".scored.0123abcd.tmp") / "part.parquet", build_rows(0, 1))
    with run_before_call(
        directory_swap,
        "swap_directories",
        lambda: assert_job_fails(*build_transform_args(model, table, output), status=4),
    ):
        assert_job_succeeds(*build_transform_args(model, table, output))
    assert [entry.name for entry in output.parent.iterdir()] == ["scored"]

    (output / "day=1").rename(output / ".day=1.replaced")  # as a kill between the two renames leaves it
    assert_job_succeeds(*build_transform_args(model, table, output, "--overwrite", "--where", "day = 2"))
    model.assert_scored(read_table(output), range(10, 40))
    assert sorted(read_directory_bytes(output)) == [f"day={day}/part.parquet" for day in (1, 2, 3)]


def test_an_output_that_another_job_finished_first_is_not_replaced(model, table, tmp_path):
    with run_before_call(DirectorySink, "hold_lock", lambda: write_days(tmp_path / "scored", [7])):
        assert "already exists" in assert_job_fails(*build_transform_args(model, table, tmp_path / "scored"))
    assert list(read_directory_bytes(tmp_path / "scored")) == ["day=7/part.parquet"]


@pytest.mark.parametrize("table_type", ["managed", "external"])
def test_a_catalog_table_is_written_replaced_and_kept_after_a_failure(spark, models, table, tmp_path, table_type):
    (first, second), name = models, f"t{uuid.uuid4().hex[:8]}"
    output = f"table:{name}"
    if table_type == "external":
        layout = f"USING parquet PARTITIONED BY (day) LOCATION '{tmp_path}/external'"
        spark.sql(f"CREATE TABLE {name} (id bigint, day int) {layout}")
        assert "already exists" in assert_job_fails(*build_transform_args(first, table, output))
    assert_job_succeeds(*build_transform_args(first, table, output, "--overwrite"))
    CatalogTable(spark, (name,)).execute_sql(f'ALTER TABLE {name} SET TBLPROPERTIES (team = "it\'s ${{risk}}")')
    invalid_file = write_parquet(table / "day=2/bad.parquet", {"id": [90], "a": [float("nan")], "b": [1.0]})
    assert_job_fails(*build_transform_args(second, table, output, "--overwrite"))
    assert_job_fails(*build_transform_args(first, table, output, "--overwrite", "--where", "day = 2"))
    first.assert_scored(spark.table(name), range(10, 40))
    invalid_file.unlink()

    assert_job_succeeds(*build_transform_args(second, table, output, "--overwrite"))
    write_days(table, [4])
    assert second.id in assert_job_fails(
        *build_transform_args(first, table, output, "--overwrite", "--where", "day >= 3")
    )
    assert_job_succeeds(*build_transform_args(second, table, output, "--overwrite", "--where", "day >= 3"))
    second.assert_scored(spark.table(name), range(10, 50))
    assert spark.sql(f"SHOW PARTITIONS {name}").count() == 4
    assert [row.tableName for row in spark.sql(f"SHOW TABLES LIKE '{name}*'").collect()] == [name]
    details = {row[0]: row[1] for row in spark.sql(f"DESCRIBE EXTENDED {name}").collect()}
    assert details["Type"] == table_type.upper()
    assert "team=it's ${risk}" in details["Table Properties"]
    spark.sql(f"DROP TABLE {name}")


def test_catalog_table_that_cannot_be_created_is_rejected_before_the_write(spark, model, table):
    warehouse = Path(urlparse(spark.conf.get("spark.sql.warehouse.dir")).path)
    write_parquet(warehouse / "forgotten/part.parquet", build_rows(0, 1))
    entries_before = set(warehouse.iterdir())
    for name, cause in {"forgotten": "its directory", "my-scores": "letters, digits", "x.y.z": "x.y"}.items():
        assert cause in assert_job_fails(*build_transform_args(model, table, f"table:{name}", "--overwrite"))
    assert "CSV to a path" in assert_job_fails(
        *build_transform_args(model, table, "table:new", "--output-format", "csv")
    )
    assert set(warehouse.iterdir()) == entries_before


def assert_partitions_keep_their_values(spark, model, source, output, table, *options):
    for day, amounts in enumerate([[10, 20], [10.99, 0.5], [7, 8]]):
        write_parquet(source / f"day={day}/part.parquet", build_rows(2 * day, 2) | {"amount": amounts})

    def build_day_job(number):
        return build_transform_args(model, source, output, "--overwrite", "--where", f"day = {number}", *options)

    assert_job_succeeds(*build_day_job(0))
    assert "'amount' is bigint" in assert_job_fails(*build_day_job(1))
    assert_job_succeeds(*build_transform_args(model, source, output, "--overwrite", *options))
    assert_job_succeeds(*build_day_job(2))
    assert [row.amount for row in spark.table(table).orderBy("id").collect()] == [10, 20, 10.99, 0.5, 7, 8]


def test_catalog_table_types_never_truncate_new_partition_values(spark, model, tmp_path):
    assert_partitions_keep_their_values(spark, model, tmp_path / "source", "table:amounts", "amounts")
    spark.sql("DROP TABLE amounts")


def test_another_model_cannot_replace_a_partition_with_another_column_name(models, table, tmp_path):
    (first, second), output = models, tmp_path / "scored"
    assert_job_succeeds(*build_transform_args(first, table, output))
    options = ("--overwrite", "--where", "day = 2", "--output-column", "v2")
    assert first.id in assert_job_fails(*build_transform_args(second, table, output, *options))
