import numpy as np
import pytest

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.solver import solve
from fairpca_spark.core.solver.validation import validate_solvable
from tests.core.solver.solver_cases import build_diagonal, compute_gram, generate_with_spectrum

VALID_MATRIX = build_diagonal(2, 1)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((2, 3)), "not square"),
        (np.ones(2), "not square"),
        ([[1, 2], [3]], "real numbers"),
        ([["a", "b"], ["c", "d"]], "real numbers"),
        (VALID_MATRIX + 1j, "real numbers"),
        (np.eye(3), "same shape"),
        ([[1, 0.5], [0, 1]], "not symmetric"),
        ([[1, np.nan], [np.nan, 1]], "not finite"),
        ([[0, np.nan], [0, 0]], "not finite"),
        (build_diagonal(np.nan, 1), "not finite"),
        (build_diagonal(np.inf, 1), "not finite"),
        ([[1, -np.inf], [-np.inf, 1]], "not finite"),
        ([[1, 2], [2, 1]], "not positive semidefinite"),
        ([[0, 1], [1, 0]], "not positive semidefinite"),
        ([[1e-200, 1], [1, 1e-200]], "not positive semidefinite"),
        (1e-30 * build_diagonal(1, -0.001), "not positive semidefinite"),
    ],
)
def test_invalid_matrix_error_names_group(matrix, message):
    with pytest.raises(InputError, match=message) as error:
        solve([VALID_MATRIX, matrix], 1, names=["young", "old"])
    assert "'old'" in str(error.value)


def test_one_small_negative_eigenvalue_of_a_large_matrix_is_found():
    with pytest.raises(InputError, match="not positive semidefinite"):
        solve([generate_with_spectrum(np.append(1 / np.arange(1, 400), -1e-4))], 2)


def test_a_singular_matrix_computed_in_single_precision_is_accepted():
    rows = np.random.default_rng(0).standard_normal((30, 300)).astype(np.float32) + 3
    assert solve([compute_gram(rows)], 2).converged


@pytest.mark.parametrize("k", [0, -1, 3, 1.5, True, None])
def test_invalid_k_is_rejected(k):
    with pytest.raises(InputError, match="k must be"):
        solve([VALID_MATRIX], k)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "best"}, "Unknown objective 'best'"),
        ({"solver": "fast"}, "Unknown solver 'fast'"),
        ({"rounding": "up"}, "Unknown rounding 'up'"),
        ({"shares": [1]}, "shares"),
        ({"shares": [2, -1]}, "shares"),
        ({"names": ["a"]}, "1 names for 2 matrices"),
        ({"objective": "nash", "names": ["a", "b"]}, "group 'b' has none"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        solve([VALID_MATRIX, 0 * VALID_MATRIX], 1, **options)


def test_empty_matrix_list_is_rejected():
    with pytest.raises(InputError, match="no matrices"):
        solve([], 1)


def test_sdp_feature_limit_error_suggests_auto():
    validate_solvable(1764, 20, "auto")
    with pytest.raises(InputError, match="--solver auto"):
        validate_solvable(1764, 20, "sdp")
    with pytest.raises(InputError, match="--solver auto"):
        solve([np.eye(500)], 2, solver="sdp")
