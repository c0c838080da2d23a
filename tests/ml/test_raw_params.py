import numpy as np
import pytest
from pyspark.ml.tuning import ParamGridBuilder

from fairpca_spark import FairPCA, FairPCAModel
from fairpca_spark.ml.params import list_param_names
from fairpca_spark.workflows.request import JOB_OPTIONS
from tests.raw_tables import CATEGORICAL, NUMBERS, compute_expected, generate_table, write_files

TABLE = generate_table()


def test_raw_frame_with_a_group_table_is_fitted_saved_audited_and_refitted(spark, tmp_path):
    scores, errors = compute_expected(TABLE, weights="w")
    frame = spark.read.parquet(str(write_files(TABLE.drop(columns="g"), tmp_path / "t")))
    people = {"groupTable": str(write_files(TABLE[["id", "g"]], tmp_path / "people")), "joinKeyCols": ["id"]}
    estimator = FairPCA(
        k=2,
        inputCols=NUMBERS,
        categoricalCols=CATEGORICAL,
        impute=True,
        standardize=True,
        weightCol="w",
        groupCol="g",
        **people,
    )
    estimator.fit(frame).save(str(tmp_path / "model"))
    model = FairPCAModel.load(str(tmp_path / "model")).setReconstructionErrorCol("error").setKeepCols(["id"])
    rows = model.transform(frame).sort("id").collect()
    assert rows[0].__fields__ == ["id", "fair_pca", "error"]
    np.testing.assert_allclose([row.fair_pca.toArray() for row in rows], scores, atol=1e-6)
    np.testing.assert_allclose([row.error for row in rows], errors, atol=1e-5)
    summary = model.audit(frame, groupCols=["g", "region"])
    assert (len(summary.groups), summary.error) == (6, pytest.approx(np.average(errors, weights=TABLE.w)))

    assert len(model.audit(frame, groupCols=["region"]).groups) == 3
    estimator.setGroupTable("hdfs://namenode:8020/user/name@example.com/people")
    with pytest.raises(ValueError, match="groupTable must not contain credentials"):
        ParamGridBuilder().addGrid(estimator.groupTable, ["s3a://key:secret@bucket/people"]).build()
    with pytest.raises(ValueError, match="referenceModel must not contain credentials"):
        estimator.setReferenceModel("s3a://key:secret@bucket/model")

    model.setCategoricalCols(["town", "level"]).setOutputType("array").setOutputDtype("float32")
    renamed = model.transform(frame.withColumnRenamed("city", "town")).sort("id")
    assert renamed.dtypes[1:] == [("fair_pca", "array<float>"), ("error", "float")]
    np.testing.assert_allclose([row.fair_pca for row in renamed.collect()], scores, atol=1e-5)

    refitter = FairPCA(referenceModel=str(tmp_path / "model"), **people)
    same, chosen = refitter.fit(frame, [{}, {refitter.minExplainedVariance: 0.8, refitter.nested: True}])
    np.testing.assert_allclose(same.projection.project(TABLE), scores, atol=1e-6)
    assert (same.getK(), same.getWeightCol(), same.getCategoricalCols()) == (2, "w", CATEGORICAL)
    assert chosen.getK() == chosen.projection.width > 2 and chosen.summary.nested


def test_model_with_only_categorical_columns(spark, tmp_path):
    frame = spark.read.parquet(str(write_files(TABLE, tmp_path / "t")))
    model = FairPCA(k=2, categoricalCols=["c*", "level"], groupCol="g", whiten=True, outputType="array").fit(frame)
    scores = np.array([row.fair_pca for row in model.transform(frame).collect()])
    np.testing.assert_allclose(np.cov(scores.T), np.eye(2), atol=1e-9)


def test_every_option_of_a_model_is_a_param():
    job_only = "input format option where model output output-format overwrite reader save-moments moments"
    job_only += " summary report verbose no-weights"
    names = [option.name for key, option in JOB_OPTIONS["fit"].items() if key not in job_only.split()]
    assert [name for name in names if not FairPCA().hasParam(list_param_names(name)[-1])] == []


def test_large_integer_labels_beside_nulls_stay_exact(spark):
    label = "if(id % 4 = 0, NULL, 1152921504606847000 + id % 3)"
    frame = spark.range(120, numPartitions=1).selectExpr("sin(id) as a", f"{label} as code", f"{label} + id % 2 as g")
    estimator = FairPCA(
        k=2, inputCols=["a"], categoricalCols=["code"], groupCol="g", keepNullGroup=True, center="group"
    )
    model = estimator.setOutputType("array").fit(frame)
    rows = model.transform(frame).collect()
    expected = model.projection.project([[row.a, row.code] for row in rows], [row.g for row in rows])
    np.testing.assert_allclose([row.fair_pca for row in rows], expected, atol=1e-12)
