"""Small inputs with known answers, each covering one class of defect."""

import os
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors

from fairpca_spark import load_projection
from fairpca_spark.spark.conf import override_sql_conf
from tests.job_helpers import (
    FAIR_LOSS,
    FAIR_TABLE,
    PCA_SCORES,
    PCA_TABLE,
    assert_fit_fails,
    assert_fit_optimal,
    assert_job_fails,
    assert_job_succeeds,
    run_fit,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("work")
parametrize_readers = pytest.mark.parametrize("reader", ["arrow", "spark"])
PCA_ROWS = list(zip(*PCA_TABLE.values(), strict=True))


def read_scores(directory):
    return np.array(pq.read_table(directory)["fair_pca"].to_pylist())


def fit_plain_pca(source, *arguments, features=("a", "b")):
    return run_fit(source, "--features", *features, "--no-groups", *arguments)


@parametrize_readers
def test_transform_uses_the_fitted_mean_and_finds_columns_by_name(reader):
    assert (
        fit_plain_pca(write_parquet("x.parquet", PCA_TABLE), "--reader", reader, "--output", "all")["reader"] == reader
    )
    np.testing.assert_allclose(read_scores("all")[:, 0], PCA_SCORES, atol=1e-8)
    one = write_parquet("one.parquet", {"b": [4], "other": ["z"], "a": [5]})
    summary = assert_job_succeeds(
        "transform", "--input", one, "--model", "model", "--output", "one", "--reader", reader
    )
    assert summary["reader"] == reader
    np.testing.assert_allclose(read_scores("one"), [PCA_SCORES[-1:]], atol=1e-8)


@parametrize_readers
def test_large_mean_loses_no_precision(reader):
    fit_plain_pca(
        write_parquet("x.parquet", {name: np.add(PCA_TABLE[name], 1e9) for name in PCA_TABLE}),
        "--reader",
        reader,
        "--output",
        "out",
    )
    np.testing.assert_allclose(read_scores("out")[:, 0], PCA_SCORES, atol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "sdp", "mw"])
@pytest.mark.parametrize("factor", [1e6, 1e-6])
def test_scaling_data_only_scales_loss(solver, factor):
    table = write_parquet("f.parquet", FAIR_TABLE | {name: np.multiply(FAIR_TABLE[name], factor) for name in "ab"})
    summary = run_fit(table, "--features", "a", "b", "--group", "g", "--solver", solver)
    assert summary["value"] / factor**2 == pytest.approx(FAIR_LOSS, rel=1e-6)
    assert [group["pca_loss"] / factor**2 for group in summary["groups"]] == pytest.approx([0, 1])


@parametrize_readers
def test_every_feature_type_gives_same_scores(spark, reader):
    def create_sparse_vector(row):
        return Vectors.sparse(2, [0, 1], row)

    tables = {
        "columns": PCA_TABLE,
        "float32": {name: pa.array(PCA_TABLE[name], pa.float32()) for name in PCA_TABLE},
        "decimal": {name: [Decimal(f"{value:.2f}") for value in PCA_TABLE[name]] for name in PCA_TABLE},
        "array": {"v": list(map(list, PCA_ROWS))},
        "fixed": {"v": pa.array(PCA_ROWS, pa.list_(pa.int16(), 2))},
        "column_and_array": {"a": PCA_TABLE["a"], "v": [[value] for value in PCA_TABLE["b"]]},
        "struct": {"s": [{"a": a, "note": "n", "b": b} for a, b in PCA_ROWS]},
    }
    for name, columns in tables.items():
        write_parquet(f"{name}/part.parquet", columns)
    for name, constructors in {
        "dense": [Vectors.dense] * 4,
        "sparse": [create_sparse_vector] * 4,
        "mixed": [create_sparse_vector, Vectors.dense] * 2,
    }.items():
        tables[name] = [(constructor(row),) for constructor, row in zip(constructors, PCA_ROWS, strict=True)]
        spark.createDataFrame(tables[name], ["v"]).coalesce(1).write.parquet(os.path.abspath(name))
    for name in tables:
        fit_plain_pca(name, "--reader", reader, "--output", "out", features="*")
        np.testing.assert_allclose(read_scores("out")[:, 0], PCA_SCORES, atol=1e-8, err_msg=name)


