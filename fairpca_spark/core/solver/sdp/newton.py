"""Newton's method on the weights, for the usual case that the k-th eigenvalue of sum(weights C) is not tied.

The bound is then smooth in the weights, and at its minimum the top k eigenvectors solve the relaxation.
"""

from functools import partial

import numpy as np

from fairpca_spark.core.solver.linalg.eigen import compute_eigenpairs
from fairpca_spark.core.solver.linalg.ties import compute_tie_tolerance, find_tied_cluster
from fairpca_spark.core.solver.objectives import RELATIVE_ROUNDING, Objective
from fairpca_spark.core.solver.sdp.dual import DualPoint, search_line
from fairpca_spark.core.solver.sdp.relaxation import Relaxation, RelaxedProjector

_MAX_STEPS = 16  # Empirical. Convergence is quadratic unless a tie is near, and then the barrier method takes over.
_TOLERANCE = 1e-11  # Relative to the bound, and 100 times below VALUE_TOLERANCE, which the callers test.


def solve_with_newton(covariances: np.ndarray, objective: Objective, weights: np.ndarray) -> Relaxation | None:
    """Return the optimum, starting from `weights`, or None if a tie prevents convergence."""
    point: DualPoint | None = _evaluate_point(covariances, objective, objective.rescale_weights(weights))
    best, min_error = None, np.inf
    for _ in range(_MAX_STEPS):
        if point is None or _is_at_kink(covariances, objective, point):
            break
        weights, bound = point.compute_certificate(objective)
        error = objective.compute_optimality_error(point.weights, point.gradient, bound)
        tolerance = objective.compute_tolerance(weights, bound, _TOLERANCE)
        if best is not None and error >= min_error:
            break
        if error <= tolerance:
            best, min_error = Relaxation(point.projector, weights, bound), error
            # A feature in very large units inflates the rounding term of `tolerance`, so continue while `error` falls.
            if error <= max(_TOLERANCE * abs(bound), tolerance / 100):
                break
        point = _find_next_point(covariances, objective, point)
    return best


def _evaluate_point(covariances: np.ndarray, objective: Objective, weights: np.ndarray) -> DualPoint:
    """X takes the top k eigenvectors, and equal parts of those that are tied with the k-th."""
    eigenvalues, eigenvectors = compute_eigenpairs(np.tensordot(weights, covariances, 1))
    tied = find_tied_cluster(eigenvalues, objective.k)
    projector = RelaxedProjector.from_basis(eigenvectors[:, : tied.stop])
    projector.eigenvalues[tied] = (objective.k - tied.start) / (tied.stop - tied.start)
    gradient = objective.compute_gradient(weights, projector.compute_variances(covariances))
    return DualPoint(weights, eigenvalues, eigenvectors, projector, gradient)


def _find_next_point(covariances: np.ndarray, objective: Objective, point: DualPoint) -> DualPoint | None:
    step, max_length = objective.compute_step(point.weights, point.gradient, _compute_hessian(covariances, point))
    slope = objective.compute_slope(point.weights, point.gradient, step)
    evaluate = partial(_evaluate_point, covariances, objective)
    return (
        search_line(evaluate, objective, point.weights, step, slope, max_length, max_evaluations=6)
        if slope < 0
        else None
    )


def _is_at_kink(covariances: np.ndarray, objective: Objective, point: DualPoint) -> bool:
    """Return whether the k-th eigenvalue is tied and some group's variance differs among the tied directions."""
    tied = point.projector.fractional_vectors
    blocks = tied.T @ covariances @ tied
    blocks -= blocks[:, :1, :1] * np.eye(tied.shape[1])
    return bool((np.abs(blocks).max(axis=(1, 2), initial=-np.inf) > RELATIVE_ROUNDING * objective.best_variances).any())


def _compute_hessian(covariances: np.ndarray, point: DualPoint) -> np.ndarray:
    """Return the Hessian of the sum of the top k eigenvalues, by second-order perturbation theory."""
    projector, rank = point.projector, point.projector.rank
    gaps = point.eigenvalues[:rank, None] - point.eigenvalues[None, rank:]
    coupling = projector.eigenvectors.T @ covariances @ point.eigenvectors[:, rank:]
    coupling *= np.sqrt(2 * projector.eigenvalues[:, None] / np.maximum(gaps, compute_tie_tolerance(point.eigenvalues)))
    rows = coupling.reshape(len(covariances), -1)
    return rows @ rows.T
