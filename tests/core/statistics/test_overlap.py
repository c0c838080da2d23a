from dataclasses import replace

import numpy as np
import pytest

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.statistics.grouped_moments import merge_grouped_moments
from fairpca_spark.core.statistics.overlap import Provenance
from tests.moments_helpers import scan_groups


def scan_with_uris(rows, *uris):
    return replace(scan_groups({"a": rows}), provenance=Provenance(list(uris), {}, is_filtered=False))


def test_small_partition_overlaps_large_table():
    rows = np.random.default_rng(0).normal(size=(200_000, 2))
    table_moments = scan_with_uris(rows, "file:/t/day=1", "file:/t/day=2")
    for start in range(0, 200, 20):
        with pytest.raises(InputError, match="count twice"):
            merge_grouped_moments(
                [("whole", table_moments), ("day", scan_with_uris(rows[start : start + 20], "file:/t/day=1"))]
            )


def test_zero_rows_do_not_count_as_overlap():
    days = [np.vstack([np.zeros((3, 2)), np.random.default_rng(day).normal(size=(40, 2))]) for day in (1, 2)]
    assert (
        merge_grouped_moments(
            (str(day), scan_with_uris(rows, "file:/landing")) for day, rows in enumerate(days)
        ).row_count
        == 86
    )


def test_row_sample_is_independent_of_group():
    rows = np.random.default_rng(0).normal(size=(50, 2))
    assert scan_groups({"a": rows}).row_statistics.row_sample == scan_groups({"b": rows}).row_statistics.row_sample


def test_overlap_of_duplicated_rows_is_refused():
    rows = np.repeat(np.random.default_rng(0).normal(size=(1000, 3)), 2, axis=0)
    with pytest.raises(InputError, match="count twice"):
        merge_grouped_moments(
            [("first", scan_with_uris(rows[:1200], "file:/t")), ("second", scan_with_uris(rows[760:], "file:/t"))]
        )


def test_small_batch_merges_with_large_one_from_reused_path():
    rows = np.random.default_rng(0).normal(size=(200_005, 2))
    named_moments = {
        "large": scan_with_uris(rows[5:], "file:/landing"),
        "small": scan_with_uris(rows[:5], "file:/landing"),
    }
    assert merge_grouped_moments(named_moments.items()).row_count == len(rows)


def test_one_shared_day_of_two_half_years_overlaps():
    rows = np.random.default_rng(0).normal(size=(36_500, 2))
    halves = [("first", scan_with_uris(rows[:18_300], "file:/t")), ("second", scan_with_uris(rows[18_180:], "file:/t"))]
    with pytest.raises(InputError, match="count twice"):
        merge_grouped_moments(halves)


def test_rows_that_are_equal_by_chance_do_not_overlap():
    for seed in range(20):
        parts = np.random.default_rng(seed).integers(800, size=(2, 2000, 2)).astype(float)
        named = ((str(index), scan_with_uris(rows, "file:/t")) for index, rows in enumerate(parts))
        assert merge_grouped_moments(named).row_count == 4000
