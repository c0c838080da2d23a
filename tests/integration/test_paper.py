"""The two experiments of Samadi et al. 2018, through spark-submit, with the losses recomputed from the rows written."""

import numpy as np
import pandas as pd
import pytest

from tests.submit_helpers import submit_job

pytestmark = pytest.mark.integration


def iter_group_losses(rows, features, groups, k, standardize):
    rows = rows.astype(dict.fromkeys(features, float))
    scale = rows[features].std() if standardize else 255
    for _, group in rows.groupby(groups):
        centred = ((group[features] - group[features].mean()) / scale).to_numpy()
        optimal_variance = np.linalg.eigvalsh(centred.T @ centred)[-k:].sum()
        retained_variance = (np.stack(group["fair_pca"]) ** 2).sum() / (1 if standardize else 255**2)
        yield (optimal_variance - retained_variance) / len(group)


def submit_fit_and_transform(directory, source, reader, *arguments):
    common_arguments = ["--input", source, "--model", directory / "model", "--reader", reader]
    assert "fair PCA" in submit_job("fit", *common_arguments, "--center", "group", *arguments).stdout
    submit_job("transform", *common_arguments, "--output", directory / "out")
    return pd.read_parquet(directory / "out")


@pytest.mark.parametrize(("reader", "k", "optimum"), [("spark", 3, 0.2043104), ("arrow", 10, 0.2836284)])
def test_credit(data_dir, tmp_path, reader, k, optimum):
    source, group = data_dir / "as_published/UCI_Credit_Card.csv", ["--group-sql", "EDUCATION IN (1, 2)"]
    credit = pd.read_csv(source)
    features = credit.columns.drop(["ID", "EDUCATION", "default.payment.next.month"])
    if reader == "arrow":
        source, group = tmp_path / "credit.parquet", ["--group", "higher"]
        credit.assign(higher=credit.EDUCATION.isin([1, 2])).to_parquet(source)
    rows = submit_fit_and_transform(tmp_path, source, reader, "--features", *features, *group, "--standardize", "-k", k)
    losses = iter_group_losses(rows, features, rows.EDUCATION.astype(int).isin([1, 2]), k, standardize=True)
    assert list(losses) == pytest.approx([optimum] * 2, abs=1e-6)


@pytest.mark.parametrize(("reader", "k", "optimum"), [("spark", 3, 0.1211842), ("arrow", 20, 0.2084054)])
def test_faces(data_dir, tmp_path, reader, k, optimum):
    rows = submit_fit_and_transform(
        tmp_path, data_dir / "prepared/faces.parquet", reader, "--features", "p*", "--group", "sex", "-k", k
    )
    losses = iter_group_losses(rows, [f"p{index}" for index in range(1764)], rows.sex, k, standardize=False)
    assert list(losses) == pytest.approx([optimum] * 2, abs=1e-6)