@pytest.mark.parametrize(("partitions", "reader"), [(2, "spark"), (7, "spark"), (16, "spark"), (7, "arrow")])
def test_basis_is_independent_of_row_order_partitions_batches_and_labels(spark, partitions, reader):
    for table, group in ((FAIR_TABLE, ["--group", "g"]), (PCA_TABLE, ["--no-groups"])):
        arguments = ["--features", "a", "b", *group, "--reader", reader]
        run_fit(write_parquet("plain.parquet", table), *arguments)
        expected = load_projection("model").basis
        rows = pa.table(table | ({"g": ["z", "z", "y", "y"]} if "g" in table else {}))
        partition_indexes = random.Random(partitions).choices(range(partitions), k=4)
        for part in range(partitions):
            write_parquet(f"parts/{part}.parquet", rows.filter([index == part for index in partition_indexes]))
        small_batch_conf = {
            "spark.sql.execution.arrow.maxRecordsPerBatch": "1",
            "spark.sql.files.minPartitionNum": str(partitions),
        }
        with override_sql_conf(spark, small_batch_conf):
            run_fit("parts", *arguments)
        np.testing.assert_allclose(load_projection("model").basis, expected, atol=1e-9)


def test_constant_and_duplicate_columns_with_k_above_the_rank():
    table = write_parquet("x.parquet", PCA_TABLE | {"constant": [3.0] * 4, "again": PCA_TABLE["a"]})
    run_fit(table, "--features", "*", "--no-groups", "--standardize", "--output", "out", k=4)
    basis = load_projection("model").basis
    np.testing.assert_allclose(basis.T @ basis, np.eye(4), atol=1e-12)
    assert np.isfinite(read_scores("out")).all()


@parametrize_readers
def test_constant_column_with_inexact_float_is_not_scaled(reader):
    table = write_parquet("t.parquet", {"a": np.arange(7.0), "b": [0.1] * 7}, row_group_size=3)
    fit_plain_pca(table, "--standardize", "--reader", reader)
    np.testing.assert_allclose(load_projection("model").scale, [np.arange(7.0).std(ddof=1), 1])


@parametrize_readers
def test_special_characters_in_column_names_are_preserved(reader):
    columns = {
        "a.b": FAIR_TABLE["a"],
        "c d": FAIR_TABLE["b"],
        "x.y": [1, 2, 3, 4],
        "g`'; DROP": FAIR_TABLE["g"],
        "z[0]": [0] * 4,
    }
    arguments = ["--features", "a.b", "c d", "z[0]", "--group", "g`'; DROP", "--center", "group", "--reader", reader]
    summary = run_fit(write_parquet("t.parquet", columns), *arguments, "--output", "out", "--output-column", "r.`s")
    assert summary["value"] == pytest.approx(FAIR_LOSS)
    assert pq.read_table("out").column_names == [*columns, "r.`s"]


@pytest.mark.parametrize("output", ["out", "out.csv", "out.json", "out.orc"])
def test_feature_glob_excludes_group_and_result_columns(output):
    table = write_parquet("f.parquet", FAIR_TABLE | {"g": [1, 1, 2, 2]})
    assert_fit_optimal(table, "--output", output, "--output-column", "score")
    for group in (["--group", "g"], ["--group-sql", "CASE WHEN g = 1 THEN 'a' ELSE 'b' END"]):
        assert run_fit(output, "--features", "*", *group)["features"] == 2
    result_name = "score_0" if output.endswith("csv") else "score"
    assert run_fit(output, "--features", "*", result_name, "g", "--group", "g")["features"] == 4


INVALID_ROWS = [
    ({"a": None}, "'a' contains null"),
    ({"b": float("nan")}, "'b' contains NaN"),
    ({"a": float("-inf")}, "'a' contains -inf"),
    ({"v": [0.0]}, "'v' contains an array of length 1, where 2"),
    ({"v": [0.0, None]}, "'v[1]' contains null"),
    ({"v": None}, "'v' contains null"),
    ({"g": None}, "'g' contains null"),
]


