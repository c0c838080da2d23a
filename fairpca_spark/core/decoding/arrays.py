"""Convert between Arrow columns of every feature type and NumPy arrays.

A missing value becomes NaN. Unparsable text and an array of the wrong length become `invalid_value`.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fairpca_spark.core.decoding.text_rules import TextRules
from fairpca_spark.core.statistics.sparse import SparseRows

_SPARSE, _DENSE = 0, 1  # the `type` field of Spark's Vector struct
_MAX_SPARSE_DENSITY = 0.05


def unwrap_extension(column: pa.Array) -> pa.Array:
    """Return the storage of an extension array, which is what Spark reads: for a tensor, a flat array."""
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def decode_scalars(column: pa.Array, text_rules: TextRules | None, invalid_value: float = np.nan) -> np.ndarray:
    data_type = column.type
    if pa.types.is_floating(data_type) or pa.types.is_integer(data_type):
        return column.to_numpy(zero_copy_only=False)
    if is_text(column):
        return (text_rules or TextRules()).parse_numbers(column, invalid_value)
    if pa.types.is_decimal(data_type):
        column = column.cast(pa.string())  # Arrow's own cast is not correctly rounded, as Spark's is.
    return column.cast(pa.float64()).to_numpy(zero_copy_only=False)


def get_lengths(column: pa.Array) -> np.ndarray:
    """Return the length of each array or Vector, or -1 for a null."""
    if pa.types.is_null(column.type):
        return np.full(len(column), -1)
    if pa.types.is_struct(column.type):
        vector_types, size, _, values = column.flatten()
        lengths = pc.if_else(pc.equal(vector_types, _SPARSE), size, pc.list_value_length(values))
    else:
        lengths = pc.list_value_length(column)
    return lengths.fill_null(-1).to_numpy()


def decode_rows(
    column: pa.Array, width: int, text_rules: TextRules | None, invalid_value: float = np.nan
) -> np.ndarray:
    """Return a matrix with one row for each array or Vector. It may be a read-only view of `column`."""
    lengths = get_lengths(column)
    has_width = lengths == width
    if not has_width.all():
        matrix = np.repeat(np.where(lengths < 0, np.nan, invalid_value)[:, None], width, axis=1)
        if has_width.any():
            matrix[has_width] = decode_rows(column.filter(pa.array(has_width)), width, text_rules, invalid_value)
        return matrix
    if pa.types.is_struct(column.type):
        return _decode_vectors(column, width)
    return decode_scalars(column.flatten(), text_rules, invalid_value).reshape(len(column), width)


def _decode_vectors(column: pa.StructArray, width: int) -> np.ndarray:
    vector_types, _, indices, values = column.flatten()
    is_sparse = vector_types.to_numpy() == _SPARSE
    if not is_sparse.any():
        return decode_rows(values, width, None)
    matrix = np.zeros((len(column), width))
    matrix[~is_sparse] = decode_rows(values.filter(pa.array(~is_sparse)), width, None)
    indices, values = indices.filter(pa.array(is_sparse)), values.filter(pa.array(is_sparse))
    row_indices = np.repeat(np.flatnonzero(is_sparse), get_lengths(indices))
    matrix[row_indices, indices.flatten().to_numpy()] = decode_scalars(values.flatten(), None)
    return matrix


def decode_sparse_rows(column: pa.Array, width: int) -> SparseRows | None:
    """Return None unless all rows are valid sparse Vectors whose pairs of entries cost less than a dense product."""
    if not pa.types.is_struct(column.type) or not len(column) or (get_lengths(column) != width).any():
        return None
    vector_types, _, indices, values = column.flatten()
    entry_counts = get_lengths(indices).astype(np.int64)
    if (vector_types.to_numpy() != _SPARSE).any() or entry_counts @ entry_counts > len(column) * (
        width * _MAX_SPARSE_DENSITY
    ) ** 2:
        return None
    numbers = decode_scalars(values.flatten(), None)
    return (
        SparseRows(width, entry_counts, indices.flatten().to_numpy(), numbers) if np.isfinite(numbers).all() else None
    )


def assemble_vectors(size: pa.Array, indices: pa.Array, values: pa.Array) -> pa.StructArray:
    """Return Spark's Vector struct. A row is dense where `size` is null."""
    children = {
        "type": pc.if_else(size.is_null(), _DENSE, _SPARSE),
        # The conversion through pandas changes the type of a column that contains nulls.
        "size": size.cast(pa.int32()),
        "indices": indices.cast(pa.list_(pa.int32())),
        "values": values.cast(pa.list_(pa.float64())),
    }
    return pa.StructArray.from_arrays(children.values(), list(children), mask=values.is_null())


def encode_lists(matrix: np.ndarray, valid: np.ndarray | None) -> pa.ListArray:
    """Return the rows of `matrix` as arrays of its type, null where `valid` is False."""
    row_count, width = matrix.shape
    if valid is None:
        return pa.ListArray.from_arrays(np.arange(row_count + 1, dtype=np.int32) * width, matrix.ravel())
    offsets = np.r_[0, np.cumsum(valid) * width].astype(np.int32)
    return pa.ListArray.from_arrays(offsets, matrix[valid].ravel(), mask=pa.array(~valid))


def encode_vectors(matrix: np.ndarray, valid: np.ndarray | None) -> pa.StructArray:
    """Return the rows of `matrix` as dense Vectors, null where `valid` is False."""
    row_count = len(matrix)
    indices_type, values_type = (
        pa.list_(pa.field("element", data_type, nullable=False)) for data_type in (pa.int32(), pa.float64())
    )
    children = {
        "type": pa.array(np.full(row_count, _DENSE, np.int8)),
        "size": pa.nulls(row_count, pa.int32()),
        "indices": pa.nulls(row_count, indices_type),
        "values": encode_lists(matrix, valid).cast(values_type),
    }
    fields = [pa.field(name, child.type, nullable=name != "type") for name, child in children.items()]
    return pa.StructArray.from_arrays(
        children.values(), fields=fields, mask=None if valid is None else pa.array(~valid)
    )
