"""Jobs that store moments reject an id column as the group, and a group below an explicit minimum."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.job_helpers import (
    FAIR_TABLE,
    assert_fit_optimal,
    assert_job_fails,
    assert_job_succeeds,
    run_fit,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("work")

FEATURES = dict(zip("ab", np.random.default_rng(0).normal(size=(2, 120)), strict=True))
EMAILS = [f"user{index // 2}@example.com" for index in range(120)]
LABELS_WITH_SMALL_GROUP = ["x"] * 117 + ["y"] * 3
COLUMN_OPTIONS = ["--features", "a", "b", "--group", "g"]


@pytest.mark.parametrize("job", [["fit"], ["sweep", "-k", 1], ["audit", "--model", "model"]], ids=lambda job: job[0])
def test_moments_of_id_or_group_below_explicit_minimum_are_not_stored(job):
    minimum = ["--min-group-rows", 30]
    if job[0] == "audit":
        run_fit(write_parquet("fitted.parquet", FEATURES | {"g": ["x", "y"] * 60}), *COLUMN_OPTIONS, *minimum)
        minimum = []
    else:
        job = [*job, *COLUMN_OPTIONS]
    job = [*job, "--save-moments", "moments", "--input"]
    message = assert_job_fails(*job, write_parquet("ids.parquet", FEATURES | {"g": EMAILS}))
    assert "Is it an id" in message
    assert "@" not in message
    assert "'y' (3)" in assert_job_fails(
        *job, write_parquet("small.parquet", FEATURES | {"g": LABELS_WITH_SMALL_GROUP}), *minimum
    )
    assert not Path("moments").exists()


@pytest.mark.parametrize("labels", [LABELS_WITH_SMALL_GROUP, ["x"] * 120], ids=["small group", "single group"])
def test_moments_of_one_day_need_not_be_enough_for_fit(labels):
    table = write_parquet("day.parquet", FEATURES | {"g": labels})
    assert assert_job_succeeds("fit", "--input", table, *COLUMN_OPTIONS, "--save-moments", "moments")["rows"] == 120
    assert Path("moments").exists()


@pytest.mark.parametrize(
    ("restricted_path", "mode", "expected_mask"),
    [("private/part.parquet", 0o600, 0o700), ("private", 0o750, 0o770), ("private", 0o755, 0o777)],
)
def test_moments_are_no_more_readable_than_their_source(work, restricted_path, mode, expected_mask):
    write_parquet("private/part.parquet", FAIR_TABLE)
    default_mode = os.stat("private/part.parquet").st_mode
    os.chmod(restricted_path, mode)
    assert_job_succeeds(
        "fit", "--input", "private", "--features", "a", "b", "--group", "g", "--save-moments", "moments"
    )
    assert os.stat("moments/moments/generation=1").st_mode & 0o777 == default_mode & expected_mask
    assert not os.stat("moments").st_mode & 0o777 & ~expected_mask


def test_moments_behind_a_symbolic_link_are_restricted(work):
    write_parquet("home/table/part.parquet", FAIR_TABLE)
    os.chmod("home", 0o700)
    os.mkdir("scratch")
    os.symlink(os.path.abspath("scratch"), "home/scratch")
    assert_job_succeeds("fit", "--input", "home/table", *COLUMN_OPTIONS, "--save-moments", "home/scratch/moments")
    assert not os.stat("scratch/moments/moments/generation=1").st_mode & 0o077


def test_replaced_model_keeps_its_mode(work):
    assert_fit_optimal(write_parquet("f.parquet", FAIR_TABLE))
    os.chmod("model/metadata/generation=1", 0o600)
    assert_fit_optimal("f.parquet")
    assert os.stat("model/metadata/generation=2").st_mode & 0o777 == 0o600
