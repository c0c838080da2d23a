"""The `arrow` reader: Spark schedules row groups, and each task reads its own columns with pyarrow."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from fairpca_spark.core.decoding.arrays import unwrap_extension
from fairpca_spark.core.decoding.decoder import Columns, Decoder
from fairpca_spark.core.errors import FILE_REPLACED_MESSAGE, ConflictError, InputError
from fairpca_spark.core.features import ColumnPath
from fairpca_spark.core.messages import format_names
from fairpca_spark.formats.parquet.encoding.arrow_schema import open_parquet_file
from fairpca_spark.formats.parquet.encoding.footer import read_plaintext_metadata
from fairpca_spark.formats.parquet.metadata import FileSchema, ParquetFile, get_row_counts
from fairpca_spark.formats.parquet.schemas import convert_footer_schema
from fairpca_spark.spark.aggregation.reader import BatchMapper
from fairpca_spark.spark.fields import FieldIndex
from fairpca_spark.spark.tasks import FILE_OPEN_COST_BYTES, TaskPartitions
from fairpca_spark.storage.filesystems.filesystem import TaskFileSystem
from fairpca_spark.storage.paths.path import StoragePath

_BUFFER_BYTES = 2**20
_BATCH_VALUES = 2**21
_TEXT_TYPES = (pa.string(), pa.large_string())
_DICTIONARY_READABLE_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}


@dataclass(frozen=True)
class FileSplit:
    """A file and its partition values. A task that scans row groups reads only `row_group`."""

    name: str
    row_counts: tuple[int, ...]
    partition: dict[str, Any]
    row_group: int = 0

    @classmethod
    def from_file(cls, file: ParquetFile, partitions: dict[str, dict[str, Any]]) -> "FileSplit":
        return cls(file.name, file.row_counts, partitions[posixpath.dirname(file.name)])


class ColumnReader:
    """Reads some columns of an open file in batches."""

    def __init__(
        self,
        file: pa.NativeFile,
        resolve_paths: Callable[[pa.Schema], list[ColumnPath | pa.Scalar]],
        is_remote: bool = False,
        label_indices: Sequence[int] = (),
    ) -> None:
        """`resolve_paths` gives each column's path in the file, or its constant value."""
        # On a store with slow requests, one large read is faster than many small ones.
        open_file = partial(
            open_parquet_file,
            file,
            pre_buffer=is_remote,
            buffer_size=0 if is_remote else _BUFFER_BYTES,
            page_checksum_verification=True,
        )
        self._file, self._parquet = file, open_file()
        self.row_counts = get_row_counts(self._parquet.metadata)
        schema = self._parquet.schema_arrow
        self._sources = resolve_paths(schema)
        self._stored_paths = [".".join(source) for source in self._sources if isinstance(source, tuple)]
        # Keeping the file's dictionary saves decoding and hashing the text of each row.
        labels = {source[0] for index in label_indices if isinstance(source := self._sources[index], tuple)}
        if names := {field.name for field in schema if field.name in labels and field.type in _TEXT_TYPES}:
            self._parquet = open_file(
                metadata=self._parquet.metadata, read_dictionary=self._select_dictionary_columns(names)
            )

    @classmethod
    def from_split(
        cls,
        file: pa.NativeFile,
        split: FileSplit,
        paths: Sequence[ColumnPath],
        is_remote: bool = False,
        label_indices: Sequence[int] = (),
    ) -> "ColumnReader":
        """Columns that the file lacks are null, and partition columns are constant."""
        partition = {key.lower(): value for key, value in split.partition.items()}

        def resolve_paths(schema: pa.Schema) -> list[ColumnPath | pa.Scalar]:
            fields = {field.name.lower(): field for field in schema}
            return [
                pa.scalar(partition[path[0].lower()])
                if path[0].lower() in partition
                else _resolve_stored_path(fields, path)
                for path in paths
            ]

        reader = cls(file, resolve_paths, is_remote, label_indices)
        if reader.row_counts != split.row_counts:
            raise ConflictError(FILE_REPLACED_MESSAGE)
        return reader

    def iter_batches(self, row_groups: Sequence[int], row_count: int) -> Iterator[Columns]:
        for batch in self._parquet.iter_batches(row_count, row_groups, self._stored_paths, use_threads=False):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield [
                pa.repeat(source, batch.num_rows)
                if isinstance(source, pa.Scalar)
                else reduce(_get_struct_field, source[1:], unwrap_extension(columns[source[0]]))
                for source in self._sources
            ]

    def compute_batch_rows(self, row_group: int) -> int:
        """Return the number of rows that have about _BATCH_VALUES values, counting all the file's columns."""
        metadata = self._plaintext_metadata.row_group(row_group)
        value_count = sum(metadata.column(index).num_values for index in range(metadata.num_columns))
        values_per_row = int(value_count // max(metadata.num_rows, 1)) + 1
        return max(_BATCH_VALUES // values_per_row, 1)

    def _select_dictionary_columns(self, names: set[str]) -> list[str]:
        """Return those of `names` that pyarrow can read as a dictionary in every row group."""
        metadata = self._plaintext_metadata
        row_groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        return [
            name
            for index in range(metadata.num_columns)
            if (name := metadata.schema.column(index).path) in names
            and all(_DICTIONARY_READABLE_ENCODINGS.issuperset(group.column(index).encodings) for group in row_groups)
        ]

    @cached_property
    def _plaintext_metadata(self) -> pq.FileMetaData:
        return read_plaintext_metadata(self._file, self._parquet.metadata)


def _get_struct_field(column: pa.Array, name: str) -> pa.Array:
    return unwrap_extension(pc.struct_field(column, [name]))


def assign_row_groups(
    spark: SparkSession, files: list[ParquetFile], partitions: dict[str, dict[str, Any]]
) -> TaskPartitions:
    splits, costs = [], []
    for file in files:
        file_split, row_bytes = FileSplit.from_file(file, partitions), file.size / max(sum(file.row_counts), 1)
        for row_group, row_count in enumerate(file.row_counts):
            splits.append(FileSplit(file_split.name, file_split.row_counts, file_split.partition, row_group))
            costs.append(row_count * row_bytes + FILE_OPEN_COST_BYTES / len(file.row_counts))
    return TaskPartitions(spark, splits, costs)


@dataclass
class ArrowReader:
    name = "arrow"

    spark: SparkSession
    filesystem: TaskFileSystem
    tasks: TaskPartitions
    decoder: Decoder
    batch_rows: int  # not derived from `decoder`, which may have no features

    def __post_init__(self) -> None:
        self.read_batches: BatchMapper = partial(
            map_batches,
            self.filesystem,
            self.decoder.column_paths,
            self.batch_rows,
            label_indices=self.decoder.label_indices,
        )

    @property
    def task_count(self) -> int:
        return len(self.tasks)

    def map_tasks(self, task_function: Callable[[Iterator[Any]], Iterator[pa.RecordBatch]], schema: str) -> DataFrame:
        return self.tasks.map_tasks(task_function, schema)

    def drop_features(self) -> "ArrowReader":
        return replace(self, decoder=replace(self.decoder, features=()))


def map_batches(
    filesystem: TaskFileSystem,
    paths: list[ColumnPath],
    batch_rows: int | None,
    function: Callable[[Columns], Any],
    splits: Iterator[FileSplit],
    label_indices: Sequence[int] = (),
) -> Iterator[Any]:
    """Yield `function` of each batch in the row groups `splits`. Without `batch_rows`, bound a batch's value count.

    `function` runs while the file is open, so that `open_file` adds the path to its errors.
    """
    for name, group in groupby(splits, lambda split: split.name):
        file_splits = list(group)
        with filesystem.open_file(name) as file:
            reader = ColumnReader.from_split(file, file_splits[0], paths, filesystem.is_remote, label_indices)
            for row_group in (split.row_group for split in file_splits):
                batches = reader.iter_batches([row_group], batch_rows or reader.compute_batch_rows(row_group))
                yield from map(function, batches)


def _resolve_stored_path(fields: dict[str, pa.Field], path: ColumnPath) -> ColumnPath | pa.Scalar:
    """Return `path` in the letter case of `fields`, or a null scalar if they lack it."""
    names = []
    for part in path:
        if part.lower() not in fields:
            return pa.scalar(None)
        field = fields[part.lower()]
        names.append(field.name)
        fields = {child.name.lower(): child for child in field.type} if pa.types.is_struct(field.type) else {}
    return tuple(names)


def validate_features_present(
    root: StoragePath, files: Iterable[ParquetFile], partitions: Mapping[str, Mapping[str, Any]], decoder: Decoder
) -> None:
    """Every row of `files` is to be read, so a missing column is an error unless nulls are encoded or skipped."""

    @cache
    def find_missing_features(file_schema: FileSchema, partition_columns: frozenset[str]) -> list[str]:
        fields = FieldIndex(convert_footer_schema(file_schema))
        stored = (
            feature
            for feature in decoder.features
            if feature.path[0].lower() not in partition_columns and not (feature.is_categorical or feature.is_imputed)
        )
        return [feature.name for feature in stored if fields.find_path(feature.path) is None]

    if decoder.skip_invalid:
        return
    incomplete_files = []
    for file in files:
        partition_columns = frozenset(map(str.lower, partitions[posixpath.dirname(file.name)]))
        if any(file.row_counts) and (names := find_missing_features(file.schema, partition_columns)):
            incomplete_files.append((file.name, names))
    if incomplete_files:
        name, names = incomplete_files[0]
        count_note = f" Files that lack a feature: {len(incomplete_files):,}." if incomplete_files[1:] else ""
        raise InputError(
            f"{root / name!r} has no column {format_names(names)}, so that feature is null in all its rows."
            f"{count_note} Add the column to the file, or exclude the file with --where, or give --invalid skip: a fit "
            "or an audit then skips its rows, and a transform leaves their scores null."
        )
