import csv
import gzip
import io
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from fairpca_spark.spark.conf import override_sql_conf
from fairpca_spark.spark.internals import get_spark_version
from tests.job_helpers import assert_fit_fails, assert_fit_optimal, assert_job_succeeds, run_fit, write_parquet

pytestmark = pytest.mark.usefixtures("work")

CLEAN_CSV = "a,b,g\n2,0,a\n-2,0,a\n0,1,b\n0,-1,b\n"
QUOTED_CSV = 'a,b,g,note\n2,0,a,"one\nof two"\n-2,0,a,"say ""hi"", twice"\n0,1,b,5" nail\n0,-1,b,007\n'
LONG_CSV = "a,b,g,note\n" + "2,0,a,x\n-2,0,a,x\n0,1,b,x\n0,-1,b,x\n" * 40_000


def write_file(content, name="t.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def build_option_arguments(*pairs):
    return ["--option", *pairs] if pairs else []


DIALECTS = {
    "semicolons, CRLF and a BOM": ("\ufeff" + CLEAN_CSV.replace(",", ";").replace("\n", "\r\n"), "T.CSV"),
    "tabs and CR": (CLEAN_CSV.replace(",", "\t").replace("\n", "\r"), "t.tsv"),
    "pipes, no suffix, no last newline": (CLEAN_CSV.replace(",", "|").strip(), "t"),
    "spaces before quotes": (CLEAN_CSV.replace(",a", ',"a"').replace(",", ", "), "t.txt"),
    "titles and empty rows": ("My export, 2024\n\nMade by:,me,\n" + CLEAN_CSV.replace("\n", "\n,,\n \n"), "t.csv"),
    "uppercase and a repeated header": (CLEAN_CSV.replace("a,b,g", "A, B ,G").replace("0,1", "A, B ,G\n0,1"), "t.csv"),
    "trailing separators": (CLEAN_CSV.replace("\n", ",\n").replace("g,", "g"), "t.csv"),
    "quoted line breaks": (QUOTED_CSV, "t.csv"),
    "backslashes": (QUOTED_CSV.replace('""', '\\"').replace('5" nail', "").replace("\nof", ""), "t.csv"),
    "other number formats": ("a,b,g\n+2.,0,True\n-2e0,FALSE,TRUE\n .0 ,true,1\n0,\u22121.0,1.0\n", "t.csv"),
    "inches, as Spark writes them": ('a,b,g,n\n2,0,a,"55\\""\n-2,0,a,x\n0,1,b,"40\\""\n0,-1,b,y\n', "t.csv"),
    "a second line that ends in a backslash": (QUOTED_CSV.replace("of two", "C:\\").replace('5" nail', ""), "t.csv"),
    "padded, with quoted separators": ('a, b, g, n\n2, 0, a, x\n-2, 0, a, x\n0, 1, b, y\n0, -1, b, "y,z"\n', "t.csv"),
    "concatenated files with BOMs": ("\ufeff" + CLEAN_CSV.replace("0,1", "\ufeffa,b,g\n0,1"), "t.csv"),
    "an index beside _c0": (",_c0," + CLEAN_CSV.replace("\n", "\n0,0,").removesuffix("0,0,"), "t.csv"),
    "gzip": (gzip.compress(CLEAN_CSV.encode()), "t.csv.gz"),
}


@pytest.mark.parametrize("case", DIALECTS)
def test_dialect_gives_the_clean_result(case):
    assert assert_fit_optimal(write_file(*DIALECTS[case]))["rows"] == 4


def test_uppercase_gzip_suffix_is_read_if_spark_supports_it(spark):
    table = write_file(gzip.compress(CLEAN_CSV.encode()), "T.CSV.GZ")
    if get_spark_version(spark) < (4, 1):
        assert "ends in .gz" in assert_fit_fails(table)
    else:
        assert assert_fit_optimal(table)["rows"] == 4


AMBIGUOUS_FILES = {
    "decimal commas": (CLEAN_CSV.replace(",", ";").replace("2", "2,0"), "decimal=", ["decimal=,"]),
    "no header": (CLEAN_CSV.partition("\n")[2], "header=false", ["names=a,b,g"]),
    "cp1252": (CLEAN_CSV.replace(",a\n", ",\u00e9\u20ac\n").encode("cp1252"), "encoding=", ["encoding=windows-1252"]),
    "utf-16": (CLEAN_CSV.encode("utf-16"), "encoding=", ["encoding=UTF-16"]),
    "duplicates": (CLEAN_CSV.replace("a,b,g", "a,A,g"), "has the name of", ["names=a,b,g"]),
    "NA as a group": (CLEAN_CSV.replace(",a\n", ",NA\n"), "nullValue", ["nullValue=?"]),
}


@pytest.mark.parametrize("case", AMBIGUOUS_FILES)
def test_ambiguous_file_is_rejected_with_the_option_that_resolves_it(case):
    content, expected_message, option_pairs = AMBIGUOUS_FILES[case]
    assert expected_message in assert_fit_fails(write_file(content))
    assert assert_fit_optimal("t.csv", *build_option_arguments(*option_pairs))["rows"] == 4


def test_data_row_equal_to_a_preamble_row_is_kept():
    table = write_file("0,1,2\n2,0,1\n-2,0,1\n0,1,2\n0,-1,2\n")
    assert run_fit(table, "--features", "0", "1", "--group", "2", *build_option_arguments("header=true"))["rows"] == 4
    assert (
        assert_fit_optimal(
            write_file(CLEAN_CSV.replace("a,b,g", "2,0,a")), *build_option_arguments("names=a,b,g", "skipRows=1")
        )["rows"]
        == 4
    )
    assert "looks like data" in assert_fit_fails(
        write_file(CLEAN_CSV + "2,0,a\n"), *build_option_arguments("names=a,b,g", "skipRows=2")
    )


@pytest.mark.parametrize(("first_name", "row"), [("g", "a,unknown,unknown"), ("", "a,<0.1,<0.2")])
def test_text_in_first_data_row_is_not_detected_as_header(first_name, row):
    table = write_file(f"{first_name},a,b\n{row}\n" + "a,2,0\na,-2,0\nb,0,1\nb,0,-1\n")
    summary = run_fit(table, "--features", "a", "b", "--no-groups", "--invalid", "skip")
    assert (summary["rows"], summary["skipped_rows"]) == (4, 1)


def test_last_row_of_empty_cells_is_not_detected_as_padding():
    table = write_file("t,a,b\n  x,1,2\n y,3,5\nz,,\n")
    run_fit(table, "--features", "a", "b", "--no-groups", "--invalid", "skip", "--output", "out")
    assert pq.read_table("out")["t"].to_pylist() == ["  x", " y", "z"]


def test_decimal_commas_are_never_skipped_as_invalid():
    assert "'a' contains '2,5'" in assert_fit_fails(
        write_file(CLEAN_CSV.replace(",", ";") + "2,5;0;a\n"), "--invalid", "skip"
    )


def test_null_values_and_unparsable_text():
    null_values = ["", "NA", "n/a", "?", "null", "NaN", "4d", "0x10"]
    table = write_file(CLEAN_CSV * 3 + "".join(f"{null_value},0,a\n" for null_value in null_values) + "1,1,?\n")
    assert assert_fit_optimal(table, "--invalid", "skip")["skipped_rows"] == len(null_values) + 1
    assert "'b' contains '4d'" in assert_fit_fails(write_file(CLEAN_CSV + "0,4d,a\n"))


@pytest.mark.parametrize("formatted_number", ["$2", "2 %", "(2)", "2 000,5"])
def test_glob_matches_column_of_unparsable_formatted_numbers(formatted_number):
    table = write_file(
        CLEAN_CSV.replace("\n", f',"{formatted_number}"\n').replace(f'g,"{formatted_number}"', "g,price")
    )
    assert f"'price' contains '{formatted_number}'" in assert_fit_fails(table, "--features", "*")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"1,2,a\n", "fields"),
        (b"1,2,a,x,y\n", "fields"),
        (b'1,2,a,"x\n', "never closed"),
        (b"1,2,a,\xe9\n", "encoding"),
    ],
)
def test_invalid_row_beyond_the_sample_is_reported_and_never_dropped(row, cause):
    message = assert_fit_fails(
        write_file(LONG_CSV.encode() + row + b"2,0,a,x\n"), "--invalid", "skip", "--where", "g = 'b' OR a < 0"
    )
    assert cause in message
    assert "t.csv" in message


