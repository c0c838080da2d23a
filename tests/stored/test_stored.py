"""Every later release must read the files of each format version. All are a fit of table F, centred by group."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from fairpca_spark import FairPCAModel, load_projection
from fairpca_spark.formats.delta_iceberg.table_property import TableProperty
from tests.job_helpers import FAIR_LOSS, FAIR_TABLE, assert_job_succeeds, read_directory_bytes, run_fit, run_job

SCORES = np.array([[4], [-4], [1], [-1]]) / np.sqrt(5)


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("version-*")), ids=lambda directory: directory.name
)
def stored_version(request, work):
    shutil.copytree(request.param, work, dirs_exist_ok=True)
    return request.param.name


def test_stored_model_is_loaded(work):
    projection = load_projection("model")
    np.testing.assert_allclose(projection.project(np.c_[FAIR_TABLE["a"], FAIR_TABLE["b"]], FAIR_TABLE["g"]), SCORES)
    model = FairPCAModel.load(str(work / "model"))
    assert (model.summary.model_id, model.summary.value) == (projection.model_id, pytest.approx(FAIR_LOSS))


def test_stored_moments_are_fitted_and_audited():
    assert assert_job_succeeds("fit", "--moments", "moments", "-k", 1, "--model", "new")["value"] == pytest.approx(
        FAIR_LOSS
    )
    assert assert_job_succeeds("audit", "--moments", "moments", "--model", "model")["rows"] == 4


def test_file_with_appended_column_is_recognized_and_restored():
    before = read_directory_bytes("table")
    np.testing.assert_allclose(pq.read_table("table")["score"].to_pylist(), SCORES)
    assert_job_succeeds("transform", "--input", "table", "--model", "model", "--in-place", "--output-column", "score")
    assert read_directory_bytes("table") == before
    assert_job_succeeds("restore", "--input", "table")
    assert pq.read_table("table").to_pydict() == FAIR_TABLE


def test_score_columns_of_csv_output_are_excluded_from_features():
    assert run_fit("scored.csv", "--features", "*", "--group", "g", model="new")["features"] == 2


def test_delta_or_iceberg_table_property_is_parsed(stored_version):
    record = TableProperty.from_json(Path("table-property.json").read_text())
    assert record.columns == {"score": "3f9a1c0b7e42", "token_scores": None}
    assert record.replacing == {"score": "0b7e423f9a1c"}
    assert record.get_features("score") == ([] if stored_version == "version-1" else [("a",), ("s", "b")])


def test_stored_model_is_shown_and_saved_again(stored_version):
    result = run_job("show", "--model", "model", "--report", "report.html")
    assert result.exit_status == 0, result.stderr
    assert "4 rows in 2 groups by g" in result.stdout
    assert "Each group, before and after" in Path("report.html").read_text()
    (projection := load_projection("model")).save("copy")
    assert load_projection("copy").summary == projection.summary
    if stored_version == "version-1":
        assert (projection.summary.release, projection.summary.pca_worst_group) == (None, "b")
