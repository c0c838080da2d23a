"""Fair PCA whose columns are orthogonal to given directions, or nested, or both.

Each group's best variance is still that of the whole space, so its loss includes the price of the constraint.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fairpca_spark.core.options import FitOptions
from fairpca_spark.core.solver.covariances import GroupCovariances
from fairpca_spark.core.solver.graded_solution import validate_resolution
from fairpca_spark.core.solver.linalg.complement import Complement
from fairpca_spark.core.solver.linalg.ties import canonicalize_signs, order_columns
from fairpca_spark.core.solver.objectives import RELATIVE_ROUNDING, Objective
from fairpca_spark.core.solver.rounding.basis import round_to_basis
from fairpca_spark.core.solver.sdp.backends import create_backend, solve_full_rank
from fairpca_spark.core.solver.sdp.relaxation import Relaxation
from fairpca_spark.core.solver.solution import Solution, build_solution
from fairpca_spark.core.solver.validation import validate_variance


def solve_constrained(
    matrices: Sequence[np.ndarray],
    ks: Sequence[int],
    options: FitOptions,
    excluded: np.ndarray,
    shares: np.ndarray,
    labels: Sequence[str],
) -> list[Solution]:
    """Return a solution for each of `ks`. Its basis and its bound are for the complement of the columns `excluded`."""
    groups, complement = GroupCovariances.from_matrices(matrices, options.normalize), Complement(excluded)
    restricted = _restrict_groups(groups, complement, np.zeros(len(groups)))
    for trace, total, label in zip(restricted.traces, groups.traces, labels, strict=True):
        validate_variance(trace if trace > RELATIVE_ROUNDING * total else 0, options.objective, label)
    top_eigenvalues = groups.compute_top_eigenvalues(max(ks))
    objectives = [
        Objective.from_name(options.objective, k, best_variances, groups.traces)
        for k, best_variances in enumerate(top_eigenvalues.cumsum(axis=1).T, start=1)
    ]
    nested_basis = _find_nested_basis(groups, objectives, excluded, options.solver) if options.nested else None
    solutions, descending_ks = {}, sorted(set(ks), reverse=True)
    relaxations = _solve_relaxations(restricted, [objectives[k - 1] for k in descending_ks], options.solver)
    for k, relaxation in zip(descending_ks, relaxations, strict=True):
        objective = objectives[k - 1]
        if nested_basis is None:
            basis = complement.lift_vectors(round_to_basis(relaxation, restricted, objective, options.rounding))
            basis = order_columns(basis, groups.compute_pooled_covariance(groups.project_covariances(basis), shares))
        else:
            basis = nested_basis[:, :k]
        projector = replace(
            relaxation.projector, eigenvectors=complement.lift_vectors(relaxation.projector.eigenvectors)
        )
        lifted, variances = relaxation._replace(projector=projector), groups.compute_variances(basis)
        solutions[k] = build_solution(basis, variances, lifted, groups, objective, options.objective, options.solver)
        validate_resolution(solutions[k], groups)
    return [solutions[k] for k in ks]


def _find_nested_basis(
    groups: GroupCovariances, objectives: Sequence[Objective], excluded: np.ndarray, solver: str
) -> np.ndarray:
    """Add one column for each of `objectives`: the best for it together with the earlier columns."""
    basis = np.empty((groups.n, 0))
    for objective in objectives:
        complement, step_objective = Complement(np.hstack([excluded, basis])), replace(objective, k=1)
        restricted = _restrict_groups(groups, complement, groups.compute_variances(basis))
        relaxation = next(_solve_relaxations(restricted, [step_objective], solver))
        column = complement.lift_vectors(round_to_basis(relaxation, restricted, step_objective, "exact"))
        basis = np.hstack([basis, canonicalize_signs(column)])
    return basis


def _restrict_groups(groups: GroupCovariances, complement: Complement, kept_variances: np.ndarray) -> GroupCovariances:
    """Add `kept_variances` to the diagonals, so that the variance along one unit vector includes them."""
    matrices = list(map(complement.restrict_matrix, groups.matrices))
    for matrix, shift in zip(matrices, kept_variances / groups.factors, strict=True):
        matrix[np.diag_indices(complement.n)] += shift
    return replace(groups, matrices=matrices, traces=groups.factors * list(map(np.trace, matrices)))


def _solve_relaxations(groups: GroupCovariances, objectives: Sequence[Objective], solver: str) -> Iterator[Relaxation]:
    """`objectives` are in descending order of k."""
    solve_relaxation = create_backend(solver, groups, objectives[0].k)[1]
    for objective in objectives:
        yield solve_relaxation(objective) if objective.k < groups.n else solve_full_rank(groups, objective)
