"""Detect stored moments that count the same rows.

Equal values alone prove nothing, since discrete tables and daily snapshots repeat them. Nor does a path, whose files
may have been replaced. So the evidence is a sample of the rows' hashes together with their provenance.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.statistics.row_statistics import SAMPLE_BITS, SAMPLE_SIZE, RowStatistics

_MAX_CHANCE_OVERLAP_RATIO = 0.01
_MIN_COPIED_ROWS = 20
_MIN_REPEAT_MULTIPLE = 4
_MIN_UNIQUE_RATIO = 0.9


@dataclass(frozen=True)
class Provenance:
    """The field names are keys of the stored moments."""

    uris: list[str]
    """The directories, files or table locations that were read."""
    column_samples: dict[str, list[int]]
    """For each column that selected the rows, the smallest hashes of its distinct values."""
    is_filtered: bool
    """False if every row at `uris` was read."""

    def can_share_rows(self, other: "Provenance") -> bool:
        """Return False if some column has no value in common."""
        return not any(
            set(sample).isdisjoint(other.column_samples[name])
            for name, sample in self.column_samples.items()
            if name in other.column_samples
        )

    def find_shared_uri(self, other: "Provenance") -> str | None:
        shared = self._prefixes.intersection(other.uris) or other._prefixes.intersection(self.uris)
        return min(shared, default=None)

    @cached_property
    def _prefixes(self) -> set[str]:
        return {uri.rsplit("/", depth)[0] for uri in self.uris for depth in range(uri.count("/") + 1)}


@dataclass(frozen=True)
class _SampleOverlap:
    """Counts of distinct hashes in the range where the samples of both scans are complete."""

    sample_count: int
    """The size of the smaller sample."""
    shared_count: int
    unique_count: int
    """The shared hashes that neither scan repeats."""
    repeated_count: int
    """The hashes that either scan repeats. Chance gives about as many shared ones at most."""

    def is_above_chance(self) -> bool:
        evidence_count = self.shared_count if self.shared_count >= _MIN_COPIED_ROWS else self.unique_count
        return (
            self.unique_count >= _MIN_REPEAT_MULTIPLE * (self.repeated_count + 2)
            or evidence_count > _MAX_CHANCE_OVERLAP_RATIO * self.sample_count
            or 2 * self.shared_count > self.sample_count
        )

    def is_subset(self) -> bool:
        """Return whether one sample is contained in the other, with enough unique rows to exclude chance."""
        return self.shared_count == self.sample_count and self.unique_count >= max(
            _MIN_COPIED_ROWS, _MIN_UNIQUE_RATIO * self.sample_count
        )


@dataclass(frozen=True)
class ScannedRows:
    name: str
    labels: Collection[str]
    row_statistics: RowStatistics
    provenance: Provenance | None

    def validate_no_overlap(self, other: "ScannedRows") -> None:
        names = f"{self.name!r} and {other.name!r}"
        if self.row_statistics.fingerprint == other.row_statistics.fingerprint:
            raise InputError(f"{names} contain the same moments, whose rows would count twice. Give each once.")
        first, second = self.provenance, other.provenance
        if not (first and second and first.can_share_rows(second)) or set(self.labels).isdisjoint(other.labels):
            return
        overlap = self._measure_overlap(other)
        if uri := first.find_shared_uri(second):
            # A small partition of a large table may have no row in the range of the table's sample.
            is_partition = first.uris != second.uris and not (first.is_filtered or second.is_filtered)
            if overlap.is_above_chance() or (is_partition and not overlap.sample_count):
                raise InputError(
                    f"{names} overlap: both were scanned from {uri!r}, so rows would count twice. Give only moments of "
                    "disjoint rows. If the rows are different ones with equal values, scan them with a --where or an "
                    "--input that separates them."
                )
        elif overlap.is_subset():
            raise InputError(
                f"{names} overlap: every sampled row of one occurs in the other, so they would count twice. "
                "Give only moments of disjoint rows."
            )

    def _measure_overlap(self, other: "ScannedRows") -> _SampleOverlap:
        # Below the lower of the two thresholds, both samples are complete.
        threshold = min(self._threshold, other._threshold)
        shared = self._distinct_hashes & other._distinct_hashes
        return _SampleOverlap(
            sample_count=min(bisect_right(rows._sorted_hashes, threshold) for rows in (self, other)),
            shared_count=len(shared),
            # A row that one scan repeats, such as one of zeros, is likely to occur in any other by chance.
            unique_count=len(shared - self._repeated_hashes - other._repeated_hashes),
            repeated_count=len(self._repeated_hashes | other._repeated_hashes),
        )

    @cached_property
    def _distinct_hashes(self) -> set[int]:
        return set(self.row_statistics.row_sample)

    @cached_property
    def _sorted_hashes(self) -> list[int]:
        return sorted(self._distinct_hashes)

    @cached_property
    def _repeated_hashes(self) -> set[int]:
        return {value for value, count in Counter(self.row_statistics.row_sample).items() if count > 1}

    @property
    def _threshold(self) -> int:
        return (
            self.row_statistics.row_sample[-1] if len(self.row_statistics.row_sample) == SAMPLE_SIZE else 2**SAMPLE_BITS
        )
