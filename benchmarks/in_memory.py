"""The scikit-learn estimator versus scikit-learn's plain PCA, and serving: python -m benchmarks.in_memory"""

import timeit
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from sklearn.decomposition import PCA

from benchmarks.tables import STANDARD_TABLES, BenchmarkTable, K
from fairpca_spark.sklearn import FairPCA

TABLES = [STANDARD_TABLES["mid"], BenchmarkTable("small", 10_000, 21), STANDARD_TABLES["embeddings"]]


def measure_seconds(function, repeats: int = 5, number: int = 1) -> float:
    return min(timeit.repeat(function, number=number, repeat=repeats)) / number


def benchmark_table(table: BenchmarkTable) -> None:
    frame = pd.read_parquet(table.ensure_path())
    groups = frame.pop("g")
    rows = np.stack(frame["v"]) if table.array_type else np.ascontiguousarray(frame)
    full_seconds = measure_seconds(partial(PCA(K, svd_solver="full").fit, rows), repeats=1)
    inputs = {"array": rows} if table.array_type else {"array": rows, "DataFrame": frame}
    for name, features in inputs.items():
        plain, fair = PCA(K, svd_solver="covariance_eigh"), FairPCA(K)
        plain_seconds = measure_seconds(partial(plain.fit, features))
        seconds = measure_seconds(partial(fair.fit, features, sensitive_features=groups))
        ratios = f"full {full_seconds / seconds:.1f}x, covariance_eigh {plain_seconds / seconds:.2f}x"
        plain_seconds, transform_seconds = (
            measure_seconds(partial(model.transform, features)) for model in (plain, fair)
        )
        transform = f"transform {transform_seconds:.3f} s, {plain_seconds / transform_seconds:.2f}x"
        print(f"{table.name:<12}{name:<12}fit {seconds:.3f} s: {ratios}; {transform}", flush=True)


def benchmark_serving() -> None:
    frame = pd.read_parquet(STANDARD_TABLES["mid"].ensure_path())
    groups = frame.pop("g")
    projection, rows = FairPCA(K).fit(frame, sensitive_features=groups).projection_, np.ascontiguousarray(frame)
    sparse = scipy.sparse.csr_array(np.where(np.random.default_rng(0).random(rows.shape) < 0.05, rows, 0))
    for name, row in {"array": rows[0], "dict": frame.iloc[0].to_dict()}.items():
        print(f"project one row, {name}: {measure_seconds(partial(projection.project, row), number=2000) * 1e6:.0f} us")
    for name, table in {"array": rows, "pandas": frame, "pyarrow": pa.table(frame), "sparse": sparse}.items():
        print(f"project {len(rows):,} rows, {name}: {measure_seconds(partial(projection.project, table)):.2f} s")


if __name__ == "__main__":
    for benchmark in TABLES:
        benchmark_table(benchmark)
    benchmark_serving()
