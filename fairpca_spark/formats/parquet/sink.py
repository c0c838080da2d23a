"""Parquet to Parquet: append the result to a copy of each file, so that no old column is decoded."""

import posixpath
from collections.abc import Iterator
from functools import partial
from typing import Any

from fairpca_spark.compute.scorer import Scorer
from fairpca_spark.formats.parquet.appender import Appender
from fairpca_spark.formats.parquet.reader import FileSplit
from fairpca_spark.formats.parquet.source import ParquetSource
from fairpca_spark.spark.internals import broadcast_value
from fairpca_spark.spark.result_columns import ResultColumns, RowCounts
from fairpca_spark.spark.tasks import FILE_OPEN_COST_BYTES, run_tasks
from fairpca_spark.storage.filesystems.filesystem import TaskFileSystem
from fairpca_spark.storage.paths.path import StoragePath


def copy_with_result(
    source: ParquetSource,
    directory: StoragePath,
    target: TaskFileSystem,
    scorer: Scorer,
    result: ResultColumns,
    dropped: set[str],
) -> RowCounts:
    """`dropped` are the lowercase names of the columns to omit."""
    # As in Spark's writer, a partition without rows gets no file, and so replaces nothing.
    files = [file for file in source.files if any(file.row_counts)] or source.files
    names = [_build_output_name(index, file.name, bool(source.partition_columns)) for index, file in enumerate(files)]
    for partition in set(map(posixpath.dirname, names)) if not target.is_object_store else ():
        (directory / partition).create_directory()
    appender = broadcast_value(source.spark, Appender.from_scorer(scorer, result, source.filesystem.is_remote))
    items = [
        (FileSplit.from_file(file, source.listing.partitions), name) for file, name in zip(files, names, strict=True)
    ]
    costs = [file.size + FILE_OPEN_COST_BYTES for file in files]
    return sum(
        run_tasks(source.spark, items, costs, partial(_copy_files, source.filesystem, target, appender, dropped)),
        RowCounts(),
    )


def _build_output_name(index: int, name: str, is_partitioned: bool) -> str:
    """Directories that are not partitions are flattened, since Spark would not list them."""
    directory, base_name = posixpath.split(name)
    if base_name.endswith(".parquet") and (is_partitioned or not directory):
        return name
    return posixpath.join(
        directory if is_partitioned else "", f"{base_name.removesuffix('.parquet')}-copy{index:05}.parquet"
    )


def _copy_files(
    source: TaskFileSystem,
    target: TaskFileSystem,
    appender: Any,
    dropped: set[str],
    items: Iterator[tuple[FileSplit, str]],
) -> Iterator[RowCounts]:
    for split, name in items:
        with source.open_file(split.name) as file, target.create_file(name) as output:
            if dropped:
                counts = appender.value.replace_columns(file, split, output, dropped)
            else:
                counts = appender.value.append_result(file, split, output)
        yield counts
