"""Scored Parquet files that another tool has rewritten or moved."""

import json
import shutil

import fastparquet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairpca_spark import load_projection
from fairpca_spark.formats.parquet.encoding.append_metadata import APPEND_METADATA_KEY
from tests.formats.parquet.append_helpers import encode_parquet, split_footer
from tests.in_place_tables import Model, build_rows, get_file_identities, read_table, run_restore, write_days
from tests.job_helpers import assert_job_succeeds, read_directory_bytes, run_fit, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore:The 'fastparquet' engine is deprecated")


def rewrite_with_pandas(file, transform=lambda frame: frame):
    transform(pd.read_parquet(file, partitioning=None)).to_parquet(file, index=False)
    assert APPEND_METADATA_KEY not in pq.read_metadata(file).metadata


def replace_rows(table, first_id):
    """Return `table` with the ids and features of other rows, and its old scores and metadata."""
    for name, values in build_rows(first_id, len(table)).items():
        table = table.set_column(table.schema.get_field_index(name), name, pa.array(values))
    return table


def test_compacted_and_rewritten_files_are_verified_and_rescored(spark, model, table, tmp_path):
    model.transform(table)
    spark.read.parquet(str(table / "day=1")).coalesce(1).write.parquet(str(tmp_path / "compacted"))
    shutil.rmtree(table / "day=1")
    (tmp_path / "compacted").rename(table / "day=1")
    rewrite_with_pandas(table / "day=2/part.parquet", lambda frame: frame[["fair_pca", "id", "a", "b"]])

    def update_and_append(frame):
        frame.loc[:8, ["id", "a", "b"]] = pd.DataFrame(build_rows(40, 9))
        return pd.concat([frame, pd.DataFrame(build_rows(49, 3))])

    rewrite_with_pandas(table / "day=3/part.parquet", update_and_append)
    write_parquet(table / "day=4/part.parquet", build_rows(52, 2) | {"fair_pca": [None, None]})
    rewritten, expected_ids = read_directory_bytes(table), [*range(10, 30), *range(39, 54)]

    summary = model.transform(table)
    assert (summary["files"], summary["rows"], summary["skipped_rows"]) == (4, 35, 0)
    model.assert_scored(read_table(table), expected_ids)
    model.assert_scored(spark.read.parquet(str(table)), expected_ids)
    scored = read_directory_bytes(table)
    for file in table.rglob("*.parquet"):  # A rerun that read a row would fail on these zeros.
        body, _ = split_footer(content := file.read_bytes())
        file.write_bytes(bytes(len(body)) + content[len(body) :])
    assert model.transform(table)["finished_files"] == 4
    for name, content in scored.items():
        (table / name).write_bytes(content)
    run_restore(table)
    assert read_directory_bytes(table) == {
        name: content for name, content in rewritten.items() if ".parquet.crc" not in name
    }


def test_a_column_of_other_values_is_refused_by_file_and_the_remedy_works(model, table):
    model.transform(table)
    write_parquet(table / "day=4/part.parquet", build_rows(40, 2) | {"fair_pca": [[0.5], None]})
    original = read_directory_bytes(table)
    message = model.assert_transform_fails(table, "--where", "day = 1")
    assert "day=4/part.parquet" in message and f"--replace-model {model.id}" in message
    assert read_directory_bytes(table) == original
    assert model.transform(table, "--replace-model", model.id)["files"] == 1
    model.assert_scored(read_table(table), range(10, 42))

    write_parquet(table / "day=5/part.parquet", build_rows(42, 1) | {"fair_pca": ["a note"]})
    assert "day=5/part.parquet" in model.assert_transform_fails(table, "--replace-model", model.id)


@pytest.mark.parametrize("rewritten_days", [[2], [1, 2, 3]])
def test_replace_model_replaces_unmarked_columns_of_another_output_type(models, table, rewritten_days):
    first, second = models
    first.transform(table, "--output-type", "columns")
    for day in rewritten_days:
        rewrite_with_pandas(table / f"day={day}/part.parquet")
    second.transform(table, "--replace-model", first.id)
    assert read_table(table).column_names == ["id", "a", "b", "fair_pca"]
    second.assert_scored(read_table(table), range(10, 40))


