"""The two options that are SQL, `--where` and `--group-sql`: check them, and find the columns that they read."""

import re
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from dataclasses import replace
from functools import cache

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.features import ColumnPath, Grouping
from fairpca_spark.spark.column_selection import validate_group_type
from fairpca_spark.spark.conf import get_session_time_zone, override_time_zone
from fairpca_spark.spark.failures import translate_analysis_errors
from fairpca_spark.spark.fields import FieldIndex, quote_identifier
from fairpca_spark.spark.internals import get_query_loggers
from fairpca_spark.spark.overrides import override_value

GROUP_COLUMN = "__fairpca_group"
"""The temporary column for the value of a group's SQL expression."""

VARIABLE_PREFIX = "${"
"""Starts a variable that Spark's SQL parser substitutes, even inside quotes."""

_SUBSTITUTE_KEY = "spark.sql.variable.substitute"

_KEYWORDS = "case|when|then|else|end|and|or|not|in|is|null|true|false|between|like|ilike|rlike|div"
_FUNCTIONS = "lower|upper|trim|concat|substr|substring|length|if|coalesce|nvl|floor|ceil|round|abs|pmod|least|greatest"
_ZONE_INDEPENDENT_TOKEN = re.compile(
    rf"""\s+ | '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" | \d+(?:e\d+)?\b | (?:{_KEYWORDS})\b | (?!--|/\*)[-+*/%<>=!|&(),.]
    | (?:{_FUNCTIONS})\s*\(
    | (?P<name>\w+\b|`(?:[^`]|``)+`(?!`)) (?!\s*[('"\d])  # not a function call or a typed literal""",
    re.IGNORECASE | re.VERBOSE,
)

_is_probing: ContextVar[bool] = ContextVar("is_probing", default=False)


def apply_filter(frame: DataFrame, where: str | None) -> DataFrame:
    return _analyze_sql(frame.sparkSession, lambda: frame.where(where), "--where", where) if where else frame


def add_group_column(frame: DataFrame, grouping: Grouping) -> DataFrame:
    """Add GROUP_COLUMN, evaluated in `grouping.time_zone`. Return `frame` itself if `grouping` has no SQL."""
    if not (sql := grouping.sql):
        return frame
    # A model carries this expression, and a model from elsewhere must not be able to call into the JVM.
    if re.search(r"\b(try_reflect|reflect|java_method|identifier)\b\W*[(/-]", sql, re.IGNORECASE):
        raise InputError(f"--group-sql {sql!r} calls a function by name or by reflection, which a group may not do.")
    with override_time_zone(frame.sparkSession, grouping.time_zone):
        grouped = _analyze_sql(
            frame.sparkSession, lambda: frame.withColumn(GROUP_COLUMN, F.expr(sql)), "--group-sql", sql
        )
    validate_group_type(sql, grouped.schema[GROUP_COLUMN].dataType)
    return grouped


def bind_time_zone(spark: SparkSession, fields: FieldIndex, grouping: Grouping) -> Grouping:
    """Return `grouping` with the session's time zone, unless its SQL is known to be independent of it."""
    if not grouping.sql:
        return grouping
    types = [(path[-1].lower(), field.dataType) for path, field in fields.by_path.items()]
    timestamp_names = {name for name, data_type in types if "timestamp" in data_type.simpleString()}
    if is_time_zone_independent(grouping.sql, {name for name, _ in types} - timestamp_names):
        return grouping
    return replace(grouping, time_zone=get_session_time_zone(spark))


def is_time_zone_independent(sql: str, column_names: Collection[str]) -> bool:
    """Return whether `sql` has only operators, _FUNCTIONS, untyped literals and the lowercase `column_names`."""
    offset = 0
    while token := _ZONE_INDEPENDENT_TOKEN.match(sql, offset):
        if token["name"] and token["name"].strip("`").lower() not in column_names:
            return False
        offset = token.end()
    return offset == len(sql)


def contains_identifier(sql: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name.replace('`', '``'))}(?!\w)", sql, re.IGNORECASE))


def find_group_paths(spark: SparkSession, schema: StructType, grouping: Grouping) -> list[ColumnPath]:
    """Return the columns that `grouping` reads. For SQL, these are the ones without which Spark cannot resolve it."""
    if not (sql := grouping.sql):
        return list(grouping.columns)
    return [
        path
        for path, field in FieldIndex(schema).by_path.items()
        if not isinstance(field.dataType, StructType)
        and all(contains_identifier(sql, part) for part in path)
        and not can_resolve_sql(spark, StructType([_rename_field(column, path) for column in schema]), sql)
    ]


def can_resolve_sql(spark: SparkSession, schema: StructType, sql: str) -> bool:
    nulls = [
        F.lit(None).cast(field.dataType).alias(field.name) for field in schema if contains_identifier(sql, field.name)
    ]
    _install_log_filter()
    try:
        with override_value(_is_probing.set, True, previous_value=_is_probing.get()):
            return bool(spark.range(0).select(*nulls).select(F.expr(sql)).schema)
    except (AnalysisException, ParseException):
        return False


def get_column(*path: str) -> Column:
    return F.col(quote_identifier(*path))


def select_with_aliases(frame: DataFrame, columns: Iterable[Column]) -> DataFrame:
    """Name `columns` by index. mapInArrow finds columns by unquoted name, so the user's names must not reach it."""
    return frame.select(*(column.alias(f"c{index}") for index, column in enumerate(columns)))


def _rename_field(field: StructField, path: ColumnPath) -> StructField:
    """Return `field`, renamed if it is at `path`, or with its descendant at `path` renamed."""
    if field.name != path[0]:
        return field
    if isinstance(field.dataType, StructType) and path[1:]:
        return StructField(field.name, StructType([_rename_field(child, path[1:]) for child in field.dataType]))
    return StructField(GROUP_COLUMN, field.dataType)


def _analyze_sql(spark: SparkSession, build_frame: Callable[[], DataFrame], option: str, sql: str) -> DataFrame:
    """Return `build_frame()`, in which `sql` is the value of `option`.

    Outside a quoted name, ${...} could be text or a variable. Inside one it is text, if substitution is off.
    """
    if VARIABLE_PREFIX in re.sub("`[^`]*`", "", sql):
        raise InputError(
            f"{option} {sql!r} contains {VARIABLE_PREFIX!r}, and variables are not substituted. Write the value "
            "itself, or '$' '{' for that text."
        )
    if VARIABLE_PREFIX in sql and str(spark.conf.get(_SUBSTITUTE_KEY)).lower() == "true":
        raise InputError(f"{option} {sql!r} names a column that Spark would substitute. Set {_SUBSTITUTE_KEY}=false.")
    with translate_analysis_errors(f"{option} {sql!r} is not valid for the input"):
        frame = build_frame()
        frame.schema  # noqa: B018 (Spark Connect analyses only when asked)
    return frame


@cache
def _install_log_filter() -> None:
    """Drop the analysis errors that `can_resolve_sql` expects. From Spark 4 on, PySpark logs one even if it is caught.

    Only the probing thread's records are dropped, since other threads may run the caller's own queries.
    """
    for logger in get_query_loggers():
        logger.addFilter(lambda _: not _is_probing.get())
