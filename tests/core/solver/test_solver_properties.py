from itertools import product
from math import floor, sqrt

import cvxpy as cp
import numpy as np
import pytest

from fairpca_spark.core.options import OBJECTIVES, ROUNDINGS
from fairpca_spark.core.solver import solve
from tests.core.solver.solver_cases import (
    MATRIX_FAMILIES,
    add_rounding_noise,
    assert_certificate_valid,
    compute_offsets,
    generate_matrices,
    get_sign,
    sum_top_eigenvalues,
)

CASES = [(seed, *case) for seed, case in enumerate(product(MATRIX_FAMILIES, (1, 2, 3, 12), OBJECTIVES))]


def generate_case(seed, family, group_count):
    generator = np.random.default_rng(seed)
    n = int(generator.integers(3, 9))
    return generate_matrices(family, group_count, n, seed), int(generator.integers(1, n))


def solve_with_cvxpy(matrices, k, objective):
    n, best = len(matrices[0]), np.array([sum_top_eigenvalues(matrix, k) for matrix in matrices])
    units = best if objective == "nash" else np.full(len(best), best.max())
    projection = cp.Variable((n, n), PSD=True)
    variances = cp.hstack([cp.trace(matrix / unit @ projection) for matrix, unit in zip(matrices, units, strict=True)])
    scores = variances - compute_offsets(matrices, k, objective) / units
    objective_value = cp.sum(cp.log(scores)) / len(best) if objective == "nash" else cp.min(scores)
    optimum = cp.Problem(cp.Maximize(objective_value), [projection << np.eye(n), cp.trace(projection) <= k]).solve(
        cp.CLARABEL
    )
    return np.exp(optimum + np.log(units).mean()) if objective == "nash" else get_sign(objective) * optimum * units[0]


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize(("seed", "family", "group_count", "objective"), CASES)
def test_optimum_matches_cvxpy_within_rank_limits(seed, family, group_count, objective):
    matrices, k = generate_case(seed, family, group_count)
    optimum, scale = (
        solve_with_cvxpy(matrices, k, objective),
        max(sum_top_eigenvalues(matrix, k) for matrix in matrices),
    )
    max_extra_columns = {"exact": 0, "extra": floor(sqrt(2 * group_count + 1 / 4) - 3 / 2), "lp": group_count - 1}
    for rounding in ROUNDINGS:
        solution = solve(matrices, k, objective, rounding=rounding)
        assert_certificate_valid(solution, matrices)
        assert solution.converged
        assert solution.bound == pytest.approx(optimum, abs=1e-6 * scale)
        assert k <= solution.width <= k + max_extra_columns[rounding]
        if rounding != "exact" or group_count <= 2:
            assert solution.gap <= 1e-7 * abs(optimum) + 1e-11 * scale


@pytest.mark.parametrize(("seed", "family", "group_count", "objective"), CASES[::3])
def test_noise_scale_and_the_order_of_groups_change_no_column(seed, family, group_count, objective):
    matrices, k = generate_case(seed, family, group_count)
    order = np.random.default_rng(seed).permutation(group_count)
    solution = solve(matrices, k, objective)
    perturbed = solve(3e7 * np.array(add_rounding_noise(matrices))[order], k, objective)
    # With columns a million apart in scale, the noise itself turns the smallest eigenvectors.
    np.testing.assert_allclose(perturbed.basis, solution.basis, atol=1e-3 if family == "scaled columns" else 1e-6)
    np.testing.assert_allclose(
        perturbed.variances / 3e7, solution.variances[order], atol=1e-6 * solution.variances.max()
    )


@pytest.mark.parametrize(("solver", "gap"), [("sdp", 1e-5), ("mw", 1e-3)])
@pytest.mark.parametrize(("seed", "family", "group_count", "objective"), [case for case in CASES if case[2] <= 3][::5])
def test_sdp_and_mw_reach_documented_gaps(seed, family, group_count, objective, solver, gap):
    matrices, k = generate_case(seed, family, group_count)
    solution, optimum = solve(matrices, k, objective, solver, "extra"), solve(matrices, k, objective).bound
    tolerance = gap * abs(optimum) + 1e-7 * solution.best_variances.max()
    assert_certificate_valid(solution, matrices)
    assert solution.converged
    assert solution.gap <= tolerance
    assert solution.bound == pytest.approx(optimum, abs=tolerance)


@pytest.mark.parametrize("seed", range(8))
def test_one_column_in_the_plane_is_the_best_of_all_angles(seed):
    matrices = np.array(generate_matrices("low rank", 5, 2, seed))
    matrices /= np.trace(matrices, axis1=1, axis2=2)[:, None, None]
    angles = np.linspace(0, np.pi, 20_000)
    columns = np.array([np.cos(angles), np.sin(angles)])
    best = np.einsum("ia,gij,ja->ga", columns, matrices, columns).min(axis=0).max()
    assert solve(matrices, 1, "variance").value == pytest.approx(best, abs=2e-4)
