from dataclasses import replace

import numpy as np
import pytest

from fairpca_spark.compute.scorer import Scorer
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.model.projection import Projection
from tests.compute.helpers import build_batch, build_decoder

DECODER = build_decoder(2)
MEANS = np.array([[0.0, 0.0], [10.0, 20.0]])
PROJECTION = Projection(
    DECODER.features, DECODER.grouping, np.array([[1.0], [0.0]]), np.full(2, 2.0), MEANS, ("0", "1")
)
SKIPPING_SCORER = Scorer(PROJECTION, replace(DECODER, skip_invalid=True))


def test_every_slice_is_centered_on_its_group_means():
    row_count = 2 * DECODER.batch_rows + 1
    rows, groups = np.random.default_rng(0).normal(size=(row_count, 2)), np.arange(row_count) % 2
    scores, valid = Scorer(PROJECTION, DECODER).score_batch(build_batch(rows, groups))
    np.testing.assert_allclose(scores, (rows - MEANS[groups])[:, :1] / 2)
    assert valid is None


def test_inverse_reconstructs_the_features():
    rows, _ = Scorer(PROJECTION, build_decoder(1), inverse=True).score_batch(build_batch(np.ones((2, 1)), [0, 1]))
    assert rows.tolist() == [[2, 0], [12, 20]]


def test_unknown_group_is_reported_or_masked():
    batch = build_batch(np.ones((2, 2)), [0, 7])
    with pytest.raises(InputError, match="'7', which is not a group of the fit"):
        Scorer(PROJECTION, DECODER).score_batch(batch)
    assert SKIPPING_SCORER.score_batch(batch)[1].tolist() == [True, False]


def test_stale_rows_differ_by_more_than_rounding():
    batch = build_batch(np.array([[2.0, 0.0]] * 4 + [[np.nan, 0.0]] * 2), [0] * 6)
    stored = np.array([1, np.nextafter(1, 2), 1.001, np.nan, np.nan, 1])[:, None]
    stale, valid = SKIPPING_SCORER.find_stale_rows(batch, stored)
    assert stale.tolist() == [False, False, True, True, False, True]
    assert valid.tolist() == [True] * 4 + [False] * 2
