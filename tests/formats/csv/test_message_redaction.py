"""A message about an invalid CSV or JSON file gives a position, and no value of an unused column."""

import json
from pathlib import Path

import pytest

from fairpca_spark.spark.conf import override_sql_conf
from tests.job_helpers import FAIR_TABLE, assert_fit_optimal, assert_job_fails, run_job, write_parquet

pytestmark = pytest.mark.usefixtures("work")

HEADER = "name,diagnosis,a,b,g\n"
ROWS = "Alice,asthma,2,0,a\nAlice,asthma,-2,0,a\nAlice,asthma,0,1,b\nAlice,asthma,0,-1,b\n"
RECORD = {"name": "Alice", "diagnosis": "asthma", "a": 2, "b": 0, "g": "a"}
JSON_LINE = json.dumps(RECORD) + "\n"
COLUMNS = ["--features", "a", "b", "--group", "g"]
MISTAKEN_HEADER = "Alice,asthma,unknown,0,a\n"


def run_fit_on_content(name, content, *arguments):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    result = run_job("fit", "--input", name, "-k", 1, "--model", "model", *(arguments or COLUMNS))
    assert_no_private_values(result.stdout + result.stderr)
    return result


def assert_no_private_values(text):
    assert "alice" not in text.lower()
    assert "asthma" not in text


INVALID_FILES = {
    "short row": (
        "t.csv",
        "My title\n\n" + HEADER + ROWS + "Alice,asthma,1\n" + ROWS,
        "t.csv' (line 8) has a row of 3 fields, where 5 are expected: column 4 is missing",
    ),
    "long row after quoted line break": (
        "t.csv",
        (HEADER + 'Alice,"asthma,\nmild",2,0,a\n' + ROWS + 'Alice,"asthma\n",x,1,2,a\n').replace("\n", "\r\n"),
        "t.csv' (line 8) has a row of 6 fields, where 5 are expected: column 6 is extra",
    ),
    "unclosed quote": ("t.csv", HEADER + ROWS + 'Alice,"asthma,1,2,a\n' + ROWS, "t.csv' (line 6) has a quote"),
    "quotes around other fields": (
        "t.csv",
        HEADER + ROWS + 'x,y,"1,2,a\nAlice,asthma,1",2,a\n',
        "'a' contains text of",
    ),
    "no header": ("t.csv", ROWS, "t.csv' seems to have no header"),
    "duplicate in first row": ("t.csv", "\nAlice,Alice,x,y,a\n" + ROWS, "Column 2 has the name of column 1"),
    "data row detected as header": ("t.csv", MISTAKEN_HEADER + ROWS, "5 whose names are not shown"),
    "truncated JSON line": ("t.json", JSON_LINE * 2 + "\n" + JSON_LINE[:42], "t.json' (line 4, column 42)"),
    "truncated first JSON line": ("t.json", JSON_LINE[:40] + "\n" + JSON_LINE, "column 41"),
    "truncated JSON array": ("t.json", json.dumps([RECORD] * 2, indent=1)[:-21], "t.json' (line 13, column 3)"),
    "concatenated JSON lines": (
        "t.json",
        JSON_LINE + JSON_LINE.strip() * 2,
        "t.json' (line 2, column 67), data follows",
    ),
    "not JSON": ("t.json", ROWS, "it is not JSON"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_is_rejected_by_position(case):
    name, content, expected_message = INVALID_FILES[case]
    result = run_fit_on_content(name, content)
    assert (result.exit_status, expected_message in result.stderr) == (2, True), result.stderr


def test_line_number_counts_all_file_splits(spark):
    content = HEADER + ROWS * 50 + "Alice,asthma\n" + ROWS * 10
    with override_sql_conf(spark, {"spark.sql.files.maxPartitionBytes": "3k"}):
        assert "(line 202)" in run_fit_on_content("t.csv", content).stderr


def test_data_row_above_header_is_rejected_by_line():
    result = run_fit_on_content("t.csv", ROWS * 2, *COLUMNS, "--option", "names=n,d,a,b,g", "skipRows=2")
    assert "Line 2 of" in result.stderr


def test_data_row_detected_as_header_appears_in_no_log_line_or_suggestion():
    stderr = run_fit_on_content("t.csv", MISTAKEN_HEADER + ROWS, "--features", "*", "--no-groups").stderr
    assert "not numeric: 3 whose names are not shown" in stderr
    arguments = ["--features", "*", "--no-groups", "--overwrite"]
    assert (
        "`Alise` cannot be resolved"
        in run_fit_on_content("t.csv", MISTAKEN_HEADER + ROWS, *arguments, "--where", "Alise > 1").stderr
    )
    assert (
        "header=false" in run_fit_on_content("t.csv", MISTAKEN_HEADER + ROWS, *arguments, "--exclude", "Alise").stderr
    )


def test_names_of_certain_header_are_suggested():
    assert (
        "Did you mean 'diagnosis'"
        in run_fit_on_content("t.csv", HEADER + ROWS, *COLUMNS, "--exclude", "diagnoses").stderr
    )


def test_transform_rejects_ragged_row_without_its_values():
    assert_fit_optimal(write_parquet("f.parquet", FAIR_TABLE))
    Path("t.csv").write_text(HEADER + ROWS + "Alice,asthma,1\n")
    message = assert_job_fails("transform", "--input", "t.csv", "--model", "model", "--output", "out")
    assert "t.csv" in message
    assert_no_private_values(message)
