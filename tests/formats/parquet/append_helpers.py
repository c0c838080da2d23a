"""Appends whose values are a function of the row index, so that a test detects a misaligned row."""

import io
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.linalg import VectorUDT

from fairpca_spark.formats.parquet.encoding.append import NewColumns, append_columns, find_original_length
from fairpca_spark.formats.parquet.encoding.append_metadata import AppendedResult

WIDTH = 3
NULL_INTERVAL = 7
SPARK_TYPES = {
    "array": {"type": "array", "elementType": "double", "containsNull": True},
    "columns": "double",
    "vector": VectorUDT().jsonValue(),
}


def build_required_list_type(element):
    return pa.list_(pa.field("element", element, nullable=False))


VECTOR_FIELDS = [
    pa.field("type", pa.int8(), nullable=False),
    pa.field("size", pa.int32()),
    pa.field("indices", build_required_list_type(pa.int32())),
    pa.field("values", build_required_list_type(pa.float64())),
]


def compute_score(row):
    return None if row % NULL_INTERVAL == 3 else [row + column / 4 for column in range(WIDTH)]


def build_scores(rows, output_type="array", name="fair", model_id="m1"):
    values = [compute_score(row) for row in rows]
    if output_type == "array":
        columns = {name: pa.array(values, pa.list_(pa.float64()))}
    elif output_type == "columns":
        columns = {f"{name}_{j}": pa.array([v and v[j] for v in values], pa.float64()) for j in range(WIDTH)}
    else:
        columns = {name: pa.array([v and {"type": 1, "values": v} for v in values], pa.struct(VECTOR_FIELDS))}
    fields = [pa.field(key, column.type, metadata={"model_id": model_id}) for key, column in columns.items()]
    return pa.table(columns, pa.schema(fields))


def write_with_scores(sink, data, row_counts, output_type="array", name="fair", model_id="m1", **options):
    offsets = np.cumsum([0, *row_counts]).tolist()
    schema = build_scores([], output_type, name, model_id).schema
    spark_fields = [
        {"name": column, "type": SPARK_TYPES[output_type], "nullable": True, "metadata": {"model_id": model_id}}
        for column in schema.names
    ]
    tables = (build_scores(range(*bounds), output_type, name, model_id) for bounds in itertools.pairwise(offsets))
    columns = NewColumns(AppendedResult(name, tuple(schema.names), model_id), spark_fields, schema, tables)
    append_columns(pa.BufferReader(data), sink, columns, **options)


def append_scores(data, row_counts=None, **options):
    if row_counts is None:
        row_counts = [read_metadata(data).row_group(i).num_rows for i in range(read_metadata(data).num_row_groups)]
    sink = io.BytesIO()
    write_with_scores(sink, data, row_counts, **options)
    return sink.getvalue()


def encode_parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def read_table(data, **options):
    return pq.ParquetFile(pa.BufferReader(data)).read(**options)


def read_metadata(data):
    return pq.read_metadata(pa.BufferReader(data))


def get_original_length(data):
    return find_original_length(pa.BufferReader(data))


def split_footer(data):
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[:start], data[start:-8]


def with_footer(body, footer):
    return body + footer + len(footer).to_bytes(4, "little") + b"PAR1"
