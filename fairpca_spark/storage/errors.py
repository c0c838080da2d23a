"""Suppress one cause of failure, where a storage client raises the same exception class for many."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_Error = TypeVar("_Error", bound=Exception)


@contextmanager
def suppress_matching(error_class: type[_Error], is_match: Callable[[_Error], bool]) -> Iterator[None]:
    try:
        yield
    except error_class as error:
        if not is_match(error):
            raise
