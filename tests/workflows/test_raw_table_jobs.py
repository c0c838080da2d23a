import shutil

import numpy as np
import pandas as pd
import pytest

from fairpca_spark import load_projection
from tests.job_helpers import assert_job_fails, assert_job_succeeds, run_fit, run_job
from tests.raw_tables import (
    RAW_ARGUMENTS,
    compute_expected,
    encode_table,
    fit_encoded,
    generate_table,
    read_result,
    write_files,
)

TABLE = generate_table()
ADULT_NAMES = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,sex,capital_gain,"
    "capital_loss,hours_per_week,native_country,income"
)


@pytest.mark.parametrize("reader", ["arrow", "spark"])
def test_weighted_raw_table_is_fitted_transformed_and_audited(work, reader):
    source, (scores, errors) = write_files(TABLE, work / "t"), compute_expected(TABLE, weights="w")
    arguments = [*RAW_ARGUMENTS, "--weight-column", "w", "--group", "g", "--reader", reader]
    fit = run_fit(source, *arguments, k=2)
    assert (fit["reader"], fit["rows"], fit["weight_column"]) == (reader, (TABLE.w > 0).sum(), "w")
    summary = assert_job_succeeds(
        "transform", "--input", source, "--model", "model", "--output", "out", "--reader", reader
    )
    np.testing.assert_allclose(read_result("out"), scores, atol=1e-6)
    assert summary["unseen_category_rows"] == encode_table(TABLE, weights="w").filter(like="(other)").any(axis=1).sum()
    audit = ["audit", "--input", source, "--model", "model", "--reader", reader]
    assert assert_job_succeeds(*audit)["error"] == pytest.approx(np.average(errors, weights=TABLE.w))
    unweighted = assert_job_succeeds(*audit, "--no-weights", "--save-moments", "moments")
    assert unweighted["error"] == pytest.approx(errors.mean())
    for job in (["audit", "--model", "model"], ["sweep", "--reference-model", "model"]):
        assert "give --no-weights" in assert_job_fails(*job, "--moments", "moments")


def test_csv_fit_scores_parquet_in_place_and_keeps_missing_values_in_an_output(work):
    TABLE.to_csv("t.csv", index=False, na_rep="?")
    scores, _ = compute_expected(TABLE)
    globs = ["--features", "*", "--categorical-features", "*", "level", "--exclude", "id", "w", "region"]
    run_fit("t.csv", *globs, "--impute", "--standardize", "--group", "g", "--output", "out", k=2)
    np.testing.assert_allclose(read_result("out"), scores, atol=1e-6)
    assert pd.read_parquet("out").a.isna().sum() == TABLE.a.isna().sum()
    summary = assert_job_succeeds(
        "transform", "--input", write_files(TABLE, work / "t"), "--model", "model", "--in-place"
    )
    np.testing.assert_allclose(read_result("t"), scores, atol=1e-6)
    assert (summary["rows"], summary["unseen_category_rows"]) == (300, 3)


def test_adult_as_published_equals_a_fit_on_the_table_encoded_in_pandas(work, data_dir):
    path, names = data_dir / "as_published/adult.data", ADULT_NAMES.split(",")
    columns = ["--features", "*", "--categorical-features", "*", "--exclude", "fnlwgt", "income"]
    summary = run_fit(
        path, "--option", f"names={ADULT_NAMES}", *columns, "--standardize", "--group", "sex", "--output", "out", k=10
    )
    table = pd.read_csv(path, names=names, skipinitialspace=True, na_values="?")
    inputs = table.drop(columns=["fnlwgt", "income", "sex"])
    numbers = list(inputs.select_dtypes("number"))
    encoded = encode_table(table, numbers=numbers, categorical=list(inputs.drop(columns=numbers)))
    expected, projection = fit_encoded(encoded, table.sex, 10), load_projection("model")
    assert projection.feature_names == list(encoded.columns)
    assert summary["value"] == pytest.approx(expected.summary.value, rel=1e-7)
    # Without options, pandas keeps the space after each comma, and reads `?` as text.
    np.testing.assert_allclose(
        projection.project(pd.read_csv(path, names=names)), expected.projection.project(encoded), atol=1e-6
    )
    written = pd.read_parquet("out")
    np.testing.assert_allclose(np.stack(written.fair_pca), projection.project(written), atol=1e-12)
    assert len(written) == len(table)


