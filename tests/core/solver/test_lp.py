import numpy as np
import pytest

from fairpca_spark.core.solver.objectives import Objective
from fairpca_spark.core.solver.rounding.lp import find_vertex_eigenvalues
from fairpca_spark.core.solver.sdp.relaxation import RelaxedProjector


def build_uniform_problem(variances, k, objective_name="loss"):
    n = variances.shape[1]
    objective = Objective.from_name(objective_name, k, np.sort(variances)[:, -k:].sum(axis=1), variances.sum(axis=1))
    return RelaxedProjector(np.eye(n), np.full(n, k / n)), objective


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_optimal_eigenvalues_are_found_at_any_scale(scale):
    variances = scale * np.array([[3, 2, 1], [3, 1, 2.5]])
    projector, objective = build_uniform_problem(variances, 2)
    np.testing.assert_allclose(find_vertex_eigenvalues(projector, variances, objective), [1, 0.4, 0.6])


@pytest.mark.parametrize("objective_name", ["loss", "variance", "nash"])
@pytest.mark.parametrize("group_count", [1, 2, 3, 8])
def test_vertex_has_bounded_rank_and_no_lower_value(group_count, objective_name):
    variances, k = np.random.default_rng(group_count).uniform(size=(group_count, 30)), 5
    projector, objective = build_uniform_problem(variances, k, objective_name)
    eigenvalues = find_vertex_eigenvalues(projector, variances, objective)
    assert eigenvalues.sum() == pytest.approx(k)
    assert np.count_nonzero(eigenvalues > 1e-9) <= k + group_count - 1
    assert objective.compute_value(variances @ eigenvalues) >= objective.compute_value(
        variances @ projector.eigenvalues
    )


def test_tied_vectors_are_selected_by_index():
    variances = 1 + 1e-16 * np.random.default_rng(0).integers(0, 5, (2, 6))
    projector, objective = build_uniform_problem(variances, 2)
    np.testing.assert_allclose(find_vertex_eigenvalues(projector, variances, objective), [1, 1, 0, 0, 0, 0], atol=1e-9)
