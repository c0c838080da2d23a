"""Escape, truncate and format text and numbers for display."""

import unicodedata
from collections.abc import Sequence

from fairpca_spark.core.messages import format_list

# Format characters are invisible or reorder a line, but these two are needed by Persian, Indic scripts and emoji.
_JOINERS = "\u200c\u200d"
_ESCAPED_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_NON_CHARACTERS = "\ufffe\uffff"
_MAX_QUOTED_WIDTH = 48
MISSING = "-"


def escape_control_characters(text: str) -> str:
    """Return `text` on one line, with each control character written as its escape, such as `\\x1b` or `\\n`."""
    return "".join(ascii(character)[1:-1] if _needs_escape(character) else character for character in text)


def _needs_escape(character: str) -> bool:
    return character not in _JOINERS and (
        unicodedata.category(character) in _ESCAPED_CATEGORIES or character in _NON_CHARACTERS
    )


def format_label(text: str) -> str:
    """Escape a group's or a feature's name, and quote it if it is empty or has leading or trailing spaces."""
    escaped = escape_control_characters(text)
    return escaped if escaped and escaped == escaped.strip() else f'"{escaped}"'


def get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(
        0
        if unicodedata.category(char) in ("Mn", "Me", "Cf")
        else 2
        if unicodedata.east_asian_width(char) in "WF"
        else 1
        for char in text
    )


def truncate_text(text: str, max_width: int) -> str:
    """Fit `text` into `max_width` columns by removing its middle, since long names tend to differ at an end."""
    if get_display_width(text) <= max_width:
        return text
    head, tail = text[: max_width // 2], text[-(max_width // 2) :]
    while get_display_width(head) + get_display_width(tail) + 3 > max_width:
        head, tail = (head[:-1], tail) if get_display_width(head) > get_display_width(tail) else (head, tail[1:])
    return f"{head}...{tail}"


def truncate_names(names: Sequence[str], max_width: int) -> list[str]:
    """Truncate `names` to `max_width`, or to twice that if distinct names would become equal."""
    truncated = [truncate_text(name, max_width) for name in names]
    return (
        truncated if len(set(truncated)) == len(set(names)) else [truncate_text(name, 2 * max_width) for name in names]
    )


def sanitize_text(text: str, max_width: int) -> str:
    return truncate_text(escape_control_characters(text), max_width)


def quote_name(name: str) -> str:
    return f"'{sanitize_text(name, _MAX_QUOTED_WIDTH)}'"


def format_number(value: float | None, resolution: float = 0.0) -> str:
    """Return four significant digits, or "0" for a `value` within `resolution` of zero, which is rounding error."""
    if value is None:
        return MISSING
    if abs(value) <= resolution:
        return "0"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e9 else f"{value:#.4g}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_names(names: Sequence[str], max_count: int = 3) -> str:
    """Return "a, b and c", or "a, b, c and 2 more" if there are more `names` than `max_count`."""
    is_complete_list = 1 < len(names) <= max_count
    return f"{', '.join(names[:-1])} and {names[-1]}" if is_complete_list else format_list(names, max_count)


def format_subject(names: Sequence[str], max_count: int = 3) -> str:
    """Return the groups `names` as the subject and verb of a clause."""
    return f"group {names[0]} is" if len(names) == 1 else f"groups {join_names(names, max_count)} are"


def capitalize_first(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]
