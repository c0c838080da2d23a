"""Derive column names from the cells of a CSV header."""

import re
from collections.abc import Sequence

from fairpca_spark.core.iterables import group_values

_COMMENT_PATTERN = re.compile(r"# (?!of )")  # np.savetxt starts its header with "# ", but "# of rooms" is a name.


def strip_comment_prefix(names: tuple[str, ...], field_count: int) -> tuple[str, ...]:
    """Remove `#` from the header of an all-numeric file. If the separator is a space, `#` is a separate field."""
    if names[0] == "#" and len(names) == field_count + 1:
        return names[1:]
    # A prefix that other names have too is a naming convention.
    is_comment = _COMMENT_PATTERN.match(names[0]) and not any(name.startswith("#") for name in names[1:])
    return (names[0][2:].strip(), *names[1:]) if is_comment else names


def find_duplicates(names: Sequence[str]) -> list[list[int]]:
    """Return the indexes of the columns of each name that occurs more than once, ignoring letter case."""
    indexes = group_values((name.lower(), index) for index, name in enumerate(names))
    return [group for name, group in indexes.items() if name and len(group) > 1]


def make_unique_names(names: Sequence[str]) -> list[str]:
    """Append `_c` and the column index to each of `names` that is empty or repeats an earlier one."""
    existing_names = set(map(str.lower, names))
    repeated_indexes = {index for group in find_duplicates(names) for index in group[1:]}
    unique_names = list(names)
    for index, name in enumerate(names):
        if not name or index in repeated_indexes:
            unique_names[index] = f"{name}_c{index}"
            while unique_names[index].lower() in existing_names:
                unique_names[index] += "_unnamed"
    return unique_names
