import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairpca_spark.report.text import (
    escape_control_characters,
    format_label,
    format_number,
    get_display_width,
    join_names,
    truncate_names,
    truncate_text,
)


def test_control_characters_are_escaped():
    assert escape_control_characters("a\x1b[2J\r\n\t\x9b\u202e\ud800") == r"a\x1b[2J\r\n\t\x9b\u202e\ud800"


@pytest.mark.parametrize("text", ["日本語", "می\u200cشود", "हिन्दी", "C:\\data 'x'"])
def test_printable_text_of_any_script_is_unchanged(text):
    assert escape_control_characters(text) == text


def test_empty_or_padded_label_is_quoted():
    assert [format_label(text) for text in ("", " a", "a b")] == ['""', '" a"', "a b"]


@given(st.text(max_size=60), st.integers(5, 40))
def test_truncated_text_is_one_line_within_max_width(text, max_width):
    truncated = truncate_text(escape_control_characters(text), max_width)
    assert get_display_width(truncated) <= max_width
    assert len(truncated.encode().splitlines()) <= 1


def test_truncated_names_stay_distinct():
    assert len(set(truncate_names([f"{'x' * 20}{middle}{'y' * 20}" for middle in "ab"], 30))) == 2


def test_numbers_have_four_significant_digits():
    values = (None, 1e-15, -0.20431, 8.1, 999.99, 13153.3, 8e11, 8e-12)
    assert [format_number(value, 1e-14) for value in values] == [
        "-",
        "0",
        "-0.2043",
        "8.100",
        "1,000",
        "13,153",
        "8.000e+11",
        "8.000e-12",
    ]


def test_long_name_list_is_truncated():
    assert [join_names("abcde"[:count]) for count in (0, 1, 3, 5)] == ["", "a", "a, b and c", "a, b, c and 2 more"]
