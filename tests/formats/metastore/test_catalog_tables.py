"""Parquet tables in Spark's own catalog. tests/integration/lake runs the same on a Hive metastore."""

import uuid
from pathlib import Path

import pytest

from fairpca_spark.storage.filesystems.local import LocalTaskFileSystem
from tests.in_place_tables import build_frame, build_rows, run_before_call, run_restore
from tests.job_helpers import read_directory_bytes, write_parquet


@pytest.fixture
def name(spark):
    name = f"t{uuid.uuid4().hex[:8]}"
    yield name
    spark.sql(f"DROP TABLE IF EXISTS {name}")


def read_visible_files(directory):
    return {
        name: content
        for name, content in read_directory_bytes(directory).items()
        if not Path(name).name.startswith(".")
    }


def test_external_partitions_cached_table_and_later_inserts(spark, models, name, tmp_path):
    (first, second), table, lake = models, f"table:{name}", tmp_path / "lake 100%"
    spark.sql(
        f"CREATE TABLE {name} (id long, a double COMMENT 'age', b double, day string) USING parquet "
        f"PARTITIONED BY (day) LOCATION '{lake}/table' TBLPROPERTIES (team = 'risk')"
    )
    build_frame(spark, 0, 20).selectExpr("*", "if(id < 10, '007', NULL)").write.insertInto(name)
    write_parquet(lake / "elsewhere/part.parquet", build_rows(20, 10))
    spark.sql(f"ALTER TABLE {name} ADD PARTITION (day = '7') LOCATION '{lake}/elsewhere'")
    unregistered = write_parquet(lake / "table/day=unregistered/part.parquet", build_rows(90, 10))
    original, schema = read_visible_files(lake), spark.table(name).schema
    properties = spark.sql(f"SHOW TBLPROPERTIES {name}").collect()
    existing_frame = spark.table(name).cache()
    assert existing_frame.count() == 30

    def assert_catalog_unchanged():
        assert spark.table(name).columns == schema.names
        assert sorted(row.id for row in existing_frame.collect()) == list(range(30))

    with run_before_call(LocalTaskFileSystem, "commit_file", assert_catalog_unchanged):
        assert first.transform(table, "--where", "day = '7'")["files"] == 1
    first.assert_scored(spark.table(name).where("fair_pca IS NOT NULL"), range(20, 30))
    spark.catalog.cacheTable(name)
    assert spark.table(name).where("fair_pca IS NULL").count() == 20
    assert first.transform(table)["files"] == 2
    first.assert_scored(spark.table(name), range(30))
    assert sorted(row.id for row in existing_frame.select("id").collect()) == list(range(30))

    spark.sql(f"INSERT INTO {name} (id, a, b, day) VALUES (30, 2, 8, 'a/b')")
    inserted = {file: content for file, content in read_visible_files(lake).items() if file not in original}
    assert first.transform(table)["files"] == 1
    first.assert_scored(spark.table(name), range(31))
    assert first.id in second.assert_transform_fails(table)
    second.transform(table, "--replace-model", first.id)
    second.assert_scored(spark.table(name), range(31))
    assert unregistered.read_bytes() == original["table/day=unregistered/part.parquet"]

    summary = run_restore(table)
    assert (summary["columns"], summary["files_of_other_writers"]) == (["fair_pca"], 1)
    assert read_visible_files(lake) == original | inserted
    assert (spark.table(name).schema, spark.table(name).count()) == (schema, 31)
    assert [row for row in spark.sql(f"SHOW TBLPROPERTIES {name}").collect() if "Time" not in row.key] == [
        row for row in properties if "Time" not in row.key
    ]


def test_bucketed_table_keeps_its_buckets_and_accepts_a_vector(spark, model, name, tmp_path):
    build_frame(spark, 0, 40).write.bucketBy(3, "id").sortBy("id").saveAsTable(name, path=str(tmp_path / "table"))
    names = set(read_visible_files(tmp_path))
    model.transform(f"table:{name}", "--output-type", "vector")
    assert set(read_visible_files(tmp_path)) == names
    (row,) = spark.table(name).where("id = 17").collect()
    assert row.fair_pca.toArray() == pytest.approx(model.compute_scores([17])[0])
    assert ("Num Buckets", "3", "") in map(tuple, spark.sql(f"DESCRIBE EXTENDED {name}").collect())


def test_views_and_other_formats_are_refused(spark, model, name):
    spark.sql(f"CREATE TABLE {name} (a double, b double) USING orc")
    assert "is orc" in model.assert_transform_fails(f"table:{name}")
    build_frame(spark, 0, 3).createOrReplaceTempView(f"{name}_view")
    assert "is a view" in model.assert_transform_fails(f"table:{name}_view")


def test_table_that_selects_its_files_by_an_option_is_refused(spark, model, name, tmp_path):
    write_parquet(tmp_path / "2026/01/part.parquet", build_rows(0, 4))
    spark.sql(f"CREATE TABLE {name} USING parquet OPTIONS (recursiveFileLookup 'true') LOCATION '{tmp_path}'")
    assert "recursivefilelookup" in model.assert_transform_fails(f"table:{name}").lower()
