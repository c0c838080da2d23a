"""Delta and Iceberg tables changed in place."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pyspark.sql import functions as F

from fairpca_spark.formats.delta_iceberg.in_place import TransactionalWriter
from fairpca_spark.formats.delta_iceberg.score_writer import ScoreWriter
from fairpca_spark.formats.delta_iceberg.table_property import PROPERTY_KEY
from tests.in_place_tables import (
    Model,
    build_frame,
    build_rows,
    raise_interrupt,
    run_before_call,
    run_restore,
    sort_by_id,
)
from tests.integration.lake.lake_table import LakeTable
from tests.job_helpers import assert_job_fails, run_job

pytestmark = pytest.mark.integration


def build_invalid_row(spark, day):
    return spark.sql(f"SELECT 99L id, double('nan') a, 1d b, {day} day")


def test_nightly_runs_replace_and_restore(spark, models, lake):
    first, second = models
    unusual_columns = [
        "timestamp'1500-01-02 03:04:05.678901' t",
        "1.25bd d",
        "map('k', named_struct('x', array(1, null))) `m-1`",
    ]
    lake.create(build_frame(spark, 10, 20, "id div 10").selectExpr("*", *unusual_columns))
    old_columns, properties = lake.rows.columns, lake.properties

    def read_old_values():
        return (
            lake.rows.where("id < 30")
            .orderBy("id")
            .select(F.to_json(F.struct(*(f"`{name}`" for name in old_columns))))
            .collect()
        )

    values, types = read_old_values(), lake.rows.dtypes
    assert first.transform(lake.input, "--where", "id < 15 -- a part of one file")["rows"] == 5
    assert first.transform(lake.input)["rows"] == 15
    first.assert_scored(lake.rows.select("id", "a", "fair_pca"), range(10, 30))
    commit_count, files = lake.commit_count, lake.files
    assert first.transform(lake.input)["rows"] == 0
    assert first.id in second.assert_transform_fails(lake.input, "--where", "day = 7")
    assert lake.commit_count == commit_count

    lake.append(build_frame(spark, 30, 10, 3))
    assert first.transform(lake.input)["rows"] == 10
    assert files < lake.files

    assert second.transform(lake.input, "--replace-model", first.id)["rows"] == 30
    second.assert_scored(lake.rows.select("id", "a", "fair_pca"), range(10, 40))
    assert second.transform(lake.input, "--replace-model", first.id)["rows"] == 0
    assert second.id in first.assert_transform_fails(lake.input)

    summary = run_restore(lake.input)
    assert (read_old_values(), lake.rows.count()) == (values, 30)
    if lake.format == "iceberg":
        assert (summary["columns"], lake.rows.dtypes, lake.properties) == (["fair_pca"], types, properties)
    else:
        assert (summary["emptied_columns"], lake.rows.where("fair_pca IS NOT NULL").count()) == (["fair_pca"], 0)
        assert {key: value for key, value in lake.properties.items() if key != PROPERTY_KEY} == properties
    first.transform(lake.input)
    first.assert_scored(lake.rows.select("id", "a", "fair_pca"), range(10, 40))


def test_invalid_rows_fail_the_job_before_any_commit_unless_filtered_or_skipped(spark, model, lake):
    lake.create(build_frame(spark, 10, 20, "id div 10").union(build_invalid_row(spark, 1)).coalesce(1))
    commit_count = lake.commit_count
    assert "'a' contains NaN" in model.assert_transform_fails(lake.input)
    assert lake.commit_count == commit_count
    assert model.transform(lake.input, "--where", "id < 12")["rows"] == 2
    assert model.transform(lake.input, "--invalid", "skip")["rows"] == 18
    files = lake.files
    lake.append(build_frame(spark, 30, 10, 3))
    assert model.transform(lake.input, "--invalid", "skip")["rows"] == 10
    assert files < lake.files
    assert [row.id for row in lake.rows.where("fair_pca IS NULL").collect()] == [99]
    model.assert_scored(lake.rows.where("id < 99"), range(10, 40))


def test_concurrent_job_exits_4_and_concurrent_append_is_kept(spark, model, lake):
    lake.create()

    def run_concurrent_writers():
        model.assert_transform_fails(lake.input, status=4)
        lake.append(build_frame(spark, 30, 10, 3))

    with run_before_call(ScoreWriter, "write_rows", run_concurrent_writers):
        model.transform(lake.input)
    model.assert_scored(lake.rows, range(10, 40))


def test_a_write_during_the_update_is_kept_and_exits_4(spark, model, lake, tmp_path):
    lake.create(build_frame(spark, 10, 20, 1))
    armed, waiting, released = (str(tmp_path / name) for name in ("armed", "waiting", "released"))

    def block_until_released(_):
        if os.path.exists(armed):
            open(waiting, "w").close()
            while not os.path.exists(released):
                time.sleep(0.05)
        return True

    def delete_row_when_blocked():
        try:
            for _ in range(1200):
                if os.path.exists(waiting):
                    return spark.sql(f"DELETE FROM {lake.name} WHERE id = 10")
                time.sleep(0.05)
        finally:
            open(released, "w").close()

    spark.udf.register("gate", block_until_released, "boolean")
    with ThreadPoolExecutor() as threads, run_before_call(ScoreWriter, "write_rows", lambda: open(armed, "w").close()):
        deleting = threads.submit(delete_row_when_blocked)
        assert "Another writer" in model.assert_transform_fails(lake.input, "--where", "gate(id)", status=4)
    assert deleting.result()
    model.transform(lake.input)
    model.assert_scored(lake.rows, range(11, 30))


def test_interrupted_replacement_is_attributed_to_neither_model(models, lake):
    first, second = models
    first.transform(lake.create().input)
    arguments = ("transform", "--input", lake.input, "--model", second.path, "--in-place", "--replace-model", first.id)
    with run_before_call(TransactionalWriter, "finish_replacement", raise_interrupt):
        assert run_job(*arguments).exit_status == 130
    for model in models:
        assert f"--replace-model {first.id}" in model.assert_transform_fails(lake.input)
    assert run_job(*arguments).exit_status == 0
    assert second.transform(lake.input)["rows"] == 0
    second.assert_scored(lake.rows, range(10, 30))


def test_group_sql_with_group_centering_as_columns_and_then_as_an_array(spark, lake, tmp_path):
    model = Model(tmp_path, "--group-sql", "id % 2 = 0", "--center", "group", data=build_rows(0, 80), k=2)
    lake.create(**({"delta.columnMapping.mode": "name"} if lake.format == "delta" else {}))
    columns = lake.rows.columns
    assert (
        run_job("transform", "--input", lake.input, "--model", model.path, "--output", tmp_path / "out").exit_status
        == 0
    )
    expected = sort_by_id(spark.read.parquet(str(tmp_path / "out")))["fair_pca"].to_pylist()
    model.transform(lake.input, "--output-type", "columns")
    np.testing.assert_allclose(lake.rows.orderBy("id").select("fair_pca_0", "fair_pca_1").collect(), expected)
    assert "--output-type" in model.assert_transform_fails(lake.input)
    model.transform(lake.input, "--replace-model", model.id)
    assert lake.rows.columns == [*columns, "fair_pca"]
    np.testing.assert_allclose(sort_by_id(lake.rows)["fair_pca"].to_pylist(), expected)
    run_restore(lake.input)
    assert lake.rows.columns == columns
    assert PROPERTY_KEY not in lake.properties


def test_same_model_recomputes_on_request_and_changed_name_or_comment_is_reported(spark, model, lake):
    model.transform(lake.create(**({"delta.columnMapping.mode": "name"} if lake.format == "delta" else {})).input)
    spark.sql(f"UPDATE {lake.name} SET fair_pca = array(99d)")
    assert model.transform(lake.input, "--replace-model", model.id)["rows"] == 20
    model.assert_scored(lake.rows, range(10, 30))
    for change, undo, cause in [
        ("RENAME COLUMN fair_pca TO emb", "RENAME COLUMN emb TO fair_pca", "'emb'"),
        ("ALTER COLUMN fair_pca COMMENT 'x'", f"ALTER COLUMN fair_pca COMMENT 'fairpca model {model.id}'", model.id),
    ]:
        spark.sql(f"ALTER TABLE {lake.name} {change}")
        assert cause in model.assert_transform_fails(lake.input)
        assert cause in assert_job_fails("restore", "--input", lake.input)
        spark.sql(f"ALTER TABLE {lake.name} {undo}")
    assert run_restore(lake.input)["columns"] == ["fair_pca"]


def test_delta_by_path_on_s3_with_a_vector_feature(spark, s3_directory, tmp_path):
    from pyspark.ml.feature import VectorAssembler

    from fairpca_spark import load_projection
    from tests.job_helpers import assert_job_succeeds, run_fit

    path = f"{s3_directory}/it's a `table`"
    frame = VectorAssembler(inputCols=["a", "b"], outputCol="v").transform(build_frame(spark, 0, 20))
    frame.write.format("delta").save(path)
    run_fit(path, "--features", "v", "--no-groups", model=tmp_path / "model")
    assert assert_job_succeeds("transform", "--input", path, "--model", tmp_path / "model", "--in-place")["rows"] == 20
    rows = spark.read.format("delta").load(path).collect()
    expected = load_projection(tmp_path / "model").project(np.array([[row.a, row.b] for row in rows]))
    np.testing.assert_allclose([row.fair_pca for row in rows], expected)


def test_a_column_whose_name_looks_like_a_secret_is_restored(spark, model, name):
    lake = LakeTable(spark, "iceberg", name).create()
    column = "Token's `pca` ${x}"
    model.transform(lake.input, "--output-column", column)
    model.assert_scored(lake.rows, range(10, 30), column)
    assert run_restore(lake.input)["columns"] == [column]


def test_unsupported_tables_and_options_are_rejected(spark, model, name):
    delta = LakeTable(spark, "delta", name).create(**{"delta.appendOnly": "true"})
    assert "append-only" in model.assert_transform_fails(delta.input)
    directory = spark.sql(f"DESCRIBE DETAIL {name}").first().location
    assert "larger table" in model.assert_transform_fails(f"{directory}/day=1")
    spark.sql(f"ALTER TABLE {name} UNSET TBLPROPERTIES (delta.appendOnly)")
    assert "INVALID_CHARACTERS" in model.assert_transform_fails(delta.input, "--output-column", "a b")
    assert PROPERTY_KEY not in delta.properties
    iceberg = LakeTable(spark, "iceberg", name).create()
    assert "Vector" in model.assert_transform_fails(iceberg.input, "--output-type", "vector")
    assert "already has a column 'b'" in model.assert_transform_fails(iceberg.input, "--output-column", "B")
    assert "table:" in model.assert_transform_fails(f"{spark.conf.get('spark.sql.catalog.ice.warehouse')}/db/{name}")
    spark.sql(f"""ALTER TABLE {iceberg.name} SET TBLPROPERTIES ('{PROPERTY_KEY}' = '{{"format_version": 3}}')""")
    assert "format version 3" in model.assert_transform_fails(iceberg.input)
