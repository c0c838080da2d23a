import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from tests.job_helpers import FAIR_TABLE, assert_fit_fails, assert_fit_optimal, run_fit, run_job

pytestmark = pytest.mark.usefixtures("work")
RECORDS = pa.table(FAIR_TABLE).to_pylist()
LINES = "\n".join(map(json.dumps, RECORDS))


def write_file(content, name="t.json"):
    Path(name).write_text(content, newline="")
    return name


@pytest.mark.parametrize(
    "content",
    [LINES, "\ufeff" + LINES.replace("\n", "\r\n\r\n"), json.dumps(RECORDS), json.dumps(RECORDS, indent=2)],
    ids=["lines", "BOM and CRLF", "one line", "indented"],
)
def test_json_layouts_give_the_same_result(content):
    assert assert_fit_optimal(write_file(content, "export"))["rows"] == 4


def test_glob_matches_json_column_with_some_text():
    table = write_file(LINES.replace("-2.0", '"-2"') + '\n{"a": "n/a", "b": 0, "g": "a"}')
    summary = run_fit(table, "--features", "*", "--group", "g", "--invalid", "skip")
    assert (summary["features"], summary["skipped_rows"], summary["value"]) == (2, 1, pytest.approx(0.8))


LOSSY_FILES = {
    "truncated lines": LINES[:-9],
    "indented records": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "truncated array": json.dumps(RECORDS, indent=1)[:-30],
    "concatenated lines": LINES + LINES,
    "truncated record after a complete one": LINES + LINES[:9],
    "concatenated arrays": (json.dumps(RECORDS, indent=1) + "\n") * 2,
}


@pytest.mark.parametrize("case", LOSSY_FILES)
def test_json_that_would_lose_records_is_rejected_by_file_name(case):
    assert "t.json" in assert_fit_fails(write_file(LOSSY_FILES[case]), "--invalid", "skip")


def test_json_in_another_encoding():
    Path("t.json").write_text(json.dumps(RECORDS, indent=1), "utf-16")
    assert assert_fit_optimal("t.json", "--option", "encoding=utf-16")["rows"] == 4


def test_long_ids_are_never_rounded():
    ids = [1234567890123456789, 1234567890123456788, 3.0, 4]
    table = write_file(
        "\n".join(json.dumps(record | {"id": record_id}) for record, record_id in zip(RECORDS, ids, strict=True))
    )
    assert "Column 'id'" in assert_fit_fails(table)
    assert_fit_optimal(table, "--option", "primitivesAsString=true", "--output", "out")
    assert pq.read_table("out")["id"].to_pylist() == list(map(str, ids))


def test_log_files_with_records_are_read():
    Path("t").mkdir()
    write_file(LINES, "t/events.log"), write_file(LINES, "t/events.log.1"), write_file("notes", "t/README.md")
    result = run_job("fit", "--input", "t", "--features", "a", "--no-groups", "-k", 1, "--model", "model")
    assert "8 rows" in result.stdout
    assert "'README.md'" in result.stderr


def test_orc_is_read_and_corrupt_file_is_rejected():
    Path("t/p=007").mkdir(parents=True)
    orc.write_table(pa.table(FAIR_TABLE), "t/p=007/000000_0")
    assert_fit_optimal("t", "--output", "out", "--output-format", "json")
    assert len(list(Path("out/p=007").glob("*.json"))) == 1
    write_file("corrupt", "t/p=007/bad.orc")
    assert "bad.orc" in assert_fit_fails("t")


def test_view_is_read_with_its_filter_and_its_name_is_quoted(spark):
    rows = [tuple(record.values()) for record in RECORDS] + [(9.0, 9.0, "hidden")]
    spark.createDataFrame(rows, list(FAIR_TABLE)).where("g != 'hidden'").createOrReplaceTempView("`a view; --`")
    assert assert_fit_optimal("table:a view; --")["reader"] == "spark"


def test_empty_array_beside_an_indented_array_is_read():
    Path("t").mkdir()
    write_file(json.dumps(RECORDS, indent=2), "t/full.json"), write_file("[]\n", "t/empty.json")
    assert assert_fit_optimal("t")["rows"] == 4
