"""The benchmarks' tables: seeded, correlated features, and groups whose variance lies along different directions."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BENCHMARK_DIRECTORY = Path("build/benchmark")
K = 12

_ROW_GROUP_BYTES = 128 * 2**20  # Spark's default
_LATENT_FACTORS = 64


@dataclass(frozen=True)
class BenchmarkTable:
    name: str
    row_count: int
    feature_count: int
    array_type: str | None = None
    """None for scalar columns of double."""
    group_count: int = 2
    file_count: int = 4

    @property
    def features(self) -> list[str]:
        return ["v"] if self.array_type else [f"x{index}" for index in range(self.feature_count)]

    def scale_rows(self, factor: float) -> "BenchmarkTable":
        return (
            self
            if factor == 1
            else replace(self, name=f"{self.name}-x{factor:g}", row_count=int(self.row_count * factor))
        )

    def ensure_path(self) -> str:
        """Return the table's directory, and generate its files on first use."""
        directory = BENCHMARK_DIRECTORY / self.name
        if not (directory / "_SUCCESS").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            self._write_files(directory)
            (directory / "_SUCCESS").touch()
        return str(directory.resolve())

    def _write_files(self, directory: Path) -> None:
        rng, factor_count = np.random.default_rng(0), min(self.feature_count, _LATENT_FACTORS)
        shape = (factor_count, self.feature_count)
        loadings = rng.normal(size=(self.group_count, *shape)) * 0.5 + rng.normal(size=shape)
        loadings /= np.sqrt(np.arange(1, factor_count + 1))[:, None]
        group_weights = np.r_[3.0, np.ones(self.group_count - 1)]
        rows_per_row_group = _ROW_GROUP_BYTES // (self.feature_count * np.dtype(self.array_type or "float64").itemsize)

        def generate_row_group(row_count: int) -> pa.Table:
            groups = rng.choice(self.group_count, row_count, p=group_weights / group_weights.sum())
            rows = rng.normal(1, 0.5, size=(row_count, self.feature_count))
            for group in np.unique(groups):
                rows[groups == group] += rng.normal(size=((groups == group).sum(), factor_count)) @ loadings[group]
            if self.array_type:
                columns = [
                    pa.ListArray.from_arrays(
                        np.arange(row_count + 1) * self.feature_count, rows.astype(self.array_type).ravel()
                    )
                ]
            else:
                columns = list(np.ascontiguousarray(rows.T))
            return pa.table(
                [*columns, pa.array([f"group {g}" for g in range(self.group_count)]).take(groups)],
                [*self.features, "g"],
            )

        schema, rows_per_file = generate_row_group(1).schema, self.row_count // self.file_count
        for file_index in range(self.file_count):
            # As Spark writes them: Snappy, page checksums, and no dictionary for values that never repeat.
            with pq.ParquetWriter(
                directory / f"part-{file_index:05}.parquet", schema, use_dictionary=["g"], write_page_checksum=True
            ) as writer:
                for start in range(0, rows_per_file, rows_per_row_group):
                    writer.write_table(
                        generate_row_group(min(rows_per_row_group, rows_per_file - start)), rows_per_row_group
                    )


STANDARD_TABLES = {
    table.name: table
    for table in (
        BenchmarkTable("tall", 8_000_000, 21),
        BenchmarkTable("mid", 1_000_000, 128),
        BenchmarkTable("embeddings", 200_000, 768, "float32"),
        BenchmarkTable("wide", 13_000, 1764, "float64"),
    )
}
