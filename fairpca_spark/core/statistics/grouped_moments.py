"""The result of one scan of a table: the moments of each group and fold."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from fairpca_spark.core.errors import InputError, build_empty_input_error
from fairpca_spark.core.features import (
    NULL_GROUP,
    ColumnPath,
    Feature,
    Grouping,
    get_column_key,
    get_total_width,
    map_elements,
    sort_categories,
)
from fairpca_spark.core.limits import validate_group_count
from fairpca_spark.core.messages import format_names
from fairpca_spark.core.statistics.encodings import validate_convertible
from fairpca_spark.core.statistics.folds import MAX_FOLD_COUNT
from fairpca_spark.core.statistics.moments import Moments, merge_moments
from fairpca_spark.core.statistics.overlap import Provenance, ScannedRows
from fairpca_spark.core.statistics.row_statistics import RowStatistics


@dataclass(frozen=True)
class GroupedMoments:
    features: tuple[Feature, ...]
    grouping: Grouping
    folds: dict[tuple[str, int], Moments]
    """By group and fold. Empty folds are left out."""
    row_statistics: RowStatistics
    reader: str = "spark"
    seconds: float = 0.0
    source: dict[str, Any] | None = None
    """The summary's `source`."""
    provenance: Provenance | None = None
    weight_path: ColumnPath | None = None

    @property
    def feature_count(self) -> int:
        return get_total_width(self.features)

    @cached_property
    def labels(self) -> list[str]:
        """The sorted labels of the groups that have a valid row."""
        return sorted({label for label, _ in self.folds})

    @cached_property
    def groups(self) -> dict[str, Moments]:
        return {label: merge_moments(self.merge_into_two_folds(label)) for label in self.labels}

    @property
    def row_count(self) -> int:
        return sum(fold.count for fold in self.folds.values())

    @property
    def total_weight(self) -> float:
        return sum(fold.weight for fold in self.folds.values())

    @property
    def has_float32_products(self) -> bool:
        return any(len(fold.float32_errors) for fold in self.folds.values())

    @cached_property
    def mean(self) -> np.ndarray:
        """Over all rows, at a fraction of the cost of merging the triangles."""
        return merge_moments(replace(group, triangle=np.empty(0)) for group in self.groups.values()).mean

    def get_folds(self, label: str) -> dict[int, Moments]:
        return {fold: self.folds[label, fold] for fold in range(MAX_FOLD_COUNT) if (label, fold) in self.folds}

    def merge_training_folds(self, label: str, test_part: int, part_count: int) -> Moments:
        """Merge the folds of `label` that are outside `test_part`. A fold's part is its index modulo `part_count`."""
        return merge_moments(
            moments for fold, moments in self.get_folds(label).items() if fold % part_count != test_part
        )

    def merge_into_two_folds(self, label: str) -> list[Moments]:
        """Return the moments of the even folds of `label`, and those of its odd folds."""
        return [self.merge_training_folds(label, test_part, 2) for test_part in (1, 0)]

    def select_groups(self, labels: Set[str]) -> "GroupedMoments":
        folds = {key: moments for key, moments in self.folds.items() if key[0] in labels}
        # Returning self keeps the cached `groups`.
        return self if len(folds) == len(self.folds) else replace(self, folds=folds)

    def count_valid_rows(self, label: str) -> int:
        return sum(fold.count for fold in self.get_folds(label).values())

    def count_scanned_rows(self) -> dict[str, int]:
        """Return the row count of each group, including its skipped rows."""
        skipped = self.row_statistics.skipped_by_group
        return skipped | {label: skipped.get(label, 0) + self.count_valid_rows(label) for label in self.labels}

    def describe_group(self, label: str) -> dict[str, Any]:
        """Return the keys that every summary has for the group `label`."""
        statistics = self.row_statistics
        return {
            "group": label,
            "rows": self.count_valid_rows(label),
            "skipped_rows": None if statistics.unattributed_rows else statistics.skipped_by_group.get(label, 0),
            "imputed_cells": statistics.imputed_by_group.get(label, 0),
            "total_weight": float(sum(fold.weight for fold in self.get_folds(label).values())),
        }

    def describe_input(self) -> dict[str, Any]:
        """Return the keys that every summary has for its input."""
        # Rows with a null group were either skipped, or scanned as NULL_GROUP.
        null_group_rows = self.row_statistics.skipped_null_group_rows + (
            self.count_scanned_rows().get(NULL_GROUP, 0) if self.grouping.keep_null else 0
        )
        return {
            "source": self.source,
            "features": self.feature_count,
            "categorical_features": [feature.name for feature in self.features if feature.is_categorical],
            "impute": any(feature.is_imputed for feature in self.features),
            "weight_column": ".".join(self.weight_path) if self.weight_path else None,
            "group_by": self.grouping.names,
            "keep_null_group": self.grouping.keep_null,
            "rows": self.row_count,
            "skipped_rows": self.row_statistics.skipped_rows,
            "null_group_rows": None if self.row_statistics.unattributed_rows else null_group_rows,
            "reader": self.reader,
        }

    def validate_usable(self) -> None:
        if self.row_statistics.skipped_rows and not self.row_count:
            raise InputError(
                f"All {self.row_statistics.skipped_rows:,} rows were skipped as invalid. "
                "Run with --invalid error to see why. A column of text belongs in --categorical-features."
            )
        if not self.row_count:
            raise build_empty_input_error(bool(self.weight_path))
        if not all(np.isfinite(fold_moments.triangle).all() for fold_moments in self.groups.values()):
            raise InputError("Some feature values are too large: their squares overflow. Scale them down first.")

    def with_null_group(self) -> "GroupedMoments":
        """Return these moments with `keep_null` set. Raise InputError if a skipped row may have had a null group."""
        if skipped_rows := self.row_statistics.skipped_null_group_rows + self.row_statistics.unattributed_rows:
            raise InputError(
                f"These moments lack {skipped_rows:,} skipped rows that may have a null group, which is to be kept. "
                "Scan those rows again with --keep-null-group."
            )
        return replace(self, grouping=self.grouping.with_null_group())

    def align_columns(self, features: tuple[Feature, ...], grouping: Grouping, name: str) -> "GroupedMoments":
        """Return these moments in the order and encoding of `features`, or raise InputError, citing `name`."""
        if (self.grouping.columns, self.grouping.sql) != (grouping.columns, grouping.sql):
            raise InputError(f"The groups of {name} are made from {self.grouping}, not from {grouping}.")
        if self.grouping.time_zone and grouping.time_zone not in (None, self.grouping.time_zone):
            raise InputError(
                f"The groups of {name} were evaluated in the time zone {self.grouping.time_zone!r}, not in "
                f"{grouping.time_zone!r}. Scan those rows again with spark.sql.session.timeZone={grouping.time_zone}."
            )
        if self.features == features:
            return self
        if differences := set(map(get_column_key, self.features)) ^ set(map(get_column_key, features)):
            names = {feature.name for feature in (*self.features, *features) if get_column_key(feature) in differences}
            raise InputError(f"The features of {name} do not match: they differ in {format_names(sorted(names))}.")
        if self.folds:
            validate_convertible(self.features, features, self.mean, self.row_statistics, name)
        indices, width = np.array(map_elements(self.features, features)), get_total_width(features)
        folds = {key: fold.map_features(indices, width) for key, fold in self.folds.items()}
        return replace(self, features=features, folds=folds)

    def merge_with(self, other: "GroupedMoments") -> "GroupedMoments":
        """Return the moments of the rows of both. `other` must have the same columns in the same order."""
        folds = self.folds | {
            key: self.folds.get(key, Moments.create_empty()).merge_with(fold) for key, fold in other.folds.items()
        }
        grouping = replace(
            self.grouping.with_null_group(other.grouping.keep_null),
            time_zone=self.grouping.time_zone or other.grouping.time_zone,
        )
        row_statistics = self.row_statistics + other.row_statistics
        return replace(self, grouping=grouping, folds=folds, row_statistics=row_statistics, provenance=None)


