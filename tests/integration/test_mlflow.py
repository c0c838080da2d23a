import mlflow.spark
import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline

from fairpca_spark import FairPCA
from tests.job_helpers import FAIR_TABLE

pytestmark = pytest.mark.integration


def test_pipeline_is_saved_and_served_by_the_spark_flavour(spark, work):

    rows, expected = pd.DataFrame(FAIR_TABLE), np.array([[4], [-4], [1], [-1]]) / np.sqrt(5)
    frame = spark.createDataFrame(rows)
    estimator = FairPCA(k=1, inputCols=["a", "b"], groupCol="g", outputCol="prediction", outputType="array")
    path, options = str(work / "saved"), {"dfs_tmpdir": str(work / "staging")}
    mlflow.spark.save_model(Pipeline(stages=[estimator]).fit(frame), path, pip_requirements=["pyspark"], **options)

    scored = mlflow.spark.load_model(path, **options).transform(frame).collect()
    np.testing.assert_allclose([row.prediction for row in scored], expected, atol=1e-7)
    np.testing.assert_allclose(mlflow.pyfunc.load_model(path).predict(rows), expected, atol=1e-7)
