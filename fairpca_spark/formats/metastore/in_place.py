"""In-place changes of a Parquet table in Spark's catalog or a Hive metastore, which lists its directories and types."""

import posixpath
import re
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from fairpca_spark.core.errors import InputError, validate_format_version
from fairpca_spark.core.iterables import group_values
from fairpca_spark.formats.catalog_source import CatalogSource
from fairpca_spark.formats.parquet.in_place import (
    build_spark_only_error,
    open_in_place_filesystem,
    validate_partition_filter,
)
from fairpca_spark.formats.parquet.metadata import read_footers
from fairpca_spark.formats.parquet.rewrite.rewriter import FileGroup, ParquetRewriter, detect_concurrent_deletes
from fairpca_spark.formats.parquet.source import find_spark_only_reason
from fairpca_spark.spark.result_columns import get_model_id, is_field_of_result, is_result_field
from fairpca_spark.spark.sql import get_column
from fairpca_spark.storage.locks import LockCheck
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.storage.paths.resolve import resolve_path
from fairpca_spark.tables.format_detection import detect_table_format, select_data_files
from fairpca_spark.tables.in_place import InPlaceWriter, OperationMetrics, TransformSpec, list_error_owners
from fairpca_spark.tables.model_ids import get_model_ids
from fairpca_spark.tables.partitions import (
    DIRECTORY_COLUMN,
    build_partition_frame,
    parse_partition_path,
    select_directories,
)

FORMAT_VERSION = 1
_ADDED_KEY = "fairpca_in_place"
"""In the metadata of a column that was added here, with the format's version."""
_FEATURES_KEY = "fairpca_features"
"""In the metadata of a result's first column: the names of the top-level columns that its features are read from."""