def merge_grouped_moments(named_moments: Iterable[tuple[str, GroupedMoments]]) -> GroupedMoments:
    """Merge moments of disjoint rows. `named_moments` is consumed lazily, so that a long window fits in memory."""
    remaining = iter(named_moments)
    first_name, total = next(remaining)
    merged_rows = [ScannedRows(first_name, list(total.count_scanned_rows()), total.row_statistics, total.provenance)]
    for name, moments in remaining:
        if ".".join(moments.weight_path or ()).lower() != ".".join(total.weight_path or ()).lower():
            raise InputError(f"{first_name!r} and {name!r} were not scanned with the same --weight-column.")
        features = _merge_encodings(total, moments)
        moments = moments.align_columns(features, total.grouping, repr(name))
        total = total.align_columns(features, total.grouping, f"the moments before {name!r}")
        rows = ScannedRows(name, list(moments.count_scanned_rows()), moments.row_statistics, moments.provenance)
        for earlier_rows in merged_rows if moments.row_count else ():
            earlier_rows.validate_no_overlap(rows)
        merged_rows.append(rows)
        total = total.merge_with(moments)
        validate_group_count(len(total.labels), total.feature_count, total.grouping)
    return total


def _merge_encodings(first: GroupedMoments, second: GroupedMoments) -> tuple[Feature, ...]:
    """Return the features of `first` with the encoding that one scan of both would find, if both can be converted."""
    if first.features == second.features or not (first.folds and second.folds):
        return first.features
    others = {get_column_key(feature): feature for feature in second.features}
    indices = map_elements(first.features, second.features)
    share = second.total_weight / (first.total_weight + second.total_weight)
    means = iter((first.mean + share * (second.mean[indices] - first.mean)).tolist())
    features = []
    for feature in first.features:
        other, mean = others.get(get_column_key(feature), feature), tuple(islice(means, feature.width))
        if feature.categories and other.categories:
            min_rows = min(feature.min_category_rows or 1, other.min_category_rows or 1)
            feature = replace(
                feature, categories=sort_categories(feature.categories + other.categories), min_category_rows=min_rows
            )
        features.append(feature if feature.fill_values == other.fill_values else replace(feature, fill_values=mean))
    return tuple(features)
