import subprocess
import sys

import numpy as np
import pytest

from fairpca_spark.core.analysis.audit import audit_model
from fairpca_spark.core.analysis.fit import fit_model
from fairpca_spark.core.features import Grouping
from fairpca_spark.core.options import FitOptions
from fairpca_spark.core.summary import Summary
from fairpca_spark.report.terminal import render_text
from fairpca_spark.report.text import get_display_width
from tests.moments_helpers import generate_groups, scan_groups
from tests.report.samples import JOBS, SPECIAL_LABELS, run_sample_job

ORTHOGONAL_GROUPS = {"a": np.array([[2, 0], [-2, 0]] * 10), "b": np.array([[0, 1], [0, -1]] * 10)}


def render_single_line(summary):
    return " ".join(render_text(summary).split())


@pytest.mark.parametrize(("unit", "plain", "fair"), [(1, "1.000", "0.8000"), (1e-6, "1.000e-12", "8.000e-13")])
def test_fit_shows_each_loss_under_plain_and_fair_pca(unit, plain, fair):
    moments = scan_groups({label: rows * unit for label, rows in ORTHOGONAL_GROUPS.items()}, skipped_rows=1)
    text = render_single_line(fit_model(moments, 1, FitOptions()).summary)
    assert f"b 20 {plain} {fair}" in text
    assert f"a 20 0 {fair}" in text
    assert f"lowers the worst group's loss from {plain} under plain PCA to {fair}, with 60.0% more error" in text
    assert "so it is optimal (gap 0)" in text
    assert text.endswith("Skipped 1 invalid row: 1 of group 'a' (4.8% of it).")


@pytest.mark.parametrize(
    ("changes", "sentence"),
    [
        ({"converged": False, "gap": 0.1}, "the solver stopped short"),
        ({"gap": 0.1}, "rounding to exactly k columns left a gap"),
        ({"gap": 0.1, "solver": "mw"}, "--solver auto gets closer than mw"),
        ({"width": 3}, "more than k columns"),
    ],
)
def test_suboptimal_result_has_warning(changes, sentence):
    text = render_single_line(Summary(run_sample_job("fit")[0] | changes))
    assert sentence in text
    assert "is optimal" not in text


def test_maximised_objective_is_described_with_upper_bound():
    text = render_single_line(fit_model(scan_groups(ORTHOGONAL_GROUPS), 1, FitOptions(objective="variance")).summary)
    assert "raises the worst group's kept variance from 0 under plain PCA to 0.8000" in text
    assert "above 0.8000" in text


def test_ungrouped_fit_is_described_as_plain_pca():
    moments = scan_groups({"all": np.vstack(list(ORTHOGONAL_GROUPS.values()))}, grouping=Grouping())
    assert "Plain PCA keeps 80.0% of the variance in 1 column." in render_single_line(
        fit_model(moments, 1, FitOptions()).summary
    )


def test_sweep_has_line_for_each_k():
    summary, _ = run_sample_job("sweep")
    lines = [line.split() for line in render_text(summary).splitlines()]
    values = [float(cell) for line in lines if line and line[0].isdigit() for cell in line[1:4]]
    assert values == pytest.approx([result["value"] for result in summary.results], rel=1e-3)


def test_audit_describes_each_status():
    groups = generate_groups(dict.fromkeys(["drifts", "goes", "shrinks", "stays"], 200))
    model = fit_model(scan_groups(groups), 2, FitOptions(center="group"))
    assert "The audit passes the limit of 8" in render_single_line(audit_model(model, scan_groups(groups), 8))
    groups |= {"drifts": 9 * groups["drifts"], "shrinks": groups["shrinks"][:3], "comes": groups.pop("goes")}
    text = render_single_line(audit_model(model, scan_groups(groups), 8))
    assert "The audit fails: group 'drifts' is over the limit of 8" in text
    for finding in ("'comes' is new", "'goes' is gone", "'shrinks' is too small to judge", "'comes' is left out"):
        assert finding in text
    assert "No group of the fit has enough rows" in render_single_line(
        audit_model(model, scan_groups({"comes": groups["comes"]}))
    )


@pytest.mark.parametrize("job", JOBS)
def test_special_labels_are_escaped_and_aligned(job):
    text = render_text(run_sample_job(job, SPECIAL_LABELS)[0])
    assert all(line.isprintable() for line in text.split("\n"))
    assert r"_red\x1b[31m\nbell\x07\u202e" in text
    table = text.split("\n\n")[-2].splitlines()[2:]
    assert len(table) == len(SPECIAL_LABELS)
    assert len({get_display_width(line.removesuffix("judged").removesuffix("over the limit")) for line in table}) == 1


def test_long_group_table_is_truncated_to_worst_groups():
    summary, _ = run_sample_job("fit")
    summary["groups"] = [summary.groups[0] | {"group": f"g{index}", "pca_loss": index} for index in range(2000)]
    text = render_text(Summary(summary, pca_worst_group="g1999"))
    assert "g1999 " in text
    assert "1,950 more groups" in text
    assert len(text.splitlines()) < 70


def test_import_loads_no_large_library():
    code = "import sys, fairpca_spark.report.terminal, fairpca_spark.report.redact; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "pandas", "jinja2", "scipy", "pyspark"} & set(loaded)
