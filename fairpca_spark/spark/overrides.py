"""Change a setting for the duration of a block. Imports no pyspark."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_Value = TypeVar("_Value")


@contextmanager
def override_value(set_value: Callable[[_Value], object], value: _Value, *, previous_value: _Value) -> Iterator[None]:
    """Call `set_value` with `value` before the block, and with `previous_value` after it."""
    set_value(value)
    try:
        yield
    finally:
        set_value(previous_value)
