import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.daemon import PRELOADING_SETTINGS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(scope="session")
def data_dir():
    if "FAIRPCA_DATA" not in os.environ:
        pytest.skip("set FAIRPCA_DATA to the directory of public data sets (see CONTRIBUTING.md)")
    return Path(os.environ["FAIRPCA_DATA"])


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[2]")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.driver.memory", "2g")
        # Tests are too short to gain from the optimising compiler, which would take one of the cores.
        .config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m")
        .config("spark.sql.shuffle.partitions", "4")
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .config(map=PRELOADING_SETTINGS)
        .getOrCreate()
    )
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()


@pytest.fixture
def work(spark, tmp_path, monkeypatch):
    """A Spark session for the jobs to use, and an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def models(spark, tmp_path_factory):
    from tests.in_place_tables import fit_two_models

    return fit_two_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def model(models):
    return models[0]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FAIRPCA_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure here: {report.longrepr}"
    return report
