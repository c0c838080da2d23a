"""The Lanczos process, with full reorthogonalisation.

ARPACK does not serve: it discards the Krylov basis, which is most of what the subspace solver needs. It also runs on
SciPy's BLAS, whose idle threads compete with NumPy's.
"""

from dataclasses import dataclass

import numpy as np

from fairpca_spark.core.solver.linalg.ties import generate_noise

_MISS_PROBABILITY = 1e-9  # For each ceiling, over a random start vector. docs/method.md states it.
_CEILING_OFFSETS = np.geomspace(1e-14, 1e2, 400)  # Candidates above the top Ritz value, relative to it and 10% apart.


@dataclass(frozen=True)
class RitzPairs:
    """Approximate eigenpairs in descending order, and the norms of their residuals."""

    values: np.ndarray
    residuals: np.ndarray
    coordinates: np.ndarray
    krylov_rows: np.ndarray
    log_norm_sum: float

    def compute_vectors(self, count: int) -> np.ndarray:
        return (self.coordinates[:, :count].T @ self.krylov_rows).T

    def count_converged(self, tolerance: float, noise_floor: float) -> int:
        """Count the leading pairs whose residual is at most `tolerance` times their value, plus `noise_floor`."""
        return int(np.cumprod(self.residuals <= tolerance * np.abs(self.values) + noise_floor).sum())

    def compute_ceiling(self) -> float:
        """Return an upper bound on the eigenvalues, which fails with _MISS_PROBABILITY over the start vector.

        The next Lanczos vector has norm 1 and is p(A) times the start vector, where p has the Ritz values as its roots.
        So at an eigenvalue, p is at most 1 / c, where c is the start vector's component along the eigenvector. For a
        random unit vector, |c| < _MISS_PROBABILITY / sqrt(n) has a probability below _MISS_PROBABILITY.
        """
        n = self.krylov_rows.shape[1]
        candidates = self.values[0] + (np.abs(self.values).max() or 1) * _CEILING_OFFSETS
        log_p = np.log(candidates[:, None] - self.values).sum(axis=1) - self.log_norm_sum
        return float(np.min(candidates, where=log_p > np.log(np.sqrt(n) / _MISS_PROBABILITY), initial=np.inf))


class Lanczos:
    """Works in the complement of the orthonormal columns of `excluded`."""

    def __init__(self, matrix: np.ndarray, excluded: np.ndarray | None = None) -> None:
        self._matrix = matrix
        self._rows = np.empty((0, len(matrix))) if excluded is None else excluded.T
        self._excluded_count = len(self._rows)
        self._diagonal: list[float] = []
        self._off_diagonal: list[float] = []
        self._next_vector = self._generate_start_vector(self._rows)

    @property
    def step_count(self) -> int:
        return len(self._diagonal)

    def run_steps(self, step_count: int) -> RitzPairs:
        row_count = len(self._rows)
        rows = self._rows = np.vstack([self._rows, np.empty((step_count, len(self._matrix)))])
        for index in range(row_count, row_count + step_count):
            rows[index] = self._next_vector
            image = (self._matrix @ self._next_vector.astype(self._matrix.dtype, copy=False)).astype(float, copy=False)
            self._diagonal.append(float(image @ self._next_vector))
            # After the three-term recurrence, one Gram-Schmidt pass suffices unless it halves the squared norm.
            residual = project_out(image, rows[max(index - 1, 0) : index + 1])
            previous_norm, residual = np.sqrt(residual @ residual), project_out(residual, rows[: index + 1])
            if residual @ residual < previous_norm**2 / 2:
                residual = project_out(residual, rows[: index + 1])
            norm = float(np.sqrt(residual @ residual))
            is_invariant = norm <= 1e-14 * np.sqrt(image @ image)
            self._off_diagonal.append(0.0 if is_invariant else norm)
            self._next_vector = self._generate_start_vector(rows[: index + 1]) if is_invariant else residual / norm
        values, coordinates = np.linalg.eigh(np.diag(self._diagonal) + np.diag(self._off_diagonal[:-1], -1))
        residuals = np.abs(self._off_diagonal[-1] * coordinates[-1, ::-1])
        log_norm_sum = float(np.log(np.maximum(self._off_diagonal, 1e-300)).sum())
        coordinates = np.ascontiguousarray(coordinates[:, ::-1])
        return RitzPairs(values[::-1], residuals, coordinates, rows[self._excluded_count :], log_norm_sum)

    def run_until_converged(self, count: int, tolerance: float, max_steps: int) -> RitzPairs | None:
        """Iterate until the top `count` pairs have converged. Return None if that needs more than `max_steps`."""
        step_count = 2 * count + 6
        while self.step_count + step_count <= max_steps:
            ritz = self.run_steps(step_count)
            if ritz.count_converged(tolerance, compute_noise_floor(ritz.values)) >= count:
                return ritz
            step_count = max(3, self.step_count // (8 if ritz.count_converged(1e3 * tolerance, 0) > count / 2 else 3))
        return None

    def run_until_below(self, level: float, max_steps: int, tolerance: float = 0, noise_floor: float = 0) -> RitzPairs:
        """Iterate until the ceiling is below `level`, the top pair has converged, or `max_steps` are done."""
        while True:
            ritz = self.run_steps(max(4, self.step_count // 3))
            if (
                self.step_count >= max_steps
                or ritz.compute_ceiling() < level
                or ritz.count_converged(tolerance, noise_floor)
            ):
                return ritz

    @staticmethod
    def _generate_start_vector(rows: np.ndarray) -> np.ndarray:
        # Vary the seed: a reused start vector has no component along the copies of an eigenvalue that it missed.
        noise = generate_noise(rows.shape[1], 1, seed=len(rows))[:, 0]
        direction = project_out(project_out(noise, rows), rows)
        return direction / np.linalg.norm(direction)


def compute_noise_floor(values: np.ndarray) -> float:
    """Return the residual norm that rounding error alone causes, for eigenvalues of the size of `values`."""
    return 1e-14 * float(np.abs(values).max())


def project_out(vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the row `vectors` minus their components along the orthonormal `rows`."""
    return vectors - (vectors @ rows.T) @ rows
