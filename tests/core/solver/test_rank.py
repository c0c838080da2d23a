from math import floor, sqrt

import numpy as np
import pytest

from fairpca_spark.core.solver.linalg.ties import build_preference_matrix
from fairpca_spark.core.solver.objectives import Objective
from fairpca_spark.core.solver.rounding.rank import reduce_rank
from fairpca_spark.core.solver.sdp.relaxation import RelaxedProjector
from tests.core.solver.solver_cases import generate_matrices, sum_top_eigenvalues


@pytest.mark.parametrize("objective_name", ["loss", "variance", "nash"])
@pytest.mark.parametrize("family", ["random", "commuting", "identical", "whole numbers"])
@pytest.mark.parametrize("group_count", [1, 2, 3, 5, 6, 12])
def test_rank_is_reduced_to_limit_without_lowering_value(group_count, family, objective_name):
    n, k = 12, 4
    covariances = np.array(generate_matrices(family, group_count, n, seed=group_count))
    objective = Objective.from_name(
        objective_name,
        k,
        np.array([sum_top_eigenvalues(matrix, k) for matrix in covariances]),
        np.einsum("gii->g", covariances),
    )
    start = RelaxedProjector(np.eye(n), np.full(n, k / n))
    reduced = reduce_rank(start, covariances, objective, build_preference_matrix(np.eye(n)))
    assert reduced.rank <= k + floor(sqrt(2 * group_count + 1 / 4) - 3 / 2)
    assert reduced.eigenvalues.sum() == pytest.approx(k)
    assert reduced.eigenvalues.max() <= 1
    np.testing.assert_allclose(reduced.eigenvectors.T @ reduced.eigenvectors, np.eye(reduced.rank), atol=1e-12)
    assert (
        objective.compute_value(reduced.compute_variances(covariances))
        >= objective.compute_value(start.compute_variances(covariances)) - 1e-9
    )
