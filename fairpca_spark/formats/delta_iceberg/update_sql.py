"""The text of an UPDATE, with the projection as a SQL function."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql.types import DataType

from fairpca_spark.compute.scorer import Scorer
from fairpca_spark.core.decoding.decoder import Columns
from fairpca_spark.core.features import ColumnPath
from fairpca_spark.spark.batch_size import limit_batch_rows
from fairpca_spark.spark.fields import is_vector, quote_identifier
from fairpca_spark.spark.frame_reader import build_packed_sql, get_exact_udf_type
from fairpca_spark.spark.sql import GROUP_COLUMN, add_group_column
from fairpca_spark.spark.transform import build_result_udf
from fairpca_spark.tables.catalog.table import CatalogTable
from fairpca_spark.tables.source import Source


@dataclass(frozen=True)
class _MaskedScorer(Scorer):
    """Scores only the rows where the batch's first column is true.

    Spark calls a UDF on every row of a file that it rewrites, even under a CASE, and an invalid value in an
    unselected row must not fail the job.
    """

    def score_batch(self, batch: Columns) -> tuple[np.ndarray, np.ndarray | None]:
        mask, *columns = batch
        is_selected = mask.fill_null(False).to_numpy(zero_copy_only=False).astype(bool)
        if is_selected.all():
            return super().score_batch(columns)
        results, valid = np.zeros((len(is_selected), self.result_width)), np.zeros(len(is_selected), bool)
        results[is_selected], finite = super().score_batch([column.filter(pa.array(is_selected)) for column in columns])
        valid[is_selected] = True if finite is None else finite
        return results, valid


@contextmanager
def register_score_function(source: Source, scorer: Scorer, condition: str) -> Iterator[str]:
    """Yield a SQL expression for a row's scores. It is null unless `condition` is true and the row is valid."""
    spark, fields, decoder = source.spark, source.fields, replace(scorer.decoder, is_packed=True)

    def format_label(sql: str, data_type: DataType) -> str:
        return f"cast({sql} as {exact_type})" if (exact_type := get_exact_udf_type(spark, data_type)) else sql

    def format_column(path: ColumnPath) -> str:
        return format_label(quote_identifier(*path), fields.require_field(path, "read by the model").dataType)

    paths = (fields.require_path(run[0].path, "a feature") for run in decoder.feature_runs)
    arguments = [
        format_column(path)
        if run[0].is_categorical or is_vector(fields.by_path[path].dataType)
        else build_packed_sql(fields, run)
        for run, path in zip(decoder.feature_runs, paths, strict=True)
    ]
    if group_sql := decoder.grouping.sql:
        data_type = add_group_column(source.load_frame(), decoder.grouping).schema[GROUP_COLUMN].dataType
        arguments.append(format_label(f"CASE WHEN {condition} THEN {parenthesize_sql(group_sql)} END", data_type))
    else:
        arguments += map(format_column, decoder.grouping.columns)
    name = f"fairpca_{uuid.uuid4().hex}"
    spark.udf.register(
        name, build_result_udf(spark, _MaskedScorer(**vars(replace(scorer, decoder=decoder))).score_batch)
    )
    try:
        with limit_batch_rows(spark, decoder.batch_rows):
            yield f"{name}({condition}, {', '.join(arguments)})"
    finally:
        with suppress(Exception):  # An error here must not mask the statement's error.
            spark.sql(f"DROP TEMPORARY FUNCTION IF EXISTS {name}")


def format_assignments(values: Mapping[str, str]) -> str:
    return ", ".join(f"{quote_identifier(name)} = {value}" for name, value in values.items())


def format_update(table: CatalogTable, values: Mapping[str, str], condition: str) -> str:
    return f"UPDATE {table.sql_name} SET {format_assignments(values)} WHERE {condition}"


def parenthesize_sql(expression: str) -> str:
    """`expression` must parse as one SQL expression. It may end in a comment or a semicolon."""
    return f"({expression.rstrip().rstrip(';')}\n)"
