from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest

from fairpca_spark.core.analysis.audit import audit_model
from fairpca_spark.core.analysis.fit import fit_model, sweep_dimensions
from fairpca_spark.core.features import Grouping
from fairpca_spark.core.options import FitOptions
from fairpca_spark.report import html
from fairpca_spark.report.registry import REPORT_CLASSES
from fairpca_spark.report.text import escape_control_characters
from tests.moments_helpers import generate_groups, scan_groups
from tests.report.samples import JOBS, SPECIAL_FEATURE_NAMES, SPECIAL_LABELS, run_sample_job

pytestmark = pytest.mark.filterwarnings("error")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if self.tags and data.strip():
            self.texts.append((self.tags[-1], data.strip()))

    def get_texts(self, tag):
        return [text for start, text in self.texts if start == tag]


@pytest.mark.parametrize("job", JOBS)
def test_page_is_self_contained_and_escapes_user_text(job):
    summary, projection = run_sample_job(job, SPECIAL_LABELS, SPECIAL_FEATURE_NAMES)
    settings = {"input": "s3a://K:SECRET@b/t?sig=SECRET", "option": {"sep": ";", "token": "SECRET"}, "where": "a<b"}
    source = html.render_html(summary, projection, settings)
    page = Page(source)
    assert source.startswith(html.SIGNATURE)
    assert "SECRET" not in source
    assert "http" not in source.replace("http-equiv", "")
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert not {"script", "img"} & set(page.tags)
    assert all(line.isprintable() for line in source.split("\n"))
    report = REPORT_CLASSES[job](summary)
    assert {report.build_verdict(), report.describe_certificate(), *report.list_warnings()} <= {*page.get_texts("p")}
    assert {*map(escape_control_characters, SPECIAL_LABELS), "s3a://***@b/t?***", "sep=;", "token=***", "a<b"} <= {
        *page.get_texts("bdi")
    }
    assert {*map(escape_control_characters, SPECIAL_LABELS[1:5])} <= {*page.get_texts("text")}


def test_features_are_sorted_by_absolute_weight():
    summary, projection = run_sample_job("fit", names=list("uvwxyz"))
    page = Page(html.render_html(summary, projection, {}))
    for column, names, weights in zip(
        projection.basis.T,
        np.reshape(page.get_texts("bdi")[2:], (2, 5)),
        np.reshape(page.get_texts("b"), (2, 5)),
        strict=True,
    ):
        order = np.argsort(-abs(column))[:5]
        assert list(names) == ["uvwxyz"[index] for index in order]
        assert weights.astype(float) == pytest.approx(column[order], abs=0.005)


def test_plot_is_limited_to_50_groups_and_table_lists_all():
    summary, projection = run_sample_job("fit")
    summary["groups"] = [summary.groups[0] | {"group": f"g{index}", "pca_loss": index} for index in range(2000)]
    summary["pca_worst_group"] = "g1999"
    page = Page(html.render_html(summary, projection, {}))
    assert [text for text in page.get_texts("text") if text[0] == "g"] == [f"g{1999 - index}" for index in range(50)]
    assert sum(text[0] == "g" for text in page.get_texts("bdi")) == 2000


def test_page_is_independent_of_matplotlib_settings():
    result = run_sample_job("fit")
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "axes.facecolor": "black"}):
        page = html.render_html(*result, {})
        assert matplotlib.rcParams["text.usetex"]
    assert page == html.render_html(*result, {})


def test_audit_without_projectable_group_is_rendered():
    groups = generate_groups({"a": 50, "b": 50})
    model = fit_model(scan_groups(groups), 2, FitOptions(center="group"))
    page = Page(html.render_html(audit_model(model, scan_groups({"c": groups["a"]}), 1), model.projection, {}))
    assert {"appeared", "vanished"} <= {*page.get_texts("text")} & {*page.get_texts("td")}


def test_ungrouped_lossless_sweep_of_one_k_is_rendered():
    summary = sweep_dimensions(
        scan_groups(generate_groups({"all": 50}), grouping=Grouping()), [6], FitOptions(objective="nash")
    )
    assert "At k = 6, plain PCA keeps 100.0% of the variance in 6 columns." in Page(
        html.render_html(summary, None, {})
    ).get_texts("p")
