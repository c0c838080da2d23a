"""Add columns to a Parquet file and keep every old byte.

The new file is the old one, footer included; then the new chunks, one set for each row group; then a new footer. A
reader that planned its work on the old file finds the old footer at the old length, and each row group at its offset.
"""

import hashlib
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from fairpca_spark.core.errors import FILE_REPLACED_MESSAGE, ConflictError, InputError
from fairpca_spark.formats.parquet.encoding.append_metadata import (
    APPEND_METADATA_KEY,
    AppendedResult,
    AppendMetadata,
    parse_append_metadata,
    restrict_to_columns,
)
from fairpca_spark.formats.parquet.encoding.chunks import OutputFile, write_chunks
from fairpca_spark.formats.parquet.encoding.footer import MAGIC, Footer
from fairpca_spark.formats.parquet.encoding.stored_schemas import StoredSchemas, remove_annotations
from fairpca_spark.storage.streams import BLOCK_BYTES, ByteSink, iter_blocks


@dataclass(frozen=True)
class NewColumns:
    """The columns of one `result`, to be added to a file."""

    result: AppendedResult
    spark_fields: list[dict[str, Any]]  # as Spark's StructField JSON
    arrow_schema: pa.Schema
    row_groups: Iterable[pa.Table]  # one table for each row group of the file, including empty ones


def append_columns(
    source: pa.NativeFile,
    sink: ByteSink,
    columns: NewColumns,
    drop: Collection[str] = (),
    copy_source: bool = True,
    unlisted: Collection[str] = (),
    column_index: int | None = None,
) -> None:
    """Write `source` to `sink` with `columns` added. After an error, discard the contents of `sink`.

    The new footer omits the earlier results in `drop`, given by their name or their columns' names; those that the
    file lacks are ignored. It also omits `unlisted`: result columns from another writer, which the AppendMetadata does
    not list. With `copy_source=False`, `sink` receives only what follows the bytes of `source`.

    `columns` are inserted at `column_index`; by default at the first dropped column, or last. They are never first,
    since a row group starts at its first chunk.
    """
    footer, previous = _read_footer(source)
    dropped = _select_dropped_columns(drop, previous, footer.column_names) | set(unlisted)
    if column_index is None:
        column_index = next((index for index, column in enumerate(footer.column_names) if column in dropped), 0)
    footer.remove_columns(dropped)
    column_index = column_index or len(footer.column_names)
    results = _add_result(previous, columns.result, footer.column_names)
    following_columns = footer.column_names[column_index:]
    schemas = StoredSchemas(footer, dropped, columns.spark_fields, columns.arrow_schema, following_columns)

    output, original = _start_output(source, sink, footer, previous, copy_source)
    footer.add_columns(write_chunks(output, columns.arrow_schema, columns.row_groups, footer), column_index)
    output.write(schemas.encode_footer(replace(original, appended=results, footer_start=output.position)))


def replace_columns(source: pa.NativeFile, sink: ByteSink, columns: NewColumns, removed: Collection[str]) -> None:
    """Write a new file with `columns` instead of the lowercase `removed`, of which no byte is copied.

    The other columns' chunks are copied without decoding. The AppendMetadata describes no original file, so `restore`
    skips the new one.
    """
    footer, previous = _read_footer(source)
    output = OutputFile(sink, 0)
    dropped = {name for name in footer.column_names if name.lower() in removed}
    output.write(MAGIC)
    footer.relocate_chunks(dropped, partial(output.copy_range, source), source.read_at, output.write)
    results = _add_result(previous, columns.result, footer.column_names)
    remove_annotations(footer)
    schemas = StoredSchemas(footer, dropped, columns.spark_fields, columns.arrow_schema, [])
    footer.add_columns(write_chunks(output, columns.arrow_schema, columns.row_groups, footer), len(footer.column_names))
    output.write(schemas.encode_footer(AppendMetadata(0, "", results)))


def remove_columns(source: pa.NativeFile, sink: ByteSink, columns: Collection[str], copy_source: bool = True) -> None:
    """Write `source` to `sink` with a new footer that omits the appended `columns`. Their chunks stay, unreferenced."""
    footer, previous = _read_footer(source)
    if not _has_original_prefix(previous, footer, source):
        raise ConflictError(FILE_REPLACED_MESSAGE)
    dropped = _select_dropped_columns(columns, previous, footer.column_names)
    footer.remove_columns(dropped)
    results = restrict_to_columns(previous.appended, footer.column_names)
    schemas = StoredSchemas(footer, dropped, [], pa.schema([]), [])
    output, original = _start_output(source, sink, footer, previous, copy_source)
    output.write(schemas.encode_footer(replace(original, appended=results, footer_start=output.position)))


