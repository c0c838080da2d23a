"""The pass before the scan: count each categorical feature's values, and average each imputed feature's numbers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import compress, islice
from operator import add

import numpy as np
import pyarrow as pa

from fairpca_spark.core.decoding.categories import encode_dictionary, format_category
from fairpca_spark.core.decoding.decoder import Columns, Decoder
from fairpca_spark.core.decoding.text_rules import DEFAULT_NULL_VALUES
from fairpca_spark.core.errors import InputError, build_empty_input_error
from fairpca_spark.core.features import (
    NO_GROUPING,
    Feature,
    get_column_key,
    get_total_width,
    sort_categories,
    split_features,
)
from fairpca_spark.core.limits import MAX_DISTINCT_VALUES, validate_feature_count
from fairpca_spark.core.messages import format_names

_MAX_VALUES_WITHOUT_ID_CHECK = 20
_AMBIGUOUS_NULL_VALUES = {"None", "NA"}  # They are also common names of categories.
_ID_ADVICE = "Is it an id or a measurement? Leave it out of --categorical-features."


@dataclass(frozen=True)
class ColumnProfile:
    """Of the rows that the fit uses."""

    value_counts: dict[Feature, Counter[str | None]]
    means: np.ndarray
    """For each element of the numeric features, the mean of its values that are not missing."""
    weights: np.ndarray
    """The total weight of those values."""
    row_count: int
    null_texts: frozenset[tuple[str, str]] = frozenset()
    """Each categorical feature's name with each text in it that the default rules read as missing."""

    def __add__(self, other: "ColumnProfile") -> "ColumnProfile":
        counts = {feature: counter + other.value_counts[feature] for feature, counter in self.value_counts.items()}
        for feature, counter in counts.items():
            _validate_value_count(feature, len(counter))
        weights = self.weights + other.weights
        means = self.means + (other.means - self.means) * (other.weights / np.where(weights > 0, weights, 1))
        return ColumnProfile(
            counts, means, weights, self.row_count + other.row_count, self.null_texts | other.null_texts
        )

    def encode_features(self, features: tuple[Feature, ...]) -> list[Feature]:
        """Return `features`, which were profiled, with each empty `categories` and `fill_values` replaced."""
        elements, encoded = zip(self.means.tolist(), self.weights.tolist(), strict=True), []
        for feature in features:
            if feature.categories == ():
                feature = replace(feature, categories=self._select_categories(feature))
            elif not feature.is_categorical:
                means, weights = zip(*islice(elements, feature.width), strict=True)
                if feature.fill_values == () and not all(weights):
                    raise InputError(
                        f"Every value of {feature.element_names[weights.index(0)]!r} is missing, so --impute has no "
                        "mean for it. Add the column to --exclude."
                    )
                feature = replace(feature, fill_values=means) if feature.fill_values == () else feature
            encoded.append(feature)
        return encoded

    def _select_categories(self, feature: Feature) -> tuple[str | None, ...]:
        """No message contains a value, since it may name a person."""
        counts, min_rows = self.value_counts[feature], feature.min_category_rows or 1
        texts = {text for name, text in self.null_texts if name == feature.name}
        if len(texts) > 1 and (words := sorted(texts & _AMBIGUOUS_NULL_VALUES)):
            raise InputError(
                f"The categorical feature {feature.name!r} contains {format_names(sorted(texts))}, which all "
                f"mean a missing value by default. If {words[0]!r} is a category, name the one text that means missing "
                "with --option nullValue=TEXT."
            )
        subject = f"The categorical feature {feature.name!r} has {len(counts):,} distinct values"
        if len(counts) > max(_MAX_VALUES_WITHOUT_ID_CHECK, (self.row_count - counts[None]) / 2):
            raise InputError(f"{subject} in {self.row_count:,} rows. {_ID_ADVICE}")
        if categories := sort_categories(label for label, count in counts.items() if count >= min_rows):
            return categories
        raise InputError(
            f"{subject}, and none is in {min_rows:,} rows or more. Leave it out if it is an id, or lower "
            "--min-category-rows."
        )


