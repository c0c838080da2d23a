"""Write a source's rows, with their scores, to a sink."""

import logging
from collections.abc import Set
from dataclasses import replace
from typing import TypeGuard

from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from fairpca_spark.compute.scorer import Scorer
from fairpca_spark.core.decoding.decoder import Decoder
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.features import NO_GROUPING, ColumnPath, split_features
from fairpca_spark.core.messages import format_names
from fairpca_spark.formats.csv.casts import TextArrayFeatures
from fairpca_spark.formats.parquet.arrow_frame import KEEP_TYPES_REMEDY
from fairpca_spark.formats.parquet.row_writer import RowWriter
from fairpca_spark.formats.parquet.sink import copy_with_result
from fairpca_spark.formats.parquet.source import ParquetSource
from fairpca_spark.spark.aggregation.batch_sum import sum_batches
from fairpca_spark.spark.batch_size import limit_batch_rows
from fairpca_spark.spark.conf import override_sql_conf
from fairpca_spark.spark.dropped_columns import drop_columns
from fairpca_spark.spark.failures import translate_analysis_errors, translate_spark_errors
from fairpca_spark.spark.result_columns import ResultColumns, RowCounts
from fairpca_spark.spark.transform import add_result_columns
from fairpca_spark.storage.filesystems.selection import fall_back_to_spark, find_filesystem, open_filesystem
from fairpca_spark.tables.files.sink import DirectorySink
from fairpca_spark.tables.output_validation import validate_no_path_overlap
from fairpca_spark.tables.sink import RowCounter, Sink
from fairpca_spark.tables.source import Source

log = logging.getLogger(__name__)


def validate_output(source: Source, sink: Sink, result: ResultColumns, dropped: Set[ColumnPath]) -> StructType:
    """Raise InputError if `sink` cannot store the output. Return the input's columns without the `dropped` paths."""
    result.validate_no_name_conflict(source.schema.names)
    kept_schema = _build_schema_without(source, dropped) if dropped else source.schema
    kept_names = set(kept_schema.names)
    fields = [*(field for field in source.schema if field.name in kept_names), *result.build_spark_fields()]
    sink.validate_types(fields)
    sink.validate_columns(StructType(fields))
    return kept_schema


def write_scores(
    source: Source, sink: Sink, scorer: Scorer, result: ResultColumns, reader: str, dropped: Set[ColumnPath]
) -> tuple[str, RowCounts]:
    """Return the name of the reader that was used, and the counts of the written rows."""

    source.validate_whole_row_reader(scorer.decoder, reader)
    with sink.hold_lock():
        validate_no_path_overlap({"--output": sink.location} if sink.location else {}, source)
        sink.validate_target(source)
        kept_schema = validate_output(source, sink, result, dropped)
        if isinstance(source, ParquetSource):
            source.validate_features_present(scorer.decoder)
            if counts := _copy_parquet_files(source, sink, scorer, result, kept_schema, reader, bool(dropped)):
                return "arrow", counts
            if durations := source.find_duration_columns():
                log.warning(
                    f"Spark writes durations as integers in their stored unit: {format_names(durations)}. "
                    f"{KEEP_TYPES_REMEDY}"
                )
        if reader != "spark" and _is_parquet_directory(sink) and not sink.partition_columns:
            with fall_back_to_spark("Using Spark's Parquet writer"):
                return "spark", sink.write_staged(RowWriter(source, scorer, result, dropped).write_files)
        unseen_count = _count_unseen_rows(source, scorer.decoder, reader)
        return "spark", replace(
            _write_with_spark(source, sink, scorer, result, dropped), unseen_category_rows=unseen_count
        )


def _build_schema_without(source: Source, dropped: Set[ColumnPath]) -> StructType:
    """Return the schema of `source` without `dropped`. It opens no file, since Spark may be unable to."""
    # createDataFrame would make the job's clone the caller's active session.
    empty = source.spark.range(0).select(F.lit(None).cast(source.schema).alias("row")).select("row.*")
    return drop_columns(empty, dropped).schema


def _is_parquet_directory(sink: Sink) -> TypeGuard[DirectorySink]:
    """Return whether `sink` is one that Python can write."""
    return isinstance(sink, DirectorySink) and sink.format == "parquet" and bool(find_filesystem(sink.directory))


