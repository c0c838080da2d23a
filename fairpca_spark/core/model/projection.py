"""The fitted map between features and scores."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fairpca_spark.core.decoding.decoder import Decoder
from fairpca_spark.core.decoding.python_columns import convert_groups, match_group_columns
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.features import NO_GROUPING, ColumnPath, Feature, Grouping, list_element_names
from fairpca_spark.core.iterables import split_rows
from fairpca_spark.core.model.row_converter import LazyRows, RowConverter, to_numeric_array
from fairpca_spark.core.statistics.sparse import SparseRows

_ROUNDING_MARGIN = 4  # Both evaluations have rounding error, and the sparse one subtracts the means last.
_MIN_BLOCK_ROWS = 256
_BLOCK_VALUE_COUNT = 2**16  # A centred block of this size stays in the CPU cache.


@dataclass(frozen=True, eq=False)
class Projection:
    """scores = (features - mean) / scale @ basis, times `whitening` if there is one"""

    features: tuple[Feature, ...]
    grouping: Grouping
    basis: np.ndarray
    scale: np.ndarray
    means: np.ndarray
    """One row, or one for each of `labels` where each group is centred on its own mean."""
    labels: tuple[str, ...] = ()
    whitening: np.ndarray | None = None
    weight_path: ColumnPath | None = None
    """The weight column of the fit, which an audit reads. The scores do not depend on it."""

    @property
    def width(self) -> int:
        return self.basis.shape[1]

    @property
    def feature_names(self) -> list[str]:
        return list_element_names(self.features)

    @property
    def needs_group(self) -> bool:
        return bool(self.labels)

    @property
    def required_grouping(self) -> Grouping:
        """The grouping that a transform must read to centre the rows."""
        return self.grouping if self.needs_group else NO_GROUPING

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.basis, self.scale, self.means, *([] if self.whitening is None else [self.whitening])]

    @cached_property
    def model_id(self) -> str:
        """A digest of every field that the scores depend on."""
        inputs = [[feature.to_json() for feature in self.features], self.required_grouping.to_json(), self.labels]
        digest = hashlib.sha256(json.dumps(inputs).encode())
        for array in self.arrays:
            digest.update(np.ascontiguousarray(array, "<f8").tobytes())
        return digest.hexdigest()[:12]

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The matrix that maps centred features in their own units to the scores."""
        return (self.basis if self.whitening is None else self.basis @ self.whitening) / self.scale[:, None]

    @cached_property
    def intercept(self) -> np.ndarray:
        """scores = features @ coefficients + intercept. Where the scores depend on the group, a row for each label."""
        return -(self.means if self.needs_group else self.means[0]) @ self.coefficients

    @cached_property
    def _row_converter(self) -> RowConverter:
        return RowConverter(self.features)

    @cached_property
    def _group_indices(self) -> dict[str | None, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def find_group_indices(self, labels: Sequence[str | None]) -> np.ndarray:
        """Return the index in `means` of each of `labels`, or -1 for a group that was not in the fit."""
        return np.array([self._group_indices.get(label, -1) for label in labels], dtype=np.intp)

    def compute_scores(self, rows: np.ndarray | SparseRows, group_indices: np.ndarray | int = 0) -> np.ndarray:
        if isinstance(rows, SparseRows):
            return rows.multiply_centered(self.means, group_indices, self.coefficients)
        # Subtract the mean before the product: subtracting a large one afterwards causes catastrophic cancellation.
        return (rows - self.means[group_indices]) @ self.coefficients

    def compute_rounding_bounds(self, rows: np.ndarray, group_indices: np.ndarray | int = 0) -> np.ndarray:
        """Return how far two results of `compute_scores` can differ, since the summation order depends on the batch."""
        # A dot product of n terms errs by at most n * eps times the sum of their magnitudes (Higham 2002, section 3.1).
        magnitudes = np.abs(rows - self.means[group_indices]) @ np.abs(self.coefficients)
        return _ROUNDING_MARGIN * (len(self.scale) + 2) * np.finfo(float).eps * magnitudes

    def compute_errors(self, rows: np.ndarray, group_indices: np.ndarray | int = 0) -> np.ndarray:
        # From the residuals, since a difference of two squared norms would lose a small error.
        residuals = (rows - self.means[group_indices]) / self.scale
        residuals -= residuals @ self.basis @ self.basis.T
        return np.einsum("...i,...i->...", residuals, residuals)

    def compute_error_rounding_bounds(self, rows: np.ndarray, group_indices: np.ndarray | int = 0) -> np.ndarray:
        """Return how far two results of `compute_errors` can differ."""
        magnitudes, basis = np.abs(rows - self.means[group_indices]) / self.scale, np.abs(self.basis)
        ratio = _ROUNDING_MARGIN * (len(self.scale) + self.width + 2) * np.finfo(float).eps
        residual_bounds = ratio * np.linalg.norm(magnitudes + magnitudes @ basis @ basis.T, axis=-1)
        return residual_bounds * (3 * np.sqrt(self.compute_errors(rows, group_indices)) + residual_bounds)

    def compute_reconstruction(self, scores: np.ndarray, group_indices: np.ndarray | int = 0) -> np.ndarray:
        coordinates = scores if self.whitening is None else scores @ np.linalg.inv(self.whitening)
        return coordinates @ self.basis.T * self.scale + self.means[group_indices]

    def project(self, rows: Any, groups: Any = None) -> np.ndarray:
        """Return the scores of one row or of many: an array or a sparse matrix, or a dict, Series or table by name.

        `groups` is needed where the fit centred by group: one label or value for each row, or one for all.
        """
        return self._map_rows(self.compute_scores, (self.width,), self._row_converter.convert_rows(rows, True), groups)

    def compute_reconstruction_errors(self, rows: Any, groups: Any = None) -> np.ndarray:
        """Return each row's squared distance to its reconstruction, after scaling. The arguments are `project`'s."""
        return self._map_rows(self.compute_errors, (), self._row_converter.convert_rows(rows, False), groups)

    def reconstruct(self, scores: Any, groups: Any = None) -> np.ndarray:
        """Return the rows that `scores` approximate, in the features' original units."""
        matrix = to_numeric_array(scores, self.width, "scores")
        return self.compute_reconstruction(matrix, self._resolve_groups(groups, matrix))

    def _map_rows(
        self,
        compute: Callable[[Any, Any], np.ndarray],
        shape: tuple[int, ...],
        matrix: np.ndarray | LazyRows,
        groups: Any,
    ) -> np.ndarray:
        """Return `compute` of the rows of `matrix` and their group indices. `shape` is that of one row's result."""
        group_indices = self._resolve_groups(groups, matrix)
        if isinstance(matrix, np.ndarray) and matrix.ndim == 1:
            return self._validate_finite(compute(matrix, group_indices), matrix)
        results = np.empty((len(matrix), *shape))
        cached_rows = max(_MIN_BLOCK_ROWS, _BLOCK_VALUE_COUNT // len(self.scale))
        for block in split_rows(len(matrix), matrix.block_rows if isinstance(matrix, LazyRows) else cached_rows):
            values, indices = matrix[block], group_indices if isinstance(group_indices, int) else group_indices[block]
            results[block] = self._validate_finite(compute(values, indices), values)
        return results

    def _resolve_groups(self, groups: Any, matrix: np.ndarray | LazyRows) -> np.ndarray | int:
        if not self.needs_group:
            return 0
        if groups is None:
            raise InputError(f"This model centres each group on its own mean: pass groups=, made from {self.grouping}.")
        if isinstance(groups, str | tuple) or not hasattr(groups, "__len__"):
            codes, labels = (
                np.zeros(1, np.intp),
                [self.grouping.get_label(groups if isinstance(groups, tuple) else [groups])],
            )
        else:
            columns = convert_groups(groups, len(matrix) if matrix.ndim == 2 else 1, "groups")
            # One column may have whole labels, such as "a|b".
            ordered = (
                list(columns.values()) if len(columns) == 1 else match_group_columns(columns, self.grouping, "groups")
            )
            codes, labels = Decoder((), self.grouping, skip_invalid=True).decode_groups(ordered)
        group_indices = self.find_group_indices(labels)
        if len(codes) and (group_indices < 0).any():
            raise InputError(f"The group {labels[int(group_indices.argmin())]!r} was not seen in the fit.")
        return int(group_indices[0]) if len(group_indices) == 1 else group_indices[codes]

    def _validate_finite(self, scores: np.ndarray, rows: np.ndarray | SparseRows) -> np.ndarray:
        """Return `scores`. Raise InputError if they are not finite because a value in `rows` is not."""
        if not np.isfinite(scores).all() and isinstance(rows, np.ndarray) and not np.isfinite(rows).all():
            index = tuple(np.argwhere(~np.isfinite(rows))[0])
            raise InputError(f"Feature {self.feature_names[index[-1]]!r} contains {rows[index]}.")
        return scores
