"""Spark's rows to Parquet: each task scores them and writes a file with pyarrow, so that no row returns to the JVM."""

import pickle
import uuid
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext
from pyspark.sql import types as T

from fairpca_spark.compute.scorer import Scorer
from fairpca_spark.core.features import ColumnPath
from fairpca_spark.formats.csv.source import CsvSource
from fairpca_spark.formats.parquet.encoding.stored_schemas import SPARK_KEY
from fairpca_spark.formats.parquet.schemas import to_arrow_type
from fairpca_spark.spark.batch_size import limit_batch_rows
from fairpca_spark.spark.failures import UnreachableError, translate_spark_errors
from fairpca_spark.spark.fields import FieldIndex, get_element_type
from fairpca_spark.spark.frame_reader import require_decoder_paths
from fairpca_spark.spark.internals import broadcast_value
from fairpca_spark.spark.packaging import wrap_task_function
from fairpca_spark.spark.result_columns import ResultColumns, RowCounts
from fairpca_spark.spark.sql import GROUP_COLUMN, get_column, select_with_aliases
from fairpca_spark.storage.filesystems.filesystem import TaskFileSystem
from fairpca_spark.storage.filesystems.selection import open_filesystem
from fairpca_spark.storage.paths.hadoop import HadoopConfiguration
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.tables.source import Source

# Both writers store identical values for these types. Dates and timestamps depend on Spark's calendar settings.
_ELEMENT_TYPES = (
    *(T.StringType(), T.BooleanType(), T.FloatType(), T.DoubleType()),
    *(T.ByteType(), T.ShortType(), T.IntegerType(), T.LongType()),
)
_CODECS = {"snappy": "snappy", "zstd": "zstd", "gzip": "gzip", "none": "none", "uncompressed": "none"}
_DEFAULT_SETTINGS = {"spark.sql.files.maxRecordsPerFile": "0", "spark.sql.parquet.writeLegacyFormat": "false"}
_MAX_BATCH_ROWS = 1024  # The copied columns may have long texts, and Spark 3.5 cannot limit a batch's bytes.
_ROW_GROUP_BYTES = 64 * 2**20


class RowWriter:
    def __init__(self, source: Source, scorer: Scorer, result: ResultColumns, dropped: Set[ColumnPath]) -> None:
        """Raise UnreachableError, with the cause as a clause, unless Spark's writer would store the same table."""
        self._spark, decoder = source.spark, scorer.decoder
        self._validate_settings()
        compression = self._get_compression()
        frame = source.read_rows(decoder.grouping)
        fields = FieldIndex(frame.schema)
        scored_paths = require_decoder_paths(fields, decoder)
        kept_paths = [(name,) for name in frame.columns if (name,) not in dropped and name != GROUP_COLUMN]
        indices = {path: index for index, path in enumerate(dict.fromkeys([*kept_paths, *scored_paths]))}
        for path in indices:
            if "parquet.field.id" in fields.by_path[path].metadata:
                raise UnreachableError(f"column {'.'.join(path)!r} has the metadata key parquet.field.id")
            if get_element_type(data_type := fields.by_path[path].dataType) not in _ELEMENT_TYPES:
                raise UnreachableError(f"column {'.'.join(path)!r} has type {data_type.simpleString()}")
        self._frame = select_with_aliases(frame, (get_column(*path) for path in indices))
        text_paths = {
            path
            for feature, path in zip(decoder.features, scored_paths, strict=False)
            if isinstance(source, CsvSource) and not feature.is_categorical
        }
        if text_paths and any(feature.size for feature in decoder.features):
            raise UnreachableError("a feature is an array that is stored as text")
        kept_fields = [
            T.StructField(path[0], T.DoubleType()) if path in text_paths else fields.by_path[path]
            for path in kept_paths
        ]
        schema = pa.schema(
            [*((field.name, to_arrow_type(field.dataType)) for field in kept_fields), *result.build_arrow_schema()],
            {SPARK_KEY: T.StructType([*kept_fields, *result.build_spark_fields()]).json()},
        )
        self._file_writer = _FileWriter(
            scorer,
            result,
            schema,
            compression,
            [indices[path] for path in scored_paths],
            {indices[path] for path in text_paths},
        )

    def write_files(self, directory: StoragePath) -> RowCounts:
        writer = broadcast_value(self._spark, self._file_writer)
        filesystem = open_filesystem(directory)
        write_partition = partial(_write_partition, writer, filesystem, uuid.uuid4().hex)
        batch_rows = min(_MAX_BATCH_ROWS, self._file_writer.scorer.decoder.batch_rows)
        with limit_batch_rows(self._spark, batch_rows), translate_spark_errors():
            rows = self._frame.mapInArrow(wrap_task_function(self._spark, write_partition), "counts binary").collect()
        counts = sum((pickle.loads(row.counts) for row in rows), RowCounts())
        if not rows:  # An empty table needs one file for its schema.
            with filesystem.create_file("part-00000.parquet") as output:
                self._file_writer.write_file(output, [])
        (directory / "_SUCCESS").touch()
        return counts

    def _validate_settings(self) -> None:
        """Only Spark's writer applies its other settings, such as encryption."""
        keys = HadoopConfiguration.from_session(self._spark).list_names(r"^(spark\.hadoop\.)?parquet\.")
        keys += [key for key, default in _DEFAULT_SETTINGS.items() if str(self._spark.conf.get(key)).lower() != default]
        if keys:
            raise UnreachableError(f"only Spark applies the setting {keys[0]}")

    def _get_compression(self) -> str:
        if (codec := str(self._spark.conf.get("spark.sql.parquet.compression.codec")).lower()) not in _CODECS:
            raise UnreachableError(f"the compression codec is {codec}")
        return _CODECS[codec]


