"""Choose the TaskFileSystem for a path. A new backend is registered here."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fairpca_spark.spark.failures import UnreachableError
from fairpca_spark.storage.filesystems.filesystem import TaskFileSystem
from fairpca_spark.storage.filesystems.hdfs import HdfsTaskFileSystem
from fairpca_spark.storage.filesystems.local import LocalTaskFileSystem
from fairpca_spark.storage.filesystems.s3 import S3TaskFileSystem
from fairpca_spark.storage.paths.path import StoragePath

log = logging.getLogger(__name__)

_BACKENDS: dict[str, Callable[[Any], TaskFileSystem]] = {
    "file": LocalTaskFileSystem,
    "hdfs": HdfsTaskFileSystem,
    "s3": S3TaskFileSystem,
    "s3a": S3TaskFileSystem,
}


def open_filesystem(directory: StoragePath) -> TaskFileSystem:
    """Raise UnreachableError, with the cause as a clause, unless the storage of `directory` is on the allowlist."""
    if not directory.has_filesystem:
        raise UnreachableError("Spark Connect gives no access to the filesystem")
    if directory.scheme not in _BACKENDS:
        raise UnreachableError(
            f"Python opens files on local disks, HDFS and S3 only, and the scheme is {directory.scheme!r}"
        )
    return _BACKENDS[directory.scheme](directory)


@contextmanager
def fall_back_to_spark(context: str, is_allowed: bool = True) -> Iterator[None]:
    """Log an UnreachableError after `context`, and continue after the block. Unless `is_allowed`, raise it."""
    try:
        yield
    except UnreachableError as error:
        if not is_allowed:
            raise
        log.info(f"{context}: {str(error).rstrip('.')}.")


def find_filesystem(directory: StoragePath) -> TaskFileSystem | None:
    """Return None unless Python is sure to reach the same files in `directory` as Spark, with the same rights."""
    with fall_back_to_spark(f"Only Spark opens the files in {directory!r}"):
        return open_filesystem(directory)
    return None
