"""An estimator's arguments as batches of Arrow columns, and the passes over them that Spark's tasks would make."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from operator import add
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from threadpoolctl import ThreadpoolController

from fairpca_spark.compute.accumulator import Accumulator
from fairpca_spark.compute.column_profile import ColumnProfile, ColumnProfiler
from fairpca_spark.compute.scorer import Scorer
from fairpca_spark.core.decoding import arrays
from fairpca_spark.core.decoding.decoder import Columns, Decoder
from fairpca_spark.core.features import Feature
from fairpca_spark.core.iterables import split_rows
from fairpca_spark.core.limits import validate_group_count
from fairpca_spark.core.model.row_converter import SPARSE_BATCH_ROWS, validate_column_type
from fairpca_spark.core.statistics.grouped_moments import GroupedMoments

_Result = TypeVar("_Result")

_MIN_THREAD_VALUES = 2**22
_MAX_THREAD_COUNT = 8  # Each has its own moments.
_MAX_THREADED_FEATURE_COUNT = 512  # Above it the products dominate, and BLAS has its own threads for those.


@dataclass(frozen=True)
class MemoryTable:
    row_count: int
    matrix: Any = None
    """All features, as a NumPy array or a CSR matrix. None if they are in `feature_columns`."""
    feature_columns: dict[str, pa.Array] = field(default_factory=dict)
    weights: pa.Array | None = None
    group_columns: Sequence[pa.Array] = ()

    def validate_types(self, features: Sequence[Feature]) -> None:
        for feature in features if self.matrix is None else ():
            validate_column_type(feature, self.feature_columns[feature.name].type)

    def profile_rows(self, decoder: Decoder) -> ColumnProfile | None:
        def profile_batches(decoder: Decoder, batches: Iterator[tuple[slice, Columns]]) -> list[ColumnProfile]:
            profiler = ColumnProfiler(decoder)
            return [profile for _, batch in batches if (profile := profiler.profile_batch(batch))]

        profiles = [profile for part in self._map_partitions(decoder, profile_batches) for profile in part]
        return reduce(add, profiles) if profiles else None

    def scan_moments(self, decoder: Decoder) -> GroupedMoments:
        def accumulate_batches(decoder: Decoder, batches: Iterator[tuple[slice, Columns]]) -> GroupedMoments:
            accumulator = Accumulator(decoder, hash_rows=False)
            for _, batch in batches:
                accumulator.add_batch(batch)
            folds, statistics = dict(accumulator.finalize_moments()), accumulator.row_statistics
            return GroupedMoments(
                decoder.features, decoder.grouping, folds, statistics, "memory", weight_path=decoder.weight_path
            )

        start_time = time.perf_counter()
        moments = reduce(GroupedMoments.merge_with, self._map_partitions(decoder, accumulate_batches))
        validate_group_count(len(moments.labels), decoder.feature_count, decoder.grouping)
        return replace(moments, seconds=time.perf_counter() - start_time)

    def compute_scores(self, scorer: Scorer) -> np.ndarray:
        """A row that the decoder skips as invalid gets NaN."""
        scores = np.empty((self.row_count, scorer.result_width))

        def score_batches(decoder: Decoder, batches: Iterator[tuple[slice, Columns]]) -> None:
            batch_scorer = replace(scorer, decoder=decoder)
            for rows, batch in batches:
                scores[rows], valid = batch_scorer.score_batch(batch)
                if valid is not None:
                    scores[rows][~valid] = np.nan

        self._map_partitions(scorer.decoder, score_batches)
        return scores

    def _map_partitions(
        self, decoder: Decoder, function: Callable[[Decoder, Iterator[tuple[slice, Columns]]], _Result]
    ) -> list[_Result]:
        """Call `function` for consecutive ranges of the rows, with as many threads as BLAS is allowed."""
        decoder, thread_count = replace(decoder, is_packed=self.matrix is not None), self._choose_thread_count(decoder)
        batches = split_rows(
            self.row_count, SPARSE_BATCH_ROWS if hasattr(self.matrix, "indptr") else decoder.batch_rows
        )

        def map_partition(partition: slice) -> _Result:
            return function(decoder, ((rows, self._select_columns(decoder, rows)) for rows in batches[partition]))

        if thread_count == 1:
            return [map_partition(slice(None))]
        with _get_blas_controller().limit(limits=1), ThreadPoolExecutor(thread_count) as executor:
            return list(executor.map(map_partition, split_rows(len(batches), math.ceil(len(batches) / thread_count))))

    def _choose_thread_count(self, decoder: Decoder) -> int:
        useful_count = min(self.row_count * decoder.feature_count // _MIN_THREAD_VALUES, _MAX_THREAD_COUNT)
        if useful_count < 2 or decoder.feature_count > _MAX_THREADED_FEATURE_COUNT:
            return 1
        return min(useful_count, max((library["num_threads"] for library in _get_blas_controller().info()), default=1))

    def _select_columns(self, decoder: Decoder, rows: slice) -> Columns:
        if self.matrix is None:
            features = [self.feature_columns[feature.name][rows] for feature in decoder.features]
        elif hasattr(block := self.matrix[rows], "indptr"):
            indices, values = (pa.ListArray.from_arrays(block.indptr, part) for part in (block.indices, block.data))
            features = [arrays.assemble_vectors(pa.repeat(block.shape[1], block.shape[0]), indices, values)]
        else:
            features = [arrays.encode_lists(block, None)]
        weights = [self.weights] if decoder.weight_path and self.weights is not None else []
        return [*features, *(column[rows] for column in (*weights, *(self.group_columns if decoder.grouping else ())))]


@cache
def _get_blas_controller() -> ThreadpoolController:
    """Cached, since finding the loaded libraries takes longer than a small fit."""
    return ThreadpoolController().select(user_api="blas")
