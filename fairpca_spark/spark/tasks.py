"""Distribute work on files across Spark tasks, each of which opens its own files."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from fairpca_spark.spark.failures import translate_spark_errors
from fairpca_spark.spark.packaging import wrap_task_function

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASK_BYTES = 2**30
FILE_OPEN_COST_BYTES = 2**19
"""The cost of opening a file, as the bytes that could be read in the same time."""


class TaskPartitions:
    """Runs of consecutive `items` with about equal total `costs` in bytes, planned as a multiple of the core count."""

    def __init__(self, spark: SparkSession, items: Sequence[Any], costs: Sequence[float]) -> None:
        self._spark = spark
        core_count, total_cost = spark.sparkContext.defaultParallelism, max(sum(costs), 1)
        task_count = core_count * math.ceil(total_cost / (core_count * _TASK_BYTES))
        task_indices = (np.cumsum(costs) - np.divide(costs, 2)) * task_count // total_cost
        starts = np.unique(task_indices, return_index=True)[1].tolist()
        # Pickled separately, so that a task unpickles only its own partition.
        self._pickled_partitions = [
            pickle.dumps(items[start:stop]) for start, stop in zip(starts, [*starts[1:], None], strict=False)
        ]

    def __len__(self) -> int:
        return len(self._pickled_partitions)

    def map_tasks(self, task_function: Callable[[Iterator[Any]], Iterator[pa.RecordBatch]], schema: str) -> DataFrame:
        indices = self._spark.range(len(self), numPartitions=max(len(self), 1))
        return indices.mapInArrow(
            wrap_task_function(self._spark, partial(_run_on_partitions, task_function, self._pickled_partitions)),
            schema,
        )


def run_tasks(
    spark: SparkSession,
    items: Sequence[Item],
    costs: Sequence[float],
    task_function: Callable[[Iterator[Item]], Iterable[Result]],
) -> list[Result]:
    """Return what `task_function` yields for each partition of `items`, in order. The results must be small."""
    with translate_spark_errors():
        rows = (
            TaskPartitions(spark, items, costs)
            .map_tasks(partial(_pickle_results, task_function), "results binary")
            .collect()
        )
    return [result for row in rows for result in pickle.loads(row[0])]


def _run_on_partitions(
    task_function: Callable[[Iterator[Any]], Iterator[pa.RecordBatch]],
    pickled_partitions: list[bytes],
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    indices = [index for batch in batches for index in batch.column(0).to_pylist()]
    return task_function(item for index in indices for item in pickle.loads(pickled_partitions[index]))


def _pickle_results(
    task_function: Callable[[Iterator[Any]], Iterable[Any]], items: Iterator[Any]
) -> Iterator[pa.RecordBatch]:
    yield pa.RecordBatch.from_pydict({"results": [pickle.dumps(list(task_function(items)))]})
