"""Render a summary as one HTML page that needs no network and runs no script."""

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from fairpca_spark.core.model.projection import Projection
from fairpca_spark.core.summary import FAILING, Summary
from fairpca_spark.report import plots, svg
from fairpca_spark.report.registry import REPORT_CLASSES
from fairpca_spark.report.settings import format_settings
from fairpca_spark.report.text import format_label, truncate_text

SIGNATURE = '<!DOCTYPE html>\n<meta name="generator" content="fairpca-spark">\n'
"""The prefix of every report, in every version."""

_TOP_FEATURE_COUNT = 5
_TEMPLATES = Environment(
    loader=PackageLoader("fairpca_spark.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["truncate_text"] = truncate_text


def render_html(summary: Summary, projection: Projection | None, settings: dict[str, object]) -> str:
    """Return the page of `summary`. `settings` are the job's options by name, whose credentials are redacted here."""
    report = REPORT_CLASSES[summary["job"]](summary)
    return SIGNATURE + _TEMPLATES.get_template(f"{summary['job']}.html").render(
        summary=summary,
        report=report,
        plots=plots,
        render_plot=lambda plot: svg.render_svg(lambda: plot(report)),
        failing_statuses=FAILING,
        columns=_list_top_features(projection) if projection else [],
        settings=format_settings(settings),
    )


def _list_top_features(projection: Projection) -> list[list[tuple[str, float]]]:
    names = projection.feature_names
    orders = np.argsort(-np.abs(projection.basis), axis=0, kind="stable")[:_TOP_FEATURE_COUNT]
    return [
        [(format_label(names[index]), float(column[index])) for index in order if abs(column[index]) >= 0.005]
        for column, order in zip(projection.basis.T, orders.T, strict=True)
    ]
