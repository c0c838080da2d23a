"""Read and override a session's SQL configuration, including its time zone."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pyspark.sql import SparkSession

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.internals import is_connect

ARROW_BATCH_ROWS_KEY = "spark.sql.execution.arrow.maxRecordsPerBatch"

_MAX_RESULT_BYTES = 128 * 2**20
TIME_ZONE_KEY = "spark.sql.session.timeZone"
_UTC_ALIASES = {"Etc/UTC", "Etc/GMT", "GMT", "Z", "+00:00"}
# Threads that share a session, as a tuner's do, must not read each other's override.
_override_lock = threading.RLock()


@contextmanager
def override_sql_conf(spark: SparkSession, values: Mapping[str, str]) -> Iterator[None]:
    previous_values = {key: spark.conf.get(key, None) for key in values}
    try:
        for key, value in values.items():
            spark.conf.set(key, value)
        yield
    finally:
        for key, previous_value in previous_values.items():
            spark.conf.unset(key) if previous_value is None else spark.conf.set(key, previous_value)


def get_positive_setting(spark: SparkSession, key: str, default: int) -> int:
    """Return the setting `key`, or `default` unless it is a positive integer. Databricks accepts `auto` for some."""
    value = str(spark.conf.get(key)).strip()
    return (int(value) if value.isdecimal() else 0) or default


def get_max_result_bytes(spark: SparkSession) -> int:
    """Return how many bytes one job may collect: at most half of `spark.driver.maxResultSize`, where 0 is no limit."""
    limit = re.match(r"\s*(\d+)([kmgtp]?)", str(spark.conf.get("spark.driver.maxResultSize", "1g")).lower())
    limit_bytes = int(limit[1]) * 1024 ** "_kmgtp".index(limit[2] or "_") if limit else 0
    return min(_MAX_RESULT_BYTES, limit_bytes // 2) or _MAX_RESULT_BYTES


def get_session_time_zone(spark: SparkSession) -> str:
    with _override_lock:
        time_zone = str(spark.conf.get(TIME_ZONE_KEY))
    return "UTC" if time_zone in _UTC_ALIASES else time_zone


@contextmanager
def override_time_zone(spark: SparkSession, time_zone: str | None) -> Iterator[None]:
    """Analyse expressions in `time_zone`, or in the session's if it is None. An analysed plan keeps its time zone."""
    with _override_lock:
        overrides = (
            {TIME_ZONE_KEY: time_zone} if time_zone is not None and time_zone != get_session_time_zone(spark) else {}
        )
        if overrides and is_connect(spark):  # The server analyses the whole plan again for each action.
            raise InputError(
                f"The model evaluates its group expression in the time zone {time_zone!r}, and this Spark Connect "
                f"session uses {get_session_time_zone(spark)!r}. Set {TIME_ZONE_KEY}={time_zone}."
            )
        with override_sql_conf(spark, overrides):
            yield
