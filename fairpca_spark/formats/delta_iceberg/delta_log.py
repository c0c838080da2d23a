"""Protocol features and column metadata of a Delta table."""

from typing import Any

from fairpca_spark.spark.internals import read_delta_schema
from fairpca_spark.tables.catalog.table import CatalogTable

GENERATION_KEY = "delta.generationExpression"

# From writer version 7 on, the protocol lists its features instead.
_IMPLYING_WRITER_VERSIONS = {"generatedColumns": ("4", "5", "6"), "identityColumns": ("6",)}


def supports_feature(table: CatalogTable, feature: str) -> bool:
    """Return whether the protocol of `table` allows `feature`. The table need not use it."""
    is_implied = table.properties.get("delta.minWriterVersion") in _IMPLYING_WRITER_VERSIONS.get(feature, ())
    return is_implied or f"delta.feature.{feature}" in table.properties


def read_column_metadata(table: CatalogTable) -> dict[str, dict[str, Any]] | None:
    """Return each column's metadata with Delta's own keys, which SQL hides, or None if the log is not accessible."""
    schema = read_delta_schema(table.spark, location.uri) if (location := table.location) else None
    return schema and {field["name"]: field["metadata"] for field in schema["fields"]}
