"""Keep the old values that a Delta UPDATE would derive again in the job's time zone."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import functions as F
from pyspark.sql.types import TimestampType

from fairpca_spark.core.errors import InputError
from fairpca_spark.formats.delta_iceberg.delta_log import GENERATION_KEY, read_column_metadata, supports_feature
from fairpca_spark.formats.delta_iceberg.update_sql import parenthesize_sql
from fairpca_spark.spark.conf import TIME_ZONE_KEY, get_session_time_zone, override_sql_conf
from fairpca_spark.spark.fields import quote_identifier
from fairpca_spark.spark.sql import get_column
from fairpca_spark.tables.catalog.table import CatalogTable

_UTC_PARTITIONS_KEY = "spark.databricks.delta.write.utcTimestampPartitionValues"
# Their difference is no multiple of a usual partition's length.
_PROBE_TIME_ZONES = ("UTC", "+00:17")


@contextmanager
def preserve_old_values(table: CatalogTable, condition: str) -> Iterator[dict[str, str]]:
    """Yield the assignments that an update of the rows in `condition` needs, or raise InputError if none suffice."""
    is_delta = table.provider == "delta"
    assignments = _assign_generated_columns(table, condition) if is_delta else {}
    with override_sql_conf(table.spark, _choose_partition_encoding(table) if is_delta else {}):
        yield assignments


def _assign_generated_columns(table: CatalogTable, condition: str) -> dict[str, str]:
    """Delta checks a generated column that is assigned, and recomputes one that is not."""
    if not supports_feature(table, "generatedColumns"):
        return {}
    frame, metadata = table.load_frame(), read_column_metadata(table)
    if metadata is None:  # Any column may be generated.
        if supports_feature(table, "identityColumns"):
            raise InputError(
                f"{table!r} may have both generated and identity columns, and this session cannot read its log to "
                "tell them apart. Use spark-submit, or --output."
            )
        return {name: quote_identifier(name) for name in frame.columns}
    expressions = {name: keys[GENERATION_KEY] for name, keys in metadata.items() if GENERATION_KEY in keys}
    for name, expression in expressions.items():
        if not frame.where(
            f"{condition} AND NOT ({quote_identifier(name)} <=> {parenthesize_sql(expression)})"
        ).isEmpty():
            raise InputError(
                f"Column {name!r} of {table!r} is generated as {expression}, which differs from its stored values in "
                f"the time zone {get_session_time_zone(table.spark)!r}, so Delta cannot update those rows unchanged. "
                f"Set {TIME_ZONE_KEY} to the zone that they were written in, or use --output."
            )
    return {name: quote_identifier(name) for name in expressions}


def _choose_partition_encoding(table: CatalogTable) -> dict[str, str]:
    """The log has a timestamp partition's value in UTC, or with no zone. Writing it the other way would change it."""
    schema = table.load_frame().schema
    names = [name for name in table.partition_columns if schema[name].dataType == TimestampType()]
    if not names:
        return {}

    def read_instants(time_zone: str) -> set[int]:
        with override_sql_conf(table.spark, {TIME_ZONE_KEY: time_zone}):
            instants = F.explode(F.array(*(F.unix_micros(get_column(name)) for name in names)))
            return {row[0] for row in table.load_frame().select(instants).distinct().dropna().collect()}

    first, second = map(read_instants, _PROBE_TIME_ZONES)
    if first != second and first & second:
        raise InputError(
            f"The log of {table!r} has values of the partition column {names[0]!r} both in UTC and with no time zone, "
            "and an update would write them all one way. Rewrite the table, or use --output."
        )
    return {_UTC_PARTITIONS_KEY: str(first == second).lower()}
