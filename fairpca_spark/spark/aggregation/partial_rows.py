"""Encode partial aggregates as the rows of a DataFrame.

Spark limits a batch for Python by its row count, with one setting for the scan and the merge of a query. So a payload
that will be merged is split into chunks, one in each row, that are small enough for the scan's row count.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from fairpca_spark.compute.partials import PartialAggregate
from fairpca_spark.spark.conf import ARROW_BATCH_ROWS_KEY, get_positive_setting
from fairpca_spark.spark.internals import has_to_arrow

PartialRow = tuple[int, str, bytes]
"""The index of the task or tree node that produced a partial aggregate, then its key and its payload."""

SCHEMA = "source long, key string, chunk long, payload binary"

_OUTPUT_BATCH_BYTES = 8 * 2**20
_INPUT_BATCH_BYTES = 30 * 2**20  # Arrow's allocator rounds up to a power of two.
_MIN_CHUNK_BYTES = 1024
_DEFAULT_BATCH_ROWS = 10_000


def get_chunk_bytes(spark: SparkSession) -> int:
    batch_rows = get_positive_setting(spark, ARROW_BATCH_ROWS_KEY, _DEFAULT_BATCH_ROWS)
    return max(_MIN_CHUNK_BYTES, _INPUT_BATCH_BYTES // batch_rows)


def encode_rows(rows: Iterable[PartialRow], chunk_bytes: int | None) -> Iterator[pa.RecordBatch]:
    """Yield batches of SCHEMA. If `chunk_bytes` is None, each payload is one chunk."""
    buffered_rows, buffered_bytes = [], 0
    for row in rows:
        buffered_rows.append(row)
        buffered_bytes += len(row[2])
        if buffered_bytes > _OUTPUT_BATCH_BYTES:
            yield _build_batch(buffered_rows, chunk_bytes or buffered_bytes)
            buffered_rows, buffered_bytes = [], 0
    if buffered_rows:
        yield _build_batch(buffered_rows, chunk_bytes or buffered_bytes + 1)


def decode_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[PartialRow]:
    """Join the chunks of each payload, which must be consecutive and in order. A payload may span batches."""
    header: tuple[int, str] | None = None
    parts: list[memoryview] = []
    for batch in batches:
        payloads = batch["payload"]
        offset_type = np.int64 if pa.types.is_large_binary(payloads.type) else np.int32
        _, offset_buffer, data = payloads.buffers()
        offsets = np.frombuffer(offset_buffer, offset_type, payloads.offset + len(payloads) + 1)[payloads.offset :]
        is_first = batch["chunk"].to_numpy() == 0
        for start, stop in pairwise(sorted({0, *np.flatnonzero(is_first).tolist(), len(payloads)})):
            if is_first[start]:
                if header:
                    yield *header, b"".join(parts)
                header, parts = (batch["source"][start].as_py(), batch["key"][start].as_py()), []
            parts.append(memoryview(data or b"")[offsets[start] : offsets[stop]])
    if header:
        yield *header, b"".join(parts)


def collect_partials(frame: DataFrame) -> list[PartialAggregate]:
    """Return the partial aggregates in `frame`, each of which must be one chunk."""
    if not has_to_arrow(frame):  # toArrow takes half the time.
        return [(row.key, row.payload) for row in frame.collect()]
    table = frame.toArrow()
    return list(zip(table["key"].to_pylist(), table["payload"].to_pylist(), strict=True))


def _build_batch(rows: list[PartialRow], chunk_bytes: int) -> pa.RecordBatch:
    sources, keys, payloads = zip(*rows, strict=True)
    sizes = np.array([len(payload) for payload in payloads])
    chunk_counts = np.maximum(1, -(-sizes // chunk_bytes))
    row_indices = np.repeat(np.arange(len(rows)), chunk_counts)
    chunks = np.arange(len(row_indices)) - (np.cumsum(chunk_counts) - chunk_counts)[row_indices]
    offsets = np.append((np.cumsum(sizes) - sizes)[row_indices] + chunks * chunk_bytes, sizes.sum()).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(payloads))]
    return pa.RecordBatch.from_pydict(
        {
            "source": pa.array(sources, pa.int64()).take(row_indices),
            "key": pa.array(keys).take(row_indices),
            "chunk": chunks,
            "payload": pa.Array.from_buffers(pa.binary(), len(chunks), buffers),
        }
    )
