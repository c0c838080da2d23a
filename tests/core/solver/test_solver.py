import subprocess
import sys

import numpy as np
import pytest

from fairpca_spark.core.options import OBJECTIVES, SOLVERS
from fairpca_spark.core.solver import solve, solve_each
from fairpca_spark.core.solver.sdp import multiplicative
from tests.core.solver.solver_cases import (
    add_rounding_noise,
    assert_certificate_valid,
    build_diagonal,
    compute_gram,
    generate_matrices,
)

TWO_AXES = [build_diagonal(4, 0), build_diagonal(0, 1)]
NO_TIGHT_ROUNDING = [np.array(m, dtype=float) for m in ([[2, 1], [1, 1]], [[1, 1], [1, 2]], [[2, -1], [-1, 2]])]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("matrices", "k", "loss"),
    [
        (TWO_AXES, 1, 0.8),
        ([1e12 * matrix for matrix in TWO_AXES], 1, 0.8e12),
        ([1e-12 * matrix for matrix in TWO_AXES], 1, 0.8e-12),
        ([build_diagonal(1, 0), build_diagonal(0, 1)], 1, 0.5),
        ([build_diagonal(3, 2, 1), build_diagonal(3, 1, 2.5)], 2, 0.6),
        ([build_diagonal(1, 0, 0), build_diagonal(0, 1, 0), build_diagonal(0, 0, 1)], 1, 2 / 3),
    ],
)
def test_known_optima_are_reached_with_k_columns(matrices, k, loss, solver):
    solution = solve(matrices, k, solver=solver)
    np.testing.assert_allclose(solution.losses, loss, rtol=1e-7)
    assert (solution.width, solution.converged, solution.solver) == (k, True, solver)
    assert_certificate_valid(solution, matrices)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("solver", SOLVERS)
def test_mirror_optima_give_canonical_basis(seed, solver):
    matrices = [10.0 ** (3 * seed - 6) * matrix for matrix in add_rounding_noise(TWO_AXES, seed)]
    basis = solve(matrices[:: (-1) ** seed], 1, solver=solver).basis
    np.testing.assert_allclose(basis.ravel(), np.sqrt([0.8, 0.2]), atol=1e-7)


def test_rounding_gap_is_reported():
    exact = solve(NO_TIGHT_ROUNDING, 1, "variance")
    assert (exact.value, exact.bound, exact.gap) == pytest.approx((26 / 17, 7 / 4, 7 / 4 - 26 / 17), abs=1e-9)
    assert exact.converged
    extra = solve(NO_TIGHT_ROUNDING, 1, "variance", rounding="extra")
    assert (extra.width, extra.gap) == (2, 0)
    assert extra.value > extra.bound


def test_losses_with_an_extra_column_are_not_clipped():
    solution = solve([build_diagonal(4, 1), build_diagonal(1, 2)], 1, rounding="lp")
    assert solution.width == 2
    np.testing.assert_allclose(solution.losses, [-1, -1])


@pytest.mark.parametrize("copies", [1, 2, 5])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_identical_groups_give_plain_pca(copies, objective):
    matrix = generate_matrices("random", 1, 7, seed=1)[0]
    solution = solve([matrix] * copies, 3, objective)
    np.testing.assert_allclose(np.abs(solution.basis), np.abs(np.linalg.eigh(matrix)[1][:, :-4:-1]), atol=1e-12)
    np.testing.assert_allclose(solution.losses, 0, atol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("objective", ["loss", "error", "variance"])
def test_constant_data_gives_k_columns(solver, objective):
    solution = solve([np.zeros((4, 4))] * 2, 2, objective, solver, normalize=True)
    np.testing.assert_allclose(solution.basis, np.eye(4)[:, :2], atol=1e-6)
    assert (solution.value, solution.gap, solution.converged) == (0, 0, True)


@pytest.mark.parametrize("objective", ["loss", "error", "variance"])
def test_constant_group_causes_no_loss(objective):
    solution = solve([np.zeros((6, 6)), generate_matrices("random", 1, 6, seed=2)[0]], 2, objective)
    np.testing.assert_allclose(solution.losses, 0, atol=1e-9)
    assert solution.converged


@pytest.mark.parametrize("k", [5, 8])
def test_k_above_rank_gives_zero_error_and_stable_basis(k):
    generator = np.random.default_rng(0)
    matrices = [compute_gram(generator.standard_normal((2, 8))) for _ in range(2)]
    solution = solve(matrices, k)
    assert solution.width == k
    np.testing.assert_allclose(solution.errors, 0, atol=1e-12)
    np.testing.assert_allclose(solve(add_rounding_noise(matrices)[::-1], k).basis, solution.basis, atol=1e-9)
    assert_certificate_valid(solution, matrices)


def test_small_losses_are_balanced_despite_large_feature():
    matrices = [build_diagonal(1e9, 4, 0), build_diagonal(2e9, 0, 1)]
    np.testing.assert_allclose(solve(matrices, 2).losses, 0.8, rtol=1e-4)


def test_normalize_divides_each_matrix_by_its_trace():
    matrices = generate_matrices("scaled groups", 3, 6, seed=3)
    normalized = [matrix / np.trace(matrix) for matrix in matrices]
    solution = solve(matrices, 2, normalize=True)
    assert solution.value == pytest.approx(solve(normalized, 2).value)
    assert_certificate_valid(solution, normalized)


@pytest.mark.parametrize("normalize", [False, True])
def test_columns_are_the_pooled_principal_axes_of_their_span(normalize):
    matrices, shares = generate_matrices("random", 2, 9, seed=4), [0.9, 0.1]
    basis = solve(matrices, 4, shares=shares, normalize=normalize).basis
    pooled = basis.T @ np.tensordot(shares, matrices, 1) @ basis
    np.testing.assert_allclose(pooled, np.diag(np.sort(np.diag(pooled))[::-1]), atol=1e-12)
    assert (basis.max(axis=0) > -basis.min(axis=0)).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_matrices_may_be_read_only(solver):
    matrices = np.array(generate_matrices("random", 3, 5, seed=5))
    matrices.flags.writeable = False
    assert_certificate_valid(solve(matrices, 2, solver=solver), matrices)


def test_solve_each_preserves_order_of_ks():
    matrices = generate_matrices("random", 2, 6, seed=6)
    solutions = solve_each(iter(matrices), [2, 6, 1, 2])
    assert [solution.k for solution in solutions] == [2, 6, 1, 2]
    for solution in solutions:
        np.testing.assert_allclose(solution.basis, solve(matrices, solution.k).basis, atol=1e-10)
    assert solve_each(matrices, []) == []


def test_step_limit_sets_converged_to_false(monkeypatch):
    monkeypatch.setattr(multiplicative, "MAX_STEPS", 2)
    matrices = generate_matrices("random", 2, 8, seed=7)
    solution = solve(matrices, 2, solver="mw")
    assert not solution.converged
    assert solution.bound < solve(matrices, 2).value < solution.value
    assert_certificate_valid(solution, matrices)


def test_solve_without_check_imports_no_scipy_cvxpy_or_pyspark():
    program = (
        "import sys, numpy as np; from fairpca_spark import solve;"
        "rows = np.random.default_rng(0).standard_normal((2, 400, 250));"
        "solve(rows.transpose(0, 2, 1) @ rows, 3, check=False);"
        "print([name for name in ('cvxpy', 'scipy', 'pyspark') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
