"""Seeded matrices, and expected results computed without the solver."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

MATRIX_FAMILIES = (
    "random",
    "commuting",
    "whole numbers",
    "low rank",
    "identical",
    "scaled columns",
    "scaled groups",
    "one-hot",
)


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """At these sizes BLAS threads gain nothing, and on a busy machine they wait for each other."""
    with threadpool_limits(1):
        yield


def build_diagonal(*values):
    return np.diag(np.array(values, dtype=float))


def compute_gram(rows):
    return rows.T @ rows / len(rows)


def generate_rotation(generator, n):
    return np.linalg.qr(generator.standard_normal((n, n)))[0]


def generate_with_spectrum(values, seed=0):
    orthogonal = generate_rotation(np.random.default_rng(seed), len(values))
    return (orthogonal * values) @ orthogonal.T


def generate_decaying_matrices(group_count, n, seed=0):
    generator = np.random.default_rng(seed)
    shared = generator.standard_normal((n, n))
    return [
        compute_gram((shared + generator.standard_normal((n, n))) / np.arange(1, n + 1)[:, None])
        for _ in range(group_count)
    ]


def generate_matrices(family, group_count, n, seed):
    generator = np.random.default_rng(seed)
    orthogonal, scales, common = (
        generate_rotation(generator, n),
        10 ** generator.uniform(-3, 3, n),
        compute_gram(generator.standard_normal((n, n))),
    )

    def generate_one_hot():
        counts = generator.integers(1, 4, n)
        return np.cov(np.repeat(np.eye(n), counts, axis=0), rowvar=False, bias=True)

    draw = {
        "random": lambda: compute_gram(generator.standard_normal((2 * n, n)) * generator.uniform(0.2, 2, n)),
        "commuting": lambda: (orthogonal * generator.uniform(0, 1, n)) @ orthogonal.T,
        "whole numbers": lambda: np.diag(generator.integers(0, 3, n) + np.eye(n)[generator.integers(n)]),
        "low rank": lambda: compute_gram(generator.standard_normal((generator.integers(1, 4), n))),
        "identical": common.copy,
        "scaled columns": lambda: compute_gram(generator.standard_normal((2 * n, n)) * scales),
        "scaled groups": lambda: compute_gram(generator.standard_normal((2 * n, n))) * 10 ** generator.uniform(-4, 4),
        "one-hot": generate_one_hot,
    }[family]
    return [draw() for _ in range(group_count)]


def add_rounding_noise(matrices, seed=0):
    """Return `matrices` with the rounding error of another summation order."""
    generator = np.random.default_rng(seed)
    noises = (generator.standard_normal(matrix.shape) for matrix in matrices)
    return [m + 1e-16 * np.abs(m).max() * (noise + noise.T) for m, noise in zip(matrices, noises, strict=True)]


def sum_top_eigenvalues(matrix, k):
    return np.linalg.eigvalsh(matrix)[-k:].sum()


def compute_offsets(matrices, k, objective):
    offset = {"loss": lambda matrix: sum_top_eigenvalues(matrix, k), "error": np.trace}.get(objective, lambda _: 0)
    return np.array([offset(matrix) for matrix in matrices])


def get_sign(objective):
    """Return 1 if `objective` is maximised, and -1 otherwise."""
    return -1 if objective in ("loss", "error") else 1


def assert_certificate_valid(solution, matrices):
    """Assert that `solution.basis` reaches the value, and that `solution.weights` prove the bound."""
    basis, weights, k, objective = solution.basis, solution.weights, solution.k, solution.objective
    variances = np.array([np.trace(basis.T @ matrix @ basis) for matrix in matrices])
    offsets, top = compute_offsets(matrices, k, objective), sum_top_eigenvalues(np.tensordot(weights, matrices, 1), k)
    if objective == "nash":
        value, bound = np.exp(np.log(variances).mean()), top / len(weights) / np.exp(np.log(weights).mean())
    else:
        value, bound = (variances - offsets).min(), top - weights @ offsets
    tolerances = {"rtol": 1e-8, "atol": 1e-10 * max(sum_top_eigenvalues(matrix, k) for matrix in matrices)}
    np.testing.assert_allclose(basis.T @ basis, np.eye(solution.width), atol=1e-10)
    np.testing.assert_allclose(
        [solution.value, solution.bound], get_sign(objective) * np.array([value, bound]), **tolerances
    )
    np.testing.assert_allclose(solution.gap, max(bound - value, 0), atol=tolerances["atol"] + 1e-8 * abs(bound))
    np.testing.assert_allclose(solution.variances, variances, **tolerances)
    np.testing.assert_allclose(solution.losses, compute_offsets(matrices, k, "loss") - variances, **tolerances)
    np.testing.assert_allclose(solution.errors, compute_offsets(matrices, k, "error") - variances, **tolerances)
    assert weights.min() >= 0
    assert abs(weights.sum() - 1) < 1e-12
