"""The position and the removal of results in a catalog's Parquet table. tests/integration/lake runs these on Hive."""

import pyarrow.parquet as pq

from tests.formats.metastore.test_catalog_tables import name, read_visible_files  # noqa: F401 (a fixture)
from tests.in_place_tables import build_frame, build_rows, run_restore
from tests.job_helpers import assert_job_fails, assert_job_succeeds, write_parquet


def get_file_columns(directory):
    return {tuple(pq.read_schema(file).names) for file in directory.rglob("*.parquet")}


def test_files_that_lack_a_later_column_are_refused(spark, model, name, tmp_path):  # noqa: F811
    write_parquet(tmp_path / "table/old.parquet", build_rows(0, 4))
    spark.sql(f"CREATE TABLE {name} (id long, a double, b double, c double) USING parquet LOCATION '{tmp_path}/table'")
    original = read_visible_files(tmp_path)
    message = model.assert_transform_fails(f"table:{name}")
    assert "old.parquet" in message and "'c'" in message
    assert (read_visible_files(tmp_path), spark.table(name).columns) == (original, ["id", "a", "b", "c"])


def test_files_keep_the_catalog_order_and_one_result_is_restored(spark, models, name, tmp_path):  # noqa: F811
    (first, second), table = models, f"table:{name}"
    build_frame(spark, 0, 4).write.saveAsTable(name, path=str(tmp_path / "table"))
    original = read_visible_files(tmp_path)
    first.transform(table)
    first.transform(table, "--output-column", "v2")
    summary = second.transform(table, "--replace-model", first.id)
    assert (summary["rows"], summary["skipped_rows"]) == (4, 0)
    assert get_file_columns(tmp_path) == {tuple(spark.table(name).columns)} == {("id", "a", "b", "fair_pca", "v2")}
    second.assert_scored(spark.table(name), range(4))

    assert assert_job_succeeds("restore", "--input", table, "--output-column", "fair_pca")["columns"] == ["fair_pca"]
    assert get_file_columns(tmp_path) == {tuple(spark.table(name).columns)} == {("id", "a", "b", "v2")}
    first.assert_scored(spark.table(name), range(4), "v2")
    assert first.transform(table, "--output-column", "v2")["files"] == 0
    run_restore(table)
    assert read_visible_files(tmp_path) == original


def test_restore_is_refused_in_a_copy_without_the_features(spark, model, name, tmp_path):  # noqa: F811
    build_frame(spark, 0, 4).write.saveAsTable(name, path=str(tmp_path / "table"))
    model.transform(f"table:{name}")
    copy = f"{name}_copy"
    spark.table(name).select("id", "a", "fair_pca").write.saveAsTable(copy, path=str(tmp_path / "copy"))
    assert "feature 'b'" in assert_job_fails("restore", "--input", f"table:{copy}")
    model.assert_scored(spark.table(copy), range(4))

    metadata = spark.table(copy).schema["fair_pca"].metadata
    del metadata["fairpca_features"]  # as release 0.1.0 stored it
    legacy = spark.table(name).select("id", "a", "fair_pca").withMetadata("fair_pca", metadata)
    spark.sql(f"DROP TABLE {copy}")
    legacy.write.saveAsTable(copy, path=str(tmp_path / "legacy"))
    assert "only copy" in assert_job_fails("restore", "--input", f"table:{copy}")
    model.assert_scored(spark.table(copy), range(4))
    spark.sql(f"DROP TABLE {copy}")