class MetastoreWriter(InPlaceWriter):
    source: CatalogSource

    def __init__(self, source: CatalogSource, root: StoragePath, check_lock: LockCheck) -> None:
        self.source = source
        self._root = root
        self._check_lock = check_lock
        self._entry = source.table.load_entry()
        if table_format := detect_table_format(root):
            raise InputError(
                f"The directory of {source.table!r} has a log ({table_format}), which --in-place would not "
                "update. Use --output."
            )
        options = " ".join(self._entry.get_storage_options())
        if option := re.search("recursiveFileLookup|pathGlobFilter", options, re.IGNORECASE):
            raise InputError(
                f"{source.table!r} selects its files with {option[0]}. Give its directory, or use --output."
            )
        for field in self._entry.read_data_schema():
            validate_format_version(
                field.metadata.get(_ADDED_KEY, FORMAT_VERSION), FORMAT_VERSION, f"Column {field.name!r}"
            )

    def transform(self, spec: TransformSpec) -> OperationMetrics:
        schema, result = self._entry.read_data_schema(), spec.result
        result.validate_no_name_conflict(self._entry.partition_schema.names)
        spec, is_same_type = spec.with_error_columns(list_error_owners(schema)), result.has_same_types(schema)
        stale_columns = spec.find_stale_columns(
            {field.name: get_model_id(field) for field in schema}, repr(self.source.table), is_same_type
        )
        directory_uris = None
        if spec.where is not None:
            validate_partition_filter(self.source.spark, self._entry.partition_schema, spec.where)
            directory_uris = select_directories(self._build_partition_frame(), spec.where)
        self._validate_arrow_readable(spec)
        preceding_columns = list(takewhile(lambda name: name not in stale_columns, schema.names))
        if not preceding_columns:
            raise InputError(
                f"Column {stale_columns[0]!r} is the first of {self.source.table!r}, and an appended column "
                "cannot be the first of a file, so readers that match columns by position would misread them all. "
                "Use --output."
            )
        metrics = self._rewriter.transform(spec, directory_uris, get_model_ids(schema), preceding_columns)
        model_ids = {get_model_id(field) for field in schema if field.name in stale_columns}
        if not (is_same_type and spec.has_column_names(stale_columns) and model_ids == {result.model_id}):
            added = result.build_spark_fields()
            for field in added:
                field.metadata = field.metadata | {_ADDED_KEY: FORMAT_VERSION}
            features = dict.fromkeys(feature.path[0] for feature in spec.scorer.decoder.features)
            added[0].metadata[_FEATURES_KEY] = list(features)
            self._replace_columns(stale_columns, added)
        return metrics

    def restore_table(self, result_name: str | None) -> OperationMetrics:
        appended = self._rewriter.select_appended_columns(result_name)
        other_results = self._rewriter.select_appended_columns(None) - appended
        fields = [
            field
            for field in self._entry.read_data_schema()
            if (_ADDED_KEY in field.metadata or (field.name in appended and is_result_field(field)))
            and (result_name is None or is_field_of_result(field, result_name))
            and field.name not in other_results
        ]
        self._validate_features_exist(fields, appended)
        added = [field.name for field in fields]
        # The catalog is updated first, so that no reader sees a restored file's rows as rows with null scores.
        metrics = self._rewriter.restore_table(
            result_name, before_commit=lambda: self._replace_columns(added, []) if added else None
        )
        return replace(metrics, columns=sorted(appended.union(added)))

    def _validate_features_exist(self, fields: list[T.StructField], appended: set[str]) -> None:
        """Refuse to drop `fields` that could not be recomputed. CREATE TABLE AS SELECT copies their metadata too."""
        names = {name.lower() for name in self.source.schema.names}
        recorded_model_ids = {get_model_id(field) for field in fields if _FEATURES_KEY in field.metadata}
        for field in fields:
            message = f"Column {field.name!r} of {self.source.table!r} may be the only copy of its scores"
            if missing := [name for name in field.metadata.get(_FEATURES_KEY, []) if name.lower() not in names]:
                raise InputError(f"{message}: the table no longer has their feature {missing[0]!r}.")
            # Release 0.1.0 recorded no features, but a file that was appended to still has them.
            is_unknown = get_model_id(field) not in recorded_model_ids and field.name not in appended
            if is_unknown and self._rewriter.has_column(field.name):
                raise InputError(
                    f"{message}: its features are not recorded, and another writer wrote every file that has it. "
                    "If the table has the features, run transform --in-place first."
                )

    def _replace_columns(self, removed: list[str], added: list[T.StructField]) -> None:
        """`added` takes the position of `removed`, for writers that match columns by position."""
        self._check_lock()
        fields = self._entry.read_data_schema().fields
        start = next((index for index, field in enumerate(fields) if field.name in removed), len(fields))
        kept = [field for field in fields if field.name not in removed]
        self._entry.set_data_schema(T.StructType([*kept[:start], *added, *kept[start:]]))

    def _validate_arrow_readable(self, spec: TransformSpec) -> None:
        decoder = spec.scorer.decoder
        fields = [self.source.fields.require_field(path, "read by the model") for path in decoder.column_paths]
        file_schemas = (file.schema for group in self._file_groups for file in group.files)
        if reason := find_spark_only_reason(decoder.grouping, [field.dataType for field in fields], file_schemas):
            raise build_spark_only_error(reason)
        if names := [field.name for field in fields if "EXISTS_DEFAULT" in field.metadata]:
            raise build_spark_only_error(f"only Spark fills in the default of column {names[0]!r}")

    def _build_partition_frame(self) -> DataFrame:
        text_schema = T.StructType([T.StructField(name, T.StringType()) for name in self._entry.partition_schema.names])
        frame = build_partition_frame(
            self.source.spark, text_schema, {uri: values for uri, (_, values) in self._directories.items()}
        )
        typed_columns = (
            get_column(field.name).cast(field.dataType).alias(field.name) for field in self._entry.partition_schema
        )
        return frame.select(DIRECTORY_COLUMN, *typed_columns)

    @cached_property
    def _file_names_by_directory(self) -> dict[str, list[str]]:
        """Keyed by URI. One listing of the root is much faster than one for each partition."""
        return group_values(
            ((self._root / file).parent.uri, posixpath.basename(file)) for file in self._root.list_files()
        )

    @cached_property
    def _directories(self) -> dict[str, tuple[StoragePath, dict[str, str | None]]]:
        """The path and the partition values, as text, of each directory that Spark reads, keyed by URI."""
        root = self._root
        if not self._entry.partition_schema.fields:
            return {root.uri: (root, {})}
        if not self._entry.tracks_partitions:
            relative_paths = map(root.get_relative_path, self._file_names_by_directory)
            return {(root / path).uri: (root / path, parse_partition_path(path)) for path in relative_paths}
        directories = {}
        for uri, partition_path, _ in self._entry.iter_partitions():
            path = (
                root / root.get_relative_path(uri)
                if uri.startswith(root.uri + "/")
                else resolve_path(self.source.spark, uri)
            )
            if path.uri in directories:
                raise InputError(f"Two partitions of {self.source.table!r} share the directory {path!r}. Use --output.")
            directories[path.uri] = path, parse_partition_path(partition_path)
        return directories

    @cached_property
    def _file_groups(self) -> list[FileGroup]:
        values = {
            row[0]: dict(zip(self._entry.partition_schema.names, row[1:], strict=True))
            for row in self._build_partition_frame().collect()
        }
        by_filesystem = group_values((directory.prefix, directory) for directory, _ in self._directories.values())
        return [self._build_file_group(directories, values) for directories in by_filesystem.values()]

    def _build_file_group(self, directories: list[StoragePath], values: dict[str, dict[str, Any]]) -> FileGroup:
        """`directories` are on one filesystem. `values` has the typed partition values for each URI."""
        table_root = self._root
        paths = [
            directory.path for directory in (*directories, table_root) if directory.prefix == directories[0].prefix
        ]
        root = directories[0] / posixpath.commonpath(paths)
        names, levels = [], set()
        for directory in directories:
            if table_root.is_prefix_of(directory):
                children = self._file_names_by_directory.get(directory.uri, [])
                levels.add(
                    (root.get_relative_path(table_root.uri), directory.path.count("/") - table_root.path.count("/"))
                )
            else:
                children = [name for name in directory.list_files() if name and "/" not in name]
                levels.add((root.get_relative_path(directory.uri), 0))
            names += [root.get_relative_path((directory / name).uri) for name in select_data_files(children)]
        filesystem = open_in_place_filesystem(root)
        with detect_concurrent_deletes(root / name for name in names):
            files = read_footers(self.source.spark, filesystem, names)
        partitions = {root.get_relative_path(directory.uri): values[directory.uri] for directory in directories}
        return FileGroup(
            root, filesystem, files, partitions, levels, table_root if table_root.prefix == root.prefix else None
        )

    @cached_property
    def _rewriter(self) -> ParquetRewriter:
        return ParquetRewriter(self.source.spark, self._file_groups, self._check_lock)
