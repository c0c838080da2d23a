"""A growing subspace, and the groups' matrices projected onto it."""

import numpy as np

from fairpca_spark.core.solver.covariances import GroupCovariances
from fairpca_spark.core.solver.linalg.lanczos import project_out


class Subspace:
    def __init__(self, groups: GroupCovariances) -> None:
        self.groups = groups
        self.rows = np.empty((0, groups.n))
        """An orthonormal basis, one vector a row."""
        self.covariances = np.empty((len(groups), 0, 0))
        """rows C rows' for each group."""
        self._images = np.empty((len(groups), 0, groups.n))
        """rows C for each group."""

    def add_directions(self, directions: np.ndarray, threshold: float) -> int:
        """Add the components of the columns `directions` outside the subspace above `threshold`. Return how many."""
        new_rows = project_out(directions.T, self.rows)
        squared_norms, rotation = np.linalg.eigh(new_rows @ new_rows.T)
        # A Gram matrix resolves only half the digits. Smaller components are left for a later call.
        is_significant = squared_norms > max(threshold**2, 1e-14 * squared_norms[-1])
        if not is_significant.any():
            return 0
        new_rows = project_out(
            (rotation[:, is_significant] / np.sqrt(squared_norms[is_significant])).T @ new_rows, self.rows
        )
        new_rows = np.linalg.inv(np.linalg.cholesky(new_rows @ new_rows.T)) @ new_rows
        self._append_rows(new_rows)
        return len(new_rows)

    def compute_residuals(self, weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return the component of sum(`weights` C) u outside the subspace, for each column u of `vectors`."""
        return project_out(np.tensordot(weights, vectors.T @ self._images, 1), self.rows).T

    def compute_residual_gram(self, weights: np.ndarray) -> np.ndarray:
        """Return the Gram matrix of the residuals of all `rows`."""
        images = np.einsum("g,gij->ij", weights, self._images)
        projected = np.tensordot(weights, self.covariances, 1)
        return images @ images.T - projected @ projected

    def _append_rows(self, new_rows: np.ndarray) -> None:
        old_size, self.rows = len(self.rows), np.vstack([self.rows, new_rows])
        # A matrix product first repacks the whole matrix, which costs more than it saves for up to 3 vectors.
        images = self.groups.factors[:, None, None] * [
            new_rows @ matrix if len(new_rows) > 3 else [row @ matrix for row in new_rows]
            for matrix in self.groups.matrices
        ]
        self._images = np.concatenate([self._images, images], axis=1)
        self.covariances = np.pad(self.covariances, [(0, 0), (0, len(new_rows)), (0, len(new_rows))])
        self.covariances[:, old_size:] = images @ self.rows.T
        self.covariances[:, :, old_size:] = self.covariances[:, old_size:].transpose(0, 2, 1)
