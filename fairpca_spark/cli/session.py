"""The Spark session of a job: a clone of the caller's if there is one, with Spark's logs disabled while it runs."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from pyspark import SparkContext
from pyspark.sql import SparkSession

from fairpca_spark.cli.process_state import PROCESS_STATE, prepare_embedded_spark
from fairpca_spark.formats.csv import parsing
from fairpca_spark.spark.conf import override_sql_conf
from fairpca_spark.spark.internals import (
    disable_jvm_log,
    get_query_loggers,
    is_connect,
    isolate_session,
    supports_spark_feature,
)
from fairpca_spark.tables.catalog.table import TABLE_PREFIX, CatalogTable
from fairpca_spark.workflows.request import Request


@contextmanager
def open_job_session(request: Request) -> Iterator[SparkSession]:
    with PROCESS_STATE.enter_context(_open_shared_session(request.job, request.verbose)) as shared_session:
        _refresh_tables(shared_session, request.input, request.output)
        try:
            with isolate_session(shared_session) as spark, override_sql_conf(spark, _build_job_conf(spark)):
                yield spark
        finally:
            _refresh_tables(shared_session, request.input if request.is_in_place else None, request.output)


@contextmanager
def _open_shared_session(job: str, verbose: bool) -> Iterator[SparkSession]:
    with ExitStack() as stack:
        if not verbose:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", module=r"pyspark\.")
        spark = _find_active_session() or stack.enter_context(_create_session(job, verbose))
        if not verbose:
            # Spark logs a stack trace for every failed task, even for one invalid value that the job's error names.
            for logger in get_query_loggers():
                stack.callback(setattr, logger, "disabled", logger.disabled)
                logger.disabled = True
            if not is_connect(spark):
                stack.enter_context(disable_jvm_log(spark))
        yield spark


def _refresh_tables(spark: SparkSession, *names: str | None) -> None:
    """The caller's session caches schemas and file lists, and the job's clone would read its cached rows."""
    for name in names:
        if name and name.startswith(TABLE_PREFIX):
            with suppress(Exception):  # The job itself reports a table that it cannot open.
                CatalogTable.from_name(spark, name).refresh()


def _find_active_session() -> SparkSession | None:
    try:
        return SparkSession.active()
    except Exception:  # The exception's class depends on Spark's version.
        return SparkSession.builder.getOrCreate() if SparkContext._active_spark_context else None


def _create_session(job: str, verbose: bool) -> SparkSession:
    builder = SparkSession.builder
    if not {"PYSPARK_GATEWAY_PORT", "SPARK_REMOTE"} & set(os.environ):  # neither spark-submit nor Spark Connect
        builder = builder.config(map=dict(prepare_embedded_spark(verbose))).appName(f"fairpca {job}")
    elif not verbose and "SPARK_REMOTE" not in os.environ:
        builder = builder.config("spark.log.level", "ERROR").config("spark.ui.showConsoleProgress", "false")
    return builder.getOrCreate()


def _build_job_conf(spark: SparkSession) -> dict[str, str]:
    conf = parsing.CSV_SQL_CONF | {
        # Skipping a file would give a wrong result.
        "spark.sql.files.ignoreCorruptFiles": "false",
        "spark.sql.files.ignoreMissingFiles": "false",
        "spark.sql.caseSensitive": "false",
        "spark.sql.variable.substitute": "false",  # A column's name may contain ${...}.
    }
    if not is_connect(spark):
        # Spark would otherwise start a task for each path that it lists.
        conf["spark.sql.sources.parallelPartitionDiscovery.parallelism"] = str(
            4 * spark.sparkContext.defaultParallelism
        )
    if not supports_spark_feature(spark, "corrected_rebase_default"):
        conf |= {f"spark.sql.parquet.{data_type}RebaseModeInWrite": "CORRECTED" for data_type in ("datetime", "int96")}
    return conf