def write_fair_table_with_rows(changes):
    rows = [row | {"v": [0.0, 0.0]} for row in pa.table(FAIR_TABLE).to_pylist()]
    return write_parquet("f.parquet", pa.Table.from_pylist(rows + [rows[0] | change for change in changes]))


@parametrize_readers
def test_invalid_value_error_names_column(reader):
    for change, message in INVALID_ROWS:
        assert message in assert_fit_fails(write_fair_table_with_rows([change]), "--features", "v", "--reader", reader)


@parametrize_readers
@pytest.mark.parametrize("output_type", ["array", "columns"])
def test_invalid_rows_are_skipped_by_fit_and_kept_by_transform(reader, output_type):
    table = write_fair_table_with_rows([change for change, _ in INVALID_ROWS])
    options = ["--invalid", "skip", "--center", "group", "--reader", reader, "--output-type", output_type]
    summary = assert_fit_optimal(table, "--features", "v", *options, "--output", "out")
    assert (summary["rows"], summary["skipped_rows"]) == (4, len(INVALID_ROWS))
    assert pq.read_table("out").column(4).is_null().to_pylist() == [False] * 4 + [True] * len(INVALID_ROWS)


@parametrize_readers
def test_unknown_group_is_invalid_if_model_centers_by_group(reader):
    assert_fit_optimal(write_parquet("f.parquet", FAIR_TABLE), "--center", "group")
    job = ["transform", "--input", write_parquet("new.parquet", FAIR_TABLE | {"g": list("aabc")}), "--model", "model"]
    assert "'c'" in assert_job_fails(*job, "--output", "out", "--reader", reader)
    assert sorted(os.listdir()) == ["f.parquet", "model", "new.parquet"]
    assert_job_succeeds(*job, "--output", "out", "--reader", reader, "--invalid", "skip")
    assert pq.read_table("out")["fair_pca"].null_count == 1


def test_vector_above_feature_limit_is_rejected_with_memory_estimate(spark, work):
    spark.createDataFrame([(Vectors.sparse(70_000, [1], [1.0]),)], ["v"]).write.parquet(str(work / "wide"))
    message = assert_job_fails("fit", "--input", "wide", "--features", "v", "--no-groups", "-k", 1, "--model", "model")
    assert "70,000 features" in message
    assert "36.5 GiB" in message


@parametrize_readers
def test_validation_errors_name_their_cause(reader):
    ids = {"a": np.arange(5000.0), "b": np.ones(5000), "g": np.arange(5000)}
    for columns, arguments, message in [
        (ids, [], "Is it an id"),
        (FAIR_TABLE | {"g": [1, 2, 3, 4]}, [], "Is it an id"),
        (FAIR_TABLE | {"g": [1] * 4}, [], "only one group"),
        (pa.table(FAIR_TABLE).slice(0, 0), [], "empty"),
        (FAIR_TABLE, ["--features", "aa"], "no column 'aa' (a feature). Did you mean 'a'?"),
        (FAIR_TABLE, ["--exclude", "idd"], "no column 'idd'"),
        (FAIR_TABLE, ["--features", "g"], "'g' has type string"),
        (FAIR_TABLE, ["-k", 3], "3"),
        (FAIR_TABLE, ["--where", "nothing > 1"], "nothing"),
        (FAIR_TABLE, ["--where", "a >"], "--where"),
    ]:
        reader_option = [] if "--where" in arguments else ["--reader", reader]
        assert message in assert_fit_fails(write_parquet("t.parquet", columns), *arguments, *reader_option)


def test_mistyped_group_label_is_rejected(data_dir):
    credit = pq.read_table(data_dir / "prepared/credit.parquet").to_pandas().astype({"sex": str})
    credit.loc[len(credit)] = credit.iloc[0].to_dict() | {"sex": "femle"}
    job = ["fit", "--input", write_parquet("t.parquet", credit), "--features", "x*", "--group", "sex", "-k", 2]
    message = assert_job_fails(*job, "--model", "model")
    assert "'femle'" in message
    assert "--min-group-rows" in message
    assert len(assert_job_succeeds(*job, "--model", "model", "--min-group-rows", 1)["groups"]) == 3
