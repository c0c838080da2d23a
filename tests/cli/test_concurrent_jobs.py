"""Jobs and saves that run concurrently, or fail before they commit."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from fairpca_spark import FairPCAModel, load_projection
from fairpca_spark.cli import main
from fairpca_spark.core.errors import FairPCAError
from fairpca_spark.spark.conf import override_sql_conf
from fairpca_spark.storage import directory_swap
from fairpca_spark.storage.paths.local import LocalPath
from fairpca_spark.tables.files import sink
from fairpca_spark.workflows import aggregation, jobs
from tests.in_place_tables import read_table, run_before_call, write_days
from tests.job_helpers import (
    FAIR_TABLE,
    assert_job_fails,
    assert_job_succeeds,
    read_directory_bytes,
    run_job,
    write_parquet,
)

pytestmark = pytest.mark.usefixtures("work")

FIT = ["fit", "--features", "a", "b", "--no-groups", "-k", "1"]
TIMEOUT_SECONDS = 120


def read_summary():
    return json.loads(Path("summary.json").read_text())


def test_concurrent_jobs_have_isolated_sql_conf(spark, monkeypatch):
    """The job that started first ends while the second is about to read a truncated file."""
    write_parquet("first.parquet", FAIR_TABLE)
    spark.range(200).selectExpr("id a", "id b").repartition(2).write.orc(str(Path("second").absolute()))
    spark.sql(f"CREATE TABLE truncated USING orc LOCATION '{Path('second').absolute()}'")
    for checksum in Path("second").glob(".*.crc"):
        checksum.unlink()
    truncated_file = min(Path("second").glob("*.orc"))
    truncated_file.write_bytes(truncated_file.read_bytes()[:100])
    first_started, second_started, first_ended = (threading.Event() for _ in range(3))
    aggregate_input = aggregation.aggregate_input

    def synchronize_and_scan(context, *arguments):
        started, awaited = (
            (first_started, second_started) if context.request.model == "m1" else (second_started, first_ended)
        )
        started.set()
        assert awaited.wait(TIMEOUT_SECONDS)
        return aggregate_input(context, *arguments)

    def get_state():
        level = spark.sparkContext._jvm.org.apache.logging.log4j.LogManager.getRootLogger().getLevel().name()
        return sorted(spark.sql("SET").collect()), level

    monkeypatch.setattr(aggregation, "aggregate_input", synchronize_and_scan)
    spark.sparkContext.setLogLevel("FATAL")
    with override_sql_conf(spark, {"spark.sql.files.ignoreCorruptFiles": "true"}), ThreadPoolExecutor() as threads:
        expected = get_state()
        first = threads.submit(main, [*FIT, "--input", "first.parquet", "--model", "m1"])
        first.add_done_callback(lambda _: first_ended.set())
        assert first_started.wait(TIMEOUT_SECONDS)
        second = threads.submit(main, [*FIT, "--input", "table:truncated", "--model", "m2"])
        assert (first.result(), second.result()) == (0, 2)
        assert get_state() == expected
    spark.sparkContext.setLogLevel("OFF")
    spark.sql("DROP TABLE truncated")


def test_stored_model_matches_written_scores():
    write_days("table")
    job = [*FIT, "--input", "table", "--model", "model", "--output", "scored", "--overwrite"]
    assert_job_succeeds(*job)
    original = read_directory_bytes(".")

    def raise_disk_full():
        raise OSError(28, "No space left on device")

    with run_before_call(directory_swap, "swap_directories", raise_disk_full):
        assert run_job(*job, "--standardize", "--save-moments", "moments").exit_status == 1
    assert read_directory_bytes(".") == original
    assert not Path("moments").exists()
    with run_before_call(
        directory_swap, "swap_directories", lambda: assert_job_fails(*job, "--center", "none", status=4)
    ):
        model_id = assert_job_succeeds(*job, "--standardize")["model_id"]
    assert load_projection("model").model_id == model_id
    with run_before_call(sink, "delete_with_versions", raise_disk_full):  # after the scores were published
        assert run_job(*job, "--center", "none").exit_status == 1
    projection, scored = load_projection("model"), read_table("scored").to_pandas()
    assert projection.model_id != model_id
    assert [scores[0] for scores in scored["fair_pca"]] == pytest.approx(projection.project(scored)[:, 0])


@pytest.mark.parametrize("step", ["create_directory", "rename"])
def test_one_of_two_concurrent_saves_to_new_path_is_rejected(models, work, step):
    """The second save runs before the first acquires the lock, or while the first holds it."""
    first, second = (FairPCAModel.load(str(model.path)) for model in models)
    saved_ids = []

    def save_model(model):
        with suppress(FairPCAError):
            model.save(str(work / "model"))
            saved_ids.append(model.projection.model_id)

    with run_before_call(LocalPath, step, lambda: save_model(second)):
        save_model(first)
    assert saved_ids == [load_projection("model").model_id]


def test_summary_records_each_failure(models):
    (first, second), table = models, write_days("table")
    job = ["transform", "--input", table, "--in-place", "--summary", "summary.json", "--model"]
    assert run_job(*job, first.path).exit_status == read_summary()["exit_status"] == 0
    with run_before_call(
        jobs, "open_in_place_writer", lambda: Path("running.json").write_text(json.dumps(read_summary()))
    ):
        assert_job_fails(*job, second.path)
    assert json.loads(Path("running.json").read_text())["exit_status"] is None
    summary = read_summary()
    assert (summary["exit_status"], summary["existing_model_id"]) == (2, first.id)
    assert "rows" not in summary
    assert_job_fails(*job, first.path, "--no-such-option")
    assert "--no-such-option" in read_summary()["failure"]
    Path("summary.json").unlink()
    assert_job_fails(*job, first.path, "--input", "missing")
    assert "does not exist" in read_summary()["failure"]


def test_failure_summary_replaces_no_other_file(spark, model, work):
    write_days("table")
    Path("notes.json").write_text("{}")
    original = read_directory_bytes(".")
    for path in ("notes.json", "table/summary.json"):
        assert_job_fails("transform", "--input", "table", "--model", model.path, "--in-place", "--summary", path)
    assert read_directory_bytes(".") == original
    spark.sql(f"CREATE TABLE summarized (x int) USING parquet LOCATION '{work}/summarized'")
    job = ["transform", "--input", "table", "--model", model.path, "--output", "table:summarized", "--overwrite"]
    assert_job_fails(*job, "--summary", "summarized/summary.json")
    spark.sql("DROP TABLE summarized")
    assert read_directory_bytes(".") == original
