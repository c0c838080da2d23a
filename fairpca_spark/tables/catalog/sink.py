"""The base class of outputs that have a SQL identifier."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import and_

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.fields import quote_identifier
from fairpca_spark.spark.result_columns import RowCounts, format_model_comment, get_model_id
from fairpca_spark.spark.sql import get_column
from fairpca_spark.spark.widening import can_cast_safely, cast_to_schema
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.tables.catalog.table import CatalogTable
from fairpca_spark.tables.model_ids import get_model_ids
from fairpca_spark.tables.partitions import build_key_column, reject_missing_partitions
from fairpca_spark.tables.sink import RowCounter, Sink
from fairpca_spark.tables.source import Source

OVERWRITE_MODE_KEY = "spark.sql.sources.partitionOverwriteMode"


@dataclass(repr=False)
class CatalogSink(Sink):
    """An existing table keeps its catalog entry and its partitioning. Only its rows and columns are replaced."""

    table: CatalogTable

    def __repr__(self) -> str:
        return f"the table {self.table!r}"

    @property
    def location(self) -> StoragePath | None:
        return self.table.location if self.exists else None

    @cached_property
    def exists(self) -> bool:
        if exists := self.table.exists():
            self.table.refresh()
        return exists

    def refresh(self) -> None:
        super().refresh()
        self.table = replace(self.table)  # A copy has no cached description or properties.

    @property
    def partition_columns(self) -> list[str]:
        return self.existing_table.partition_columns if self.exists else self.scope.schema.names

    def validate_target(self, source: Source) -> None:
        # It comes first, since the next check may advise dropping the table.
        if self.exists and (path := self._find_overlapping_path(source)):
            raise InputError(f"{self!r} keeps files in {path!r}, which is an input of this job or overlaps one.")
        self._validate_table()
        super().validate_target(source)

    def _find_overlapping_path(self, source: Source) -> StoragePath | None:
        paths = self.table.list_custom_locations() if self.location else []
        return next((path for path in paths if source.overlaps_path(path.resolve_links())), None)

    def _validate_table(self) -> None:
        namespace = self.table.parts[:-1]
        has_database_name = len(namespace) > self.table.has_plugin_catalog_prefix
        if (
            has_database_name
            and not self.exists
            and not self.spark.catalog.databaseExists(quote_identifier(*namespace))
        ):
            raise InputError(f"There is no database {'.'.join(namespace)!r} for {self!r}. Create it first.")
        if self.exists and self.overwrite and self.table.provider != self.format:
            raise InputError(
                f"{self.table!r} is {self.table.provider or 'a view'}, so a {self.format} table cannot replace it. "
                "Drop it first."
            )

    def validate_columns(self, schema: StructType) -> None:
        super().validate_columns(schema)
        names = {name.lower() for name in schema.names}
        if missing := [name for name in self.partition_columns if name.lower() not in names]:
            raise InputError(
                f"{self!r} is partitioned by {missing[0]!r}, and the rows to write have no such column. "
                "Drop the table first, or choose another --output."
            )

    @abstractmethod
    def overwrite_partitions(self, frame: DataFrame, condition: Column) -> None:
        """`frame` has the table's columns, and `condition` selects exactly its partitions."""

    def _replace_partitions(self, frame: DataFrame, counter: RowCounter) -> RowCounts:
        names, converted = self.partition_columns, self._convert_to_table_types(frame)
        partitions = converted.select(*map(get_column, names), build_key_column(names)).distinct().collect()
        reject_missing_partitions(
            self.scope, self.existing_table.load_frame(), {tuple(row[-1]) for row in partitions}, self
        )
        if not partitions:
            self.reject_empty_input()
        condition = _build_partition_condition(names, partitions)
        self.check_lock()
        self._record_missing_model_ids(frame.schema)
        self.overwrite_partitions(converted, condition)
        self.table.refresh()
        return counter.count_rows(self.table.load_frame().where(condition))

    def _convert_to_table_types(self, frame: DataFrame) -> DataFrame:
        self._validate_casts(frame.schema, self.existing_table.schema, "Omit --where to replace the whole table.")
        return cast_to_schema(frame, self.existing_table.schema)

    def _validate_casts(self, schema: StructType, table_fields: StructType, remedy: str) -> None:
        """Raise InputError unless `table_fields` can store `schema`. Spark's cast would truncate a fraction."""
        data_types = {field.name.lower(): field.dataType for field in schema}
        for field in table_fields:
            if not can_cast_safely(field.dataType, new_type := data_types[field.name.lower()]):
                raise InputError(
                    f"Column {field.name!r} is {field.dataType.simpleString()} in {self!r}, which cannot store the "
                    f"{new_type.simpleString()} of the rows to write. {remedy}"
                )

    def _record_missing_model_ids(self, schema: StructType) -> None:
        """Record the model ids of `schema` in the table's columns that have none, which the checks found empty."""
        labeled = {name.lower() for name in get_model_ids(self.existing_table.schema)}
        self._set_model_comments({field.name: field for field in schema if field.name.lower() not in labeled})

    def _set_model_comments(self, fields: Mapping[str, StructField]) -> None:
        """Write the model id of each of `fields` that has one to the comment of the column that is its key."""
        for name, field in fields.items():
            if get_model_id(field):
                self.table.set_comment(name, format_model_comment(field))

    def _copy_column_comments(self, frame: DataFrame) -> DataFrame:
        """A comment that is a model id belongs to the old values, and is not copied."""
        comments = {
            field.name.lower(): {"comment": field.metadata["comment"]}
            for field in self.existing_table.schema
            if field.metadata.get("comment") and not get_model_id(field)
        }
        columns = (
            get_column(field.name).alias(
                field.name,
                metadata=field.metadata | ({} if get_model_id(field) else comments.get(field.name.lower(), {})),
            )
            for field in frame.schema
        )
        return frame.select(*columns) if comments else frame


def _build_partition_condition(names: list[str], rows: list[Row]) -> Column:
    """Build a balanced tree, since a long chain of ORs overflows Spark's stack."""
    if len(rows) > 1:
        return _build_partition_condition(names, rows[::2]) | _build_partition_condition(names, rows[1::2])
    return reduce(and_, (get_column(name).eqNullSafe(F.lit(rows[0][index])) for index, name in enumerate(names)))
