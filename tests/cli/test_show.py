import json
import sys
from datetime import datetime, timedelta, timezone

import pytest

from fairpca_spark import __version__
from fairpca_spark.sklearn import FairPCA
from tests.job_helpers import assert_job_fails, run_job
from tests.raw_tables import CATEGORICAL, NUMBERS, generate_table
from tests.submit_helpers import run_command


@pytest.fixture
def projection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = generate_table()
    estimator = FairPCA(categorical_features=CATEGORICAL, impute=True)
    estimator.fit(table[NUMBERS + CATEGORICAL], sensitive_features=table.g).projection_.save("model")
    return estimator.projection_


def test_model_is_shown_without_pyspark(projection, tmp_path):
    code = "import sys; sys.modules['pyspark'] = None; from fairpca_spark.cli import main; sys.exit(main())"
    arguments = ["show", "--model", "model", "--summary", "summary.json", "--report", "report.html"]
    output = " ".join(run_command(sys.executable, "-c", code, *arguments).stdout.split())
    summary = json.loads((tmp_path / "summary.json").read_text())

    assert summary == {"format": "fairpca-summary", "exit_status": 0, **projection.summary}
    assert datetime.now(timezone.utc) - datetime.fromisoformat(summary["fitted_at"]) < timedelta(minutes=10)
    assert f"Fit of model {projection.model_id}: 300 rows in 2 groups by g" in output
    assert f"Fitted at {summary['fitted_at']} by fairpca-spark {__version__}" in output
    assert "features a, b categorical-features city, level min-category-rows 10 impute yes" in output
    assert projection.model_id in (tmp_path / "report.html").read_text()


def test_files_of_the_model_and_of_the_user_are_not_replaced(projection, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in assert_job_fails("show", "--model", "model", "--report", "notes.txt")
    assert "inside --model" in assert_job_fails("show", "--model", "model", "--summary", "model/summary.json")
    assert "does not exist" in assert_job_fails("show", "--model", "absent")
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert run_job("show", "--model", "model", "--report", "notes.txt", "--overwrite").exit_status == 0