def test_custom_column_without_a_model_id_is_replaced_only_after_confirmation(models, table):
    first, second = models
    options = ("--output-column", "score", "--output-type", "columns")
    first.transform(table, *options)
    for file in table.rglob("*.parquet"):
        rewrite_with_pandas(file)
    assert f"--replace-model {second.id}" in second.assert_transform_fails(table, *options, "--replace-model", first.id)
    second.transform(table, *options, "--replace-model", second.id)
    np.testing.assert_allclose(read_table(table)["score_0"], second.compute_scores(range(10, 40))[:, 0])


def test_replace_model_keeps_a_column_of_another_output_type_in_an_unscored_file(model, tmp_path):
    table, options = tmp_path / "table", ("--output-column", "risk", "--output-type", "columns")
    scored = write_parquet(table / "scored.parquet", build_rows(0, 2) | {"risk": [0.1, 0.2]})
    model.transform(table, *options)
    rewrite_with_pandas(table / "scored.parquet")
    unscored = write_parquet(table / "unscored.parquet", build_rows(2, 2) | {"risk": [0.3, 0.4]})
    model.transform(table, *options, "--replace-model", model.id)
    assert [pq.read_table(file)["risk"].to_pylist() for file in (scored, unscored)] == [[0.1, 0.2], [0.3, 0.4]]


def test_replace_model_never_replaces_a_feature_or_a_column_of_a_similar_name(model, tmp_path):
    table = tmp_path / "table"
    write_parquet(table / "part.parquet", build_rows(0, 2) | {"score": [[0.5], [0.5]], "score_1": [7.0, 8.0]})
    assert "reads column 'a'" in model.assert_transform_fails(
        table, "--output-column", "a", "--replace-model", model.id
    )
    model.transform(table, "--output-column", "score", "--replace-model", model.id)
    model.assert_scored(read_table(table), range(2), "score")
    assert read_table(table)["score_1"].to_pylist() == [7.0, 8.0]


def test_a_rewrite_with_its_footer_at_the_same_offset_is_rescored(model, tmp_path):
    file = write_parquet(tmp_path / "table/part.parquet", build_rows(0, 50) | {"note": [""] * 50})
    model.transform(file.parent)
    scored = replace_rows(pq.read_table(file), 100)
    footer_start = json.loads(scored.schema.metadata[APPEND_METADATA_KEY])["footer_start"]

    def encode_with_note(length):
        notes = pa.array(["x" * length] + [""] * 49)
        return encode_parquet(scored.set_column(3, "note", notes), write_statistics=False, compression={"a": "zstd"})

    candidates = map(encode_with_note, range(footer_start))
    file.write_bytes(next(data for data in candidates if len(split_footer(data)[0]) == footer_start))
    assert model.transform(file.parent)["files"] == 1
    model.assert_scored(read_table(file.parent), range(100, 150))


@pytest.mark.parametrize("destination", ["in place", "output"])
def test_appending_another_result_does_not_make_stale_scores_finished(models, tmp_path, destination):
    first, second = models
    table = write_days(tmp_path / "table", [1])
    first.transform(table)
    file = table / "day=1/part.parquet"
    pq.write_table(replace_rows(pq.ParquetFile(file).read(), 50), file)
    arguments = ("transform", "--input", table, "--model", second.path, "--output-column", "other")
    if destination == "output":
        assert_job_succeeds(*arguments, "--output", table := tmp_path / "copy")
    else:
        assert_job_succeeds(*arguments, "--in-place")
    assert first.transform(table)["files"] == 1
    first.assert_scored(read_table(table), range(50, 60))
    second.assert_scored(read_table(table), range(50, 60), "other")
    assert second.transform(table, "--output-column", "other")["files"] == 0


