"""A model and moments with every field that format version 2 added. They are a fit of `generate_table()`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fairpca_spark import load_projection
from tests.job_helpers import assert_job_succeeds

ROWS = {"a": [7.0, None], "b": [1.0, -2.0], "city": ["Lima", "unseen"], "level": [2, None]}
SCORES = [[-0.2882662, -1.5815446], [-0.9581361, 0.3057483]]


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("version-*/encoded")), ids=lambda path: path.parent.name
)
def stored_directory(request, work):
    shutil.copytree(request.param, work, dirs_exist_ok=True)


def test_stored_model_encodes_and_whitens_raw_rows():
    projection = load_projection("model")
    assert (projection.model_id, projection.weight_path) == (projection.summary.model_id, ("w",))
    assert (projection.summary.release, projection.grouping.keep_null) == ("0.2.0", True)
    np.testing.assert_allclose(projection.project(ROWS), SCORES, atol=1e-6)


def test_stored_moments_give_the_stored_model_again():
    summary = assert_job_succeeds("fit", "--moments", "moments", "--reference-model", "model", "--model", "new")
    assert summary["groups"][0]["imputed_cells"] == load_projection("model").summary.groups[0]["imputed_cells"] > 0
    np.testing.assert_allclose(load_projection("new").project(ROWS), SCORES, atol=1e-6)
