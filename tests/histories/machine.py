"""Random histories of a table, each step checked against a reference model of its rows in pandas.

FAIRPCA_HISTORIES sets the number of histories for each format.
"""

import json
import os
import re
import sys
from itertools import count

import numpy as np
import pandas as pd
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from fairpca_spark import load_projection
from tests.job_helpers import run_job

OLD_COLUMNS = ["id", "a", "b", "note", "day"]
DAYS = (1, 2, 3)
STEP_COUNT = 5

days = st.sampled_from(DAYS)
moduli = st.sampled_from([3, 17, 1])


def generate_rows(first_id, row_count, day, has_invalid_row=False):
    """Features repeat, so that equal rows occur in several files."""
    ids = np.arange(first_id, first_id + row_count)
    rows = pd.DataFrame({"id": ids, "a": ids % 7 * 1.0, "b": ids % 11 / 3, "note": [f"n{i}" for i in ids], "day": day})
    rows.loc[: 0 if has_invalid_row else -1, "a"] = np.inf
    return rows


class TableHistory(RuleBasedStateMachine):
    def __init__(self, create_table, models, directory):
        super().__init__()
        self.create_table, self.models, self.summary_path = create_table, models, directory / "summary.json"
        self.projections = [load_projection(model.path) for model in models]
        self.table = self.read_version = None
        self.model_index = self.step_count = 0
        self.has_used_both_models = False
        self.checkpoints = []
        self.ids = count(0, 1000)

    @initialize(
        variant=st.integers(0, 2),
        sizes=st.permutations([1, 2, 5, 20, 60, 150, 400, 900]),
        has_invalid_row=st.booleans(),
        is_scored=st.sampled_from([True, True, False]),
    )
    def create_initial_table(self, variant, sizes, has_invalid_row, is_scored):
        files = [
            generate_rows(next(self.ids), size, DAYS[index % 3], has_invalid_row and index == 1)
            for index, size in enumerate(sizes)
        ]
        self.table, self.expected = self.create_table(files, variant), pd.concat(files, ignore_index=True)
        if is_scored:
            self.assert_step_valid()
            self.assert_scoring(skip_invalid=True)

    @invariant()
    def assert_step_valid(self):
        self.step_count += 1
        self.assert_old_values_preserved()
        self.checkpoints.append((self.table.create_checkpoint(), self.expected.copy()))

    def assert_old_values_preserved(self):
        if (version := self.table.get_version()) != self.read_version:
            self.actual, self.read_version = self.table.read_rows().sort_values("id", ignore_index=True), version
        self.expected = self.expected.sort_values("id", ignore_index=True)
        assert self.actual[OLD_COLUMNS].to_numpy().tolist() == self.expected[OLD_COLUMNS].to_numpy().tolist()

    @rule(day=days, row_count=st.sampled_from([40, 1, 300]), has_invalid_row=st.booleans(), has_scores=st.booleans())
    def append_rows(self, day, row_count, has_invalid_row, has_scores):
        rows = generate_rows(next(self.ids), row_count, day, has_invalid_row)
        self.table.append_rows(rows, wrong_score=99.0 if has_scores else None)
        self.expected = pd.concat([self.expected, rows], ignore_index=True)

    @rule(day=days, modulus=moduli, value=st.sampled_from([2.5, 1e-9, np.inf]))
    def update_features(self, day, modulus, value):
        self.table.update_feature(day, modulus, value)
        self.expected.loc[self.select_rows(day, modulus), "a"] = value

    @rule(day=st.sampled_from(DAYS[1:]), modulus=moduli)
    def delete_rows(self, day, modulus):
        self.table.delete_rows(day, modulus)
        self.expected = self.expected[~self.select_rows(day, modulus)]

    @rule(day=days, variant=st.integers(0, 2))
    def compact_files(self, day, variant):
        self.table.compact_files(day, variant)

    @rule(distance=st.integers(2, 4))
    def roll_back(self, distance):
        checkpoint, expected = self.checkpoints[-min(distance, len(self.checkpoints))]
        self.table.roll_back_to(checkpoint)
        self.expected = expected.copy()

    @rule(skip_invalid=st.booleans())
    def score_table(self, skip_invalid):
        self.assert_scoring(skip_invalid)

    @rule(day=days, skip_invalid=st.booleans())
    def score_partition(self, day, skip_invalid):
        self.assert_scoring(skip_invalid, day)

    @rule()
    def replace_model(self):
        self.switch_model()
        self.assert_scoring(skip_invalid=True)

    @rule()
    def restore_table(self):
        result = run_job("restore", "--input", self.table.input)
        assert result.exit_status == 0, result.stderr
        self.table.assert_restored()

    @rule(job=st.sampled_from(["replace", "score", "restore"]), commit_index=st.integers(1, 3))
    def interrupt_job(self, job, commit_index):
        arguments = ["restore", "--input", self.table.input]
        if job != "restore":
            previous_id = self.models[self.model_index].id
            if job == "replace":
                self.switch_model()
            arguments = self.build_arguments(True, *(["--replace-model", previous_id] if job == "replace" else []))
        version = self.table.get_version()
        with self.table.interrupt_at_commit(commit_index):
            result = run_job(*arguments)
        assert result.exit_status in (0, 130) or (result.exit_status, self.table.get_version()) == (2, version), (
            result.stderr
        )

    def teardown(self):
        """After any history, one more transform must leave every score correct."""
        if self.table and sys.exc_info()[0] is None:
            self.assert_scoring(skip_invalid=not np.isfinite(self.expected["a"]).all())
        if self.table:
            self.table.drop_table()

    def switch_model(self):
        self.model_index, self.has_used_both_models = 1 - self.model_index, True

    def select_rows(self, day, modulus):
        return (self.expected["day"] == day) & (self.expected["id"] % modulus == 0)

    def build_arguments(self, skip_invalid, *options):
        arguments = ["transform", "--input", self.table.input, "--model", self.models[self.model_index].path]
        return [*arguments, "--in-place", "--invalid", "skip" if skip_invalid else "error", *options]

    def compute_scores(self):
        features = self.expected[["a", "b"]].to_numpy()
        is_valid = np.isfinite(features).all(axis=1)
        scores = np.full(len(features), np.nan)
        scores[is_valid] = self.projections[self.model_index].project(features[is_valid])[:, 0]
        return scores

    def assert_scoring(self, skip_invalid, day=None):
        """Run a job, and follow the remedy of each refusal that the history explains."""
        scores, options = self.compute_scores(), [] if day is None else ["--where", f"day = {day}"]
        for _ in range(4):
            in_scope = (self.expected["day"] == day).to_numpy() if "--where" in options else np.ones(len(scores), bool)
            scores_before, version = self.actual["score"].to_numpy(), self.table.get_version()
            result = run_job(*self.build_arguments(skip_invalid, *options, "--summary", self.summary_path))
            if result.exit_status == 0:
                break
            assert (result.exit_status, self.table.get_version()) == (2, version), result.stderr
            if "not a finite number" in result.stderr:
                assert not skip_invalid and np.isnan(scores[in_scope]).any()
                skip_invalid = True
            else:
                remedy = re.search(r"--replace-model (\w{12})", result.stderr)
                assert remedy and self.table.can_refuse(result.stderr, self.has_used_both_models), result.stderr
                options = ["--replace-model", remedy[1]]
        assert result.exit_status == 0, result.stderr
        self.assert_old_values_preserved()
        scores_after = self.actual["score"].to_numpy()
        np.testing.assert_allclose(scores_after[in_scope], scores[in_scope], rtol=0, atol=1e-12)
        np.testing.assert_array_equal(scores_after[~in_scope], scores_before[~in_scope])

        summary = json.loads(self.summary_path.read_text())
        was_wrong = in_scope & ~np.isclose(scores_before, scores, rtol=0, atol=1e-12, equal_nan=True)
        needed_count, invalid_count = (was_wrong & ~np.isnan(scores)).sum(), np.isnan(scores[in_scope]).sum()
        assert needed_count <= summary["rows"] <= in_scope.sum() - invalid_count
        assert summary["skipped_rows"] <= invalid_count
        if self.table.writes_single_rows and "--replace-model" not in options:
            assert (summary["rows"], summary["skipped_rows"]) == (needed_count, invalid_count)
            assert was_wrong.any() or np.isnan(scores_before).all() or self.table.get_version() == version


def run_histories(create_table, models, directory, default_count):
    history_count = int(os.environ.get("FAIRPCA_HISTORIES", default_count))
    completed = []

    class CountedHistory(TableHistory):
        def __init__(self):
            super().__init__(create_table, models, directory)

        def teardown(self):
            super().teardown()
            if self.table and sys.exc_info()[0] is None:  # Hypothesis abandons some histories.
                completed.append(self.step_count)

    # Shrinking would run hundreds of Spark jobs.
    profile = settings(max_examples=history_count, stateful_step_count=STEP_COUNT + 1, phases=[Phase.generate])
    run_state_machine_as_test(CountedHistory, settings=profile)
    print(f"{len(completed)} histories, {sum(completed)} steps")
    assert len(completed) >= history_count
