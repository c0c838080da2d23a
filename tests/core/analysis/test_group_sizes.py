"""Small groups and ids appear in no message, metric or stored file."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fairpca_spark.core.analysis.audit import audit_model
from fairpca_spark.core.analysis.fit import fit_model
from fairpca_spark.core.analysis.group_sizes import validate_not_id
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.options import FitOptions
from fairpca_spark.core.summary import Summary
from fairpca_spark.report import html, terminal
from tests.moments_helpers import generate_groups, scan_groups

GROUPS = generate_groups({"a": 600, "b": 400})
MODEL = fit_model(scan_groups(GROUPS), 2, FitOptions())
ID_ROW_COUNTS = {
    "unique": [1] * 300,
    "few unique": [1] * 4,
    "three rows each": [3] * 100,
    "twenty rows each": [20] * 100,
    "most unique": [1] * 40 + [2] * 5 + [500],
}


def build_id_scan(row_counts):
    return scan_groups(generate_groups({f"user{index}@example.com": count for index, count in enumerate(row_counts)}))


@pytest.mark.parametrize("case", ID_ROW_COUNTS)
def test_id_is_refused_without_its_labels(case):
    moments = build_id_scan(ID_ROW_COUNTS[case])
    for expected_message, run_job in [
        ("Is it an id", lambda: audit_model(MODEL, moments)),
        ("Is it an id", lambda: fit_model(moments, 2, FitOptions())),
        ("fewer than 30 rows", lambda: fit_model(moments, 2, FitOptions(min_group_rows=30))),
    ]:
        with pytest.raises(InputError, match=expected_message) as error:
            run_job()
        assert "@" not in str(error.value)


@pytest.mark.parametrize("row_counts", [[30] * 300, [20] * 60, [4] * 12], ids=["300", "60", "12"])
def test_audit_refuses_many_new_groups_of_any_size(row_counts):
    with pytest.raises(InputError, match="Is it an id"):
        audit_model(MODEL, build_id_scan(row_counts))


def test_long_tail_of_small_groups_is_not_an_id():
    moments = build_id_scan([300 // rank for rank in range(1, 51)])
    assert validate_not_id(moments) is None


def test_audit_does_not_classify_small_fitted_groups_as_id():
    groups = generate_groups({f"state{index}": 30 for index in range(15)})
    model = fit_model(scan_groups(groups), 1, FitOptions(rounding="lp"))
    summary = audit_model(model, scan_groups({label: rows[:1] for label, rows in groups.items()}))
    assert {(group["status"], group["error"]) for group in summary.groups} == {("too small to judge", None)}


@pytest.mark.parametrize(("label", "row_count"), [("b", 1), ("b", 29), ("new", 1)])
def test_audit_output_does_not_depend_on_rows_of_group_below_minimum(label, row_count):
    outputs = []
    for scale in (1, 100):
        summary = audit_model(MODEL, scan_groups({"a": GROUPS["a"], label: scale * GROUPS["b"][:row_count]}))
        summary["seconds"] = {"scan": 0, "solve": 0}
        outputs.append([json.dumps(summary), terminal.render_text(summary)])
    assert outputs[0] == outputs[1]
    assert (summary.groups[-1]["rows"], summary.groups[-1]["error"]) == (row_count, None)
    assert "the model's minimum is 30 rows" in " ".join(outputs[0][1].split())


def test_group_below_minimum_fails_limit_without_reported_metrics():
    summary = audit_model(MODEL, scan_groups({"a": GROUPS["a"][:20], "b": 100 * GROUPS["b"][:20]}), max_loss=50)
    assert summary.violations == ["Group 'b' has a held-out loss above the limit of 50."]
    assert (summary.value, summary.groups[1]["held_out_loss"]) == (None, None)
    assert "is over the limit of 50." in html.render_html(summary, MODEL.projection, {})
    passing = audit_model(MODEL, scan_groups({label: rows[:20] for label, rows in GROUPS.items()}), max_loss=50)
    assert "The audit passes the limit of 50." in terminal.render_text(passing)


@pytest.mark.parametrize(
    ("row_counts", "min_group_rows", "expected", "expected_for_version_1"),
    [((600, 400), 100, 100, 30), ((600, 12), 5, 5, 12), ((50, 50), None, 5, 5), ((2, 2), None, 2, 2)],
)
def test_audit_minimum_is_that_of_fit(row_counts, min_group_rows, expected, expected_for_version_1):
    moments = scan_groups(generate_groups(dict(zip("ab", row_counts, strict=True))))
    model = fit_model(moments, 1, FitOptions(min_group_rows=min_group_rows))
    assert audit_model(model, moments).min_group_rows == expected
    version_1_summary = Summary({key: value for key, value in model.summary.items() if key != "min_group_rows"})
    assert audit_model(replace(model, summary=version_1_summary), moments).min_group_rows == expected_for_version_1


@pytest.mark.parametrize("min_group_rows", [None, 1])
def test_center_group_refuses_group_of_one_row(min_group_rows):
    moments = scan_groups({"a": GROUPS["a"][:19], "b": GROUPS["b"][:1]})
    with pytest.raises(InputError, match=r"'b' \(1\). With --center group"):
        fit_model(moments, 1, FitOptions(center="group", min_group_rows=min_group_rows))
    pooled_means = fit_model(moments, 1, FitOptions(min_group_rows=min_group_rows)).projection.means
    assert not np.isclose(pooled_means, GROUPS["b"][0]).any()
