import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairpca_spark.compute.accumulator import Accumulator
from fairpca_spark.compute.scorer import Scorer
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.features import Grouping
from fairpca_spark.core.model.projection import Projection
from fairpca_spark.core.statistics.grouped_moments import GroupedMoments
from tests.compute.helpers import assert_moments_match, build_batch, build_decoder


def merge_folds(accumulator):
    return GroupedMoments((), Grouping(), dict(accumulator.finalize_moments()), accumulator.row_statistics).groups


@given(st.integers(0, 2**32), st.integers(1, 5000), st.integers(2, 6), st.integers(1, 300), st.integers(1, 9))
def test_moments_are_independent_of_row_order_and_batch_count(seed, row_count, feature_count, max_groups, batch_count):
    random = np.random.default_rng(seed)
    rows, groups = random.normal(size=(row_count, feature_count)), random.integers(0, max_groups, row_count)
    accumulator = Accumulator(build_decoder(feature_count), hash_rows=False)
    for part in np.array_split(random.permutation(row_count), batch_count):
        accumulator.add_batch(build_batch(rows[part], groups[part]))
    assert_moments_match(merge_folds(accumulator), rows, groups)


def build_sparse_vectors(rows):
    entries = [np.flatnonzero(row) for row in rows]
    values = [row[indices] for row, indices in zip(rows, entries, strict=True)]
    fields = {"type": [0] * len(rows), "size": list(map(len, rows)), "indices": entries, "values": values}
    return pa.StructArray.from_arrays(list(map(pa.array, fields.values())), list(fields))


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.integers(1, 400), st.sampled_from([200, 600]), st.sampled_from([0, 1e9]))
def test_sparse_and_dense_rows_have_equal_moments_and_scores(seed, row_count, feature_count, offset):
    random = np.random.default_rng(seed)
    rows = random.normal(size=(row_count, feature_count)) * (
        random.random((row_count, feature_count)) < np.r_[0.6, 0.2, np.full(feature_count - 2, 0.005)]
    )
    rows[:, 7], groups = random.normal(offset, size=row_count), random.integers(0, 3, row_count)
    sparse, dense = [build_sparse_vectors(rows), pa.array(groups)], build_batch(rows, groups)
    assert build_decoder(feature_count).decode_sparse_rows(sparse)
    actual, expected = (
        Accumulator(build_decoder(feature_count), hash_rows=False),
        Accumulator(build_decoder(feature_count), hash_rows=False),
    )
    actual.add_batch(sparse)
    expected.add_batch(dense)
    for key, moments in merge_folds(expected).items():
        np.testing.assert_allclose(merge_folds(actual)[key].mean, moments.mean, atol=1e-12, rtol=1e-15)
        np.testing.assert_allclose(merge_folds(actual)[key].triangle, moments.triangle, atol=1e-10 + 1e-14 * offset)
    means = rows.mean(axis=0) + random.normal(size=(3, feature_count))
    projection = Projection(
        build_decoder(feature_count).features,
        build_decoder(feature_count).grouping,
        random.normal(size=(feature_count, 2)),
        np.ones(feature_count),
        means,
        tuple("012"),
    )
    np.testing.assert_allclose(
        *(Scorer(projection, build_decoder(feature_count)).score_batch(form)[0] for form in (sparse, dense)), atol=1e-10
    )


def test_peak_memory_is_independent_of_row_count():
    def measure_peak_bytes(batch_count):
        tracemalloc.start()
        accumulator = Accumulator(build_decoder(20), hash_rows=True)
        for _ in range(batch_count):
            accumulator.add_batch(columns)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    random = np.random.default_rng(0)
    columns = build_batch(random.normal(size=(2000, 20)), random.integers(0, 3, 2000))
    assert measure_peak_bytes(300) < 1.2 * measure_peak_bytes(30)


def test_matrix_memory_limit_is_checked_at_the_first_batch():
    with pytest.raises(InputError, match=r"need 4\.5 GiB"):
        Accumulator(build_decoder(8192), hash_rows=False).add_batch(build_batch(np.zeros((9, 8192)), np.arange(9)))
