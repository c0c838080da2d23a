"""CSV layout detection, without Spark."""

import gzip
import subprocess
import sys

import pytest

from fairpca_spark.core.errors import InputError
from fairpca_spark.formats.csv.layout import sniff_layout
from fairpca_spark.formats.csv.options import CsvOptions

ROWS = "2,0,x\n-2,0,x\n0,1,y\n0,-1,y\n"
CSV = "a,b,g\n" + ROWS
NAMES = ("a", "b", "g")


def sniff_content(content, is_complete=True, **options):
    head = content if isinstance(content, bytes) else content.encode()
    return sniff_layout(head, is_complete, CsvOptions.from_dict(options), "t.csv")


def test_sniffer_imports_no_pyspark():
    script = "import sys, fairpca_spark.formats.csv.layout\nassert 'pyspark' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_separator_is_detected(separator, newline):
    layout = sniff_content(CSV.replace(",", separator).replace("\n", newline))
    assert (layout.separator, layout.names, layout.is_padded) == (separator, NAMES, False)
    assert layout.numeric_mask == (True, True, False)


def test_decimal_commas_are_not_separators():
    assert sniff_content("a;b\n1,5;2,5\n3,5;4,5\n").separator == ";"


def test_space_is_a_separator_only_by_option():
    assert sniff_content(CSV.replace(",", " ")).names == ("a b g",)
    assert sniff_content(CSV.replace(",", " "), sep="space").names == NAMES


def test_titles_belong_to_the_preamble():
    layout = sniff_content("Export; 2024\n\nMade by:,me,\n" + CSV)
    assert layout.preamble == (("Export; 2024",), ("Made by:", "me", ""), NAMES)
    assert (layout.names, layout.header_location) == (NAMES, "Line 4 of t.csv")


def test_padding_is_detected_despite_a_quoted_separator():
    layout = sniff_content((CSV + '0,1,"y;z"\n').replace(",", ", ").replace(";", ","))
    assert (layout.is_padded, layout.names) == (True, NAMES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16le", "utf-16be", "utf-32le", "gb18030"])
def test_byte_order_mark_is_removed(encoding):
    prefix = "" if encoding in ("utf-8-sig", "utf-16") else "\ufeff"  # These two codecs write their own.
    assert sniff_content((prefix + CSV).encode(encoding), encoding=encoding).names == NAMES


@pytest.mark.parametrize(
    ("content", "options", "expected_names", "preamble_length"),
    [
        (ROWS, {"header": "false"}, ["_c0", "_c1", "_c2"], 0),
        (ROWS, {"names": "p, q,r"}, ["p", "q", "r"], 0),
        (CSV, {"names": "p,q,r"}, ["p", "q", "r"], 1),
        ("0,1,2\n" + ROWS, {"header": "true"}, ["0", "1", "2"], 1),
        ("p,q,r\n" + CSV, {"header": "true", "skiprows": "1"}, ["a", "b", "g"], 2),
        (",a,A\n" + ROWS, {}, ["_c0", "a", "A_c2"], 1),
        ("a,b,g\n" + ROWS.replace("\n", ",\n"), {}, ["a", "b", "g", "_c3"], 1),
        ("# a,b\n1,2\n3,4\n", {}, ["a", "b"], 1),
        ("# a b\n1 2\n3 4\n", {"sep": "space"}, ["a", "b"], 1),
        ("# a,# b\n1,2\n3,4\n", {}, ["# a", "# b"], 1),
    ],
)
def test_column_names(content, options, expected_names, preamble_length):
    layout = sniff_content(content, **options)
    assert (layout.column_names, len(layout.preamble)) == (expected_names, preamble_length)


def test_uncertain_header_is_flagged():
    assert not sniff_content(CSV).names_may_be_data
    assert sniff_content("unknown,0,x\n" + ROWS).names_may_be_data


def test_array_columns_are_detected():
    layout = sniff_content('v,n,g\n"[1, 2]",1,[a b]\n[3. 4.],2,[c d]\n')
    assert (layout.numeric_mask, layout.array_mask) == ((True, True, False), (True, False, False))


def test_truncated_last_row_is_ignored():
    assert sniff_content(("a,b\n1,2,\n3,4,\n5,é").encode()[:-1], is_complete=False).names == ("a", "b", "")


@pytest.mark.parametrize("content", ["", "\ufeff", "\n \n,,\n"])
def test_file_without_rows_has_no_layout(content):
    assert sniff_content(content) is None


@pytest.mark.parametrize(
    ("content", "options", "expected_message"),
    [
        (gzip.compress(CSV.encode(), mtime=0), {}, "is gzipped"),
        (CSV.replace("x", "é").encode("cp1252"), {}, "is not UTF-8 text"),
        (CSV.encode("utf-16le"), {}, "contains NUL bytes"),
        (ROWS, {}, "seems to have no header"),
        (CSV, {"skiprows": "5"}, "skips all 5 sampled rows"),
        (ROWS, {"names": "a,b,g", "skiprows": "2"}, "Line 2 of t.csv is above the data"),
        (CSV, {"names": "a,A,g"}, "duplicate column name: 'a'"),
        ("a,b\n1 2\n3 4\n", {"sep": ","}, "has another separator"),
        ("a,b\nr1,1,2\nr2,3,4\n", {}, "has 2 names, and the rows have 3 fields"),
        (CSV, {"sep": "ab"}, "sep takes one character"),
        (CSV, {"quote": "ab"}, "quote takes one character"),
        (CSV, {"header": "yes"}, "header takes true or false"),
        (CSV, {"skiprows": "-1"}, "skipRows takes a number"),
        (CSV, {"decimal": ";"}, "decimal takes a point or a comma"),
        (CSV, {"mode": "PERMISSIVE"}, "mode takes only FAILFAST"),
        (CSV, {"encoding": "none"}, "not a known encoding"),
    ],
)
def test_invalid_file_or_option_is_rejected(content, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        sniff_content(content, **options)
