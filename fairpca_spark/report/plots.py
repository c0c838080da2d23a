"""The plots of the HTML report. Series differ in lightness, marker or hatching as well as in hue."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fairpca_spark.core.summary import JUDGED
from fairpca_spark.report.findings import Record, Report, select_results
from fairpca_spark.report.fit_report import METHOD_NAMES
from fairpca_spark.report.text import capitalize_first, format_label, get_display_width, truncate_names

MAX_PLOTTED_GROUPS = 50
_MAX_ANNOTATED_GROUPS = 10
_FIGURE_WIDTH = 9.6
_MAX_NAME_WIDTH = 30

# The palette of Okabe and Ito, made for readers with any kind of colour blindness.
_ORANGE, _BLUE, _GREEN, _VERMILION, _PURPLE, _SKY = "#e69f00", "#0072b2", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
_BLACK = "#1c2026"
_GROUP_LINES: list[dict[str, Any]] = [
    {"color": _BLUE, "marker": "o", "linestyle": "-"},
    {"color": _VERMILION, "marker": "s", "linestyle": "--", "markerfacecolor": "none"},
    {"color": _GREEN, "marker": "^", "linestyle": "-."},
    {"color": _BLACK, "marker": "x", "linestyle": ":"},
    {"color": _PURPLE, "marker": "D", "linestyle": "-", "markerfacecolor": "none"},
    {"color": _ORANGE, "marker": "v", "linestyle": "--"},
]
_METHOD_LINES: dict[str, dict[str, Any]] = {
    "pca": {"color": _ORANGE, "marker": "s", "linestyle": "--"},
    "balanced": {"color": _GREEN, "marker": "^", "linestyle": "-.", "markerfacecolor": "none"},
    "fair": {"color": _BLUE, "marker": "o", "linestyle": "-"},
}
_PLAIN_BARS = {"label": "plain PCA", "color": _ORANGE}
_FAIR_BARS = {"label": "fair PCA", "color": _BLUE}
_AUDIT_BARS = {
    "fitted_loss": {"label": "loss in the fit", "color": "#c3c8cf"},
    "loss": {"label": "loss on these rows", "facecolor": "white", "edgecolor": _SKY, "hatch": "/////"},
    "held_out_loss": {"label": "held-out loss", "color": _BLUE},
    "pca_loss": _PLAIN_BARS | {"label": "loss under plain PCA"},
}


def plot_fit_groups(report: Report) -> Figure:
    """Plot each group's error, which hides the bias, next to its loss, which shows it."""
    figure = _create_bar_figure(report, series_count=2)
    panels = dict(zip(("error", "loss"), figure.subplots(1, 2, sharey=True), strict=True))
    for metric, axes in panels.items():
        handles = _draw_bars(axes, report, metric.capitalize(), {f"pca_{metric}": _PLAIN_BARS, metric: _FAIR_BARS})
    if report.summary["objective"] in panels:
        handles.append(_draw_threshold(panels[report.summary["objective"]], report.summary["bound"], "bound"))
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles))
    return figure


def plot_audit_groups(report: Report) -> Figure:
    figure = _create_bar_figure(report, series_count=len(_AUDIT_BARS))
    axes = figure.subplots()
    handles = _draw_bars(axes, report, "Loss", _AUDIT_BARS)
    if (max_loss := report.summary["max_loss"]) is not None:
        handles.append(_draw_threshold(axes, max_loss, f"limit ({max_loss:g})"))
    statuses = [group["status"] for group in report.sorted_groups[:MAX_PLOTTED_GROUPS]]
    status_axis = axes.secondary_yaxis("right")
    status_axis.set_yticks(range(len(statuses)), ["" if status == JUDGED else status for status in statuses])
    status_axis.tick_params(length=0, labelcolor=_BLACK)
    status_axis.spines["right"].set_visible(False)
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles))
    return figure


