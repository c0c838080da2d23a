"""The report of an audit."""

import math
from functools import cached_property
from typing import ClassVar

from fairpca_spark.core.summary import (
    APPEARED,
    FAILED,
    FAILING,
    INCONCLUSIVE,
    JUDGED,
    OVER_LIMIT,
    TOO_SMALL,
    UNDECIDED,
    VANISHED,
)
from fairpca_spark.report.findings import Record, Report
from fairpca_spark.report.text import capitalize_first, format_number, format_subject, quote_name, sanitize_text

_CHANGE_DESCRIPTIONS = {APPEARED: "new since the fit", VANISHED: "gone since the fit"}


class AuditReport(Report):
    group_columns: ClassVar = {
        "error": "error",
        "best_error": "best\nerror",
        "pca_loss": "loss,\nplain PCA",
        "loss": "loss,\nmodel",
        "fitted_loss": "loss in\nthe fit",
        "change": "change",
        "held_out_loss": "held-out\nloss",
        "status": "status",
    }

    @cached_property
    def sorted_groups(self) -> list[Record]:
        def get_severity(group: Record) -> tuple[bool, bool, float]:
            loss = -math.inf if group["held_out_loss"] is None else group["held_out_loss"]
            return group["status"] in FAILING, group["status"] == INCONCLUSIVE, loss

        return sorted(self.summary["groups"], key=get_severity, reverse=True)

    @property
    def verdict_style(self) -> str:
        """The CSS class of the verdict."""
        return {FAILED: "fails", INCONCLUSIVE: "uncertain"}.get(self.summary["gate"], "")

    def describe_outcome(self) -> str:
        if self.summary["gate"] == FAILED:
            return self._describe_failure()
        limit = self.summary["max_loss"]
        if self.summary["gate"] == INCONCLUSIVE:
            reasons = [sanitize_text(violation, 240) for violation in self.summary["violations"][:3]]
            pointer = " The table has the other groups." if len(self._select_groups(*UNDECIDED)) > len(reasons) else ""
            remedy = "Correct the skipped rows, or audit" if self.summary["skipped_rows"] else "Audit"
            return (
                f"The audit is inconclusive at the limit of {limit:g}. {' '.join(reasons)}{pointer} {remedy} a longer "
                "window: store each batch with --save-moments DIR, then give them all to audit --moments."
            )
        if not (judged := self._select_groups(JUDGED)):
            return "No group of the fit has enough rows here to be judged."
        if not (reported := [group for group in judged if group["held_out_loss"] is not None]):
            prefix = "" if limit is None else f"The audit passes the limit of {limit:g}. "
            return f"{prefix}No group of the fit has enough rows here for its metrics to be shown."
        worst = max(reported, key=lambda group: group["loss"])
        loss, held_out, fitted = (self.format_value(worst[key]) for key in ("loss", "held_out_loss", "fitted_loss"))
        prefix = "The" if limit is None else f"The audit passes the limit of {limit:g}: the"
        suffix = "" if worst["fitted_loss"] is None else f", and its loss in the fit was {fitted}"
        return (
            f"{prefix} largest loss is {loss}, for group {quote_name(worst['group'])}. "
            f"Its held-out loss is {held_out}{suffix}."
        )

    def describe_pca_comparison(self) -> str:
        if self.summary["value"] is None:
            return ""
        return (
            f"The {self.value_name} is {self.format_value(self.summary['value'])} under the model, and "
            f"{self.format_value(self.summary['pca_value'])} under plain PCA fitted to these rows."
        )

    def list_warnings(self) -> list[str]:
        # The verdict of a gate already describes the groups that decided it.
        reasons = (
            {} if self.summary["gate"] == INCONCLUSIVE else {TOO_SMALL: "too small to judge. Audit more rows at once"}
        )
        if self.summary["max_loss"] is None:
            reasons |= _CHANGE_DESCRIPTIONS
        omitted = [group for group in self.sorted_groups if group["rows"] and group["loss"] is None]
        min_rows = self.summary["min_group_rows"]
        clauses = _format_clauses(
            *((self._select_groups(status), reason) for status, reason in reasons.items()),
            (
                [group for group in omitted if group["rows"] < min_rows],
                f"left out of the metrics: the model's minimum is {min_rows:,} rows",
            ),
            (
                [group for group in omitted if group["rows"] >= min_rows],
                "left out of the metrics: the model centres only the groups that it knows",
            ),
        )
        return super().list_warnings() + [f"{capitalize_first(clause)}." for clause in clauses]

    def _describe_failure(self) -> str:
        losses = [group["held_out_loss"] for group in self._select_groups(OVER_LIMIT)]
        excess = f"over the limit of {self.summary['max_loss']:g}"
        if losses and None not in losses:
            excess += f", with a held-out loss of {'up to ' if len(losses) > 1 else ''}{format_number(max(losses))}"
        reasons = {OVER_LIMIT: excess, **_CHANGE_DESCRIPTIONS}
        clauses = _format_clauses(*((self._select_groups(status), reason) for status, reason in reasons.items()))
        return f"The audit fails: {'; '.join(clauses)}."

    def _select_groups(self, *statuses: str) -> list[Record]:
        return [group for group in self.sorted_groups if group["status"] in statuses]


def _format_clauses(*findings: tuple[list[Record], str]) -> list[str]:
    """Return a clause such as "group 'a' is new" for each pair of groups and predicate, unless it has no group."""
    return [
        f"{format_subject([quote_name(group['group']) for group in groups])} {predicate}"
        for groups, predicate in findings
        if groups
    ]
