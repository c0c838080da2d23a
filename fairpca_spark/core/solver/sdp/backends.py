"""The solvers of the relaxation, behind one interface."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fairpca_spark.core.solver.covariances import GroupCovariances
from fairpca_spark.core.solver.linalg.eigen import is_iterative
from fairpca_spark.core.solver.objectives import Objective
from fairpca_spark.core.solver.sdp.augmented_lagrangian import MIN_GROUP_COUNT, solve_with_augmented_lagrangian
from fairpca_spark.core.solver.sdp.conic import solve_conic
from fairpca_spark.core.solver.sdp.dense import solve_dense
from fairpca_spark.core.solver.sdp.multiplicative import RELATIVE_GAP, solve_multiplicative
from fairpca_spark.core.solver.sdp.relaxation import Relaxation, RelaxedProjector
from fairpca_spark.core.solver.sdp.subspace_solver import SubspaceSolver

CONVERGENCE_TOLERANCES = {"auto": (1e-7, 1e-12), "sdp": (1e-5, 1e-7), "mw": (RELATIVE_GAP, 1e-12)}
"""A solver has converged at a gap of the first ratio times the bound, plus the second times the variance kept."""

_MAX_FEATURES_PER_GROUP = 4  # Empirical. Up to it, full eigendecompositions cost less than passes over the groups.


def create_backend(
    solver: str, groups: GroupCovariances, max_k: int
) -> tuple[np.ndarray, Callable[[Objective], Relaxation]]:
    """Return the top `max_k` eigenvalues of each group's matrix, and the function that solves the relaxation."""
    has_many_groups = len(groups) >= max(MIN_GROUP_COUNT, groups.n / _MAX_FEATURES_PER_GROUP)
    if solver == "auto" and is_iterative(groups.n, max_k) and not has_many_groups:
        iterative = SubspaceSolver(groups, max_k)
        return iterative.top_eigenvalues, iterative.solve_relaxation
    top_eigenvalues = groups.compute_top_eigenvalues(max_k)
    if solver == "mw":
        return top_eigenvalues, partial(solve_multiplicative, groups)
    if solver == "auto" and has_many_groups:
        return top_eigenvalues, partial(_solve_many_groups, groups)
    return top_eigenvalues, partial(solve_conic if solver == "sdp" else solve_dense, groups.to_array())


def _solve_many_groups(groups: GroupCovariances, objective: Objective) -> Relaxation:
    if relaxation := solve_with_augmented_lagrangian(groups, objective):
        return relaxation
    if is_iterative(groups.n, objective.k):
        return SubspaceSolver(groups, objective.k).solve_relaxation(objective)
    return solve_dense(groups.to_array(), objective)


def solve_full_rank(groups: GroupCovariances, objective: Objective) -> Relaxation:
    """At k = n, the identity is the only feasible X."""
    weights = objective.compute_tight_weights(groups.traces)
    bound = objective.compute_bound(weights, weights @ groups.traces)
    return Relaxation(RelaxedProjector.from_basis(np.eye(groups.n)), weights, bound)
