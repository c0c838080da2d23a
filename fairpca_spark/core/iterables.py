"""Group items by a key, and split rows into slices."""

from collections.abc import Iterable
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def group_values(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, list[_Value]]:
    """Return the values of each key in `pairs`, in their order. `itertools.groupby` needs them sorted by key."""
    groups: dict[_Key, list[_Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def split_rows(row_count: int, slice_size: int) -> list[slice]:
    return [slice(start, min(start + slice_size, row_count)) for start in range(0, row_count, slice_size)]