def _count_unseen_rows(source: Source, decoder: Decoder, reader: str) -> int:
    """Read the categorical features once more, since Spark's writer returns nothing about the rows."""
    if not (features := tuple(split_features(decoder.features)[1])):
        return 0
    decoder = replace(decoder, features=features, grouping=NO_GROUPING)
    return source.run_scan(decoder, reader, lambda rows: sum_batches(rows, rows.decoder.count_unseen_rows)) or 0


def _write_with_spark(
    source: Source, sink: Sink, scorer: Scorer, result: ResultColumns, dropped: Set[ColumnPath]
) -> RowCounts:
    text_arrays = TextArrayFeatures.from_decoder(source.fields, scorer.decoder)
    rows = text_arrays.split_arrays(source.read_rows(scorer.decoder.grouping))
    frame = add_result_columns(rows, scorer.projection, scorer.decoder, result)
    frame = text_arrays.drop_copies(frame, restores_text=sink.format == "csv")
    if sink.format != "csv":
        numbers = tuple(
            replace(feature, fill_values=None)  # The output keeps a missing number.
            for feature in scorer.decoder.features
            if not feature.is_categorical and source.fields.find_path(feature.path) not in dropped
        )
        frame = source.cast_features(frame, replace(scorer.decoder, features=numbers)) if numbers else frame
    frame = drop_columns(frame, dropped) if dropped else frame
    # Parsing many columns makes one generated method that is too long for the JVM to compile.
    short_methods = {"spark.sql.codegen.hugeMethodLimit": "8000"} if source.text_rules else {}
    with (
        translate_analysis_errors(f"Spark cannot write {sink!r}"),  # such as a column name that the format rejects
        limit_batch_rows(source.spark, scorer.decoder.batch_rows),
        override_sql_conf(source.spark, short_methods),
        translate_spark_errors(),
    ):
        return sink.write_frame(frame, RowCounter(result.names[0], scorer.decoder.skip_invalid))


def _copy_parquet_files(
    source: ParquetSource,
    sink: Sink,
    scorer: Scorer,
    result: ResultColumns,
    kept_schema: StructType,
    reader: str,
    drops_columns: bool,
) -> RowCounts | None:
    """Write a copy of each input file with `result` appended. Return None if Spark must write the output instead."""
    has_mixed_types = drops_columns and not source.has_uniform_types({name.lower() for name in kept_schema.names})
    if reader == "spark" or (has_mixed_types and reader != "arrow"):  # Only Spark widens the files to one schema.
        return None
    if has_mixed_types:
        log.warning(
            "The kept columns differ among the input's files, and --reader arrow keeps each file's types. "
            "Use --reader auto to write one schema."
        )
    dropped = {name.lower() for name in set(source.schema.names).difference(kept_schema.names)}
    with fall_back_to_spark("Writing through Spark. On the executors", is_allowed=reader != "arrow"):
        if not (reason := _get_copy_unsupported_reason(source, sink, scorer, result, kept_schema)):
            assert isinstance(sink, DirectorySink)
            return sink.write_staged(
                lambda staged: copy_with_result(source, staged, open_filesystem(staged), scorer, result, dropped)
            )
    if reader == "arrow" and drops_columns:
        raise InputError(
            f"--reader arrow cannot be used with --drop-features or --keep-columns, since {reason}. Use --reader auto."
        )
    if reader == "arrow":
        log.warning(f"Spark reads the rows for --output, since {reason}.")
    return None


def _get_copy_unsupported_reason(
    source: ParquetSource, sink: Sink, scorer: Scorer, result: ResultColumns, kept_schema: StructType
) -> str | None:
    """Return why the output cannot be made of copies of the input's column chunks, or None if it can."""
    if reason := source.get_arrow_unsupported_reason(scorer.decoder):
        return reason
    if not _is_parquet_directory(sink):
        return "the output is not a Parquet directory that Python can open"
    for field in kept_schema:
        if field.dataType.simpleString() != source.schema[field.name].dataType.simpleString():
            return f"only some fields of the struct {field.name!r} are kept"
    return None if source.can_append_result(result) else "a file's footer cannot describe the result"
