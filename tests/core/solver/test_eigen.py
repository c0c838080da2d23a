import numpy as np
import pytest

from fairpca_spark.core.solver.linalg.eigen import compute_top_eigenpairs, compute_top_eigenvalues, is_iterative
from fairpca_spark.core.solver.linalg.lanczos import Lanczos
from tests.core.solver.solver_cases import add_rounding_noise, generate_with_spectrum, one_thread  # noqa: F401

N = 300
DECAYING = 1 / np.arange(1, N + 1)
SPECTRA = {
    "decaying": DECAYING,
    "steep": 0.1 ** np.arange(N),
    "nearly flat": np.linspace(1.1, 1, N),
    "five at the top": np.append([3] * 5, DECAYING[5:]),
    "all in threes": np.repeat(DECAYING, 3)[:N],
    "nearly repeated": np.append(3 + 1e-7 * DECAYING[:5], DECAYING[5:]),
    "forty at the top": np.append([3] * 40, DECAYING[40:]),
    "rank two": np.append([2, 1], np.zeros(N - 2)),
    "identity": np.ones(N),
    "zero": np.zeros(N),
}


@pytest.mark.parametrize("k", [1, 4, 10, 100])
@pytest.mark.parametrize("name", SPECTRA)
def test_top_eigenpairs(name, k):
    assert is_iterative(N, k) == (k < 100)
    matrix = generate_with_spectrum(SPECTRA[name])
    values, vectors = compute_top_eigenpairs(matrix, k)
    np.testing.assert_allclose(values, SPECTRA[name][:k], atol=1e-11)
    np.testing.assert_allclose(compute_top_eigenvalues(matrix, k), values, atol=1e-11)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(k), atol=1e-12)
    np.testing.assert_allclose(matrix @ vectors, vectors * values, atol=1e-8)


@pytest.mark.parametrize("k", [2, 7])
def test_repeated_eigenvalues_of_diagonal_matrix_are_found(k):
    spectrum = SPECTRA["five at the top"]
    np.testing.assert_allclose(compute_top_eigenpairs(np.diag(spectrum), k)[0], spectrum[:k])


@pytest.mark.parametrize("name", ["decaying", "five at the top", "all in threes", "rank two", "identity"])
def test_noise_and_scale_change_no_vector(name):
    matrix = generate_with_spectrum(SPECTRA[name])
    np.testing.assert_allclose(
        compute_top_eigenpairs(1e9 * add_rounding_noise([matrix])[0], 4)[1],
        compute_top_eigenpairs(matrix, 4)[1],
        atol=1e-7,
    )


@pytest.mark.parametrize("name", ["decaying", "nearly flat", "five at the top", "rank two"])
def test_ceiling_bounds_spectrum_and_converges(name):
    lanczos, top = Lanczos(generate_with_spectrum(SPECTRA[name])), SPECTRA[name][0]
    ceilings = [lanczos.run_steps(3).compute_ceiling() for _ in range(20)]
    assert top * (1 - 1e-14) <= min(ceilings) < 1.01 * top
