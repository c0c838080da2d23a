"""The optima of Tantipongpipat et al. (2019), and the faces experiment of Samadi et al. (2018)."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from fairpca_spark.core.solver import solve, solve_each
from tests.core.solver.solver_cases import one_thread  # noqa: F401


@cache
def load_group_matrices(data_dir, table, group_columns):
    frame = pd.read_parquet(data_dir / "prepared" / f"{table}.parquet")
    return [
        np.cov(rows.filter(regex=r"^[xp]\d+$").to_numpy(float), rowvar=False, bias=True)
        for _, rows in frame.groupby(group_columns.split())
    ]


@pytest.fixture
def published(data_dir):
    rows = list(pd.read_csv(data_dir / "published_optima.csv").itertuples())
    assert len(rows) == 165
    return rows


def test_auto_matches_every_published_optimum(data_dir, published):
    for row in published:
        solution = solve(load_group_matrices(data_dir, row.table, row.groups), row.k, row.objective, rounding="extra")
        assert solution.bound == pytest.approx(row.optimum, abs=1e-6), row
        assert solution.gap < 1e-7, row
        assert solution.width <= max(row.rank, row.k), row


@pytest.mark.parametrize(("solver", "gap"), [("sdp", 1e-5), ("mw", 1e-3)])
def test_sdp_and_mw_match_sample_of_published_optima(data_dir, published, solver, gap):
    for row in published[::23]:
        solution = solve(load_group_matrices(data_dir, row.table, row.groups), row.k, row.objective, solver, "extra")
        assert solution.converged, row
        assert solution.bound == pytest.approx(row.optimum, rel=gap, abs=1e-6), row
        assert solution.gap <= gap * row.optimum + 1e-6, row


def test_faces(data_dir):
    solutions = solve_each(load_group_matrices(data_dir, "faces", "sex"), [1, 3, 10, 20])
    for solution, loss in zip(solutions, [0.0189256, 0.1211842, 0.2022772, 0.2084054], strict=True):
        np.testing.assert_allclose(solution.losses / 255**2, loss, atol=1e-7)
        assert solution.gap < 1e-8 * solution.value


def test_unscaled_credit_is_solved_as_far_as_rounding_allows(data_dir):
    frame = pd.read_csv(data_dir / "as_published" / "UCI_Credit_Card.csv")
    features = frame.iloc[:, 1:-1].drop(columns="EDUCATION")
    matrices = [rows.cov(ddof=0).to_numpy() for _, rows in features.groupby(frame["EDUCATION"].isin([1, 2]))]
    for solution in solve_each(matrices, range(13, 22)):
        assert solution.gap < 2e-14 * solution.best_variances.max()
