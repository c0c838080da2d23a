"""TaskFileSystem: open, create, stage and commit files without the JVM, as the identity that Hadoop is set up with.

To replace a file, a task stages the new bytes under a hidden name, and the driver commits them if it is unchanged.
"""

import posixpath
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from fairpca_spark.core.errors import FILE_REPLACED_MESSAGE, ConflictError, FairPCAError, InputError
from fairpca_spark.spark.failures import TransientError, UnavailableError, UnreachableError, classify_failure
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.storage.streams import ByteSink

STAGED_PATTERN = ".fairpca-*.tmp"
"""Hidden from Spark and pyarrow, and not matched by a glob for Parquet files."""

MODIFICATION_TIME_STEP_SECONDS = 1
"""A new file is dated this long after the old one. A cache then detects the change, while a job that selects files by
age does not see a new file: Spark's file streams forget old names, and would read such a file again."""

FILE_REMOVED_MESSAGE = "another writer removed the file while this job ran. Run the job again."

_S3_RESPONSE_PATTERN = re.compile(r"AWS Error (?!NETWORK_CONNECTION)|Timeout was reached")
_S3_OBJECT_CHANGED_PATTERN = re.compile(r"NO_SUCH_KEY|RESOURCE_NOT_FOUND|HTTP status (?:404|412|416)")

FileVersion = tuple[Any, ...]
"""Differs once a file has been modified or replaced."""


@dataclass(frozen=True)
class StagedFile:
    """Replaces `version` of the file `name` by its first `prefix_length` bytes, then the file `suffix_name`."""

    name: str
    version: FileVersion
    prefix_length: int
    suffix_name: str = ""  # Empty only where `can_reuse_prefix` leaves nothing to stage.


def choose_staged_name(sibling: str) -> str:
    """Return a unique name in the directory of `sibling`, since Spark may run two attempts of one task."""
    return posixpath.join(posixpath.dirname(sibling), STAGED_PATTERN.replace("*", uuid.uuid4().hex))


