"""One pass over a reader's rows: each task accumulates moments, and the driver or a tree merges them.

The number of groups is unknown at the start, so the merge is planned for two. A task that finds far more stops early,
and the pass is planned again.
"""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

from fairpca_spark.compute import partials
from fairpca_spark.compute.accumulator import Accumulator
from fairpca_spark.core.decoding.decoder import Columns, Decoder
from fairpca_spark.core.limits import get_max_groups
from fairpca_spark.core.statistics.folds import choose_fold_count
from fairpca_spark.core.statistics.grouped_moments import GroupedMoments
from fairpca_spark.core.statistics.moments import get_triangle_size
from fairpca_spark.spark.aggregation.group_count import GroupTracker, count_groups, is_first_batch_sorted
from fairpca_spark.spark.aggregation.partial_rows import SCHEMA, collect_partials, encode_rows, get_chunk_bytes
from fairpca_spark.spark.aggregation.reader import BatchMapper, Reader
from fairpca_spark.spark.aggregation.tree import MAX_PARTITION_BYTES, OVERFLOW_KEY, Tree, merge_in_tree, merge_on_driver
from fairpca_spark.spark.conf import get_max_result_bytes, get_positive_setting
from fairpca_spark.spark.failures import translate_spark_errors

_MAX_DIRECT_TASKS = 256
_MAX_STATISTICS_BYTES = 2**17
"""An upper bound on a task's result without its moments."""
_DEFAULT_GROUP_COUNT = 2
_MIN_SORTED_GROUP_LIMIT = 8
"""A task does not stop for having this many groups in sorted order, so that ordinary fits read their input once."""
_SORTED_SCAN_FRACTION = 1 / 8
"""How much of a sorted input with too many groups the tasks read before they stop."""
_SHUFFLE_PARTITIONS_KEY = "spark.sql.shuffle.partitions"
_DEFAULT_SHUFFLE_PARTITIONS = 200


@dataclass(frozen=True)
class _TaskLimits:
    """A task that exceeds either limit emits OVERFLOW_KEY instead of its moments."""

    result_bytes: float = math.inf
    sorted_groups: float = math.inf


def aggregate_moments(reader: Reader, hash_rows: bool = False) -> GroupedMoments:
    """`hash_rows` is for an audit or for stored moments; see `Accumulator`."""
    start_time = time.perf_counter()
    with translate_spark_errors():
        merged = _Aggregation(reader, hash_rows).compute_partials()
    partials.validate_keys(reader.decoder, merged)
    folds, statistics = partials.assemble_moments(merged)
    return GroupedMoments(
        reader.decoder.features,
        reader.decoder.grouping,
        folds,
        statistics,
        reader.name,
        time.perf_counter() - start_time,
        weight_path=reader.decoder.weight_path,
    )


def plan_tree(task_count: int, feature_count: int, group_count: int = _DEFAULT_GROUP_COUNT) -> Tree:
    """Return the tree for the folds of each of `group_count` groups with `feature_count` features."""
    triangle_bytes = 8 * get_triangle_size(feature_count + 1)
    result_bytes = max(2, choose_fold_count(group_count, feature_count)) * group_count * triangle_bytes
    return Tree(
        task_count, min(triangle_bytes, 8 * feature_count * partials.get_band_rows(feature_count)), result_bytes
    )