@dataclass(frozen=True)
class ColumnProfiler:
    decoder: Decoder

    @cached_property
    def _numeric_decoder(self) -> Decoder:
        return replace(self.decoder, features=tuple(split_features(self.decoder.features)[0]))

    def profile_batch(self, batch: Columns) -> ColumnProfile | None:
        profiles = list(map(self._profile_slice, self.decoder.iter_slices(self.decoder.drop_absent_rows(batch))))
        return reduce(add, profiles) if profiles else None

    def _profile_slice(self, columns: Columns) -> ColumnProfile:
        decoder, weights = self.decoder, self.decoder.decode_weights(columns)
        is_used = np.ones(len(columns[0]), bool) if weights is None else ~np.isnan(weights)
        codes, labels = decoder.decode_groups(columns)
        if None in labels:
            is_used &= np.array([label is not None for label in labels])[codes]
        means = totals = np.empty(0)
        if numeric_columns := list(compress(columns, (not run[0].is_categorical for run in decoder.feature_runs))):
            matrix, is_missing = self._decode_numbers(numeric_columns)
            if (is_valid := self._numeric_decoder.validate_rows(matrix, numeric_columns)) is not None:
                is_used &= is_valid
            means, totals = _compute_means(
                matrix, is_missing, np.where(is_used, 1.0 if weights is None else weights, 0)
            )
        value_counts, null_texts = {}, set()
        for (feature, *_), column in zip(decoder.feature_runs, columns, strict=False):
            if feature.categories == ():
                value_counts[feature], texts = self._count_values(feature, column, is_used)
                null_texts |= {(feature.name, text) for text in texts}
        return ColumnProfile(value_counts, means, totals, int(is_used.sum()), frozenset(null_texts))

    def _decode_numbers(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Return a writable matrix with 0 for each value to impute, and the mask of those values."""
        decoder = self._numeric_decoder
        runs = decoder.decode_runs(columns)
        # A single run may be returned as it is, and be a view of the batch.
        matrix = decoder.gather_rows(runs).astype(np.float64, copy=len(runs) == 1)
        is_missing = np.isnan(matrix) if decoder.features[0].is_imputed else np.zeros(matrix.shape, bool)
        _clear_missing_values(matrix, is_missing)
        return matrix, is_missing

    def _count_values(
        self, feature: Feature, column: pa.Array, is_used: np.ndarray
    ) -> tuple[Counter[str | None], set[str]]:
        """Return each label's row count, and the texts that the default rules read as missing."""
        codes, values = encode_dictionary(column if is_used.all() else column.filter(pa.array(is_used)))
        _validate_value_count(feature, len(values))
        rules, texts = self.decoder.text_rules, set()
        counts: Counter[str | None] = Counter()
        for value, count in zip(values, np.bincount(codes).tolist(), strict=False):
            counts[label := format_category(value, rules)] += count
            if label is None and rules and rules.null_values == DEFAULT_NULL_VALUES:
                texts.add(str(value or "").strip())
        return counts, texts


def find_encoding(decoder: Decoder, profile_rows: Callable[[Decoder], ColumnProfile | None]) -> Decoder:
    """Return `decoder` with the categories and fill values that it lacks, from one pass over their columns."""
    pending = tuple(feature for feature in decoder.features if feature.lacks_encoding)
    if not pending:
        return decoder
    # Any feature or the group may decide that a row is skipped.
    profiled = decoder if decoder.skip_invalid else replace(decoder, features=pending, grouping=NO_GROUPING)
    if not ((profile := profile_rows(profiled)) and profile.row_count):
        raise build_empty_input_error(bool(decoder.weight_path), decoder.skip_invalid)
    encoded = {get_column_key(feature): feature for feature in profile.encode_features(profiled.features)}
    features = tuple(encoded.get(get_column_key(feature), feature) for feature in decoder.features)
    validate_feature_count(get_total_width(features))
    return replace(decoder, features=features)


def _compute_means(matrix: np.ndarray, is_missing: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's weighted mean and total weight, without its missing values. `matrix` is overwritten."""
    if not weights.all():
        matrix, is_missing, weights = matrix[weights > 0], is_missing[weights > 0], weights[weights > 0]
    if not len(matrix):
        return np.zeros(matrix.shape[1]), np.zeros(matrix.shape[1])
    # Shifting by one of its values gives a constant column exactly its constant, so that filling adds no variance.
    origin = matrix[is_missing.argmin(axis=0), np.arange(matrix.shape[1])]
    matrix -= origin
    _clear_missing_values(matrix, is_missing)
    if (weights == 1).all():
        totals = len(matrix) - is_missing.sum(axis=0, dtype=np.uint32).astype(np.float64)
    else:
        totals = np.einsum("i,ij->j", weights, ~is_missing)
    return origin + weights @ matrix / np.where(totals > 0, totals, 1), totals


def _clear_missing_values(matrix: np.ndarray, is_missing: np.ndarray) -> None:
    """Set them to 0 by their indices, which is faster than by a mask. Both arrays are contiguous in the same order."""
    matrix.ravel(order="K")[np.flatnonzero(is_missing.ravel(order="K"))] = 0


def _validate_value_count(feature: Feature, value_count: int) -> None:
    if value_count > MAX_DISTINCT_VALUES:
        raise InputError(
            f"The categorical feature {feature.name!r} has at least {value_count:,} distinct values, past the limit of "
            f"{MAX_DISTINCT_VALUES:,}. {_ID_ADVICE}"
        )
