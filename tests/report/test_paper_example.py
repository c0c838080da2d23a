"""The files in examples/paper, with DuckDB reading the data in place of Spark."""

import json
import runpy
from fnmatch import fnmatchcase
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import tomli
from matplotlib.image import imread

from fairpca_spark.core.analysis.fit import sweep_dimensions
from fairpca_spark.core.options import FitOptions
from fairpca_spark.report.findings import select_results
from tests.moments_helpers import scan_groups, split_by_group
from tests.report.samples import run_sample_job

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/paper"


def run_sweep(name, path):
    config = tomli.loads((EXAMPLE_DIRECTORY / f"{name}.toml").read_text())
    table = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
    (labels,) = duckdb.from_df(table).select(config["group-sql"]).fetchnumpy().values()
    (pattern,) = config["features"]
    names = [column for column in table if fnmatchcase(column, pattern) and column not in config.get("exclude", ())]
    first, last = map(int, config["k"].split(":"))
    options = FitOptions(center=config["center"], standardize=config.get("standardize", False))
    return sweep_dimensions(
        scan_groups(split_by_group(table[names].to_numpy(), labels), names), range(first, last + 1), options
    )


# Two independent solvers agree on these optima.
@pytest.mark.parametrize(
    ("name", "path", "unit", "optima"),
    [
        ("credit", "as_published/UCI_Credit_Card.csv", 1, {1: 0.0313834, 3: 0.2043104, 10: 0.2836284}),
        ("faces", "prepared/faces.parquet", 255**2, {1: 0.0189256, 3: 0.1211842, 10: 0.2022772, 20: 0.2084054}),
    ],
)
def test_configs_give_known_optima(data_dir, name, path, unit, optima):
    summary = run_sweep(name, data_dir / path)
    values = {result["k"]: result["value"] / unit for result in select_results(summary, "fair")}
    assert {k: values[k] for k in optima} == pytest.approx(optima, abs=1e-6)


def run_script(monkeypatch, script, *arguments):
    monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
    runpy.run_path(str(EXAMPLE_DIRECTORY / script), run_name="__main__")


def test_plot_is_drawn_from_summary_file(tmp_path, monkeypatch):
    (tmp_path / "sweep.json").write_text(json.dumps(run_sample_job("sweep")[0]))
    run_script(monkeypatch, "plot.py", tmp_path / "sweep.json", tmp_path / "sweep.png")
    assert imread(tmp_path / "sweep.png").shape[:2] == (840, 1440)


def test_faces_are_packed_one_per_row(tmp_path, monkeypatch):
    (tmp_path / "sex.txt").write_text("1\n0\n")
    (tmp_path / "img0.txt").write_text("1.5\t2\t\n3\t4\t\n")
    (tmp_path / "img1.txt").write_text("5\t6\t\n7\t8\t\n")
    run_script(monkeypatch, "pack_faces.py", tmp_path, tmp_path / "faces.parquet")
    table = pd.read_parquet(tmp_path / "faces.parquet")
    assert list(table) == ["p0", "p1", "p2", "p3", "sex"]
    np.testing.assert_array_equal(table, [[1.5, 2, 3, 4, 1], [5, 6, 7, 8, 0]])
