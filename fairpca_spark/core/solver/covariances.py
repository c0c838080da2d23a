"""The groups' matrices at a common scale, without a copy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fairpca_spark.core.iterables import split_rows
from fairpca_spark.core.solver.linalg.eigen import compute_top_eigenvalues


@dataclass(frozen=True)
class GroupCovariances:
    """Group g has the matrix C = factors[g] * matrices[g]. A variance times `unit` is in the caller's units."""

    matrices: Sequence[np.ndarray]
    factors: np.ndarray
    traces: np.ndarray
    unit: float

    @classmethod
    def from_matrices(cls, matrices: Sequence[np.ndarray], normalize: bool) -> "GroupCovariances":
        traces = np.array([np.trace(matrix) for matrix in matrices])
        unit = 1.0 if normalize else float(traces.max()) or 1.0
        factors = 1 / np.where(normalize & (traces > 0), traces, unit)
        return cls(matrices, factors, traces * factors, unit)

    def __len__(self) -> int:
        return len(self.matrices)

    @property
    def n(self) -> int:
        return len(self.matrices[0])

    def iter_matrices(self) -> Iterator[np.ndarray]:
        """Yield each group's matrix in the caller's units, copying one at a time."""
        return (matrix * factor for matrix, factor in zip(self.matrices, self.factors * self.unit, strict=True))

    def to_array(self) -> np.ndarray:
        covariances = np.array(self.matrices)
        covariances *= self.factors[:, None, None]
        return covariances

    def to_float32(self) -> list[np.ndarray]:
        """Return float32 copies, scaled to trace 1."""
        return [
            np.multiply(matrix, factor / (trace or 1), out=np.empty_like(matrix, np.float32), casting="same_kind")
            for matrix, factor, trace in zip(self.matrices, self.factors, self.traces, strict=True)
        ]

    def project_covariances(self, basis: np.ndarray) -> np.ndarray:
        """Return `basis`' C `basis` for each group."""
        return np.array([basis.T @ matrix @ basis for matrix in self.matrices]) * self.factors[:, None, None]

    def compute_pooled_covariance(self, projected: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Average `projected`, from `project_covariances`, by the row `shares`, with any normalisation undone."""
        return np.tensordot(shares / (self.factors * self.unit), projected, 1)

    def compute_top_eigenvalues(self, k: int) -> np.ndarray:
        """Return the `k` largest eigenvalues of C for each group."""
        return self.factors[:, None] * [compute_top_eigenvalues(matrix, k) for matrix in self.matrices]

    def compute_variances(self, vectors: np.ndarray) -> np.ndarray:
        """Return trace(`vectors`' C `vectors`) for each group."""
        return np.einsum("gii->g", self.project_covariances(vectors))

    def compute_inner_products(self, symmetric: np.ndarray) -> np.ndarray:
        """Return trace(C `symmetric`) for each group, in one pass over the matrices whatever its rank."""
        entries = symmetric.ravel()
        return self.factors * [matrix.ravel(order="K") @ entries for matrix in self.matrices]

    def compute_weighted_sum(self, weights: np.ndarray) -> np.ndarray:
        """Return sum(`weights` C), accumulated in bands of rows that fit in the CPU cache."""
        total = np.zeros((self.n, self.n))
        terms = [
            (factor, matrix) for factor, matrix in zip(weights * self.factors, self.matrices, strict=True) if factor
        ]
        for band in split_rows(self.n, 2**15 // self.n + 1):  # 256 KiB
            for factor, matrix in terms:
                total[band] += factor * matrix[band]
        return total
