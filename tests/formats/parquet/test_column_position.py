"""An append that replaces a column in the middle of a file, whose chunks are then out of schema order."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.formats.parquet.append_helpers import append_scores, compute_score, encode_parquet, read_table


@pytest.mark.filterwarnings("ignore:The 'fastparquet' engine is deprecated")
@pytest.mark.parametrize("columns", [["fair", "id", "a"], ["id", "fair", "a"]], ids=["first", "middle"])
def test_readers_find_a_replaced_column_that_was_not_last(spark, tmp_path, columns):
    table = pa.table({"id": range(10), "a": np.arange(0.0, 20, 2), "fair": [[0.0]] * 10}).select(columns)
    file = tmp_path / "part.parquet"
    file.write_bytes(append_scores(encode_parquet(table, row_group_size=4, write_page_index=True), unlisted=["fair"]))
    results = [
        read_table(file.read_bytes()).to_pandas(),
        pd.read_parquet(file, engine="fastparquet"),
        pl.read_parquet(file).to_pandas(),
        duckdb.read_parquet(str(file)).fetchall(),
        spark.read.parquet(str(file)).collect(),
    ]
    names = read_table(file.read_bytes()).column_names
    for result in results:
        frame = pd.DataFrame(result, columns=names)
        assert [None if score is None else list(score) for score in frame["fair"]] == list(
            map(compute_score, range(10))
        )
        np.testing.assert_array_equal(frame[["id", "a"]], np.c_[range(10), np.arange(0.0, 20, 2)])
