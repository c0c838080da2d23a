"""Accurate errors and bases for graded matrices, whose features' variances span many orders of magnitude.

A difference of variances is accurate to about 1e-16 of the trace, which beside a timestamp exceeds the variance of
the other features. But a feature far above the (k + 1)-th largest lies inside every good subspace, where it acts as a
regressor whose units hardly matter. So such features are compressed for the solver, and its basis is mapped back.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairpca_spark.core.solver.linalg.eigen import compute_top_eigenpairs, compute_top_eigenspace
from fairpca_spark.core.solver.linalg.ties import order_columns

_MIN_ERROR_RATIO = 2e-7
"""Of the trace. A smaller error has fewer than the solver's seven digits."""
_MAX_VARIANCE_RATIO = 1e6
"""Compressing to this changes an error by its inverse, and rounding then changes it by 1e-14 times it."""
_MIN_INDEPENDENT_RATIO = 1e-10
"""Of a large feature's variance. A smaller part that the other large ones do not explain is lost in the moments."""
_EPSILON = np.finfo(float).eps


def is_below_resolution(error: float, variances: np.ndarray) -> bool:
    """Return whether `error` is lost in rounding beside the features' `variances`, though some feature is as small."""
    threshold = _MIN_ERROR_RATIO * variances.sum()
    return bool(error < threshold and ((variances > 0) & (variances < threshold)).any())


def measure_basis(matrix: np.ndarray, basis: np.ndarray) -> tuple[float, float]:
    """Return the variance that `basis` keeps, and the reconstruction error."""
    products = basis.T @ matrix
    variance = float(np.einsum("ij,ji->", products, basis))
    error = float(np.trace(matrix)) - variance
    if is_below_resolution(error, matrix.diagonal()):
        # The second projection onto the complement removes the rounding that the first leaves along the basis.
        residual = matrix - basis @ products
        error = float(np.trace(residual) - np.einsum("ij,ij->", residual @ basis, basis))
    return variance, error


def compute_principal_bases(matrix: np.ndarray, ks: Sequence[int]) -> list[np.ndarray]:
    """Return the top k eigenvectors for each of `ks`."""
    values, vectors = compute_top_eigenpairs(matrix, max(ks))
    errors = np.trace(matrix) - values.cumsum()
    return [
        solve_compressed_pca(matrix, k)[0] if is_below_resolution(errors[k - 1], matrix.diagonal()) else vectors[:, :k]
        for k in ks
    ]


def solve_compressed_pca(matrix: np.ndarray, k: int) -> tuple[np.ndarray, float]:
    """Return a basis of the top k eigenvectors' span, and how far rounding may have moved its error."""
    compression = Compression.from_matrix(matrix, k)
    compressed = compression.compress_matrix(matrix)
    values, vectors = compute_top_eigenspace(compressed, min(k + 1, len(matrix)))
    uncertainty = estimate_rounding(matrix, compression)
    if len(compression.indices) and k < len(matrix) and values[k] > 0:
        # Compression moves the k-th eigenvalue a little, which matters to first order only at a tie with the next.
        shift = 4 * values[k] ** 2 / compressed.diagonal()[compression.indices].min()
        uncertainty += shift * shift / max(shift, values[k - 1] - values[k]) if shift else 0
    return compression.expand_basis(vectors[:, :k]), float(uncertainty)


def compute_best_error(matrix: np.ndarray, k: int) -> tuple[float, float]:
    """Return the error of the top k eigenvectors, and its uncertainty."""
    basis, uncertainty = solve_compressed_pca(matrix, k)
    return measure_basis(matrix, basis)[1], uncertainty


def estimate_rounding(matrix: np.ndarray, compression: "Compression") -> float:
    """Return the eigensolver's rounding, plus that of the basis itself, which enters an error squared."""
    large = matrix[np.ix_(compression.indices, compression.indices)]
    compressed_trace = np.delete(matrix.diagonal(), compression.indices).sum()
    compressed_trace += np.trace(compression.factor @ large @ compression.factor.T)
    return float(10 * _EPSILON * compressed_trace + (4 * _EPSILON) ** 2 * np.trace(matrix))


def order_graded_columns(basis: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the principal axes of `matrix` inside the span of `basis`, resolving one range of magnitudes at a time."""
    projected = basis.T @ matrix @ basis
    values, basis = np.abs(np.linalg.eigvalsh(projected)), order_columns(basis, projected)
    count = np.count_nonzero(values >= values.max() / _MAX_VARIANCE_RATIO)
    return (
        basis if count == len(values) else np.hstack([basis[:, :count], order_graded_columns(basis[:, count:], matrix)])
    )


@dataclass(frozen=True)
class Compression:
    """The linear map that multiplies the features at `indices` by `factor`, and leaves the others."""

    indices: np.ndarray
    factor: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, k: int) -> "Compression":
        """Decorrelate the large features and cap their variance. Collinear ones give the identity."""
        identity = cls(np.empty(0, np.intp), np.empty((0, 0)))
        diagonal = matrix.diagonal()
        order = np.argsort(-diagonal, kind="stable")[: np.count_nonzero(diagonal > 0)]
        if not len(order):
            return identity
        max_variance = _MAX_VARIANCE_RATIO * diagonal[order[: k + 1][-1]]
        indices = order[diagonal[order] > max_variance]
        deviations = np.sqrt(diagonal[indices])
        try:
            root = np.linalg.cholesky(matrix[np.ix_(indices, indices)] / np.outer(deviations, deviations))
        except np.linalg.LinAlgError:
            return identity
        ratios = root.diagonal() ** 2
        # A part that is not far above the other features may lie outside the subspace, where its units matter.
        if (ratios < np.maximum(_MIN_INDEPENDENT_RATIO, max_variance / 100 / diagonal[indices])).any():
            return identity
        targets = np.sqrt(np.minimum(ratios * diagonal[indices], max_variance))
        return cls(indices, targets[:, None] * np.linalg.inv(root) / deviations)

    def compress_matrix(self, matrix: np.ndarray) -> np.ndarray:
        if not len(self.indices):
            return matrix
        compressed = matrix.copy()
        compressed[self.indices] = self.factor @ compressed[self.indices]
        compressed[:, self.indices] = compressed[:, self.indices] @ self.factor.T
        return (compressed + compressed.T) / 2

    def expand_basis(self, basis: np.ndarray) -> np.ndarray:
        """Return the subspace that the map takes to `basis`. Its small entries keep their relative accuracy."""
        count = len(self.indices)
        if not count:
            return basis
        basis = basis @ np.linalg.qr(basis[self.indices].T, mode="complete")[0]
        # Each of the first columns becomes one large feature and the others' regression coefficients on it.
        basis[:, :count] = basis[:, :count] @ np.linalg.pinv(basis[self.indices, :count], 1e-3) @ self.factor
        basis[self.indices] = np.eye(count, basis.shape[1])
        for _ in range(2):  # Householder's QR would add rounding of 1e-16 to every entry.
            basis = basis @ np.linalg.inv(np.linalg.cholesky(basis.T @ basis)).T
        return basis
