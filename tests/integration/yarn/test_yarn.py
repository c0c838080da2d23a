"""The YARN commands of docs/clusters.md, run verbatim on Hadoop's mini cluster."""

import getpass
import io
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest

from fairpca_spark import load_projection
from tests.integration.environments import create_executor_environment
from tests.integration.servers import LOOPBACK, SHORT_LIVED_JVM_OPTIONS, run_yarn_cluster
from tests.submit_helpers import PROJECT, run_command

pytestmark = pytest.mark.integration

SPARK_HOME = Path(pyspark.__file__).parent
TABLE_PATH = "/data/people"
MODEL_PATH = "/models/people"
FEATURE_NAMES = ["x0", "x1", "x2", "x3"]
FEATURE_SCALES = {"north": [4, 3, 1, 0.5], "south": [0.5, 1, 2, 3]}
ROWS_PER_GROUP = 100
COMPONENT_COUNT = 2
TIMEOUT_SECONDS = 60


def read_documented_commands():
    """Return the `sh` blocks of the YARN section, by the heading above them."""
    section = (PROJECT / "docs/clusters.md").read_text().partition("\n## YARN\n")[2].partition("\n## ")[0]
    subsections = (text.partition("\n") for text in f"YARN\n{section}".split("\n### "))
    return {
        heading: "".join(re.findall(r"^```sh\n(.*?)^```$", body, re.DOTALL | re.MULTILINE))
        for heading, _, body in subsections
    }


def send_request(url, method="GET", body=None):
    with build_opener(ProxyHandler({})).open(Request(url, body, method=method), timeout=TIMEOUT_SECONDS) as response:
        return response.read()


def call_webhdfs(cluster, method, path, query):
    address = cluster.read_setting("dfs.namenode.http-address")
    return send_request(f"http://{address}/webhdfs/v1{path}?user.name={getpass.getuser()}&{query}", method)


def read_hdfs_file(cluster, path):
    return call_webhdfs(cluster, "GET", path, "op=OPEN")


def list_hdfs_directory(cluster, path):
    statuses = json.loads(call_webhdfs(cluster, "GET", path, "op=LISTSTATUS"))["FileStatuses"]["FileStatus"]
    return [status["pathSuffix"] for status in statuses]


def upload_parquet(cluster, path, table):
    content = io.BytesIO()
    pq.write_table(table, content)
    data_node_url = json.loads(call_webhdfs(cluster, "PUT", path, "op=CREATE&noredirect=true"))["Location"]
    send_request(data_node_url, "PUT", content.getvalue())


def wait_for_application(cluster, application_id):
    """spark-submit may exit before the ResourceManager has recorded the application's end."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while application_id not in (applications := cluster.read_finished_applications()):
        assert time.monotonic() < deadline, f"{application_id} has not finished after {TIMEOUT_SECONDS} s"
        time.sleep(0.2)
    return applications[application_id]


def read_container_logs(cluster, application_id):
    return [
        "".join(file.read_text(errors="replace") for file in sorted(directory.glob("std*")))
        for directory in cluster.list_container_logs(application_id)
    ]


def write_spark_defaults(directory, executor_python):
    jvm_options = " ".join(SHORT_LIVED_JVM_OPTIONS)
    settings = {
        "spark.yarn.jars": f"local:{SPARK_HOME}/jars/*",
        "spark.pyspark.python": executor_python,
        "spark.executor.instances": 1,
        "spark.ui.enabled": "false",
        "spark.driver.host": LOOPBACK,
        "spark.driver.bindAddress": LOOPBACK,
        "spark.yarn.appMasterEnv.SPARK_LOCAL_IP": LOOPBACK,
        "spark.executorEnv.SPARK_LOCAL_IP": LOOPBACK,
        **{f"spark.{process}.extraJavaOptions": jvm_options for process in ("driver", "executor", "yarn.am")},
    }
    directory.mkdir()
    (directory / "spark-defaults.conf").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))


def write_hdfs_launcher(directory):
    """pyspark has the class that `hdfs dfs` runs, but not Hadoop's launcher scripts."""
    classpath = f"$HADOOP_CONF_DIR:{SPARK_HOME}/jars/*"
    command = f'java {" ".join(SHORT_LIVED_JVM_OPTIONS)} -cp "{classpath}" org.apache.hadoop.fs.FsShell'
    directory.mkdir()
    (directory / "hdfs").write_text(f'#!/bin/sh\n[ "$1" = dfs ] && shift && exec {command} "$@"\n')
    (directory / "hdfs").chmod(0o755)