def find_original_length(source: pa.NativeFile) -> int | None:
    """Return the length of `source` before its first append, after verifying the hash of those bytes.

    Return None if nothing was appended, or if another tool has since rewritten the file or added rows to it.
    """
    footer, append_metadata = _read_footer(source)
    if not _has_original_prefix(append_metadata, footer, source):
        return None
    if _compute_sha256(iter_blocks(source, append_metadata.original_length)) != append_metadata.original_sha256:
        raise InputError("the original bytes have changed since a column was appended, so they cannot be restored")
    return append_metadata.original_length


def _start_output(
    source: pa.NativeFile, sink: ByteSink, footer: Footer, previous: AppendMetadata, copy_source: bool
) -> tuple[OutputFile, AppendMetadata]:
    """Return an output positioned after the bytes of `source`, and metadata with the original length and hash."""
    output = OutputFile(sink, 0 if copy_source else footer.file_length)
    if not _has_original_prefix(previous, footer, source):
        sha256 = _compute_sha256(iter_blocks(source, footer.file_length), copy_to=output if copy_source else None)
        return output, AppendMetadata(footer.file_length, sha256, ())
    if copy_source:
        output.copy_range(source, footer.file_length, 0)
    return output, previous


def _read_footer(source: pa.NativeFile) -> tuple[Footer, AppendMetadata]:
    """If the footer has no AppendMetadata, return one with no results and no original file."""
    footer = Footer(source)
    text = footer.get_value(APPEND_METADATA_KEY)
    return footer, AppendMetadata(0, "", ()) if text is None else parse_append_metadata(text, footer.column_names)


def _has_original_prefix(append_metadata: AppendMetadata, footer: Footer, source: pa.NativeFile) -> bool:
    """Whether `append_metadata` was written for `source` itself, which therefore starts with the original file."""
    # The hash is not sufficient: a tool that adds row groups in place keeps the leading bytes and the footer entry.
    return (
        len(MAGIC) <= append_metadata.original_length <= append_metadata.footer_start == footer.start
        and source.read_at(len(MAGIC), append_metadata.original_length - len(MAGIC)) == MAGIC
    )


def _select_dropped_columns(drop: Collection[str], previous: AppendMetadata, file_columns: list[str]) -> set[str]:
    appended_names = {name for entry in previous.appended for name in (entry.name, *entry.columns)}
    for name in drop:
        if name in file_columns and name not in appended_names:
            raise InputError(f"column {name!r} was not appended by fairpca, so it is not replaced")
    return {column for entry in previous.appended for column in entry.columns if entry.name in drop or column in drop}


def _add_result(
    previous: AppendMetadata, result: AppendedResult, kept_columns: list[str]
) -> tuple[AppendedResult, ...]:
    """Return the `previous` results in `kept_columns`, followed by `result`. Raise InputError on a name conflict."""
    kept_results = restrict_to_columns(previous.appended, kept_columns)
    _validate_names_unused(result.columns, kept_columns)
    _validate_names_unused([result.name], [entry.name for entry in kept_results])
    return (*kept_results, result)


def _validate_names_unused(new_names: Iterable[str], old_names: list[str]) -> None:
    by_lowercase = {name.lower(): name for name in old_names}  # Spark ignores case.
    for name in map(str.lower, new_names):
        if name in by_lowercase:
            raise InputError(f"there is already a column {by_lowercase[name]!r}; choose another --output-column")


def _compute_sha256(blocks: Iterable[bytes], copy_to: OutputFile | None = None) -> str:
    digest = hashlib.sha256()
    # Hashing takes about as long as copying and releases the GIL, so the two run in parallel.
    with ThreadPoolExecutor(max_workers=1) as executor:
        pending_update = None
        for block in blocks:
            if pending_update:
                pending_update.result()
            if len(block) < BLOCK_BYTES:  # For a small file, starting a thread costs more than it saves.
                digest.update(block)
            else:
                pending_update = executor.submit(digest.update, block)
            if copy_to:
                copy_to.write(block)
    return digest.hexdigest()