def plot_sweep_groups(report: Report) -> Figure:
    """Plot each group's error and loss against k, with a column for each method, as in Samadi et al. 2018."""
    names = _format_labels(report.result["groups"])
    figure = Figure(figsize=(_FIGURE_WIDTH, 5.6))
    grid = figure.subplots(2, 3, sharex=True, sharey="row")
    for column, (method, title) in enumerate(METHOD_NAMES.items()):
        grid[0, column].set_title(capitalize_first(title))
        grid[1, column].set_xlabel("dimensions, k")
        for axes, key in zip(grid[:, column], ("error", "loss"), strict=True):
            values = [
                _get_values(result["groups"], key, report.resolution)
                for result in select_results(report.summary, method)
            ]
            handles = _draw_group_lines(axes, report.summary["ks"], np.array(values), names)
    for axes, title in zip(grid[:, 0], ("Error", "Loss"), strict=True):
        axes.set_ylabel(title, weight="bold")
    labels = [str(handle.get_label()) for handle in handles]
    columns = max(1, 110 // (max(map(get_display_width, labels)) + 8))
    legend = figure.legend(handles, [""] * len(handles), loc="outside upper center", ncols=columns)
    # Set afterwards, since a legend leaves out a label that starts with an underscore.
    for text, name in zip(legend.get_texts(), labels, strict=True):
        text.set_text(name)
    return figure


def plot_sweep_methods(report: Report) -> Figure:
    """Plot each method's objective value and price of fairness against k."""
    figure = Figure(figsize=(_FIGURE_WIDTH, 3.3))
    titles = {"value": capitalize_first(report.value_name), "price_of_fairness": "Price of fairness"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        axes.set(title=title, xlabel="dimensions, k")
        handles = [
            _draw_line(
                axes,
                report.summary["ks"],
                _get_values(select_results(report.summary, method), key, report.resolution),
                name,
                _METHOD_LINES[method],
            )
            for method, name in METHOD_NAMES.items()
        ]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles))
    return figure


def _format_labels(groups: list[Record]) -> list[str]:
    return truncate_names([format_label(group["group"]) for group in groups], _MAX_NAME_WIDTH)


def _get_values(records: list[Record], key: str, resolution: float) -> np.ndarray:
    """Return `key` of each of `records`: NaN for null, and 0 for rounding error, which an axis would magnify."""
    values = np.array([entry[key] for entry in records], dtype=float)
    return np.where(np.abs(values) <= resolution, 0.0, values)


def _create_bar_figure(report: Report, series_count: int) -> Figure:
    group_count = min(len(report.sorted_groups), MAX_PLOTTED_GROUPS)
    bar_inches = 0.22 if group_count <= _MAX_ANNOTATED_GROUPS else 0.085
    return Figure(figsize=(_FIGURE_WIDTH, 1.0 + group_count * bar_inches * (series_count + 0.8)))


def _draw_bars(axes: Axes, report: Report, title: str, series: dict[str, Any]) -> list[Any]:
    """Draw a bar for each group and each of `series`, which maps a summary key to its style."""
    groups, height = report.sorted_groups[:MAX_PLOTTED_GROUPS], 1 / (len(series) + 0.8)
    for index, (key, style) in enumerate(series.items()):
        offsets = np.arange(len(groups)) + (index - (len(series) - 1) / 2) * height
        values = np.nan_to_num(_get_values(groups, key, report.resolution))
        bars = axes.barh(offsets, values, 0.9 * height, linewidth=0.6, **style)
        if len(groups) <= _MAX_ANNOTATED_GROUPS:
            annotations = ["" if group[key] is None else report.format_value(group[key]) for group in groups]
            axes.bar_label(bars, annotations, padding=4, size=8.5, zorder=3, bbox={"color": "white", "pad": 0.5})
    axes.set_yticks(range(len(groups)), _format_labels(groups))
    axes.set(title=title, xmargin=0.16, ylim=(len(groups) - 0.5, -0.5))
    axes.grid(axis="x")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.tick_params(axis="x", length=0, labeltop=len(groups) > _MAX_ANNOTATED_GROUPS)
    axes.tick_params(axis="y", length=0, labelcolor=_BLACK)
    return list(axes.containers)


def _draw_threshold(axes: Axes, value: float, name: str) -> Artist:
    return axes.axvline(value, color=_BLACK, linestyle="--", linewidth=1.1, label=name)


def _draw_group_lines(axes: Axes, ks: list[int], values: np.ndarray, names: list[str]) -> list[Artist]:
    """Draw a line for each column of `values`, or their median and range if there are too few line styles."""
    if len(names) > len(_GROUP_LINES):
        axes.fill_between(ks, values.min(axis=1), values.max(axis=1), color=_SKY, alpha=0.2, linewidth=0)
        names = [f"{rank} of the {len(names):,} groups" for rank in ("median", "highest", "lowest")]
        values = np.quantile(values, [0.5, 1, 0], axis=1).T
    return [_draw_line(axes, ks, *series) for series in zip(values.T, names, _GROUP_LINES, strict=False)]


def _draw_line(axes: Axes, ks: Sequence[int], values: np.ndarray, name: str, style: dict[str, Any]) -> Artist:
    axes.grid(axis="y", visible=True)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.update_datalim([(ks[0], 0)])
    (line,) = axes.plot(ks, values, label=name, linewidth=1.4, markersize=4, markevery=1 + len(ks) // 26, **style)
    return line