def test_text_features_and_ids_are_refused_with_the_remedy(work):
    TABLE.to_csv("t.csv", index=False)
    fit = ["fit", "--group", "g", "-k", 1, "--model", "model", "--input"]
    for source in (write_files(TABLE, work / "t"), "t.csv"):
        assert "--categorical-features" in assert_job_fails(*fit, source, "--features", "level", "region")
    assert "'id' has 300 distinct values in 300 rows" in assert_job_fails(*fit, "t", "--categorical-features", "id")
    assert "in both" in assert_job_fails(*fit, "t", "--features", "level", "--categorical-features", "level")
    assert "has type string" in assert_job_fails(*fit, "t", "--features", "level", "--weight-column", "city")


def test_refit_takes_the_options_of_its_reference_and_merges_moments_scanned_with_it(work):
    later = [generate_table(seed=seed).replace("Lima", "Quito") for seed in (1, 2)]
    options = ["--group", "g", "--whiten", "--equalize-group-means", "--min-category-rows", 5]
    first = run_fit(write_files(TABLE, work / "t"), *RAW_ARGUMENTS, *options, k=2)
    for index, table in enumerate(later):
        source = write_files(table, work / f"later/day={index}")
        assert_job_succeeds(
            "fit", "--input", source, "--reference-model", "model", "--save-moments", f"moments/{index}"
        )
    refit = assert_job_succeeds("fit", "--moments", "moments/*", "--reference-model", "model", "--model", "merged")
    assert (refit["k"], refit["rows"], refit["whiten"], refit["equalize_group_means"]) == (2, 600, True, True)
    assert refit["reference_model_id"] == first["model_id"] != refit["model_id"]
    assert load_projection("merged").features == load_projection("model").features
    np.testing.assert_allclose(np.cov(load_projection("merged").project(pd.concat(later)).T), np.eye(2), atol=1e-9)

    for option in (["--min-category-rows", 10], ["--no-impute"]):
        assert "scanned with" in assert_job_fails("sweep", "--moments", "moments/0", "-k", 1, *option)
    scan = ["fit", "--input", "t", "--reference-model", "model", "--save-moments", "no"]
    assert "--min-category-rows 5" in assert_job_fails(*scan, "--min-category-rows", 10)
    assert "with --impute" in assert_job_fails(*scan, "--no-impute")

    shutil.copytree("model", "replaced")
    overrides = ["--categorical-features", "city", "--no-whiten", "--min-explained-variance", 0.5]
    overrides += ["--save-moments", "of_refit"]
    summary = assert_job_succeeds(
        "fit", "--input", "later", "--reference-model", "replaced", "--model", "replaced", "--overwrite", *overrides
    )
    a, _, city = load_projection("replaced").features
    assert (summary["whiten"], summary["standardize"], city.min_category_rows) == (False, True, 5)
    assert "Quito" in city.categories and a.fill_values == pytest.approx([pd.concat(later).a.mean()])
    assert_job_succeeds("fit", "--input", "t", *RAW_ARGUMENTS, "--group", "g", "--save-moments", "own")
    assert_job_succeeds("fit", "--input", "later", *RAW_ARGUMENTS, "--group", "g", "--save-moments", "other")
    assert "--reference-model" in assert_job_fails("sweep", "--moments", "own", "other", "-k", "1:2")


@pytest.mark.parametrize(
    "options",
    [
        "--equalize-group-means --center group",
        "--nested --rounding extra",
        "--min-explained-variance 0.5 -k 2",
        "--group-table people --center group --join-key id",
        "--weight-column w --no-weights",
    ],
)
def test_conflicting_options_are_refused_by_name(options):
    message = assert_job_fails(
        "fit", "--input", "t", "--features", "a", "--group", "g", "-k", 1, "--model", "m", *options.split()
    )
    assert all(flag in message for flag in [word for word in options.split() if word.startswith("-")][:2])


def test_help_starts_with_the_basic_options():
    first_screen = "\n".join(run_job("fit", "--help").stdout.splitlines()[:32])
    assert all(flag in first_screen for flag in ("--input", "--features", "--group", "-k", "--model", "--output"))
    assert "--nested" not in first_screen and "--impute" not in first_screen


def test_category_that_may_be_missing_or_not_is_refused_until_null_value_is_given(work):
    (work / "t.csv").write_text("a,pool\n" + "1,None\n2,\n3,Heated\n" * 10)
    arguments = ["--features", "a", "--categorical-features", "pool", "--no-groups"]
    message = assert_job_fails("fit", "--input", "t.csv", *arguments, "-k", 1, "--model", "model")
    assert "'pool' contains '', 'None'" in message
    run_fit("t.csv", *arguments, "--option", "nullValue=")
    assert load_projection("model").feature_names[1:] == ["pool=Heated", "pool=None", "pool=(null)", "pool=(other)"]