def test_large_file_is_read_in_parallel_unless_a_value_spans_lines(spark):
    with override_sql_conf(spark, {"spark.sql.files.maxPartitionBytes": "300k"}):
        for extra_rows, is_split in (("", True), ('0,1,b,"x\n0,1,b,x"\n0,-1,b,x\n', False)):
            assert assert_fit_optimal(write_file(LONG_CSV + extra_rows), "--output", "out")[
                "rows"
            ] == 160_000 + 2 * bool(extra_rows)
            assert (len(list(Path("out").glob("*.parquet"))) > 1) == is_split


def test_non_feature_columns_pass_through_unchanged():
    content = QUOTED_CSV.replace("007", " 007") + "0,1,b,NA\n0,-1,b,1.50\n"
    assert_fit_optimal(write_file(content), "--output", "out.csv", "--where", "a < 10")
    (part,) = Path("out.csv").glob("*.csv")
    assert [row[:4] for row in csv.reader(io.StringIO(part.read_text()))] == list(csv.reader(io.StringIO(content)))
    assert_job_succeeds("transform", "--input", "t.csv", "--model", "model", "--output", "out")
    output = pq.read_table("out").to_pydict()
    assert (output["a"][:2], output["note"][3:]) == ([2.0, -2.0], [" 007", "NA", "1.50"])