@dataclass(frozen=True)
class _FileWriter:
    scorer: Scorer
    result: ResultColumns
    schema: pa.Schema
    """The first columns of a batch, followed by those of `result`."""
    compression: str
    scored_indices: list[int]
    """The index in a batch of each column that `scorer` reads."""
    text_indices: set[int]
    """The indices of the numeric features of a CSV file, which are written as numbers."""

    def write_file(self, output: Any, batches: Iterable[pa.RecordBatch]) -> RowCounts:
        counts = RowCounts()
        with pq.ParquetWriter(
            output,
            self.schema,
            compression=self.compression,
            use_dictionary=[field.name for field in self.schema if not pa.types.is_floating(field.type)],
            write_page_index=True,
            write_page_checksum=True,
            data_page_version="1.0",  # as in `write_chunks`
        ) as writer:
            for row_group in _group_batches(batches, 8 * self.scorer.result_width):
                table, row_counts = self._score_rows([column.combine_chunks() for column in row_group.columns])
                writer.write_table(table)
                counts += row_counts
        return counts

    def _score_rows(self, columns: list[pa.Array]) -> tuple[pa.Table, RowCounts]:
        decoder, inputs = self.scorer.decoder, [columns[index] for index in self.scored_indices]
        for feature_index, index in enumerate(self.scored_indices[: len(decoder.features)]):
            if index in self.text_indices and decoder.text_rules:
                numbers = decoder.text_rules.parse_numbers(columns[index])
                columns[index] = pa.array(numbers, from_pandas=True)
                if np.isfinite(numbers).all():  # Otherwise the text decides what is missing, and is in the message.
                    inputs[feature_index] = columns[index]
        scores = self.result.build_table(*self.scorer.score_batch(inputs))
        kept = columns[: len(self.schema) - scores.num_columns]
        table = pa.Table.from_arrays([*kept, *scores.columns], schema=self.schema)
        return table, RowCounts.from_scores(scores, decoder.count_unseen_rows(inputs))


def _write_partition(
    writer: Any, filesystem: TaskFileSystem, job_id: str, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """`writer` is the broadcast of a _FileWriter. A partition without rows gets no file and no result."""
    if first_batch := next(filter(None, batches), None):
        name = f"part-{TaskContext.get().partitionId():05}-{job_id}.parquet"  # type: ignore[union-attr]
        with filesystem.create_file(name) as output:
            counts = writer.value.write_file(output, chain([first_batch], batches))
        yield pa.RecordBatch.from_pydict({"counts": [pickle.dumps(counts)]})


def _group_batches(batches: Iterable[pa.RecordBatch], result_row_bytes: int) -> Iterator[pa.Table]:
    pending, byte_count = [], 0
    for batch in filter(None, batches):
        pending.append(batch)
        byte_count += batch.get_total_buffer_size() + len(batch) * result_row_bytes
        if byte_count >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(pending)
            pending, byte_count = [], 0
    if pending:
        yield pa.Table.from_batches(pending)
