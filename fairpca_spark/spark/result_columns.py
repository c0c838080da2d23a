"""The columns that a transform writes, and the metadata that identifies their model."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import add
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import types as T

from fairpca_spark.compute.scorer import Scorer
from fairpca_spark.core.decoding import arrays
from fairpca_spark.core.decoding.decoder import Decoder
from fairpca_spark.core.errors import InputError
from fairpca_spark.core.model.projection import Projection
from fairpca_spark.core.options import DEFAULT_OUTPUT_COLUMN, DEFAULT_OUTPUT_DTYPE
from fairpca_spark.spark.fields import get_element_type, is_vector

MODEL_KEY = "fairpca_model_id"

EMPTIED_COMMENT = "emptied by fairpca restore"
REPLACING_COMMENT = "fairpca is replacing these scores"

_MODEL_COMMENT_PATTERN = re.compile(r"fairpca model ([0-9a-f]+)(?:, reconstruction error of (.+))?", re.DOTALL)


def build_column_metadata(model_id: str, error_owner: str | None = None) -> dict[str, Any]:
    """The model id is also in the comment, since some catalogs keep no other column metadata.

    `error_owner` is for a column of reconstruction errors: the name of the result that it is part of.
    """
    suffix = f", reconstruction error of {error_owner}" if error_owner else ""
    return {MODEL_KEY: model_id, "comment": f"fairpca model {model_id}{suffix}"}


def get_model_id(field: T.StructField) -> str | None:
    """The comment takes precedence, since SQL can change it and cannot change MODEL_KEY."""
    comment = str(field.metadata.get("comment"))
    if match := _MODEL_COMMENT_PATTERN.fullmatch(comment):
        return match[1]
    return None if comment in (EMPTIED_COMMENT, REPLACING_COMMENT) else field.metadata.get(MODEL_KEY)


def get_error_owner(field: T.StructField) -> str | None:
    """Return the name of the result whose reconstruction errors are in `field`, if any are."""
    match = _MODEL_COMMENT_PATTERN.fullmatch(str(field.metadata.get("comment")))
    return match and match[2]


def format_model_comment(field: T.StructField) -> str:
    """Return the comment that marks a column with the model id and the error owner of `field`."""
    return build_column_metadata(get_model_id(field) or "", get_error_owner(field))["comment"]


def is_result_field(field: T.StructField) -> bool:
    # A copy by another tool may have the default name without the metadata.
    return bool(get_model_id(field) or re.fullmatch(rf"{DEFAULT_OUTPUT_COLUMN}(_\d+)?", field.name))


def is_column_of_result(column: str, result_name: str) -> bool:
    """Return whether `column` belongs to a result named `result_name`, of any output type and width."""
    return bool(re.fullmatch(rf"{re.escape(result_name.lower())}(_\d+)?", column.lower()))


def is_field_of_result(field: T.StructField, result_name: str) -> bool:
    """Return whether `field` has the scores or the reconstruction errors of a result named `result_name`."""
    owner = get_error_owner(field)
    return owner.lower() == result_name.lower() if owner else is_column_of_result(field.name, result_name)


def is_same_result_type(first: T.DataType, second: T.DataType) -> bool:
    """Return False if only one is a Vector, or if one has float32 and the other float64."""
    element_types = {type(get_element_type(first)), type(get_element_type(second))}
    return is_vector(first) == is_vector(second) and element_types != {T.FloatType, T.DoubleType}


@dataclass(frozen=True)
class RowCounts:
    """The field names are the summary's keys. `rows` got scores, and `skipped_rows` were left null."""

    rows: int = 0
    skipped_rows: int = 0
    unseen_category_rows: int = 0

    @classmethod
    def from_scores(cls, scores: pa.Table, unseen_count: int) -> "RowCounts":
        null_count = scores.column(0).null_count
        return cls(scores.num_rows - null_count, null_count, unseen_count)

    def __add__(self, other: "RowCounts") -> "RowCounts":
        return RowCounts(*map(add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class ResultColumns:
    """The scores, then any column of reconstruction errors. A row's values are those of all columns, in order."""

    name: str
    output_type: str
    width: int
    model_id: str
    error_name: str | None = None
    dtype: str = DEFAULT_OUTPUT_DTYPE

    def __post_init__(self) -> None:
        if self.output_type == "vector" and self.dtype != "float64":
            raise InputError(
                f"--output-dtype {self.dtype} and --output-type vector cannot be used together: a Vector has only "
                "float64."
            )
        if self.error_name and is_column_of_result(self.error_name, self.name):
            raise InputError(
                f"--reconstruction-error-column {self.error_name!r} is a name for the scores of {self.name!r}. Choose "
                "another."
            )

    @property
    def score_names(self) -> list[str]:
        return [f"{self.name}_{index}" for index in range(self.width)] if self.output_type == "columns" else [self.name]

    @property
    def names(self) -> list[str]:
        return [*self.score_names, *filter(None, [self.error_name])]

    def create_scorer(self, projection: Projection, decoder: Decoder, inverse: bool = False) -> Scorer:
        return Scorer(projection, decoder, inverse, bool(self.error_name), self.dtype)

    def build_spark_fields(self) -> list[T.StructField]:
        element_type = T.DoubleType() if self.dtype == "float64" else T.FloatType()
        data_type: T.DataType = element_type if self.output_type == "columns" else T.ArrayType(element_type)
        metadata = build_column_metadata(self.model_id)
        if self.output_type == "vector":
            from pyspark.ml.linalg import VectorUDT  # slow to import, and seldom needed

            data_type, metadata = VectorUDT(), metadata | {"ml_attr": {"num_attrs": self.width}}
        fields = [T.StructField(name, data_type, True, metadata) for name in self.score_names]
        if self.error_name:
            fields.append(
                T.StructField(self.error_name, element_type, True, build_column_metadata(self.model_id, self.name))
            )
        return fields

    @cached_property
    def fields_by_name(self) -> dict[str, T.StructField]:
        """Keyed by lowercase name."""
        return {field.name.lower(): field for field in self.build_spark_fields()}

    def has_same_types(self, fields: Iterable[T.StructField]) -> bool:
        """Return whether those of `fields` that have one of `names` also have its output type and dtype."""
        return all(
            is_same_result_type(field.dataType, own.dataType)
            for field in fields
            if (own := self.fields_by_name.get(field.name.lower()))
        )

    def get_name_flag(self, column: str) -> str:
        """Return the option that chose the name `column`, which is one of `names`."""
        return "--output-column" if is_column_of_result(column, self.name) else "--reconstruction-error-column"

    def validate_no_name_conflict(self, existing_names: Iterable[str]) -> None:
        names = {name.lower() for name in self.names}
        if conflicts := [name for name in existing_names if name.lower() in names]:
            raise InputError(
                f"The input already has a column {conflicts[0]!r}. Choose another {self.get_name_flag(conflicts[0])}."
            )

    def build_arrow_schema(self) -> pa.Schema:
        return self.build_table(np.empty((0, self.width + bool(self.error_name))), None).schema

    def build_table(self, values: np.ndarray, valid: np.ndarray | None) -> pa.Table:
        with np.errstate(over="ignore"):  # Only an invalid row can overflow.
            values = values.astype(self.dtype, copy=False)
        first_scalar, invalid = 0 if self.output_type == "columns" else self.width, None if valid is None else ~valid
        columns = [pa.array(column, mask=invalid) for column in np.ascontiguousarray(values[:, first_scalar:].T)]
        if first_scalar:
            encode_scores = arrays.encode_lists if self.output_type == "array" else arrays.encode_vectors
            columns.insert(0, encode_scores(values[:, : self.width], valid))
        fields = zip(self.names, columns, strict=True)
        schema = pa.schema(pa.field(name, column.type, metadata={MODEL_KEY: self.model_id}) for name, column in fields)
        return pa.Table.from_arrays(columns, schema=schema)

    def decode_values(self, columns: Sequence[pa.Array]) -> np.ndarray:
        """The inverse of `build_table`, with NaN for null."""
        scalars = columns if self.output_type == "columns" else columns[1:]
        scores = [] if self.output_type == "columns" else [arrays.decode_rows(columns[0], self.width, None)]
        return np.column_stack([*scores, *(arrays.decode_scalars(column, None) for column in scalars)])

    def format_column_sql(self, values: str) -> dict[str, str]:
        """Return the SQL of each column, by name. `values` is the SQL of a row's values, an array of double."""
        fields, expressions = self.build_spark_fields(), [f"{values}[{index}]" for index in range(self.width + 1)]
        if self.output_type != "columns":
            expressions[:-1] = [f"slice({values}, 1, {self.width})" if self.error_name else values]
        return {
            field.name: sql if self.dtype == "float64" else f"cast({sql} as {field.dataType.simpleString()})"
            for field, sql in zip(fields, expressions, strict=False)
        }
