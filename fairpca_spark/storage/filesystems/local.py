"""A filesystem that the driver and the executors have all mounted."""

import ctypes
import errno
import glob
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any

import pyarrow as pa
from pyarrow import fs

from fairpca_spark.core.errors import ConflictError, InputError
from fairpca_spark.storage.filesystems.filesystem import (
    FILE_REMOVED_MESSAGE,
    MODIFICATION_TIME_STEP_SECONDS,
    STAGED_PATTERN,
    FileVersion,
    StagedFile,
    TaskFileSystem,
    choose_staged_name,
)
from fairpca_spark.storage.paths.hadoop import LOCAL_FILESYSTEM_CLASSES
from fairpca_spark.storage.paths.local import LocalPath
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.storage.streams import ByteSink

log = logging.getLogger(__name__)

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's headers
_MAX_UNSYNCED_FILES = 8
_NEW_DIRECTORY_NAME = STAGED_PATTERN.replace("*", "directory")


class LocalTaskFileSystem(TaskFileSystem):
    """The name of a file in `staging_directory` is its absolute path."""

    _client = fs.LocalFileSystem()

    def __init__(self, directory: StoragePath) -> None:
        directory.validate_filesystem_class(*LOCAL_FILESYSTEM_CLASSES)
        super().__init__(directory)
        self.staging_directory: str | None = None

    @cached_property
    def _pending_syncs(self) -> list[Future[None]]:
        return []

    @contextmanager
    def open_versioned_file(self, name: str) -> Iterator[tuple[pa.NativeFile, FileVersion]]:
        status = None
        with suppress(OSError):  # `open_file` reports the error.
            status = os.lstat(self.get_path(name))
        with self.open_file(name) as file:
            if status and (stat.S_ISLNK(status.st_mode) or status.st_nlink > 1):
                raise InputError("the file is a link or has a hard link, which replacing it would break. Use --output.")
            yield file, _get_version(status) if status else ()

    def choose_staged_name(self, name: str) -> str:
        # An executor may run as another user than the driver, or have mounted only the table's directory.
        if self.staging_directory and os.access(self.staging_directory, os.W_OK | os.X_OK):
            return os.path.join(self.staging_directory, choose_staged_name(""))
        return choose_staged_name(name)

    @contextmanager
    def create_staged_file(self, staged_name: str, name: str) -> Iterator[ByteSink]:
        new, old = LocalPath(self.get_path(staged_name)), LocalPath(self.get_path(name))
        with ExitStack() as stack:
            try:
                file = stack.enter_context(open(new.path, "xb", opener=partial(os.open, mode=0o600)))
                new.copy_permissions_from(old)
                expected, actual = os.stat(old.path), os.fstat(file.fileno())
            except FileNotFoundError:
                raise ConflictError(FILE_REMOVED_MESSAGE) from None
            except PermissionError:
                raise InputError("this user may not write in the file's directory. Use --output.") from None
            if (expected.st_uid, expected.st_gid, expected.st_mode) != (actual.st_uid, actual.st_gid, actual.st_mode):
                raise InputError("this user cannot keep the file's owner and group. Run as its owner, or use --output.")
            yield file
            file.flush()
            os.utime(
                file.fileno(), ns=(expected.st_atime_ns, expected.st_mtime_ns + MODIFICATION_TIME_STEP_SECONDS * 10**9)
            )
            # The file is synced in the background while the next one is scored.
            self._pending_syncs.append(_get_sync_executor(os.getpid()).submit(_sync_and_close, os.dup(file.fileno())))
            self.sync_staged_files(_MAX_UNSYNCED_FILES)

    def sync_staged_files(self, max_pending_count: int = 0) -> None:
        while len(self._pending_syncs) > max_pending_count:
            self._pending_syncs.pop(0).result()

    def prepare_staging(self, table_directory: StoragePath | None, directories: Iterable[str]) -> None:
        """Stage outside `table_directory`, if files can be renamed from there into `directories`.

        Polars fails on any file in a table's directory that is neither empty nor Parquet, even a hidden one.
        """
        if table_directory is None:
            return
        initial_path, staging_path = _get_staging_paths(table_directory)
        try:
            # Created inside and then moved, so that it inherits the table's group and encryption policy.
            # Only this user may enter it, since the table's directories may be less readable than their files.
            # Others may list it, or a Hadoop glob over the parent would fail for them.
            os.mkdir(initial_path.path, 0o744)
            initial_path.rename(staging_path)
            for directory in directories:
                probe = staging_path / choose_staged_name("")
                target = LocalPath(self.get_path(directory)) / probe.name
                probe.touch()
                probe.rename(target)
                target.delete()
            self.staging_directory = staging_path.path
        except OSError as error:
            log.info(f"Staging inside {table_directory!r}, since {staging_path!r} is unusable: {error.strerror}")
            self.delete_staging_directory(table_directory)

    def commit_file(self, staged: StagedFile) -> bool:
        path, staged_path = self.get_path(staged.name), self.get_path(staged.suffix_name)
        try:
            status = os.lstat(path)
            if _get_version(status) != staged.version:
                return False
            with suppress(FileNotFoundError):  # Hadoop would verify the new file against the old checksums.
                os.remove(LocalPath(path).get_hidden_sibling("crc").path)
            if not exchange_files(staged_path, path):
                os.replace(staged_path, path)
                return True
            # Unlike a rename, an exchange recreates no deleted file, and the file that it displaces can be checked.
            if _get_content_version(os.lstat(staged_path)) != _get_content_version(status):
                exchange_files(staged_path, path)
                return False
        except FileNotFoundError:
            return False
        LocalPath(staged_path).delete()
        return True

    def delete_staged_files(self, directory: str, depth: int) -> None:
        for path in glob.glob(os.path.join(glob.escape(self.get_path(directory)), "*/" * depth + STAGED_PATTERN)):
            LocalPath(path).delete()

    def delete_staging_directory(self, table_directory: StoragePath) -> None:
        for path in _get_staging_paths(table_directory):
            try:
                path.delete()
            except OSError as error:  # Staging then falls back to the table's directories.
                log.info(f"Cannot delete {path!r}: {error.strerror}")


def _get_content_version(status: os.stat_result) -> FileVersion:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _get_version(status: os.stat_result) -> FileVersion:
    return *_get_content_version(status), status.st_ctime_ns  # ctime also changes with the permissions and the links.


def _get_staging_paths(table_directory: StoragePath) -> tuple[LocalPath, LocalPath]:
    """Return the path at which the staging directory is created, and the one to which it is moved."""
    directory = LocalPath(table_directory.path)
    return directory / _NEW_DIRECTORY_NAME, directory.resolve_links().get_hidden_sibling("fairpca-in-place")


@cache
def _get_sync_executor(process_id: int) -> ThreadPoolExecutor:
    """Cached by `process_id`, since threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_UNSYNCED_FILES)


def _sync_and_close(descriptor: int) -> None:
    with open(descriptor, "wb", buffering=0):
        os.fsync(descriptor)


@cache
def _load_renameat2() -> Any:
    return getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)


def exchange_files(first: str, second: str) -> bool:
    """Exchange the paths `first` and `second` atomically. Return False if the system or the filesystem cannot."""
    if _load_renameat2() is None:
        return False
    if _load_renameat2()(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), second)
