from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from fairpca_spark import InputError, load_projection
from fairpca_spark.core.features import Feature
from fairpca_spark.sklearn import FairPCA
from tests.raw_tables import CATEGORICAL, NUMBERS, compute_expected, generate_table

GROUPS = np.arange(90) % 2
ROWS = np.random.default_rng(0).normal(3, 1, size=(90, 4)) * (np.random.default_rng(1).random((90, 4)) < 0.5)
FRAME = pd.DataFrame(ROWS, columns=list("abcd"))
REORDERED = FRAME[list("dcba")].assign(note="text")
CONTAINERS = [lambda frame: frame, lambda frame: frame.to_dict("list"), pa.Table.from_pandas, pl.from_pandas]


def fit_projection(**parameters):
    return FairPCA(standardize=True, whiten=True, **parameters).fit(FRAME, sensitive_features=GROUPS).projection_


@pytest.mark.parametrize(
    "rows", [*(convert(REORDERED) for convert in CONTAINERS), scipy.sparse.coo_matrix(ROWS)], ids=type
)
def test_every_container_gives_the_scores_of_the_coefficients(rows):
    projection = fit_projection()
    scores = ROWS @ projection.coefficients + projection.intercept
    np.testing.assert_allclose(projection.project(rows), scores, atol=1e-12)
    errors = (((ROWS - projection.reconstruct(scores)) / projection.scale) ** 2).sum(axis=1)
    np.testing.assert_allclose(projection.compute_reconstruction_errors(rows), errors, atol=1e-12)
    np.testing.assert_allclose(projection.project(REORDERED.iloc[5].to_dict()), scores[5], atol=1e-12)


def test_intercept_has_a_row_for_each_group():
    projection = fit_projection(center="group")
    expected = ROWS @ projection.coefficients + projection.intercept[GROUPS]
    assert projection.labels == ("0", "1")
    np.testing.assert_allclose(projection.project(scipy.sparse.csr_array(ROWS), pa.array(GROUPS)), expected, atol=1e-12)


@pytest.mark.parametrize("convert", CONTAINERS)
def test_raw_rows_are_encoded(convert):
    table = generate_table()
    estimator = FairPCA(categorical_features=CATEGORICAL, impute=True, standardize=True)
    projection = estimator.fit(table[NUMBERS + CATEGORICAL], sensitive_features=table.g).projection_
    expected = compute_expected(table)[0]
    np.testing.assert_allclose(projection.project(convert(table)), expected, atol=1e-6)
    np.testing.assert_allclose(list(map(projection.project, table.to_dict("records"))), expected, atol=1e-6)


def test_arrays_and_struct_fields_are_found():
    plain = fit_projection()
    projection = replace(plain, features=(Feature(("v",), 3), Feature(("s", "d"))))
    records = [{"v": row[:3].tolist(), "s": {"d": row[3]}} for row in ROWS]
    for rows in (pa.Table.from_pylist(records), pl.DataFrame(records), {"v": ROWS[:, :3], "s.d": ROWS[:, 3]}):
        np.testing.assert_allclose(projection.project(rows), plain.project(ROWS))
    np.testing.assert_allclose(projection.project(records[0]), plain.project(ROWS[0]))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"a": 1, "b": 2, "c": 3}, "no column 'd'"),
        ({"a": 1, "b": 2, "c": 3, "d": None}, "'d' contains nan"),
        (FRAME.to_dict(), "'a' is a dict"),
        ({"a": [1], "b": [2], "c": [3], "d": [4, 5]}, "'a' and 'd' differ in length"),
        ({"a": [1], "b": 2, "c": [3], "d": [4]}, "'b' has values of mixed or unsupported types"),
        (pa.table({"a": [1], "b": [2], "c": [3], "d": [None]}), "'d' contains null, which is not a finite number.$"),
        (pa.table({"a": [1], "b": [2], "c": [3], "d": [[4]]}), "'d' has type list"),
        (scipy.sparse.csr_array([[1, 0, np.inf, 0]]), "'c' contains inf"),
        (scipy.sparse.csr_array((5, 3)), "rows of 4 features"),
    ],
)
def test_bad_rows_name_their_cause(rows, message):
    with pytest.raises(InputError, match=message):
        fit_projection().project(rows)


def test_save_replaces_a_model_only_when_asked(tmp_path):
    first, second = fit_projection(), fit_projection(n_components=3)
    first.save(tmp_path / "model")
    with pytest.raises(InputError, match="overwrite=True"):
        second.save(tmp_path / "model")
    assert load_projection(tmp_path / "model").summary == first.summary
    second.save(tmp_path / "model", overwrite=True)
    assert load_projection(tmp_path / "model").model_id == second.model_id
    with pytest.raises(InputError, match="local directory"):
        first.save("s3://bucket/model")
