"""Write to a catalog table of plain files. An existing one is never dropped: its files and columns are replaced."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from urllib.parse import unquote

from pyspark.sql import Column, DataFrame, DataFrameWriter
from pyspark.sql.catalog import Database
from pyspark.sql.types import StructField, StructType

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.conf import override_sql_conf
from fairpca_spark.spark.failures import translate_analysis_errors
from fairpca_spark.spark.fields import quote_identifier
from fairpca_spark.spark.internals import is_connect
from fairpca_spark.spark.result_columns import RowCounts, get_model_id
from fairpca_spark.spark.widening import cast_to_schema
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.storage.paths.resolve import resolve_path
from fairpca_spark.tables.catalog.sink import OVERWRITE_MODE_KEY, CatalogSink
from fairpca_spark.tables.catalog.table import SESSION_CATALOG, quote_string
from fairpca_spark.tables.files.sink import StagedSink
from fairpca_spark.tables.format_detection import detect_table_format
from fairpca_spark.tables.output_validation import reject_foreign_files, reject_hidden_files, validate_table_directory
from fairpca_spark.tables.partitions import PartitionKey, list_non_partition_directories
from fairpca_spark.tables.sink import RowCounter
from fairpca_spark.tables.source import Source

_STAGING_INFIX = "_fairpca_new_"


class MetastoreSink(CatalogSink, StagedSink):
    def _find_directory(self) -> StoragePath | None:
        """Return where the table is or will be, or None if its catalog is a plugin."""
        if self.exists:
            location = self.table.location if self.table.is_in_session_catalog else None
            return location.resolve_links() if location else None
        if self.table.has_plugin_catalog_prefix or self._database.catalog != SESSION_CATALOG:
            return None
        return (
            resolve_path(self.spark, unquote(self._database.locationUri)) / self.table.parts[-1].lower()
        ).resolve_links()

    @cached_property
    def _database(self) -> Database:
        catalog, namespace = self.spark.catalog, self.table.parts[:-1]
        return catalog.getDatabase(quote_identifier(*namespace or [catalog.currentDatabase()]))

    def validate_target(self, source: Source) -> None:
        if self.format == "csv":
            raise InputError("A catalog's CSV table does not round-trip every string. Write CSV to a path.")
        super().validate_target(source)
        if not self.exists:
            self._validate_new_name()
        elif not self.replaces_partitions:
            if reason := self._get_swap_unsupported_reason():
                raise InputError(f"--overwrite cannot replace all of {self!r} safely: {reason}. Drop the table first.")
            self._reject_foreign_files()

    def _validate_new_name(self) -> None:
        directory, name = self._find_directory(), self.table.parts[-1].lower()
        if directory and not re.fullmatch(r"\w+", name, re.ASCII):
            raise InputError(f"Spark allows only letters, digits and '_' in a table name, not {name!r}.")
        if directory and directory.exists():
            raise InputError(
                f"The catalog does not list {self!r}, but its directory {directory!r} exists. Move that, or choose "
                "another --output. Without a metastore, a catalog lasts for only one session."
            )

    def _get_swap_unsupported_reason(self) -> str | None:
        """Return why files written to the table's location would not be its whole content, or None if they would."""
        if is_connect(self.spark):
            return "Spark Connect has no access to its files"
        if (directory := self._find_directory()) is None or self.format not in ("parquet", "orc", "json"):
            return "it is not a Parquet, ORC or JSON table of the session catalog"
        if "Num Buckets" in self.table.details:
            return "it is bucketed"
        if self.format == "json" and "Storage Properties" in self.table.details:
            return "it has JSON reader options"
        if log_format := detect_table_format(directory):
            return f"its location has a transaction log ({log_format})"
        if custom_locations := self.table.list_custom_locations():
            return f"a partition has the custom location {custom_locations[0]!r}"
        return None

    def _reject_foreign_files(self) -> None:
        directory = self._find_directory()
        assert directory
        files = directory.list_files()
        if self.table.details.get("Type") == "EXTERNAL":
            validate_table_directory(directory, files)
        reject_foreign_files(directory, list_non_partition_directories(files))
        reject_hidden_files(directory)

    def write_frame(self, frame: DataFrame, counter: RowCounter) -> RowCounts:
        if not self.exists:
            return self._create_table(frame, counter, self._find_directory())
        if self.replaces_partitions and self._get_swap_unsupported_reason():
            return self._replace_partitions(frame, counter)
        if self.replaces_partitions:
            wrap_swap = partial(self._register_partitions, frame.schema)
            frame = self._convert_to_table_types(frame)
        else:
            frame = self._convert_partition_columns(self._copy_column_comments(frame))
            wrap_swap = partial(self._replace_definition, frame.schema)
        return self.write_staged(partial(self._write_files, frame, counter), wrap_swap)

    def create_writer(self, frame: DataFrame) -> DataFrameWriter:
        """Spark's own INSERT passes the table's options, such as its compression, to the writer too."""
        return (
            super().create_writer(frame).options(**self.table.load_entry().get_storage_options() if self.exists else {})
        )

    def overwrite_partitions(self, frame: DataFrame, condition: Column) -> None:
        dynamic = {OVERWRITE_MODE_KEY: "dynamic", "hive.exec.dynamic.partition.mode": "nonstrict"}
        with override_sql_conf(frame.sparkSession, dynamic):
            frame.write.insertInto(self.table.sql_name, overwrite=True)

    def _convert_partition_columns(self, frame: DataFrame) -> DataFrame:
        """A catalog cannot change the name or type of a partition column."""
        partition_fields = self.existing_table.partition_schema
        self._validate_casts(frame.schema, partition_fields, "It is a partition column, so drop the table first.")
        return cast_to_schema(frame, StructType([*self._list_data_fields(frame.schema), *partition_fields]))

    def _list_data_fields(self, schema: StructType) -> list[StructField]:
        partition_names = {name.lower() for name in self.partition_columns}
        return [field for field in schema if field.name.lower() not in partition_names]

    @contextmanager
    def _register_partitions(self, schema: StructType, partitions: list[PartitionKey]) -> Iterator[None]:
        entry = self.table.load_entry()
        self._record_missing_model_ids(schema)
        yield
        entry.clear_statistics()
        if entry.tracks_partitions:
            clauses = " ".join(_build_partition_clause(self.partition_columns, key) for key in partitions)
            self.table.execute_sql(f"ALTER TABLE {self.table.sql_name} ADD IF NOT EXISTS {clauses}")

    @contextmanager
    def _replace_definition(self, schema: StructType, partitions: list[PartitionKey]) -> Iterator[None]:
        """Set the columns before the swap, since a metastore may reject them, and the model ids after it."""
        entry, fields = self.table.load_entry(), self._list_data_fields(schema)
        unlabeled = [StructField(field.name, field.dataType) if get_model_id(field) else field for field in fields]
        with translate_analysis_errors(f"The catalog refuses the new columns of {self!r}", " Drop the table first."):
            entry.set_data_schema(StructType(unlabeled))
        yield
        entry.clear_statistics()
        self._sync_partitions()
        entry.set_data_schema(StructType(fields))

    def _sync_partitions(self) -> None:
        if self.partition_columns:
            self.table.execute_sql(f"MSCK REPAIR TABLE {self.table.sql_name} SYNC PARTITIONS")

    def _create_table(self, frame: DataFrame, counter: RowCounter, directory: StoragePath | None) -> RowCounts:
        """Write under another name, since the directory of a killed job would block every rerun."""
        table, (*namespace, name) = self.table, self.table.parts
        if directory is None:
            self.create_writer(frame).mode("error").saveAsTable(table.sql_name)
            return counter.count_rows(self.open_existing().load_frame())
        staging_table = quote_identifier(*namespace, f"{name}{_STAGING_INFIX}{uuid.uuid4().hex[:8]}")
        try:
            self.create_writer(frame).saveAsTable(staging_table)
            counts = counter.count_rows(frame.sparkSession.table(staging_table))
            self.check_lock()
            table.execute_sql(f"ALTER TABLE {staging_table} RENAME TO {table.sql_name}")
        finally:
            table.execute_sql(f"DROP TABLE IF EXISTS {staging_table}")
        self._sync_partitions()
        # Clean up last: 0.1.0 dropped a table before this rename, so a leftover may have been its only copy.
        for leftover in directory.parent.list_children() if directory.has_filesystem else ():
            if re.fullmatch(rf"{re.escape(name.lower())}{_STAGING_INFIX}[0-9a-f]{{8}}", leftover):
                table.execute_sql(f"DROP TABLE IF EXISTS {quote_identifier(*namespace, leftover)}")
                (directory.parent / leftover).delete()
        return counts


def _build_partition_clause(names: list[str], key: PartitionKey) -> str:
    values = (
        f"{quote_identifier(name)} = {'NULL' if text is None else quote_string(text)}"
        for name, text in zip(names, key, strict=True)
    )
    return f"PARTITION ({', '.join(values)})"