def run_documented_commands(heading, clone_directory, environment):
    script = read_documented_commands()[heading]
    run_command("bash", "-e", "-o", "pipefail", "-c", script, cwd=clone_directory, env=environment)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_yarn_cluster(tmp_path_factory.mktemp("yarn")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def environment(cluster, tmp_path_factory):
    """The variables of a gateway machine. The nodes' Python has neither this package nor pyspark."""
    directory = tmp_path_factory.mktemp("gateway")
    write_spark_defaults(directory / "conf", create_executor_environment(directory / "executor"))
    write_hdfs_launcher(directory / "bin")
    program_directories = [directory / "bin", SPARK_HOME / "bin", Path(sys.executable).parent]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYSPARK", "PYTHON"))}
    return inherited | {
        "PATH": os.pathsep.join([*map(str, program_directories), os.environ["PATH"]]),
        "SPARK_HOME": str(SPARK_HOME),
        "SPARK_SUBMIT_OPTS": " ".join(SHORT_LIVED_JVM_OPTIONS),
        "SPARK_CONF_DIR": str(directory / "conf"),
        "HADOOP_CONF_DIR": str(cluster.hadoop_conf_directory),
    }


@pytest.fixture(scope="module")
def clone_directory(environment, tmp_path_factory):
    """A copy of the sources, with the Python environment that the documentation creates."""
    directory = tmp_path_factory.mktemp("clone")
    for name in ("fairpca_spark", "jobs"):
        shutil.copytree(PROJECT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, directory)
    run_documented_commands("YARN", directory, environment)
    return directory


@pytest.fixture
def input_files(cluster):
    """A new table on HDFS with one file for each group, and no model or summary. Maps file names to their rows."""
    for path in ("/data", "/models", "/reports"):
        call_webhdfs(cluster, "DELETE", path, "op=DELETE&recursive=true")
    generator, files = np.random.default_rng(0), {}
    for region, scales in FEATURE_SCALES.items():
        features = 10 + generator.normal(size=(ROWS_PER_GROUP, len(scales))) * scales
        table = pa.table({"region": [region] * ROWS_PER_GROUP, **dict(zip(FEATURE_NAMES, features.T, strict=True))})
        upload_parquet(cluster, f"{TABLE_PATH}/{region}.parquet", table)
        files[f"{region}.parquet"] = table
    return files


def stack_features(table):
    return np.column_stack([table[name].to_numpy() for name in FEATURE_NAMES])


def compute_loss(centered_rows, basis):
    covariance = centered_rows.T @ centered_rows / len(centered_rows)
    return np.linalg.eigvalsh(covariance)[-COMPONENT_COUNT:].sum() - np.trace(basis.T @ covariance @ basis)


def assert_table_is_scored(cluster, input_files, fit_summary, transform_summary):
    for summary in (fit_summary, transform_summary):
        assert (summary["exit_status"], summary["reader"]) == (0, "arrow")
        assert summary["rows"] == ROWS_PER_GROUP * len(input_files)
    basis = load_projection(f"webhdfs://{cluster.read_setting('dfs.namenode.http-address')}{MODEL_PATH}").basis
    np.testing.assert_allclose(basis.T @ basis, np.eye(COMPONENT_COUNT), atol=1e-9)
    mean = stack_features(pa.concat_tables(input_files.values())).mean(axis=0)

    assert list_hdfs_directory(cluster, TABLE_PATH) == sorted(input_files)
    for name, original in input_files.items():
        scored = pq.read_table(io.BytesIO(read_hdfs_file(cluster, f"{TABLE_PATH}/{name}")))
        centered_rows = stack_features(original) - mean
        assert scored.drop_columns("fair_pca").equals(original)
        np.testing.assert_allclose(scored["fair_pca"].to_pylist(), centered_rows @ basis, atol=1e-9)
        # The optimum for two groups gives both the same loss.
        assert compute_loss(centered_rows, basis) == pytest.approx(fit_summary["value"], rel=1e-4)


def assert_jobs_ran_in_containers(cluster, previous_ids, is_driver_in_container):
    application_ids = cluster.list_application_ids()[len(previous_ids) :]
    for application_id, script in zip(application_ids, ("fit.py", "transform.py"), strict=True):
        application = wait_for_application(cluster, application_id)
        assert (application["name"], application["finalStatus"]) == (script, "SUCCEEDED")
        master_log, executor_log = read_container_logs(cluster, application_id)
        assert ("Wrote the summary to" in master_log) == is_driver_in_container
        assert "Finished task" in executor_log


def test_documented_environment_has_no_pyspark(clone_directory):
    packages = {path.name for path in clone_directory.glob("build/env/lib/*/site-packages/*")}
    assert "fairpca_spark" in packages
    assert "pyspark" not in packages


def test_client_mode(cluster, environment, clone_directory, input_files):
    previous_ids = cluster.list_application_ids()
    run_documented_commands("Client mode", clone_directory, environment)
    summaries = [json.loads((clone_directory / f"{job}.json").read_text()) for job in ("fit", "transform")]
    assert_table_is_scored(cluster, input_files, *summaries)
    assert_jobs_ran_in_containers(cluster, previous_ids, is_driver_in_container=False)


def test_cluster_mode(cluster, environment, clone_directory, input_files):
    previous_ids = cluster.list_application_ids()
    run_documented_commands("Cluster mode", clone_directory, environment)
    summaries = [json.loads(read_hdfs_file(cluster, f"/reports/{job}.json")) for job in ("fit", "transform")]
    assert_table_is_scored(cluster, input_files, *summaries)
    assert_jobs_ran_in_containers(cluster, previous_ids, is_driver_in_container=True)
