"""A group expression is evaluated in the time zone of the fit."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import types as T

from fairpca_spark import FairPCA, FairPCAModel, InputError, load_projection
from fairpca_spark.core.features import Grouping
from fairpca_spark.core.statistics.grouped_moments import merge_grouped_moments
from fairpca_spark.spark.conf import override_sql_conf
from fairpca_spark.spark.fields import FieldIndex
from fairpca_spark.spark.sql import bind_time_zone
from tests.job_helpers import assert_job_succeeds, run_fit, write_parquet
from tests.moments_helpers import scan_groups

TIME_ZONE_KEY = "spark.sql.session.timeZone"
HOURS = np.arange(48)
ROWS = np.random.default_rng(0).normal(size=(48, 2)) + 10 * (HOURS % 24 < 8)[:, None]


@pytest.fixture
def table_path(work):
    start = datetime(2024, 1, 1, tzinfo=timezone.utc)
    timestamps = pa.array([start + timedelta(hours=int(hour)) for hour in HOURS], pa.timestamp("us", "UTC"))
    write_parquet("table/part.parquet", {"id": HOURS, "ts": timestamps, "a": ROWS[:, 0], "b": ROWS[:, 1]})
    return str(work / "table")


def test_jobs_use_stored_time_zone_for_groups_and_session_time_zone_for_where(spark, table_path):
    with override_sql_conf(spark, {TIME_ZONE_KEY: "UTC"}):
        run_fit(table_path, "--features", "a", "b", "--group-sql", "hour(ts) < 8", "--center", "group")
    with override_sql_conf(spark, {TIME_ZONE_KEY: "Asia/Tokyo"}):
        assert_job_succeeds(
            "transform", "--input", table_path, "--model", "model", "--output", "out", "--where", "hour(ts) > 2"
        )
        audit = assert_job_succeeds("audit", "--input", table_path, "--model", "model")
    output = pq.read_table("out").sort_by("id")
    selected = (HOURS + 9) % 24 > 2
    assert output["id"].to_pylist() == HOURS[selected].tolist()
    expected = load_projection("model").project(ROWS, HOURS % 24 < 8)
    np.testing.assert_allclose(output["fair_pca"].to_pylist(), expected[selected])
    assert [group["change"] for group in audit["groups"]] == pytest.approx([0, 0], abs=1e-9)


def test_spark_ml_model_uses_stored_time_zone_for_functions_and_literals(spark, table_path):
    sql = "hour(ts) < 8 and ts < timestamp '2024-01-02 04:00:00'"
    with override_sql_conf(spark, {TIME_ZONE_KEY: "UTC"}):
        estimator = FairPCA(k=1, inputCols=["a", "b"], groupSql=sql, center="group", outputType="array")
        estimator.fit(spark.read.parquet(table_path)).save("model")
    with override_sql_conf(spark, {TIME_ZONE_KEY: "Asia/Tokyo"}):
        model = FairPCAModel.load("model")
        scored = model.transform(spark.read.parquet(table_path))
        assert spark.conf.get(TIME_ZONE_KEY) == "Asia/Tokyo"
        scores = [row.fair_pca for row in scored.select("fair_pca").collect()]
    np.testing.assert_allclose(scores, model.projection.project(ROWS, (HOURS % 24 < 8) & (HOURS < 28)))


@pytest.mark.parametrize(
    ("sql", "is_stored"),
    [
        ("hour > 40.5 AND `text` IN ('a(', 'timestamp')", False),
        ("case when hour between 1 and 2 then 'x' else \"y\" end", False),
        ("ts < '2024-01-01'", True),
        ("hour(text) < 12", True),
        ("text::timestamp is null", True),
        ("text < timestamp '2024-01-01'", True),
        ("text + interval 1 hour > text", True),
        ("text < current_date", True),
        ("/* ' */ hour(text) /* ' */", True),
    ],
)
def test_time_zone_is_stored_unless_expression_is_independent_of_it(spark, sql, is_stored):
    schema = T.StructType().add("hour", "integer").add("text", "string").add("ts", "timestamp")
    with override_sql_conf(spark, {TIME_ZONE_KEY: "Etc/UTC"}):
        grouping = bind_time_zone(spark, FieldIndex(schema), Grouping(sql=sql))
    assert grouping.time_zone == ("UTC" if is_stored else None)


def test_moments_merge_unless_known_time_zones_differ():
    unknown, utc, tokyo = (
        (str(zone), scan_groups({"a": np.add(ROWS, index)}, grouping=Grouping((), "hour(ts)", zone)))
        for index, zone in enumerate([None, "UTC", "Asia/Tokyo"])
    )
    assert (
        merge_grouped_moments([unknown, utc]).grouping.time_zone
        == merge_grouped_moments([utc, unknown]).grouping.time_zone
        == "UTC"
    )
    with pytest.raises(InputError, match="'Asia/Tokyo', not in 'UTC'"):
        merge_grouped_moments([unknown, utc, tokyo])