class _Aggregation:
    def __init__(self, reader: Reader, hash_rows: bool) -> None:
        self._reader, self._hash_rows, self._feature_count = reader, hash_rows, reader.decoder.feature_count
        self._task_count = reader.task_count
        self._leaf_count = self._task_count or get_positive_setting(
            reader.spark, _SHUFFLE_PARTITIONS_KEY, _DEFAULT_SHUFFLE_PARTITIONS
        )
        self._groups_per_task = get_max_groups(self._feature_count) / self._leaf_count

    def compute_partials(self) -> dict[str, bytes]:
        merged = None if self._is_sorted_across_many_tasks() else self._merge_with_estimated_groups()
        if merged is None:
            tree = plan_tree(self._leaf_count, self._feature_count, count_groups(self._reader))
            merged = self._merge_in_tree(tree, _TaskLimits(), math.inf)
            assert merged is not None
        return merged

    def _is_sorted_across_many_tasks(self) -> bool:
        """Return whether the groups could exceed the limit although no task exceeds _MIN_SORTED_GROUP_LIMIT."""
        has_many_tasks = self._groups_per_task < _MIN_SORTED_GROUP_LIMIT < (self._task_count or 0)
        return has_many_tasks and bool(self._reader.decoder.grouping) and is_first_batch_sorted(self._reader)

    def _merge_with_estimated_groups(self) -> dict[str, bytes] | None:
        """Return the merged partial aggregates, or None if the groups must be counted first."""
        tree = plan_tree(self._leaf_count, self._feature_count)
        sorted_groups = max(_MIN_SORTED_GROUP_LIMIT, self._groups_per_task * _SORTED_SCAN_FRACTION)
        if self._task_count is not None and self._task_count <= _MAX_DIRECT_TASKS:
            task_bytes = get_max_result_bytes(self._reader.spark) / max(self._task_count, 1) - _MAX_STATISTICS_BYTES
            if tree.result_bytes <= task_bytes:
                aggregates = collect_partials(self._map_leaves(_TaskLimits(task_bytes, sorted_groups), None))
                overflows = [payload for key, payload in aggregates if key == OVERFLOW_KEY]
                if not overflows:
                    return merge_on_driver(aggregates, partials.merge_payloads)
                if not all(overflows):
                    return None
                tree = plan_tree(self._leaf_count, self._feature_count, max(map(int, overflows)))
        limits = _TaskLimits(max(2 * tree.result_bytes, MAX_PARTITION_BYTES), sorted_groups)
        return self._merge_in_tree(tree, limits, MAX_PARTITION_BYTES)

    def _merge_in_tree(self, tree: Tree, limits: _TaskLimits, max_partition_bytes: float) -> dict[str, bytes] | None:
        chunk_bytes = get_chunk_bytes(self._reader.spark)
        return merge_in_tree(
            self._map_leaves(limits, chunk_bytes),
            partials.merge_payloads,
            tree,
            chunk_bytes,
            partial(partials.validate_keys, self._reader.decoder),
            max_partition_bytes,
        )

    def _map_leaves(self, limits: _TaskLimits, chunk_bytes: int | None) -> DataFrame:
        task_function = partial(
            _accumulate_task, self._reader.read_batches, self._reader.decoder, self._hash_rows, limits, chunk_bytes
        )
        return self._reader.map_tasks(task_function, SCHEMA)


def _accumulate_task(
    read_batches: BatchMapper,
    decoder: Decoder,
    hash_rows: bool,
    limits: _TaskLimits,
    chunk_bytes: int | None,
    task_input: Iterator[Any],
) -> Iterator[pa.RecordBatch]:
    accumulator, tracker = Accumulator(decoder, hash_rows), GroupTracker(decoder)

    def add_batch(columns: Columns) -> bool:
        """Return whether the task now exceeds `limits`."""
        previous_bytes = accumulator.result_bytes
        accumulator.add_batch(columns)
        if accumulator.result_bytes == previous_bytes:  # The batch has no new group.
            return False
        tracker.add_batch(columns)
        has_many_sorted_groups = tracker.is_sorted and len(tracker.labels) > limits.sorted_groups
        return has_many_sorted_groups or accumulator.result_bytes > limits.result_bytes

    if any(read_batches(add_batch, task_input)):
        # Unless the input is sorted, this task's group count is an estimate of the total.
        aggregates: Iterable[partials.PartialAggregate] = [
            (OVERFLOW_KEY, b"" if tracker.is_sorted else b"%d" % len(tracker.labels))
        ]
    else:
        aggregates = partials.iter_partials(accumulator, decoder.feature_count)
    source = TaskContext.get().partitionId()  # type: ignore[union-attr]
    yield from encode_rows(((source, key, payload) for key, payload in aggregates), chunk_bytes)
