"""Pipelines that release 0.1.0 saved still load. They record the class paths of FairPCA and FairPCAModel."""

from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel

from tests.job_helpers import FAIR_TABLE

PIPELINES = Path(__file__).parent / "pipelines_0_1_0"
"""One stage, FairPCA(k=1, inputCols=["a", "b"], groupCol="g", center="group", outputCol="score"), on FAIR_TABLE."""
EXPECTED_SCORES = np.array([[4], [-4], [1], [-1]]) / np.sqrt(5)


@pytest.mark.parametrize("name", ["unfitted", "fitted"])
def test_pipeline_saved_by_release_loads_and_scores(spark, name):
    frame = spark.createDataFrame(list(zip(*FAIR_TABLE.values(), strict=True)), list(FAIR_TABLE))
    path = str(PIPELINES / name)
    model = PipelineModel.load(path) if name == "fitted" else Pipeline.load(path).fit(frame)
    assert (model.stages[0].getCenter(), model.stages[0].getKeepNullGroup()) == ("group", False)
    np.testing.assert_allclose([row.score for row in model.transform(frame).collect()], EXPECTED_SCORES)
