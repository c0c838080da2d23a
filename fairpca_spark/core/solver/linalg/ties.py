"""Canonical choices among equally good vectors, so that rounding noise in the matrices never changes the columns.

Each rule depends only on a subspace, not on the basis that represents it.
"""

from itertools import pairwise

import numpy as np

_TIE_TOLERANCE = 1e-13
"""Of the largest eigenvalue. Eigenvalues that differ by less count as equal."""


def compute_tie_tolerance(values: np.ndarray) -> float:
    return _TIE_TOLERANCE * float(np.abs(values).max())


def find_tied_cluster(eigenvalues: np.ndarray, k: int) -> slice:
    """Return the range of the descending `eigenvalues` that are tied with the `k`-th."""
    tied = np.flatnonzero(np.abs(eigenvalues - eigenvalues[k - 1]) <= compute_tie_tolerance(eigenvalues))
    return slice(int(tied[0]), int(tied[-1]) + 1)


def generate_noise(n: int, count: int, seed: int = 0) -> np.ndarray:
    """Return `n` x `count` Gaussian noise. A column depends on neither `count` nor the NumPy version."""
    return np.random.RandomState(seed).standard_normal((count, n)).T


def _build_axis_preference(vectors: np.ndarray) -> np.ndarray:
    """Return a diagonal matrix that favours earlier features, projected onto `vectors`."""
    n = len(vectors)
    return vectors.T @ (np.exp(-np.arange(n) / n)[:, None] * vectors)


def build_preference_matrix(vectors: np.ndarray) -> np.ndarray:
    """Return the axis preference plus a term without symmetry, which also distinguishes mirror images."""
    noise = vectors.T @ np.abs(generate_noise(len(vectors), 3))
    return _build_axis_preference(vectors) + noise @ noise.T / len(vectors)


def canonicalize_eigenvectors(vectors: np.ndarray, eigenvalues: np.ndarray, tolerance: float) -> np.ndarray:
    """Return `vectors` with a canonical basis for each run of descending `eigenvalues` within `tolerance`."""
    vectors = vectors.copy()
    for start, stop in pairwise([0, *(np.flatnonzero(-np.diff(eigenvalues) > tolerance) + 1), len(eigenvalues)]):
        if stop - start > 1:
            block = vectors[:, start:stop]
            noise = block.T @ generate_noise(len(block), 1)
            preference = _build_axis_preference(block)
            scores, rotation = np.linalg.eigh(preference)
            if np.diff(scores).min() < 1e-8:
                rotation = np.linalg.eigh(preference + noise @ noise.T / len(block))[1]
            vectors[:, start:stop] = block @ rotation[:, ::-1]
    return vectors


def canonicalize_signs(vectors: np.ndarray) -> np.ndarray:
    """Make the largest entry of each column positive. Of entries that are equal up to noise, use the first."""
    magnitudes = np.abs(vectors)
    pivot_indices = np.argmax(magnitudes >= (1 - 1e-5) * magnitudes.max(axis=0), axis=0)
    return vectors * np.sign(vectors[pivot_indices, np.arange(vectors.shape[1])]) + 0.0


def order_columns(basis: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Return the principal axes in the span of `basis`, where `pooled` is basis' C basis for all rows together."""
    values, rotation = np.linalg.eigh(pooled)
    return canonicalize_signs(
        canonicalize_eigenvectors(basis @ rotation[:, ::-1], values[::-1], compute_tie_tolerance(values))
    )
