"""Format lists for error messages and reports."""

from collections.abc import Iterable

_MAX_NAME_COUNT = 12


def format_list(items: Iterable[str], max_count: int) -> str:
    """Join the first `max_count` of `items` with commas, and count the others."""
    items = list(items)
    remainder = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + remainder


def format_names(names: Iterable[object], max_count: int = _MAX_NAME_COUNT) -> str:
    """Return `format_list` of the `repr` of each of `names`."""
    return format_list(map(repr, names), max_count)
