"""Reject a destination that would damage an input, another destination, or files that are not table data."""

import re
from collections.abc import Iterable
from itertools import permutations

from fairpca_spark.core.errors import InputError
from fairpca_spark.storage.paths.path import StoragePath, is_hidden
from fairpca_spark.tables.format_detection import detect_format_by_suffix, find_enclosing_table
from fairpca_spark.tables.partitions import list_non_partition_directories
from fairpca_spark.tables.source import Source

_WRITER_FILE_PATTERN = re.compile(
    r"_SUCCESS|_temporary|_(common_)?metadata|_(committed|started)_\w+|_fairpca.*|\.DS_Store"
    r"|\..*\.(crc|tmp|replaced|lock)|\.(spark|hive)-staging.*"
)


def validate_no_path_overlap(
    destinations: dict[str, StoragePath], source: Source | None, input_paths: Iterable[StoragePath] = ()
) -> None:
    """`destinations` are keyed by their option. `input_paths` are the models and moments that the job reads."""
    resolved = {option: path.resolve_links() for option, path in destinations.items()}
    for option, path in resolved.items():
        if (source and source.overlaps_path(path)) or any(
            path.overlaps_path(other.resolve_links()) for other in input_paths
        ):
            hint = " To add the result to the input itself, use transform --in-place." if option == "--output" else ""
            raise InputError(
                f"{option} {destinations[option]!r} is an input of this job, contains one or is inside one. "
                f"Choose a separate path.{hint}"
            )
        if enclosing := find_enclosing_table(path.ancestors):
            raise InputError(
                f"{option} {destinations[option]!r} is inside the table {enclosing[0]!r}. Choose another path."
            )
        path.validate_writable()
    for (option, path), (other_option, other) in permutations(resolved.items(), 2):
        if path.contains_path(other):
            raise InputError(f"{other_option} {other!r} is the same as {option}, or is inside it. Use separate paths.")


def validate_table_directory(directory: StoragePath, files: list[str]) -> None:
    """Allow only data files of one format, partition directories, and the hidden files that table writers create."""
    if files == [""]:
        foreign = [] if detect_format_by_suffix(directory.name) else [directory.name]
    else:
        first_format = detect_format_by_suffix(files[0]) if files else None
        foreign = [file for file in files if detect_format_by_suffix(file) not in {first_format} - {None}]
        foreign += list_non_partition_directories(files)
        foreign += [
            name for name in directory.list_children() if is_hidden(name) and not _WRITER_FILE_PATTERN.fullmatch(name)
        ]
    reject_foreign_files(directory, foreign)


def reject_hidden_files(directory: StoragePath) -> None:
    """Raise InputError if `directory` has, at any depth, a hidden file that no table writer creates."""
    hidden_names = {file: next(filter(is_hidden, file.split("/")), None) for file in directory.list_all_files()}
    foreign = [file for file, name in hidden_names.items() if name and not _WRITER_FILE_PATTERN.fullmatch(name)]
    reject_foreign_files(directory, sorted(foreign))


def reject_foreign_files(directory: StoragePath, foreign: list[str]) -> None:
    if foreign:
        raise InputError(
            f"{directory!r} contains {foreign[0]!r}, which is not part of a plain table, so it is never replaced. "
            "Choose another --output."
        )


def reject_encryption_zones(target: StoragePath) -> None:
    """Refuse to replace `target` by a sibling directory, which would lack the HDFS encryption zones at or below it."""
    if not target.can_contain_encryption_zone():
        return
    parent_zone = target.parent.find_encryption_zone()
    for path, entry in target.iter_permissions():
        if entry.is_directory and (zone := (target / path).find_encryption_zone()) != parent_zone:
            raise InputError(
                f"Replacing {target!r} would remove the HDFS encryption zone {zone!r}. "
                "Give an --output directory inside a zone, with no zone at or below it."
            )
