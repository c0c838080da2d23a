from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from pyspark.ml import Pipeline

from fairpca_spark import FairPCA
from tests.job_helpers import PCA_SCORES, PCA_TABLE, assert_job_fails, assert_job_succeeds, write_parquet


def test_pipeline_as_model_is_rejected_with_its_stage(spark, work):
    table = write_parquet(work / "t.parquet", PCA_TABLE)
    pipeline = Pipeline(stages=[FairPCA(k=1, inputCols=["a", "b"], noGroups=True)])
    pipeline.save(str(work / "unfitted"))
    pipeline.fit(spark.read.parquet(str(table))).save(str(work / "fitted"))
    job = ["transform", "--input", table, "--output", "out", "--model"]
    (stage,) = Path(work, "fitted/stages").iterdir()
    assert f"Give its FairPCA stage instead: '{stage}'" in assert_job_fails(*job, "fitted")
    assert "a fitted FairPCA stage" in assert_job_fails(*job, "unfitted")
    assert_job_succeeds(*job, stage)
    np.testing.assert_allclose(np.ravel(pq.read_table("out")["fair_pca"].to_pylist()), PCA_SCORES)