def test_features_are_written_as_the_numbers_that_were_scored():
    write_file("A;b;g\n2,0;0;a\n\u22122;false;a\n1.000,5;n/a;a\n", "t/p=1/1.csv")
    write_file("A;b;g\n0;true;b\n 0 ;-1;b\n", "t/p=2/1.csv")
    arguments = ["--features", "a", "p", "b", "--group", "g", "--invalid", "skip", *build_option_arguments("decimal=,")]
    run_fit("t", *arguments, "--output", "out")
    output = pq.read_table("out").to_pydict()
    assert (output["A"], output["b"]) == ([2, -2, 1000.5, 0, 0], [0, 0, None, 1, -1])
    assert [scores is None for scores in output["fair_pca"]] == [False, False, True, False, False]
    assert sorted(path.name for path in Path("out").glob("p=*")) == ["p=1", "p=2"]


def test_files_of_one_directory_may_differ_in_layout():
    write_file("a,b,g\n2,0,a\n-2,0,a\n", "t/1.csv")
    write_file("g;new;b;a\nb;x;1;0\nb;x;-1;0\n", "t/2.csv")
    write_file("", "t/3.csv")
    write_file("a,b,g\n", "t/4.csv")
    write_file("notes", "t/README.md")
    assert assert_fit_optimal("t")["rows"] == 4


def test_files_with_one_header_may_differ_in_escapes_and_trailing_separators():
    write_file('a,b,g,t\n2,0,a,"say \\"hi\\" now"\n', "my t/1.csv")
    write_file('a,b,g,t\n0,1,b,"say ""hi"" now"\n0,-1,b,"\\\\srv\\x, y"\n', "my t/2.csv")
    write_file("a,b,g,t\n-2,0,a,x,\n", "my t/3.csv")
    assert_fit_optimal("my t", "--output", "out")
    assert sorted(pq.read_table("out")["t"].to_pylist()) == ["\\\\srv\\x, y", *['say "hi" now'] * 2, "x"]


def test_sql_rejects_ambiguous_null_value():
    table = write_file("a,b,g,cover\n2,0,a,None\n-2,0,a,Public\n0,1,b,None\n0,-1,b,Public\n9,9,b,Private\n")
    assert "nullValue=None" in assert_fit_fails(table, "--where", "cover <> 'Private'")
    assert (
        assert_fit_optimal(table, "--where", "cover <> 'Private'", *build_option_arguments("nullValue="))["rows"] == 4
    )
    assert (
        assert_fit_optimal(
            table, "--where", "cover IS NULL OR cover = 'Public'", *build_option_arguments("nullValue=None")
        )["rows"]
        == 4
    )


def test_sql_reads_numbers_as_features_are_read():
    table = write_file("a;b;g;n\n2;0;a;1,5\n-2;0;a;\u22121.000\n0;1;b;NA\n0;-1;b;0\n9;9;b;1.000,5\n")
    assert (
        assert_fit_optimal(table, "--where", "n IS NULL OR n IN (1.5, -1000, 0)", *build_option_arguments("decimal=,"))[
            "rows"
        ]
        == 4
    )


def test_sql_compares_numbers_as_numbers_and_codes_as_text():
    table = write_file("a,b,g,n\n2,0,007,9\n-2,0,007,9.5\n0,1,7,9\n0,-1,7,9\n5,5,7,10\n")
    summary = run_fit(table, "--features", "*", "--exclude", "n", "--group-sql", "g", "--where", "n < '10'")
    assert [(group["group"], group["rows"]) for group in summary["groups"]] == [("007", 2), ("7", 2)]
    assert summary["features"] == 2


PUBLISHED_FILES = {
    "UCI_Credit_Card.csv": (["--features", "*", "--exclude", "ID", "default.*", "--group", "SEX"], [], {}),
    "default_degree.csv": (["--features", "*", "--group-sql", "EDUCATION IN (1, 2)"], [], {"header": 1}),
    "bank-full.csv": (["--features", "*", "--group", "marital"], [], {"sep": ";"}),
    "adult.data": (["--features", "*", "--group", "_c9"], ["header=false"], {"header": None, "skipinitialspace": True}),
    "communities.data": (
        ["--features", "*", "--exclude", "_c[0-4]", "--group-sql", "_c7 > 0.2", "--invalid", "skip"],
        ["header=false"],
        {"header": None, "na_values": "?"},
    ),
}


@pytest.mark.parametrize("name", PUBLISHED_FILES)
def test_published_files_equal_a_cleaned_copy(data_dir, name):
    arguments, option_pairs, pandas_options = PUBLISHED_FILES[name]
    cleaned = pd.read_csv(data_dir / "as_published" / name, **pandas_options)
    cleaned = cleaned.rename(columns=lambda column: f"_c{column}" if isinstance(column, int) else column)
    expected = run_fit(write_parquet("clean.parquet", cleaned), *arguments, "--standardize", k=3)
    actual = run_fit(
        data_dir / "as_published" / name, *arguments, *build_option_arguments(*option_pairs), "--standardize", k=3
    )
    for key in ("rows", "skipped_rows", "features", "value", "error"):
        assert actual[key] == pytest.approx(expected[key], rel=1e-8)
    assert [group["group"] for group in actual["groups"]] == [group["group"] for group in expected["groups"]]
