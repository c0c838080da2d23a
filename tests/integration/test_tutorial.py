"""Run the commands of docs/tutorial.md in order, and compare the scored table with a fair PCA computed in NumPy."""

import numpy as np
import pandas as pd
import pytest

from tests.doc_commands import assert_output_contains, execute_command, parse_commands
from tests.job_helpers import read_directory_bytes
from tests.submit_helpers import PROJECT

pytestmark = pytest.mark.integration

PAGE = PROJECT / "docs/tutorial.md"
CSV_NAME = "UCI_Credit_Card.csv"
FEATURE_PATTERN = r"^(LIMIT_BAL|AGE|PAY_\d|BILL_AMT\d)$"
K = 4
V1_ROW_COUNT = 15_000
V2_ROW_COUNT = 30_000
# For each successful transform: the table's row count, and the row count of the fit behind each score column.
EXPECTED_TABLES = [
    (V1_ROW_COUNT, {"fair_pca": V1_ROW_COUNT}),
    (V2_ROW_COUNT, {"fair_pca": V1_ROW_COUNT}),
    (V2_ROW_COUNT, {"fair_pca": V1_ROW_COUNT, "fair_pca_v2": V2_ROW_COUNT}),
    (V2_ROW_COUNT, {"fair_pca": V2_ROW_COUNT, "fair_pca_v2": V2_ROW_COUNT}),
]


def standardize_features(clients, fitted_row_count):
    features = clients.filter(regex=FEATURE_PATTERN).to_numpy(float)
    fitted_features = features[:fitted_row_count]
    return (features - fitted_features.mean(axis=0)) / fitted_features.std(axis=0, ddof=1)


def compute_group_moments(features, clients):
    """Return the second-moment matrices of the groups `university` and `other`, in that order."""
    is_university = clients["EDUCATION"].isin([1, 2]).to_numpy()
    return [rows.T @ rows / len(rows) for rows in (features[is_university], features[~is_university])]


def compute_top_eigenvectors(moments):
    return np.linalg.eigh(moments)[1][:, -K:]


def compute_loss(moments, basis):
    return np.linalg.eigvalsh(moments)[-K:].sum() - np.trace(basis.T @ moments @ basis)


def compute_fair_basis(university_moments, other_moments):
    """Bisect on the weight of `other_moments` until the weighted PCA gives both groups the same loss."""
    lower_weight, upper_weight = 0.0, 1.0
    for _ in range(50):
        weight = (lower_weight + upper_weight) / 2
        basis = compute_top_eigenvectors((1 - weight) * university_moments + weight * other_moments)
        if compute_loss(other_moments, basis) > compute_loss(university_moments, basis):
            lower_weight = weight
        else:
            upper_weight = weight
    return basis


def assert_scores_match_numpy(scores, clients, fitted_row_count):
    """Assert that `scores` are the fair PCA scores of the first rows of `clients`, up to one orthogonal matrix."""
    features = standardize_features(clients, fitted_row_count)
    basis = compute_fair_basis(*compute_group_moments(features[:fitted_row_count], clients[:fitted_row_count]))
    expected_scores = features[: len(scores)] @ basis
    left_vectors, _, right_vectors = np.linalg.svd(expected_scores.T @ scores)
    np.testing.assert_allclose(scores, expected_scores @ left_vectors @ right_vectors, atol=1e-5)


def test_tutorial_commands_give_the_documented_output_and_scores(data_dir, work):
    (work / CSV_NAME).symlink_to(data_dir / "as_published" / CSV_NAME)
    clients = pd.read_csv(CSV_NAME)
    scored_tables = []
    for command in parse_commands(PAGE.read_text()):
        previous_files = read_directory_bytes("clients")
        result = execute_command(command.text)
        output = result.stdout + result.stderr
        assert result.exit_status == command.expected_exit_status, f"{command.text}\n{output}"
        for excerpt_line in command.excerpt_lines:
            assert_output_contains(output, excerpt_line)
        if result.exit_status != 0:
            assert read_directory_bytes("clients") == previous_files
        elif command.text.startswith("fairpca transform"):
            scored_tables.append(
                pd.concat(map(pd.read_parquet, sorted(work.glob("clients/*.parquet"))), ignore_index=True)
            )

    for table, (row_count, fitted_row_counts) in zip(scored_tables, EXPECTED_TABLES, strict=True):
        pd.testing.assert_frame_equal(table.drop(columns=list(fitted_row_counts)), clients[:row_count])
        for column, fitted_row_count in fitted_row_counts.items():
            assert_scores_match_numpy(np.stack(table[column]), clients, fitted_row_count)

    v1_scores, v2_scores = (np.stack(scored_tables[2][column]) for column in ("fair_pca", "fair_pca_v2"))
    score_change = np.linalg.norm(v2_scores - v1_scores) / np.linalg.norm(v1_scores)
    assert f"by {score_change:.1%} of their size" in PAGE.read_text()
    assert "<svg" in (work / "v1.html").read_text()


def test_documented_plain_pca_loss_on_new_rows_matches_numpy(data_dir):
    clients = pd.read_csv(data_dir / "as_published" / CSV_NAME)
    fitted_features, new_features = np.split(standardize_features(clients, V1_ROW_COUNT), [V1_ROW_COUNT])
    _, other_moments = compute_group_moments(new_features, clients[V1_ROW_COUNT:])
    loss = compute_loss(other_moments, compute_top_eigenvectors(fitted_features.T @ fitted_features))
    assert f"a loss of {loss:.4f} here" in PAGE.read_text()
