"""Published solvers of the loss objective, restated in SciPy from their descriptions, as baselines for timing.

Each returns an n x r matrix R, whose X = RR' the benchmark scores.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize_scalar
from scipy.sparse.linalg import eigsh

TopEigensolver = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def compute_top_with_arpack(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    return eigsh(matrix, k, which="LA", v0=np.random.default_rng(0).standard_normal(len(matrix)))


def compute_top_with_lapack(matrix: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    return eigh(matrix, subset_by_index=(len(matrix) - k, len(matrix) - 1), check_finite=False)


def solve_eigopt(matrices: Sequence[np.ndarray], k: int, compute_top: TopEigensolver) -> np.ndarray:
    """Shen et al. (2025), for two groups: Brent's bounded search on the one weight, with a top-k solve at each step."""
    first, second = matrices
    best_variances = [compute_top(matrix, k)[0].sum() for matrix in matrices]
    bases = {}

    def compute_negative_bound(weight: float) -> float:
        values, bases[weight] = compute_top(weight * first + (1 - weight) * second, k)
        return values.sum() - weight * best_variances[0] - (1 - weight) * best_variances[1]

    return bases[minimize_scalar(compute_negative_bound, bounds=(0, 1), method="bounded", options={"xatol": 1e-8}).x]


def solve_multiplicative(
    matrices: np.ndarray, k: int, compute_top: TopEigensolver, gap: float, max_steps: int = 20_000
) -> np.ndarray:
    """Samadi et al. (2018), with Hedge's usual rate: the mean of the projections, once it is within `gap`.

    It also stops if a single projection is within the gap, which favours it.
    """
    best_variances = np.array([compute_top(matrix, k)[0].sum() for matrix in matrices])
    weights, total_losses = np.full(len(matrices), 1 / len(matrices)), np.zeros(len(matrices))
    bound, width, bases = -np.inf, 0.0, []
    for step in range(1, max_steps + 1):
        basis = compute_top(np.tensordot(weights, matrices, 1), k)[1]
        losses = best_variances - np.einsum("gjn,nj->g", basis.T @ matrices, basis)
        bases.append(basis)
        total_losses += losses
        bound, width = max(bound, weights @ losses), max(width, losses.max())
        if losses.max() <= (1 + gap) * bound:
            return basis
        if total_losses.max() / step <= (1 + gap) * bound:
            break
        weights = np.exp(np.sqrt(8 * np.log(len(matrices)) / step) * (total_losses - total_losses.max()) / width)
        weights /= weights.sum()
    return np.hstack(bases) / np.sqrt(len(bases))
