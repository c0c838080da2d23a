"""Tree aggregation from DataFrame operations, so that it also runs under Spark Connect.

Payloads with one key are merged in task order, so the result is bitwise equal after a retry or a race.
The JVM keeps an Arrow batch, a partition of the result or one job's results at a time, and each has a bounded size.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from fairpca_spark.compute.partials import PartialAggregate
from fairpca_spark.core.iterables import group_values
from fairpca_spark.spark.aggregation.partial_rows import SCHEMA, PartialRow, collect_partials, decode_rows, encode_rows
from fairpca_spark.spark.conf import get_max_result_bytes
from fairpca_spark.spark.packaging import wrap_task_function

MergeFunction = Callable[[str, bytes, bytes], bytes]

OVERFLOW_KEY = "overflow"
"""The key that a task emits when it stops because its result is larger than planned."""

MAX_PARTITION_BYTES = 64 * 2**20
"""Spark's serializer references the last 100 cached batches of a partition, which is up to 400 MiB of it."""

_PARTITION_BYTES = MAX_PARTITION_BYTES // 4
_MERGED_BYTES = 64 * 2**20
_MAX_REDUCERS = 512


@dataclass(frozen=True)
class Tree:
    leaf_count: int
    """The estimated number of scan tasks. A wrong estimate affects only speed."""
    partial_bytes: int
    result_bytes: int
    """The size of the merged partial aggregates, and so the maximum for one leaf."""

    @property
    def fan_in(self) -> int:
        return min(256, max(16, _MERGED_BYTES // self.partial_bytes))

    @property
    def level_count(self) -> int:
        return max(1, math.ceil(math.log(max(self.leaf_count, 1), self.fan_in) - 1e-9))

    def count_reducers(self, level: int) -> int:
        parent_count = math.ceil(self.leaf_count / self.fan_in ** (level + 1))
        return min(_MAX_REDUCERS, max(2, math.ceil(parent_count * self.result_bytes / _PARTITION_BYTES)))


def merge_on_driver(aggregates: Iterable[PartialAggregate], merge: MergeFunction) -> dict[str, bytes]:
    return {key: reduce(partial(merge, key), payloads) for key, payloads in group_values(aggregates).items()}


def merge_in_tree(
    frame: DataFrame,
    merge: MergeFunction,
    tree: Tree,
    chunk_bytes: int,
    validate_keys: Callable[[list[str]], None],
    max_partition_bytes: float,
) -> dict[str, bytes] | None:
    """Return one payload for each key, or None if a leaf overflows or a partition exceeds `max_partition_bytes`.

    `frame` has the leaves' rows. `validate_keys` may reject the result before the driver receives it.
    """
    for level in range(tree.level_count):
        if level < tree.level_count - 1:
            parent, task_function = (
                F.expr(f"source div {tree.fan_in}"),
                partial(_merge_sorted, merge, chunk_bytes, math.inf),
            )
        else:
            parent, task_function = F.lit(0).cast("long"), partial(_merge_sorted, merge, None, max_partition_bytes)
        frame = (
            frame.withColumn("parent", parent)
            .repartition(tree.count_reducers(level), "parent", "key")
            .sortWithinPartitions("parent", "key", "source", "chunk")
            .select(F.col("parent").alias("source"), "key", "chunk", "payload")
            .mapInArrow(wrap_task_function(frame.sparkSession, task_function), SCHEMA)
        )
    frame = frame.persist(StorageLevel.DISK_ONLY)
    try:
        sizes = frame.select("key", F.length("payload")).collect()
        validate_keys([key for key, _ in sizes if key != OVERFLOW_KEY])
        if any(key == OVERFLOW_KEY for key, _ in sizes):
            return None
        # toLocalIterator would read the cache only once, but the heap then grows with each partition.
        return {
            key: payload
            for first, last in _split_key_ranges(sorted(sizes), get_max_result_bytes(frame.sparkSession))
            for key, payload in collect_partials(frame.where(F.col("key").between(first, last)))
        }
    finally:
        frame.unpersist()


def _merge_sorted(
    merge: MergeFunction, chunk_bytes: int | None, max_bytes: float, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    def merge_rows() -> Iterator[PartialRow]:
        total_bytes = 0
        for (parent, key), siblings in groupby(decode_rows(batches), lambda row: row[:2]):
            payload = b"" if key == OVERFLOW_KEY else reduce(partial(merge, key), (row[2] for row in siblings))
            total_bytes += len(payload)
            if total_bytes > max_bytes:
                yield parent, OVERFLOW_KEY, b""
                return
            yield parent, key, payload

    return encode_rows(merge_rows(), chunk_bytes)


def _split_key_ranges(sizes: Iterable[tuple[str, int]], max_bytes: int) -> list[list[str]]:
    """Return the first and last key of each run of payloads that has at most `max_bytes` bytes."""
    ranges: list[list[str]] = []
    free_bytes = 0
    for key, size in sizes:
        if size > free_bytes:
            ranges.append([key, key])
            free_bytes = max_bytes
        ranges[-1][1] = key
        free_bytes -= size
    return ranges
