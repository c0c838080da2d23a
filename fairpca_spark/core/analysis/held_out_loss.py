"""A group's loss without the overfit of a small batch.

A group's best basis also fits the noise of the rows that it is measured on, which overstates the loss. So a basis is
fitted to each of two folds, and compared with the model's on the other fold.
"""

import numpy as np

from fairpca_spark.core.solver.linalg.graded import compute_principal_bases, measure_basis
from fairpca_spark.core.statistics.moments import Moments

_MIN_ROWS = 10
_TIE_BREAK_RATIO = 1e-7


def estimate_held_out_loss(
    folds: list[Moments], center: np.ndarray, scale: np.ndarray, basis: np.ndarray, k: int
) -> float | None:
    """Return the loss of `basis` per row, or None if the two `folds` have too few rows."""
    counts = np.array([fold.count for fold in folds])
    if counts.sum() < max(k, _MIN_ROWS) or not counts.all():
        return None
    matrices = [fold.compute_gram_matrix(center, scale) for fold in folds]
    errors = np.array([measure_basis(matrix, basis)[1] for matrix in matrices])
    if errors.max() <= 0:
        return 0.0
    # Where a fold spans fewer than k dimensions, those of `basis` complete it. Arbitrary ones would add noise.
    # A share of the trace would instead let one feature in large units choose the model's basis for every fold.
    tie_break = _TIE_BREAK_RATIO * errors.max() * basis @ basis.T
    best_bases = [compute_principal_bases(matrix + tie_break, [k])[0] for matrix in matrices]
    crossed_errors = [
        measure_basis(matrix, best_basis)[1] for matrix, best_basis in zip(matrices, best_bases[::-1], strict=True)
    ]
    # On heavy tails one outlier can raise one fold's estimate far above the loss, so take the minimum.
    return float((errors - crossed_errors).min())
