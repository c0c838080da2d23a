"""Copy bytes between open files in bounded memory."""

from collections.abc import Iterator
from typing import Any, Protocol

import pyarrow as pa

from fairpca_spark.core.errors import InputError

BLOCK_BYTES = 8 * 2**20


class ByteSink(Protocol):
    def write(self, data: bytes, /) -> Any: ...


def iter_blocks(source: pa.NativeFile, length: int, offset: int = 0) -> Iterator[bytes]:
    for start in range(offset, offset + length, BLOCK_BYTES):
        size = min(BLOCK_BYTES, offset + length - start)
        block = source.read_at(size, start)
        if len(block) != size:
            raise InputError("the file became shorter while it was being read")
        yield block
