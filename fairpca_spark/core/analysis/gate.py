"""The audit's gate.

A group passes only by its `loss`, which is biased upwards, and fails only by its `held_out_loss`, biased downwards.
"""

import math
from dataclasses import dataclass

from fairpca_spark.core.statistics.row_statistics import RowStatistics
from fairpca_spark.core.summary import (
    APPEARED,
    FAILED,
    FAILING,
    INCONCLUSIVE,
    JUDGED,
    OVER_LIMIT,
    PASSED,
    TOO_SMALL,
    VANISHED,
)

_MAX_SKIPPED_RATIO = 0.1
_NEGLIGIBLE_RATIO = 1e-6


@dataclass(frozen=True)
class LossEstimate:
    loss: float | None = None
    """None if the group has no valid row, or if the model cannot project it."""
    held_out_loss: float | None = None
    rounding_error: float = 0.0
    """A bound on the rounding error of either loss."""


@dataclass(frozen=True)
class GroupStatus:
    name: str
    violation: str | None = None
    """Why the group does not pass, as the predicate of a sentence."""


@dataclass(frozen=True)
class AuditedGroup:
    label: str
    row_count: int
    skipped_row_count: int
    is_expected: bool
    estimate: LossEstimate
    is_reported: bool
    """Whether a message may contain the group's losses."""

    def get_status(self, max_loss: float | None) -> GroupStatus:
        scanned_count, limit = self.row_count + self.skipped_row_count, math.inf if max_loss is None else max_loss
        if not self.is_expected:
            return GroupStatus(APPEARED, f"has appeared since the fit (rows: {scanned_count:,})")
        if not scanned_count:
            return GroupStatus(VANISHED, "has vanished since the fit")
        loss, held_out_loss = self.estimate.loss, self.estimate.held_out_loss
        margin = self.estimate.rounding_error if self.estimate.rounding_error > _NEGLIGIBLE_RATIO * abs(limit) else 0
        if held_out_loss is not None and held_out_loss - margin > limit:
            return GroupStatus(
                OVER_LIMIT, f"has a held-out loss{self._format_loss(held_out_loss)} above the limit of {limit:.6g}"
            )
        if max_loss is not None and self.skipped_row_count > _MAX_SKIPPED_RATIO * scanned_count:
            return GroupStatus(
                INCONCLUSIVE, f"had {self.skipped_row_count:,} of its {scanned_count:,} rows skipped as invalid"
            )
        if self.row_count and loss is None:
            return GroupStatus(INCONCLUSIVE, "has no mean in the model, which centres each group on its own")
        if loss is None or held_out_loss is None:
            return GroupStatus(TOO_SMALL, f"is too small to judge (rows: {self.row_count:,})")
        if margin and (loss <= limit < loss + margin or held_out_loss > limit):
            return GroupStatus(INCONCLUSIVE, "has a loss within rounding of the limit, given the size of its values")
        if loss > limit:
            return GroupStatus(
                INCONCLUSIVE,
                f"has a loss{self._format_loss(loss)} above the limit of {limit:.6g}, "
                f"and a held-out loss{self._format_loss(held_out_loss)} within it",
            )
        return GroupStatus(JUDGED)

    def _format_loss(self, loss: float) -> str:
        return f" of {loss:.6g}," if self.is_reported else ""


def evaluate_gate(
    groups: list[AuditedGroup], row_statistics: RowStatistics, max_loss: float | None
) -> tuple[str | None, list[str]]:
    """Return PASSED, FAILED or INCONCLUSIVE, and the violations sorted by severity. Both need a `max_loss`."""
    if max_loss is None:
        return None, []
    statuses = {group.label: group.get_status(max_loss) for group in groups}
    violations = [
        f"Group {group.label!r} {violation}."
        for group in sorted(groups, key=lambda group: _get_severity_key(group, statuses[group.label]))
        if (violation := statuses[group.label].violation)
    ]
    scanned_count = sum(group.row_count for group in groups) + row_statistics.skipped_rows
    if row_statistics.skipped_rows > _MAX_SKIPPED_RATIO * scanned_count:
        violations.append(
            f"Of all {scanned_count:,} rows, {row_statistics.skipped_rows:,} were skipped and not measured."
        )
    elif (count := row_statistics.unattributed_rows) and any(
        group.skipped_row_count + count > _MAX_SKIPPED_RATIO * (group.row_count + group.skipped_row_count + count)
        for group in groups
    ):
        violations.append(f"Moments of format version 1 do not tell which groups had their {count:,} rows skipped.")
    has_failed = any(status.name in FAILING for status in statuses.values())
    return FAILED if has_failed else INCONCLUSIVE if violations else PASSED, violations


def _get_severity_key(group: AuditedGroup, status: GroupStatus) -> tuple[bool, float]:
    """Sort failing groups first, starting with those over the limit by descending held-out loss."""
    return status.name not in FAILING, -(group.estimate.held_out_loss or 0) if status.name == OVER_LIMIT else math.inf
