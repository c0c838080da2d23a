import json
import os
import re
import zipfile

import numpy as np
import pytest

from fairpca_spark.sklearn import FairPCA
from tests.integration.environments import UV, create_environment
from tests.job_helpers import FAIR_LOSS, FAIR_TABLE, write_parquet
from tests.raw_tables import CATEGORICAL, NUMBERS, compute_expected, generate_table
from tests.submit_helpers import PROJECT, run_command

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(UV, "build", "--wheel", "--out-dir", directory, PROJECT)
    return next(directory.glob("*.whl"))


def assert_installed_fit_succeeds(python, directory, **variables):
    write_parquet(directory / "f.parquet", FAIR_TABLE)
    arguments = ["fit", "--input", "f.parquet", "--features", "a", "b", "--group", "g", "-k", 1, "--model", "model"]
    clean_environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYSPARK", "SPARK_HOME", "PYTHON"))
    }
    output_arguments = ["--summary", "fit.json", "--report", "fit.html", "--output", "out"]
    run_command(
        python.with_name("fairpca"), *arguments, *output_arguments, cwd=directory, env=clean_environment | variables
    )
    assert json.loads((directory / "fit.json").read_text())["value"] == pytest.approx(FAIR_LOSS)


def test_install_from_wheel(wheel, tmp_path):
    assert "fairpca_spark/py.typed" in zipfile.ZipFile(wheel).namelist()
    assert_installed_fit_succeeds(create_environment(tmp_path / "env", wheel), tmp_path)


def test_install_from_git_url_with_external_spark_home(tmp_path):
    spark_home = next(PROJECT.glob(".cache/spark-3.5/lib/*/site-packages/pyspark"))
    python = create_environment(tmp_path / "env", f"git+{PROJECT.as_uri()}", "setuptools")
    assert_installed_fit_succeeds(python, tmp_path, SPARK_HOME=str(spark_home))


def test_installed_spark_keeps_its_version(wheel, tmp_path):
    python = create_environment(tmp_path / "env", "pyspark==3.5.10", "pip")
    run_command(python, "-m", "pip", "install", "--no-compile", wheel)
    assert run_command(python, "-c", "import pyspark; print(pyspark.__version__)").stdout.strip() == "3.5.10"


SERVING_SCRIPT = """
import json, sys
from importlib.metadata import distributions
import pyarrow as pa
from fairpca_spark import load_projection

assert {package.name.lower() for package in distributions()} == {"fairpca-spark", "numpy", "pip", "pyarrow"}
load_projection("model").save("copy")
projection, records = load_projection("copy"), json.load(sys.stdin)
table = pa.Table.from_pylist(records)
errors = projection.compute_reconstruction_errors(table)
print(json.dumps([projection.project(records[0]).tolist(), projection.project(table).tolist(), errors.tolist()]))
"""


def test_documented_install_scores_with_only_numpy_and_pyarrow(tmp_path):
    table = generate_table()
    estimator = FairPCA(categorical_features=CATEGORICAL, impute=True, standardize=True)
    estimator.fit(table[NUMBERS + CATEGORICAL], sensitive_features=table.g).projection_.save(tmp_path / "model")
    python = create_environment(tmp_path / "env", "pip")
    commands = re.search(r"## Serving\n.*?```sh\n(.*?)```", (PROJECT / "docs/python.md").read_text(), re.DOTALL)[1]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{python.parent}{os.pathsep}{environment['PATH']}"
    run_command("bash", "-ec", commands, cwd=PROJECT, env=environment)

    records = table.to_json(orient="records")
    output = run_command(python, "-c", SERVING_SCRIPT, input=records, cwd=tmp_path, env=environment).stdout
    scores, errors = compute_expected(table)
    for actual, expected in zip(json.loads(output), [scores[0], scores, errors], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    shown = run_command(python.with_name("fairpca"), "show", "--model", "model", cwd=tmp_path, env=environment)
    assert "300 rows in 2 groups" in shown.stdout
