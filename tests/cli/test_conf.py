import json
import sys

import pyarrow.parquet as pq
import pytest

from tests.job_helpers import assert_job_succeeds
from tests.submit_helpers import PROJECT, run_command, submit_job

CONF = PROJECT / "conf"


def test_example_conf_files_run_demo(work):
    run_command(sys.executable, PROJECT / "examples/demo_table.py", "build/demo/people")
    log4j_option = f"-Dlog4j2.configurationFile={CONF / 'log4j2.properties'}"
    spark_options = [
        "--master",
        "local[2]",
        "--properties-file",
        CONF / "spark.properties",
        "--driver-java-options",
        log4j_option,
    ]
    result = submit_job("fit", "--config", CONF / "fit.toml", spark_options=spark_options)
    assert "INFO" not in result.stderr
    coast, inland = json.loads((work / "build/demo/fit.json").read_text())["groups"]
    assert coast["loss"] == pytest.approx(inland["loss"])
    assert coast["loss"] < coast["pca_loss"]
    assert_job_succeeds("transform", "--config", CONF / "transform.toml")
    assert pq.read_table("build/demo/scored")["fair_pca"].null_count == 0