def test_a_result_is_rescored_after_the_result_that_it_reads_was_replaced(models, work):
    first, second = models
    table = write_days(work / "table", [1])
    first.transform(table)
    run_fit(table, "--features", "fair_pca", "a", "--no-groups")
    arguments = ("transform", "--input", table, "--model", "model", "--in-place", "--output-column", "stacked")
    assert_job_succeeds(*arguments)
    second.transform(table, "--replace-model", first.id)
    assert [assert_job_succeeds(*arguments)["files"] for _ in range(2)] == [1, 0]
    projection, result = load_projection("model"), read_table(table)
    features = np.column_stack([result[feature.name].to_pylist() for feature in projection.features])
    np.testing.assert_allclose(result["stacked"].to_pylist(), projection.project(features))


def test_files_that_fastparquet_updated_in_place(model, tmp_path):
    extended, annotated = tmp_path / "table/extended.parquet", tmp_path / "table/annotated.parquet"
    write_parquet(annotated, build_rows(0, 10))
    original = annotated.read_bytes()
    fastparquet.write(str(extended), pd.DataFrame(build_rows(10, 10)))
    model.transform(tmp_path / "table", "--output-type", "columns")
    fastparquet.write(str(extended), pd.DataFrame(build_rows(20, 5) | {"fair_pca_0": [0.0] * 5}), append=True)
    fastparquet.update_file_custom_metadata(str(annotated), {"owner": "risk"})
    model.transform(tmp_path / "table", "--output-type", "columns")
    np.testing.assert_allclose(read_table(tmp_path / "table")["fair_pca_0"], model.compute_scores(range(25))[:, 0])
    assert model.transform(tmp_path / "table", "--output-type", "columns")["files"] == 0
    run_restore(tmp_path / "table")
    assert annotated.read_bytes() == original


def test_a_renamed_partition_is_rescored_only_if_the_model_reads_it(model, tmp_path):
    table = tmp_path / "table"
    for value in (1, 2):
        write_parquet(table / f"b={value}/day=1/part.parquet", {"id": [value], "a": [float(value)]})
    model.transform(table)
    (table / "b=1/day=1").rename(table / "b=1/day=2")
    (table / "b=2").rename(table / "b=9")
    unchanged = get_file_identities(table / "b=1")
    assert model.transform(table)["files"] == 1
    np.testing.assert_allclose(
        read_table(table)["fair_pca"].to_pylist(), model.compute_scores([1, 9])
    )  # Id 9 has a=2 and b=9.
    assert get_file_identities(table / "b=1") == unchanged


def test_a_file_moved_to_another_group_is_rescored(spark, tmp_path):
    data = {"a": [1.0, 3.0, 11.0, 13.0], "b": [0.0] * 4, "g": list("xxyy")}
    grouped = Model(tmp_path, "--group", "g", "--center", "group", data=data)
    table = tmp_path / "table"
    write_parquet(table / "g=x/part.parquet", {"a": [5.0], "b": [0.0]})
    grouped.transform(table)
    (table / "g=x").rename(table / "g=y")
    grouped.transform(table)
    assert read_table(table)["fair_pca"].to_pylist() == [[-7.0]]


@pytest.mark.parametrize(
    ("output_type", "unmarked", "other"),
    [
        ("columns", {"fair_pca_0": [9.0]}, {"fair_pca_2024": [5.0]}),
        ("array", {"fair_pca": [[9.0]]}, {"fair_pca_2": [[5.0]]}),
    ],
)
def test_replace_model_keeps_an_unmarked_column_with_a_numbered_name(model, tmp_path, output_type, unmarked, other):
    table = write_parquet(tmp_path / "table/part.parquet", build_rows(0, 1) | unmarked | other).parent
    model.transform(table, "--replace-model", model.id, "--output-type", output_type)
    assert read_table(table).select(list(other)).to_pydict() == other
    assert np.ravel(read_table(table)[min(unmarked)].to_pylist()) == pytest.approx(model.compute_scores([0])[0])
