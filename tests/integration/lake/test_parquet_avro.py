"""Appended files, written and read by the real parquet-avro."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pyspark
import pytest

from tests.formats.parquet.rewrite.test_other_readers import set_footer_entry
from tests.in_place_tables import build_frame, run_restore
from tests.integration.servers import CACHE_DIRECTORY
from tests.job_helpers import assert_job_succeeds

pytestmark = pytest.mark.integration

AVRO_KEY = b"parquet.avro.schema"


def run_parquet_avro(*arguments):
    class_path = f"{CACHE_DIRECTORY}/jars/avro/*:{Path(pyspark.__file__).parent}/jars/*"
    program = Path(__file__).parents[1] / "AvroFiles.java"
    command = ["java", "-XX:TieredStopAtLevel=1", "-cp", class_path, program, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]


def test_parquet_avro_reads_appended_files(spark, model, tmp_path):
    file = tmp_path / "table/part.parquet"
    file.parent.mkdir()
    run_parquet_avro("write", file)
    original, original_schema = file.read_bytes(), pq.read_metadata(file).metadata[AVRO_KEY]
    assert "Avro" in model.assert_transform_fails(file.parent, "--output-column", "my scores")

    model.transform(file.parent, "--invalid", "skip")
    model.transform(file.parent, "--invalid", "skip", "--output-column", "v2", "--output-type", "columns")
    both = shutil.copy(file, tmp_path / "both.parquet")
    set_footer_entry(file, AVRO_KEY, original_schema)  # as release 0.1.0 left it
    assert [model.transform(file.parent, "--invalid", "skip")["files"] for _ in range(2)] == [1, 0]
    repaired = shutil.copy(file, tmp_path / "repaired.parquet")
    assert_job_succeeds("restore", "--input", file.parent, "--output-column", "fair_pca")
    build_frame(spark, 0, 10).write.parquet(str(tmp_path / "spark"))
    model.transform(tmp_path / "spark", "--output-type", "columns")

    records = run_parquet_avro("read", both, repaired, file, *(tmp_path / "spark").glob("*.parquet"))
    scores = [*map(pytest.approx, model.compute_scores(range(9))[:, 0]), None]
    expected = [{"id": row, "a": row % 7 if row < 9 else None, "b": row, "v2_0": scores[row]} for row in range(10)]
    with_array = [record | {"fair_pca": None if record["a"] is None else [record["v2_0"]]} for record in expected]
    assert records[:30] == with_array * 2 + expected
    np.testing.assert_allclose([record["fair_pca_0"] for record in records[30:]], model.compute_scores(range(10))[:, 0])
    run_restore(file.parent)
    assert file.read_bytes() == original
