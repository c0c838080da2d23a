"""Assign each row to a fold, so that a basis that is fitted on some rows can be evaluated on others.

Where equal rows are too unlikely to be chance, they are copies of one record. A hash of the values then keeps them in
one fold, whatever the order and the batching. On discrete data equal rows are separate observations, and a hash would
give the folds different populations, so those rows are assigned at random.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fairpca_spark.core.limits import compute_matrix_bytes
from fairpca_spark.core.statistics.row_statistics import hash_text, mix_high_bits

MAX_FOLD_COUNT = 8
MAX_SPLIT_MATRIX_BYTES = 2**30

_MAX_FINELY_SPLIT_MATRIX_BYTES = 2**20
_MAX_FINELY_SPLIT_GROUPS = 16
_KEY_FEATURE_COUNT = 32  # Hashing every feature would slow the scan.
_SAMPLE_ROW_COUNT = 64
_MIN_CLASSIFIED_ROW_COUNT = 24
_MAX_COLLISION_PROBABILITY = 1e-6
# Up to 8 distinct rows, each with more than 5 copies, are the levels of a category.
_MAX_LEVEL_COUNT = 8
_MAX_COPY_COUNT = 5
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


_Keys = Sequence[np.ndarray] | np.ndarray
"""The features that are hashed, as separate columns or as the rows of a matrix."""


def choose_fold_count(group_count: int, feature_count: int) -> int:
    """Each fold has its own moments, so more of them cost memory and time."""
    matrix_bytes = compute_matrix_bytes(feature_count, group_count)
    if matrix_bytes <= _MAX_FINELY_SPLIT_MATRIX_BYTES and group_count <= _MAX_FINELY_SPLIT_GROUPS:
        return MAX_FOLD_COUNT
    return 2 if matrix_bytes <= MAX_SPLIT_MATRIX_BYTES else 1


@dataclass
class _DiscretenessClassifier:
    is_discrete: bool = True
    row_count: int = 0
    classified_row_count: int = 0

    def classify_batch(self, keys: _Keys, row_count: int, get_mask: Callable[[], np.ndarray]) -> bool:
        """Add a batch, and return `is_discrete`. Few or sorted rows look discrete, so that result is retested."""
        self.row_count += row_count
        if self.is_discrete and self.row_count >= 2 * self.classified_row_count:
            self.is_discrete, self.classified_row_count = _is_discrete(keys, get_mask()), self.row_count
        return self.is_discrete


class FoldSplitter:
    def __init__(self, feature_names: Sequence[str]) -> None:
        # Chosen by name, so that the order of the features does not matter.
        by_hash = sorted(range(len(feature_names)), key=lambda index: hash_text(feature_names[index]))
        self.key_indices = by_hash[:_KEY_FEATURE_COUNT]
        self._generator: np.random.Generator | None = None
        self._table_classifier = _DiscretenessClassifier()
        self._group_classifiers: dict[str | None, _DiscretenessClassifier] = defaultdict(_DiscretenessClassifier)

    def assign_folds(self, keys: _Keys, codes: np.ndarray, labels: Sequence[str | None]) -> np.ndarray:
        """Return a fold below MAX_FOLD_COUNT for each row.

        `keys` are the batch's features at `key_indices`, and `codes` its rows' indices in `labels`.
        """
        hashes = mix_high_bits(_hash_keys(keys)) * _MULTIPLIER
        folds = (hashes >> np.uint64(65 - MAX_FOLD_COUNT.bit_length())).astype(np.uint8)
        if (is_discrete := self._classify_groups(keys, codes, labels)).any():
            return np.where(is_discrete[codes], self.draw_folds(len(codes), seed=int(hashes.sum())), folds)
        return folds

    def _classify_groups(self, keys: _Keys, codes: np.ndarray, labels: Sequence[str | None]) -> np.ndarray:
        """Return whether each of `labels` has discrete rows. A group with few rows gets the table's result."""
        default = self._table_classifier.classify_batch(keys, len(codes), lambda: np.ones(len(codes), bool))
        return np.array(
            [
                self._group_classifiers[labels[code]].classify_batch(keys, count, partial(np.equal, codes, code))
                if count >= _MIN_CLASSIFIED_ROW_COUNT
                else default
                for code, count in enumerate(np.bincount(codes, minlength=len(labels)).tolist())
            ]
        )

    def draw_folds(self, row_count: int, seed: int) -> np.ndarray:
        """Return a random fold for each row. Only the first `seed` is used. A retried task draws the same."""
        self._generator = self._generator or np.random.default_rng(seed)
        return self._generator.integers(MAX_FOLD_COUNT, size=row_count, dtype=np.uint8)


def _hash_keys(keys: _Keys) -> np.ndarray:
    """Return a polynomial in _MULTIPLIER, whose coefficients are the bits of each row's `keys`."""
    if isinstance(keys, np.ndarray):
        powers = np.cumprod(np.full(len(keys), _MULTIPLIER))[::-1].copy()
        return np.einsum("ji,j->i", keys.astype(np.float64, copy=False).view(np.uint64), powers)
    hashes = np.zeros(len(keys[0]), np.uint64)
    for column in keys:
        hashes += column.astype(np.float64, copy=False).view(np.uint64)
        hashes *= _MULTIPLIER
    return hashes


def _is_discrete(columns: _Keys, row_mask: np.ndarray) -> bool:
    """Return whether equal rows among those in `row_mask` would be chance, judged by a sample's distinct rows."""
    indices = np.flatnonzero(row_mask)
    sampled_indices = np.random.default_rng(0).choice(indices, min(len(indices), _SAMPLE_ROW_COUNT), replace=False)
    rows = np.array([column[sampled_indices] for column in columns]).T
    sample = np.array(list({row.tobytes(): row for row in rows}.values())).T
    distinct_count = sample.shape[1]
    if distinct_count <= _MAX_LEVEL_COUNT and len(indices) > _MAX_COPY_COUNT * distinct_count:
        return True
    equal_counts = (sample[:, :, None] == sample[:, None, :]).sum(axis=(1, 2)) - (sample == sample).sum(axis=1)
    if distinct_count > _MAX_LEVEL_COUNT and not equal_counts.any():
        return False
    # Adding one equal pair keeps a small sample from estimating a probability of 0.
    return bool(((equal_counts + 2) / (distinct_count * (distinct_count - 1) + 2)).prod() > _MAX_COLLISION_PROBABILITY)
