"""A model reads the same columns in Python and in a job, whatever their names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from fairpca_spark import FairPCA, FairPCAModel, InputError, load_projection
from tests.job_helpers import FAIR_TABLE, assert_job_fails, assert_job_succeeds, run_fit, write_parquet

STORED_MODEL = Path(__file__).parents[1] / "stored/version-1/model"
RENAMED_BY_VERSION_1 = Path(__file__).parent / "renamed_model_version_1"
"""STORED_MODEL as 0.1.0 saved it after setInputCols(["p", "q"]) and setGroupCol("h")."""
BOTH_COLUMN_SETS = {
    "a": [9.0] * 4,
    "b": [7.0] * 4,
    "g": ["a"] * 4,
    "p": FAIR_TABLE["a"],
    "q": FAIR_TABLE["b"],
    "h": FAIR_TABLE["g"],
}
SCORES = np.array([[4], [-4], [1], [-1]]) / np.sqrt(5)


def test_model_saved_after_renaming_columns_gives_one_result_and_one_id(spark, work):
    table = write_parquet(work / "table.parquet", BOTH_COLUMN_SETS)
    renamed = FairPCAModel.load(str(STORED_MODEL)).setInputCols(["p", "q"]).setGroupCol("h")
    renamed.save("model")
    model_id = renamed.summary.model_id
    assert model_id != load_projection(STORED_MODEL).model_id
    for path in ("model", RENAMED_BY_VERSION_1):
        assert_job_succeeds("transform", "--input", table, "--model", path, "--output", "out", "--overwrite")
        output = pq.read_table("out")
        np.testing.assert_allclose(output["fair_pca"].to_pylist(), SCORES)
        assert output.schema.field("fair_pca").metadata[b"fairpca_model_id"].decode() == model_id
        np.testing.assert_allclose(
            load_projection(path).project(pd.DataFrame(BOTH_COLUMN_SETS), FAIR_TABLE["g"]), SCORES
        )
        scored = FairPCAModel.load(str(path)).transform(spark.read.parquet(str(table)))
        assert scored.schema["fair_pca"].metadata["fairpca_model_id"] == model_id
    np.testing.assert_allclose([row.fair_pca for row in scored.collect()], SCORES)


def test_model_id_is_kept_for_fitted_columns(work):
    fitted_id = load_projection(STORED_MODEL).model_id
    model = FairPCAModel.load(str(RENAMED_BY_VERSION_1))
    assert model.setInputCols(["a", "b"]).setGroupCol("g").projection.model_id == fitted_id
    model = FairPCAModel.load(str(STORED_MODEL)).setInputCols(["A", "`b`"]).setGroupCol("G")
    assert model.projection.model_id == fitted_id
    with pytest.raises(InputError, match="2 input columns, and 1 are set"):
        model.setInputCol("a").save("model")


def test_scores_written_before_renaming_are_inverted(spark, work):
    frame = spark.read.parquet(str(write_parquet(work / "table.parquet", BOTH_COLUMN_SETS)))
    scored = FairPCAModel.load(str(STORED_MODEL)).transform(frame)
    assert "reconstructed" in FairPCAModel.load(str(RENAMED_BY_VERSION_1)).inverse_transform(scored).columns


def test_variable_syntax_in_column_names_is_not_substituted(spark, work):
    scalar, array, group, output = (f"{name} ${{spark.app.name}}" for name in ("x0", "v", "g", "out"))
    columns = {scalar: FAIR_TABLE["a"], "b": FAIR_TABLE["b"], array: [[0.0]] * 4, group: FAIR_TABLE["g"]}
    frame = spark.createDataFrame(list(zip(*columns.values(), strict=True)), list(columns))
    estimator = FairPCA(k=1, inputCols=[scalar, "b", array], groupCol=group, center="group", outputCol=output)
    model = estimator.fit(frame)
    np.testing.assert_allclose([row[output] for row in model.transform(frame).collect()], SCORES)
    assert model.audit(frame).value == pytest.approx(0.8)
    with pytest.raises(InputError, match="would substitute"):
        estimator.setGroupSql(f"upper(`{group}`)").fit(frame)
    table = write_parquet("table.parquet", columns)
    summary = run_fit(table, "--features", scalar, "b", array, "--group", group, "--reader", "spark")
    assert (summary["rows"], summary["value"]) == (4, pytest.approx(0.8))
    assert run_fit(table, "--features", "b", "--no-groups", "--where", f"`{scalar}` >= 0")["rows"] == 3
    job = ["sweep", "--input", table, "--features", "b", "--no-groups", "-k", 1]
    assert "not substituted" in assert_job_fails(*job, "--where", f"`{group}` != '${{env:DAY}}'")
