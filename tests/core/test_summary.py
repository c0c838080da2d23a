import copy
import json
import pickle

import pytest

from fairpca_spark.core.summary import Summary
from tests.report.samples import JOBS, SPECIAL_LABELS, run_sample_job


def test_keys_are_attributes_and_survive_copying():
    summary = Summary(k=3, groups=[])
    assert summary.k == 3
    assert not hasattr(summary, "missing")
    for copied in (copy.deepcopy(summary), pickle.loads(pickle.dumps(summary))):
        assert isinstance(copied, Summary)
        assert copied == summary


@pytest.mark.parametrize("job", JOBS)
def test_summary_is_strict_json(job):
    summary, _ = run_sample_job(job)
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary


@pytest.mark.parametrize("job", ["fit", "audit"])
def test_pandas_has_a_row_for_each_group(job):
    summary, _ = run_sample_job(job)
    assert summary.to_pandas().to_dict("records") == summary.groups


def test_pandas_has_a_row_for_each_k_method_and_group_of_a_sweep():
    summary, _ = run_sample_job("sweep")
    table = summary.to_pandas()
    assert list(table.columns[:3]) == ["k", "method", "group"]
    assert len(table) == 5 * 3 * 2
    worst = table.groupby(["k", "method"]).loss.max()
    assert worst.to_dict() == pytest.approx(
        {(result["k"], result["method"]): result["value"] for result in summary.results}
    )


def test_notebook_html_escapes_labels():
    markup = run_sample_job("fit", SPECIAL_LABELS)[0]._repr_html_()
    assert "<script>" not in markup
    assert "&lt;script&gt;" in markup
    assert SPECIAL_LABELS[-1] in markup
