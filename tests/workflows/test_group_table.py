from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fairpca_spark import load_projection
from tests.job_helpers import assert_job_fails, assert_job_succeeds, read_directory_bytes, run_fit
from tests.raw_tables import RAW_ARGUMENTS, compute_expected, generate_table, read_result, write_files

TABLE = generate_table()
JOIN = ["--group-table", "people", "--join-key", "id"]


@pytest.fixture
def tables(work):
    write_files(TABLE.drop(columns="g"), work / "t")
    write_files(TABLE[["id", "g"]].assign(salary=1.0).sample(frac=1, random_state=0), work / "people")


def get_row_counts(summary):
    return {group["group"]: group["rows"] for group in summary["groups"]}


def test_group_comes_from_the_table_and_is_not_written(tables):
    scores, errors = compute_expected(TABLE)
    columns = [
        "--features",
        "*",
        "--categorical-features",
        "city",
        "level",
        "--exclude",
        "w",
        "--impute",
        "--standardize",
    ]
    summary = run_fit("t", *columns, "--group", "g", *JOIN, "--output", "out", k=2)
    assert summary["source"]["group_table"] == "people"
    np.testing.assert_allclose(read_result("out"), scores, atol=1e-6)
    assert list(pd.read_parquet("out")) == [*TABLE.drop(columns="g"), "fair_pca"]
    assert "Give --group-table" in assert_job_fails("audit", "--input", "t", "--model", "model")
    audit = assert_job_succeeds("audit", "--input", "t", "--model", "model", *JOIN)
    assert [group["error"] for group in audit["groups"]] == pytest.approx(
        pd.Series(errors).groupby(TABLE.g).mean().tolist()
    )


def test_csv_table_with_some_people_combines_with_columns_of_the_input(tables):
    known = TABLE[:200]
    Path("people.csv").write_text(
        "id, g\n" + "".join(f"{row.id:04}, {row.g}\n" for row in known.itertuples()) + "250, ?\n"
    )
    sweep = [
        "sweep",
        "--input",
        "t",
        "--features",
        "level",
        "w",
        "-k",
        1,
        "--group-table",
        "people.csv",
        "--join-key",
        "id",
    ]
    assert "--keep-null-group" in assert_job_fails(*sweep, "--group", "g")
    summary = assert_job_succeeds(*sweep, "--group", "g", "region", "--keep-null-group")
    assert get_row_counts(summary["results"][0]) == (known.g + "|" + known.region).value_counts().to_dict() | {
        "(null)": 100
    }


def test_duplicate_keys_and_destinations_in_the_table_are_refused(tables, work):
    fit = ["fit", "--input", "t", *RAW_ARGUMENTS, "-k", 1, "--model", "model", *JOIN, "--overwrite"]
    original = read_directory_bytes("people")
    assert "is an input of this job" in assert_job_fails(*fit, "--group", "g", "--output", "people")
    assert "none of the columns of the group" in assert_job_fails(*fit, "--group", "region")
    assert read_directory_bytes("people") == original
    write_files(TABLE[["id", "g"]][17:19].assign(salary=1.0), work / "people", file_count=1)
    assert "repeats 2 of its values of 'id'" in assert_job_fails(*fit, "--group-sql", "upper(g)")


def test_audit_by_another_attribute(work):
    write_files(TABLE, work / "t")
    run_fit("t", *RAW_ARGUMENTS, "--no-groups", k=2)
    errors = pd.Series(load_projection("model").compute_reconstruction_errors(TABLE))
    audit = ["audit", "--model", "model", "--max-loss", 100]
    summary = assert_job_succeeds(
        *audit, "--input", "t", "--group", "region", "--save-moments", "moments", "--report", "audit.html"
    )
    assert (summary["gate"], summary["fitted_value"]) == ("passed", None)
    assert [group["error"] for group in summary["groups"]] == pytest.approx(
        errors.groupby(TABLE.region).mean().tolist()
    )
    assert assert_job_succeeds(*audit, "--moments", "moments", "--group", "region")["value"] == pytest.approx(
        summary["value"]
    )
    assert "Is it an id?" in assert_job_fails(*audit, "--input", "t", "--group", "id")

    run_fit("t", *RAW_ARGUMENTS, "--group", "g", "--center", "group", k=2)
    assert "--center group" in assert_job_fails(*audit, "--input", "t", "--group-sql", "region = 'north'")
    assert assert_job_succeeds(*audit, "--input", "t", "--group", "G")["fitted_value"] is not None


def test_ids_that_floats_have_rounded_are_refused(work):
    write_files(TABLE.drop(columns="g").assign(id=TABLE.id + 2**53), work / "t")
    write_files(TABLE[["id", "g"]].assign(id=2.0 * TABLE.id + 2**53), work / "people")
    arguments = ["--features", "w", "level", "--group", "g", *JOIN, "--keep-null-group", "-k", 1, "--model", "model"]
    assert "The join key 'id' has floats of 2^53 or more" in assert_job_fails("fit", "--input", "t", *arguments)
