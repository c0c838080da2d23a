"""Discover the data files, the partitions and the format of an input that is a directory, a file or a glob."""

import logging
import posixpath
from fnmatch import fnmatchcase
from itertools import filterfalse

from pyspark.sql import SparkSession

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.messages import format_names
from fairpca_spark.storage.paths.path import StoragePath, is_glob, is_hidden
from fairpca_spark.storage.paths.resolve import create_head_reader, resolve_path
from fairpca_spark.storage.paths.spark_listing import list_glob_files
from fairpca_spark.tables.files.listing import FileListing
from fairpca_spark.tables.files.source import FileSelection
from fairpca_spark.tables.format_detection import (
    TRANSACTIONAL_FORMATS,
    detect_format_by_content,
    detect_format_by_suffix,
    find_enclosing_table,
    select_data_files,
)
from fairpca_spark.tables.partitions import is_partition_path, list_non_partition_directories

TABLE_FORMAT_NAMES = {
    "delta": "Delta table",
    "iceberg": "Iceberg table",
    "hudi": "Hudi table",
    "stream": "streaming query's output",
}
_HEAD_BYTES = 256

log = logging.getLogger(__name__)


def discover_files(
    spark: SparkSession, path: StoragePath, table_format: str | None, format: str | None, options: dict[str, str]
) -> FileSelection:
    exists = path.exists()
    root, pattern, files = _list_input_files(spark, path, exists)
    # Spark would read the rows that the caller has cached from these files.
    spark.catalog.refreshByPath((path if exists else root).uri)
    if format in TRANSACTIONAL_FORMATS:
        raise InputError(f"{path!r} is not the root directory of a {TABLE_FORMAT_NAMES[format]}.")
    if table_format is None:
        _reject_partial_table(root, files)
    else:  # Spark lists a streaming query's output from its log, which omits the files of failed batches.
        files = sorted(map(root.get_relative_path, list_glob_files(spark, root.escaped_uri) or []))
    return _build_selection(spark, root, pattern, files, format, options)


def _list_input_files(spark: SparkSession, path: StoragePath, exists: bool) -> tuple[StoragePath, str, list[str]]:
    """Return the table's root, the pattern below it, and the files. A `path` that exists is never a glob."""
    if exists:
        if is_hidden(path.name) and not path.list_children():
            raise InputError(f"Spark reads no file whose name starts with '_' or '.', and {path!r} does. Rename it.")
        files = path.list_files()
        return (path.parent, path.name, [path.name]) if files == [""] else (path, "", files)
    uris = list_glob_files(spark, path.uri) if is_glob(path.path) else None
    if uris is None:
        raise InputError(f"The input {path!r} {'matches no file' if is_glob(path.path) else 'does not exist'}.")
    root = next(directory for directory in path.ancestors if not is_glob(directory.path))
    return (
        root,
        root.get_relative_path(path.uri),
        sorted(file for file in map(root.get_relative_path, uris) if not any(map(is_hidden, file.split("/")))),
    )


def _reject_partial_table(root: StoragePath, files: list[str]) -> None:
    """Raise InputError if any of `files` is inside a table with a transaction log."""
    subdirectories = [*list_non_partition_directories(files), *map(posixpath.dirname, files[:1])]
    starts = [*(root / subdirectory for subdirectory in subdirectories), root.resolve_links()]
    directories = {directory.uri: directory for start in starts for directory in (start, *start.ancestors)}
    if enclosing := find_enclosing_table(directories.values()):
        raise InputError(
            f"The input has files of the {TABLE_FORMAT_NAMES[enclosing[1]]} {enclosing[0]!r}, whose log says which "
            "files are current. Give that directory as --input, and select rows with --where."
        )


def _validate_no_ignored_directory(root: StoragePath, files: list[str]) -> None:
    """Spark reads only the top-level files of a directory that has any, so a subdirectory may not be table data."""
    ignored = sorted(filterfalse(is_partition_path, {file.partition("/")[0] for file in files if "/" in file}))
    if ignored and any("/" not in file for file in files):
        raise InputError(
            f"{root!r} has data files both at its top level and in {root / ignored[0]!r}, which is not a partition and "
            f"which Spark does not read. Move that directory out, or read both with the glob {root / '*'!r}."
        )


def _build_selection(
    spark: SparkSession, root: StoragePath, pattern: str, files: list[str], format: str | None, options: dict[str, str]
) -> FileSelection:
    data_files = files if files == [pattern] else select_data_files(files)
    if sidecar_files := sorted(set(files).difference(data_files)):
        log.warning(f"Skipped, since their names indicate sidecar files: {format_names(sidecar_files)}.")
    if "pathglobfilter" in options:
        name_pattern = options.pop("pathglobfilter")
        data_files = [file for file in data_files if fnmatchcase(posixpath.basename(file), name_pattern)]
    if not data_files:
        raise InputError(f"The input is empty: {root / pattern!r} contains no data files.")
    if options.pop("recursivefilelookup", "false").lower() != "true" and not pattern:
        _validate_no_ignored_directory(root, data_files)
    if "basepath" in options:
        base = resolve_path(spark, options.pop("basepath"))
        if not base.is_prefix_of(root):
            raise InputError(f"The basePath {base!r} does not contain the input.")
        pattern, *data_files = (base.get_relative_path((root / file).uri) for file in (pattern, *data_files))
        root = base
    by_suffix = {file_format: file for file in data_files if (file_format := detect_format_by_suffix(file))}
    if len(by_suffix) > 1:
        raise InputError(
            f"{root!r} contains files of several formats: {format_names(by_suffix.values())}. Select one with a glob."
        )
    format = format or next(iter(by_suffix), None)
    if format is None:
        read_head = create_head_reader(spark, root)
        format = detect_format_by_content(
            next((head for file in data_files if (head := read_head(file, _HEAD_BYTES)[0])), b"")
        )
    return FileSelection(
        FileListing.from_files(root, data_files, not pattern and len(data_files) == len(files)),
        pattern,
        format,
        options,
    )
