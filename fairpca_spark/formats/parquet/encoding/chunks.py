"""New column chunks, encoded by pyarrow directly into another file."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fairpca_spark.core.errors import InputError
from fairpca_spark.formats.parquet.encoding.footer import Footer
from fairpca_spark.storage.streams import ByteSink, iter_blocks

_ENCODER_BATCH_VALUES = 16_384


@dataclass
class OutputFile:
    """A file that `sink` extends, and whose current length is `position`."""

    sink: ByteSink
    position: int

    def write(self, data: bytes) -> int:
        """Write all of `data`, and return the offset at which it starts."""
        offset = self.position
        self.position += len(data)
        while data:
            written_count = self.sink.write(data)
            # On a nearly full disk, an unbuffered write is partial, and only the next one fails.
            data = data[written_count:] if isinstance(written_count, int) else b""
        return offset

    def copy_range(self, source: pa.NativeFile, length: int, offset: int) -> int:
        """Write `length` bytes of `source` from `offset`, and return the offset at which the copy starts."""
        for block in iter_blocks(source, length, offset):
            self.write(block)
        return self.position - length


def write_chunks(output: OutputFile, schema: pa.Schema, tables: Iterable[pa.Table], source: Footer) -> Footer:
    """Write one table for each row group of `source`, and return a footer with their offsets in `output`."""
    start = output.position
    stream = _RedirectableStream(output)
    tail_buffer = io.BytesIO()
    # Scores are dense and unordered: dictionaries, compression and statistics would cost time and save nothing.
    # Readers skip pages only where every column that they read has an offset index, so those follow the source.
    with pq.ParquetWriter(
        stream,
        schema,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        write_page_index=source.has_offset_indexes,
        write_batch_size=_ENCODER_BATCH_VALUES,
        store_schema=False,
        data_page_version="1.0",  # The default is 2.0 in pyarrow 27, whose list pages fastparquet cannot read.
    ) as writer:
        try:
            for index, (table, row_count) in enumerate(zip_longest(tables, source.row_counts)):
                new_row_count = None if table is None else table.num_rows
                if new_row_count != row_count:
                    raise InputError(
                        f"row group {index} has row_count={row_count} in the footer, "
                        f"but row_count={new_row_count} in the new columns"
                    )
                writer.write_table(table if table.schema == schema else table.cast(schema), max(row_count, 1))
        finally:
            stream.sink = tail_buffer  # The indexes and footer that follow have offsets that are yet to be shifted.

    tail, tail_start = pa.BufferReader(tail_buffer.getvalue()), output.position - start
    footer = Footer(tail)
    if footer.row_counts != source.row_counts:
        raise InputError("a row group has more rows than pyarrow writes in one; rewrite the file with smaller ones")
    footer.move_chunks(start, lambda length, offset: tail.read_at(length, offset - tail_start), output.write)
    return footer


@dataclass(eq=False)
class _RedirectableStream(io.RawIOBase):
    """A file object for pyarrow that forwards writes to `sink`, which may be reassigned."""

    sink: ByteSink

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.sink.write(bytes(data))  # A copy, since pyarrow reuses its page buffer and a sink may keep it.
        return len(data)