class TaskFileSystem(ABC):
    """The files below `directory`, by their relative names. Private attributes are per process, and not pickled."""

    is_remote = False
    is_object_store = False
    commit_thread_count = 4  # Even a local commit blocks, while the blocks of a large file are freed.

    def __init__(self, directory: StoragePath) -> None:
        self.root_path = directory.path
        self.display_path = str(directory)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    @abstractmethod
    def _client(self) -> Any:
        """A pyarrow filesystem, or a client with the same `open_output_stream`, `move` and `delete_file`."""

    def get_path(self, name: str) -> str:
        """Return the path that `_client` takes."""
        return posixpath.join(self.root_path, name)

    def format_path(self, name: str) -> str:
        return repr(posixpath.join(self.display_path, name))

    def exists(self, name: str) -> bool:
        with self._translate_errors("open", name):
            return bool(self._client.get_file_info(self.get_path(name)).is_file)

    def delete_file(self, name: str) -> None:
        with self._translate_errors("delete", name), suppress(FileNotFoundError):
            self._client.delete_file(self.get_path(name))

    @contextmanager
    def open_file(self, name: str) -> Iterator[pa.NativeFile]:
        """An error that is raised while the file is open is reported with its path."""
        with self._translate_errors("open", name):
            file = self._open_input(self.get_path(name))
        with file:
            try:
                yield file
            except UnreachableError:
                raise
            except (InputError, ConflictError) as error:
                raise type(error)(f"In {self.format_path(name)}: {error}") from error
            except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                if getattr(error, "errno", None):  # a system failure, such as a full disk, and not a corrupt file
                    raise
                raise self._classify_read_error(error, name) from error

    def _open_input(self, path: str) -> pa.NativeFile:
        return self._client.open_input_file(path)

    @contextmanager
    def create_file(self, name: str) -> Iterator[Any]:
        """Create the file atomically, since another attempt of the same task may have finished it already."""
        staged_path = self.get_path(choose_staged_name(name))
        with ExitStack() as stack:  # The caller's block also reads the input, so its errors are not this file's.
            with self._translate_errors("write", name):
                output = stack.enter_context(self._client.open_output_stream(staged_path))
            yield output
            with self._translate_errors("write", name):
                stack.close()
                self._client.move(staged_path, self.get_path(name))

    # Staging, in a task

    @abstractmethod
    def open_versioned_file(self, name: str) -> AbstractContextManager[tuple[pa.NativeFile, FileVersion]]:
        """Yield the file, and its version from before any of it was read."""

    def choose_staged_name(self, name: str) -> str:
        return choose_staged_name(name)

    @abstractmethod
    def create_staged_file(self, staged_name: str, name: str) -> AbstractContextManager[ByteSink]:
        """Create the file `staged_name`, with permissions no wider than those of the file `name`."""

    def can_reuse_prefix(self, length: int) -> bool:
        """Whether a commit can take the first `length` bytes from the old file, so that they need no staging."""
        return False

    def sync_staged_files(self) -> None:  # noqa: B027 (a remote file is durable once it is closed)
        """Wait until the files that this task has staged are durable."""

    # Committing, on the driver

    def prepare_staging(self, table_directory: StoragePath | None, directories: Iterable[str]) -> None:  # noqa: B027
        """Called before files in `directories` are staged. Raise InputError if a commit would not be safe.

        By default files are staged beside their sources, whose directory gives them their quota and storage policies.
        """

    def prepare_commit(self, staged: StagedFile) -> None:  # noqa: B027 (most files are ready as they were staged)
        """Called for every file before the first commit."""

    @abstractmethod
    def commit_file(self, staged: StagedFile) -> bool:
        """Return False, and change nothing, if the old file no longer has `staged.version`."""

    @abstractmethod
    def delete_staged_files(self, directory: str, depth: int) -> None:
        """Delete the files that any run has staged `depth` levels below `directory`."""

    def delete_staging_directory(self, table_directory: StoragePath) -> None:  # noqa: B027 (most backends create none)
        """Delete the staging directory that any run has created for `table_directory`."""

    @contextmanager
    def _translate_errors(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, UnreachableError) as error:
            raise self._classify_storage_error(error, action, name) from error

    def _classify_storage_error(self, error: Exception, action: str, name: str) -> FairPCAError:
        """Return an UnreachableError, on which `--reader auto` falls back to Spark, unless Spark would fail too."""
        message = f"Cannot {action} {self.format_path(name)}: {format_single_line(error)}"
        if not isinstance(classify_failure(error), TransientError | UnavailableError):
            return UnreachableError(message)
        is_python_only = self.is_remote and not _S3_RESPONSE_PATTERN.search(message)
        return (UnavailableError if is_python_only else TransientError)(message)

    def _classify_read_error(self, error: Exception, name: str) -> FairPCAError:
        if "AWS Error" not in str(error):
            return InputError(f"{self.format_path(name)} is corrupt or is not Parquet: {format_single_line(error)}")
        if _S3_OBJECT_CHANGED_PATTERN.search(str(error)):
            return ConflictError(f"Another writer replaced or removed {self.format_path(name)}. Run the job again.")
        return self._classify_storage_error(error, "read", name)


class RemoteTaskFileSystem(TaskFileSystem):
    is_remote = True

    @contextmanager
    def open_versioned_file(self, name: str) -> Iterator[tuple[pa.NativeFile, FileVersion]]:
        with self.open_file(name) as file:
            version = self._read_version(name, file)
            try:
                yield file, version
            except Exception:
                # A remote file that is replaced while it is being read appears to be corrupt.
                with self.open_file(name) as current_file:
                    current_version = self._read_version(name, current_file)
                if current_version != version:
                    raise ConflictError(FILE_REPLACED_MESSAGE) from None
                raise

    @abstractmethod
    def _read_version(self, name: str, file: pa.NativeFile) -> FileVersion:
        """Return the version of `file`, which is open and has not been read yet."""


def format_single_line(error: Exception) -> str:
    return " ".join(str(error).split())
