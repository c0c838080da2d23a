import numpy as np
import pytest

from fairpca_spark.core.analysis.fit import fit_model, sweep_dimensions
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.features import Grouping
from fairpca_spark.core.options import OBJECTIVES, FitOptions
from fairpca_spark.report.findings import select_results
from tests.moments_helpers import generate_groups, scan_groups

GROUPS = generate_groups({"large": 900, "small": 100})


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_k_equals_a_separate_fit(objective, normalize):
    moments, options = scan_groups(GROUPS), FitOptions(objective=objective, normalize=normalize, standardize=True)
    summary = sweep_dimensions(moments, range(1, 7), options)
    for k, plain, fair in zip(
        range(1, 7), select_results(summary, "pca"), select_results(summary, "fair"), strict=True
    ):
        expected = fit_model(moments, k, options).summary
        for key in ("k", "value", "bound", "gap", "error", "price_of_fairness"):
            assert fair[key] == pytest.approx(expected[key], abs=1e-6)
        assert plain["value"] == pytest.approx(expected.pca_value, abs=1e-9)
        assert plain["price_of_fairness"] == 0


def test_three_groups_reach_the_bounds_of_separate_fits():
    moments, options = scan_groups(generate_groups({"a": 500, "b": 200, "c": 100})), FitOptions()
    for result in select_results(sweep_dimensions(moments, range(1, 6), options), "fair"):
        expected = fit_model(moments, result["k"], options).summary
        assert (result["value"], result["bound"]) == pytest.approx((expected.value, expected.bound), abs=1e-5)


@pytest.mark.parametrize("method", ["pca", "balanced"])
def test_baselines_equal_svd_of_rows(method):
    mean = np.vstack(list(GROUPS.values())).mean(axis=0)
    centred = [rows - mean for rows in GROUPS.values()]
    weighted = [rows / np.sqrt(len(rows)) if method == "balanced" else rows for rows in centred]
    directions = np.linalg.svd(np.vstack(weighted), full_matrices=False)[2]
    for result in select_results(sweep_dimensions(scan_groups(GROUPS), [1, 3, 4], FitOptions()), method):
        k = result["k"]
        for group, rows in zip(result["groups"], centred, strict=True):
            error = ((rows @ directions[k:].T) ** 2).sum() / len(rows)
            best_error = (np.linalg.svd(rows, compute_uv=False)[k:] ** 2).sum() / len(rows)
            assert (group["error"], group["loss"]) == pytest.approx((error, error - best_error))
        assert result["error"] == pytest.approx(np.average([g["error"] for g in result["groups"]], weights=[9, 1]))


def test_ks_are_sorted_and_deduplicated():
    summary = sweep_dimensions(scan_groups(GROUPS), np.array([3, 1, 3]), FitOptions())
    assert summary.ks == [1, 3]
    assert [(r["k"], r["method"]) for r in summary.results] == [
        (k, m) for k in (1, 3) for m in ("pca", "balanced", "fair")
    ]


def test_without_groups_the_methods_agree():
    summary = sweep_dimensions(scan_groups({"all": GROUPS["large"]}, grouping=Grouping()), [2], FitOptions())
    assert [result["value"] for result in summary.results] == pytest.approx([0, 0, 0], abs=1e-9)


@pytest.mark.parametrize("ks", [[], [0, 1], [5, 6, 7]])
def test_k_out_of_range_is_rejected(ks):
    with pytest.raises(InputError, match=r"\bk\b"):
        sweep_dimensions(scan_groups(GROUPS), ks, FitOptions())
