"""The Arrow schema in a footer, including Polars' 128-bit integers, for which pyarrow rejects the whole file.

pyarrow is given the schema with those integers declared as 64-bit. It then reads such a column as its Parquet type,
16 bytes, as Spark does. The field indexes below are those of Arrow's Message.fbs and Schema.fbs.
"""

import base64
import struct
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fairpca_spark.formats.parquet.encoding.footer import MAGIC, Footer

ARROW_KEY = b"ARROW:schema"

_CONTINUATION = b"\xff" * 4
_MESSAGE_HEADER, _SCHEMA_FIELDS, _INT_BIT_WIDTH = 2, 1, 0
_FIELD_NAME, _FIELD_TYPE_TAG, _FIELD_TYPE, _FIELD_CHILDREN = 0, 2, 3, 5
_INT_TAG = 2

FieldPath = tuple[bytes, ...]


def open_parquet_file(file: pa.NativeFile, **options: Any) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(file, **options)
    except pa.ArrowNotImplementedError:
        footer = Footer(file)
        if not (stored := footer.get_value(ARROW_KEY)):
            raise
    footer.set_value(ARROW_KEY, base64.b64encode(_replace_int128_types(stored)[0]))
    return pq.ParquetFile(file, metadata=pq.read_metadata(pa.BufferReader(MAGIC + footer.to_bytes())), **options)


def decode_schema(stored: bytes) -> tuple[pa.Schema, set[FieldPath]]:
    """Return the schema in the footer entry `stored`, and the paths of the integers that are really 128-bit."""
    message, int128_paths = _replace_int128_types(stored)
    return pa.ipc.read_schema(pa.py_buffer(message)), int128_paths


def encode_schema(schema: pa.Schema, int128_paths: Collection[FieldPath]) -> bytes:
    message = bytearray(schema.serialize())
    for path, offset in _iter_bit_widths(message) if int128_paths else ():
        if path in int128_paths:
            struct.pack_into("<i", message, offset, 128)
    return base64.b64encode(message)


def _replace_int128_types(stored: bytes) -> tuple[bytes, set[FieldPath]]:
    message, paths = bytearray(base64.b64decode(stored)), set()
    if struct.pack("<i", 128) in message:
        try:
            for path, offset in _iter_bit_widths(message):
                if _read_int(message, offset) == 128:
                    struct.pack_into("<i", message, offset, 64)
                    paths.add(path)
        except (struct.error, IndexError, RecursionError) as error:
            raise pa.ArrowInvalid("The Arrow schema is not a valid IPC message") from error
    return bytes(message), paths


def _iter_bit_widths(message: bytearray) -> Iterator[tuple[FieldPath, int]]:
    """Yield the path of each integer field in an IPC schema message, and the offset of its bit width."""

    def resolve_offset(offset: int) -> int:
        return offset + _read_int(message, offset)

    def find_slot(table: int, index: int) -> int:
        """Return 0 for an absent slot."""
        vtable, entry = table - _read_int(message, table), 4 + 2 * index
        relative = _read_int(message, vtable + entry, "<H") if entry < _read_int(message, vtable, "<H") else 0
        return relative and table + relative

    def read_vector(table: int, index: int, item_size: int) -> range:
        if not (slot := find_slot(table, index)):
            return range(0)
        start = resolve_offset(slot) + 4
        return range(start, start + item_size * _read_int(message, start - 4), item_size)

    def iter_bit_widths(table: int, index: int, parents: FieldPath) -> Iterator[tuple[FieldPath, int]]:
        for field in map(resolve_offset, read_vector(table, index, 4)):
            name = read_vector(field, _FIELD_NAME, 1)
            path = (*parents, bytes(message[name.start : name.stop]))
            if message[find_slot(field, _FIELD_TYPE_TAG)] == _INT_TAG:
                yield path, find_slot(resolve_offset(find_slot(field, _FIELD_TYPE)), _INT_BIT_WIDTH)
            yield from iter_bit_widths(field, _FIELD_CHILDREN, path)

    root = resolve_offset(8 if message.startswith(_CONTINUATION) else 4)
    return iter_bit_widths(resolve_offset(find_slot(root, _MESSAGE_HEADER)), _SCHEMA_FIELDS, ())


def _read_int(message: bytearray, offset: int, format: str = "<i") -> int:
    return int(struct.unpack_from(format, message, offset)[0])
