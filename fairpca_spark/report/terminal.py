"""Render a summary as plain text."""

import textwrap

from fairpca_spark.core.messages import format_list
from fairpca_spark.core.summary import Summary
from fairpca_spark.report.actions import describe_outputs
from fairpca_spark.report.findings import Report, Table
from fairpca_spark.report.fit_report import SweepReport
from fairpca_spark.report.registry import REPORT_CLASSES
from fairpca_spark.report.settings import format_settings
from fairpca_spark.report.text import escape_control_characters, format_count, get_display_width, truncate_names

_MAX_GROUP_COUNT = 50
_MAX_COLUMN_COUNT = 200
_MAX_NAME_WIDTH = 36
_WRAPPER = textwrap.TextWrapper(width=110, break_on_hyphens=False, break_long_words=False)


def render_text(summary: Summary) -> str:
    report_class = REPORT_CLASSES.get(summary["job"])
    blocks = _render_report(report_class(summary)) if report_class else []
    return "\n\n".join(filter(None, [*blocks, "\n".join(describe_outputs(summary))]))


def render_model_text(summary: Summary, settings: dict[str, object]) -> str:
    """Return what the fit printed, then its release and date, and its `settings`, which include its columns."""
    if summary["release"]:
        origin = escape_control_characters(f"Fitted at {summary['fitted_at']} by fairpca-spark {summary['release']}")
    else:
        origin = "Fitted by a release that did not store its version or the date"
    lines = [
        textwrap.fill(
            f"{name:<22}{format_list(items, _MAX_COLUMN_COUNT)}",
            _WRAPPER.width,
            subsequent_indent=" " * 22,
            break_on_hyphens=False,
            break_long_words=False,
        )
        for name, items in format_settings(settings).items()
    ]
    return "\n\n".join([render_text(summary), origin, "\n".join(lines)])


def _render_report(report: Report) -> list[str]:
    summary = report.summary
    model = f" of model {escape_control_characters(summary['model_id'])}" if "model_id" in summary else ""
    blocks = [_WRAPPER.fill(f"{summary['job'].capitalize()}{model}: {report.describe_input()}")]
    if isinstance(report, SweepReport):
        blocks += [
            f"The {report.value_name} at each k:",
            _render_table(report.build_dimension_table()),
            f"Each group at k = {report.result['k']}:",
        ]
    sentences = [
        report.build_verdict(),
        report.describe_pca_comparison(),
        report.describe_certificate(),
        report.describe_scores(),
        *report.list_warnings(),
    ]
    return [*blocks, _render_groups(report.build_group_table()), "\n".join(map(_WRAPPER.fill, filter(None, sentences)))]


def _render_groups(table: Table) -> str:
    text = _render_table(Table(table.headings, table.rows[:_MAX_GROUP_COUNT]))
    if (omitted_count := len(table.rows) - _MAX_GROUP_COUNT) > 0:
        text += f"\n... and {format_count(omitted_count, 'more group')}. --summary and --report list them all."
    return text


def _render_table(table: Table) -> str:
    upper, _, lower = zip(*(heading.rpartition("\n") for heading in table.headings), strict=True)
    names = truncate_names([row[0] for row in table.rows], _MAX_NAME_WIDTH)
    rows = [upper, lower, *([name, *row[1:]] for name, row in zip(names, table.rows, strict=True))]
    columns = [
        _pad_column(column, is_left_aligned=heading in ("group", "status"))
        for heading, column in zip(table.headings, zip(*rows, strict=True), strict=True)
    ]
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _pad_column(column: tuple[str, ...], is_left_aligned: bool) -> list[str]:
    width = max(map(get_display_width, column))
    return [
        text + " " * (width - get_display_width(text))
        if is_left_aligned
        else " " * (width - get_display_width(text)) + text
        for text in column
    ]
