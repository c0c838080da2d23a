"""The estimator's model is the job's on the same rows."""

import numpy as np
import pytest

from fairpca_spark import load_projection
from fairpca_spark.sklearn import FairPCA
from tests.job_helpers import assert_job_succeeds, run_fit
from tests.raw_tables import CATEGORICAL, RAW_ARGUMENTS, compute_expected, generate_table, read_result, write_files

TABLE = generate_table()
FEATURES = TABLE[["city", "a", "level", "b"]]
RAW_PARAMETERS = {"categorical_features": CATEGORICAL, "impute": True, "standardize": True}


def test_saved_model_equals_the_jobs_and_is_applied_and_audited_by_jobs(work):
    write_files(TABLE, work / "table")
    summary = run_fit("table", *RAW_ARGUMENTS, "--group", "g", "--weight-column", "w", "--whiten", k=2)
    estimator = FairPCA(whiten=True, **RAW_PARAMETERS).fit(FEATURES, sensitive_features=TABLE.g, sample_weight=TABLE.w)
    estimator.projection_.save("saved")

    saved, expected = load_projection("saved"), load_projection("model")
    assert (saved.feature_names, saved.grouping, saved.weight_path) == (
        expected.feature_names,
        expected.grouping,
        ("w",),
    )
    for array, expected_array in zip(saved.arrays, expected.arrays, strict=True):
        np.testing.assert_allclose(array, expected_array, atol=1e-7)
    assert saved.summary.keys() == expected.summary.keys()
    assert_job_succeeds("transform", "--input", "table", "--model", "saved", "--output", "output")
    np.testing.assert_allclose(read_result("output"), estimator.transform(FEATURES), atol=1e-10)
    assert assert_job_succeeds("audit", "--input", "table", "--model", "saved")["value"] == pytest.approx(
        summary["value"]
    )


@pytest.mark.parametrize("keys", [[0, 2], [True, False, True, False]])
def test_array_is_scored_in_the_column_order_of_the_fit(keys, tmp_path):
    estimator, rows = FairPCA(**RAW_PARAMETERS | {"categorical_features": keys}), FEATURES.to_numpy()
    scores = estimator.fit_transform(rows, sensitive_features=TABLE.g)
    np.testing.assert_allclose(scores, compute_expected(TABLE)[0], atol=1e-6)
    estimator.projection_.save(tmp_path / "model")
    np.testing.assert_allclose(load_projection(tmp_path / "model").project(rows), scores)


def test_partial_fit_takes_the_encoding_of_a_reference():
    with pytest.raises(ValueError, match="reference_model"):
        FairPCA(**RAW_PARAMETERS).partial_fit(FEATURES, sensitive_features=TABLE.g)
    reference = FairPCA(**RAW_PARAMETERS).fit(FEATURES, sensitive_features=TABLE.g)
    estimator = FairPCA(**RAW_PARAMETERS, reference_model=reference.projection_)
    for rows in (slice(5), slice(5, None)):
        estimator.partial_fit(FEATURES[rows], sensitive_features=TABLE.g[rows])
    np.testing.assert_allclose(estimator.transform(FEATURES), compute_expected(TABLE)[0], atol=1e-6)
    assert estimator.summary_.reference_model_id == reference.summary_.model_id
