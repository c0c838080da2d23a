"""Round a solution of the relaxation: linear program, rank reduction, then local search if k columns need it."""

import numpy as np

from fairpca_spark.core.solver.covariances import GroupCovariances
from fairpca_spark.core.solver.linalg.ties import build_preference_matrix, canonicalize_eigenvectors
from fairpca_spark.core.solver.objectives import Objective
from fairpca_spark.core.solver.rounding.local_search import search_local_optimum
from fairpca_spark.core.solver.rounding.lp import find_vertex_eigenvalues
from fairpca_spark.core.solver.rounding.rank import reduce_rank
from fairpca_spark.core.solver.sdp.relaxation import Relaxation, RelaxedProjector

_LOG_ODDS_TOLERANCE = 1e-5


def round_to_basis(relaxation: Relaxation, groups: GroupCovariances, objective: Objective, rounding: str) -> np.ndarray:
    projector, k = relaxation.projector, objective.k
    if projector.rank == k:
        return projector.eigenvectors
    range_basis = _compute_canonical_vectors(projector)
    covariances = groups.project_covariances(range_basis)
    vertex = RelaxedProjector.from_eigenpairs(
        np.eye(projector.rank), find_vertex_eigenvalues(projector, np.einsum("gii->gi", covariances), objective)
    )
    if rounding == "lp":
        return range_basis @ vertex.eigenvectors
    reduced = reduce_rank(vertex, covariances, objective, build_preference_matrix(range_basis))
    columns = _compute_canonical_vectors(reduced.lift_from(range_basis))
    if reduced.rank == k:
        return columns

    relaxed_value = reduced.compute_value(covariances, objective)
    target = relaxed_value - objective.compute_tolerance(relaxation.weights, relaxed_value)
    prefix_values = [
        objective.compute_value(variances)
        for variances in np.einsum("gii->ig", groups.project_covariances(columns)).cumsum(axis=0)
    ]
    if prefix_values[k - 1] >= target:
        return columns[:, :k]
    refined = search_local_optimum(columns[:, :k], relaxation, groups, objective)
    if rounding == "exact" or objective.compute_value(groups.compute_variances(refined)) >= target:
        return refined
    return columns[
        :, : next((width for width in range(k + 1, reduced.rank) if prefix_values[width - 1] >= target), None)
    ]


def _compute_canonical_vectors(projector: RelaxedProjector) -> np.ndarray:
    """Return the eigenvectors of X, canonical at equal eigenvalues. Log odds separate eigenvalues near 0 or 1."""
    eigenvalues = projector.eigenvalues[projector.unit_count :]
    log_odds = np.log(eigenvalues / (1 - eigenvalues))
    canonical = canonicalize_eigenvectors(projector.fractional_vectors, log_odds, _LOG_ODDS_TOLERANCE)
    return np.hstack([projector.eigenvectors[:, : projector.unit_count], canonical])
