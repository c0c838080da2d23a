"""One writer at a time for a table or an output. The lock of a dead process is released automatically.

No library serves for the lease: they need a lock server or conditional writes, and it has only Hadoop's FileSystem API.
"""

import fcntl
import logging
import os
import random
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, cast

from fairpca_spark.core.errors import ConflictError, InputError
from fairpca_spark.spark.failures import TransientError, classify_failure, summarize_error
from fairpca_spark.storage.filesystems.s3_versions import delete_noncurrent_versions, is_version_id
from fairpca_spark.storage.paths.path import StoragePath

if TYPE_CHECKING:  # A lock on a local path needs no pyspark.
    from fairpca_spark.storage.paths.hadoop import HadoopPath

log = logging.getLogger(__name__)

LOCK_NAME = ".fairpca.lock"
RENEWAL_SECONDS = 3.0
LEASE_SECONDS = 60.0
_TRUSTED_LEASE_FRACTION = 2 / 3
_MAX_ATTEMPTS = 5
# Java has one exception class for connect and read timeouts, so only the message distinguishes them.
_CONNECTION_FAILURE_PATTERN = re.compile(r"\b(?:UnknownHost|NoRouteToHost|Connect)Exception\b|[Cc]onnect timed out")
_BUSY_MESSAGE = "Another fairpca job is writing {!r}. Try again when it has finished."

LockCheck = Callable[[], None]
"""Raises ConflictError unless the lock is still held. To be called before each irreversible step."""


@contextmanager
def acquire_lock(lock: StoragePath, resource: object) -> Iterator[LockCheck]:
    """Create and hold `lock`, and delete it afterwards. Messages name `resource`."""
    with (
        _hold_flock(lock, resource)
        if lock.supports_flock
        else _Lease(cast("HadoopPath", lock), resource).hold_lock() as is_held
    ):

        def check_lock() -> None:
            if not is_held():
                raise ConflictError(f"This job has lost its lock on {resource!r}, and has stopped. Run it again.")

        yield check_lock


@contextmanager
def lock_if_reachable(find_directory: Callable[[], StoragePath | None], table: object) -> Iterator[LockCheck]:
    """Lock a Delta or Iceberg `table`. Its connector may reach files that Hadoop cannot, and has conflict checks."""
    with ExitStack() as stack:
        check_lock: LockCheck = lambda: None  # noqa: E731
        has_connected = False
        try:
            if (directory := find_directory()) and directory.has_filesystem:
                directory.exists()
                has_connected = True
                check_lock = stack.enter_context(acquire_lock(directory / LOCK_NAME, table))
        except Exception as error:
            failure = classify_failure(error)
            is_unreachable = not has_connected and _CONNECTION_FAILURE_PATTERN.search(str(failure))
            if isinstance(failure, ConflictError | TransientError) and not is_unreachable:
                raise
            log.warning(f"Working without a lock on {table!r}: {summarize_error(error)}")
        yield check_lock


@contextmanager
def _hold_flock(lock: StoragePath, resource: object) -> Iterator[Callable[[], bool]]:
    """The kernel releases the lock when its process ends. NFS locks only files that are open for writing."""
    with open(os.open(lock.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb") as file:
        with suppress(OSError):  # Whoever may write in the directory can then take the lock after a kill.
            os.fchmod(file.fileno(), os.stat(lock.parent.path).st_mode & 0o666 | 0o600)

        def is_held() -> bool:
            with suppress(FileNotFoundError):
                return os.path.samestat(os.fstat(file.fileno()), os.stat(lock.path))
            return False

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(_BUSY_MESSAGE.format(resource)) from None
        except OSError as error:
            lock.delete()
            raise InputError(f"Cannot lock {resource!r}: {error.strerror}. Mount its filesystem with flock.") from None
        if not is_held():  # The previous holder deleted the file between the open and the flock.
            raise ConflictError(_BUSY_MESSAGE.format(resource))
        try:
            yield is_held
        finally:
            if is_held():
                lock.delete()


class _Lease:
    """Each contender creates its own file in `directory`, and holds the lock if a listing then shows no other.

    That needs only listings that show every finished write, as those of HDFS and S3 do. The holder keeps touching its
    file. A file has expired once it was observed unchanged for LEASE_SECONDS, so no two clocks are compared.
    """

    def __init__(self, directory: "HadoopPath", resource: object) -> None:
        self._directory = directory
        self._resource = resource
        self._lease_file = directory / f"{uuid.uuid4().hex}.lock"
        self._renewal_time = 0.0
        self._released = threading.Event()

    @contextmanager
    def hold_lock(self) -> Iterator[Callable[[], bool]]:
        from fairpca_spark.storage.paths.hadoop import translate_java_errors

        with translate_java_errors(f"Cannot lock {self._resource!r}"):
            self._acquire_lock()
        renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)
        renewal_thread.start()
        try:
            yield self._is_held
        finally:
            self._released.set()
            renewal_thread.join()
            self._release_lock()

    def _is_held(self) -> bool:
        return time.time() - self._renewal_time < LEASE_SECONDS * _TRUSTED_LEASE_FRACTION

    def _acquire_lock(self) -> None:
        for _ in range(_MAX_ATTEMPTS):
            self._wait_for_lease_expiry()
            self._renewal_time = time.time()  # Unlike the monotonic clock, this advances while a machine is suspended.
            self._lease_file.touch()
            if not self._list_other_leases():
                return
            self._lease_file.delete()
            time.sleep(random.SystemRandom().random())  # Lock contention: back off for 0 to 1 s before retrying.
        raise ConflictError(_BUSY_MESSAGE.format(self._resource))

    def _wait_for_lease_expiry(self) -> None:
        initial_leases = leases = self._list_other_leases()
        deadline = time.monotonic() + LEASE_SECONDS
        while leases and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 3)
            leases = self._list_other_leases()
            if not leases.items() <= initial_leases.items():
                raise ConflictError(_BUSY_MESSAGE.format(self._resource))
        for name in leases:
            (self._directory / name).delete()

    def _list_other_leases(self) -> dict[str, int]:
        """Return the modification time of each other contender's file."""
        times = self._directory.list_modification_times()
        return {name: times[name] for name in times if name != self._lease_file.name}

    def _renew_periodically(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS) and self._is_held():
            with suppress(Exception):  # The next renewal may succeed, and the lease expires if none does.
                if not self._lease_file.exists():
                    self._renewal_time = 0.0
                    return
                start_time = time.time()
                self._lease_file.touch()
                if self._is_held():
                    self._renewal_time = start_time

    def _release_lock(self) -> None:
        """The lease expires by itself, so a failure here must not replace the job's own outcome."""
        try:
            is_versioned = self._lease_file.exists() and is_version_id(self._lease_file.read_version_id())
            self._lease_file.delete()
            self._directory.delete_if_empty()
            if is_versioned:  # Each renewal has left a version.
                delete_noncurrent_versions(self._directory)
        except Exception as error:
            log.warning(
                f"Could not release the lock on {self._resource!r}: {classify_failure(error) or summarize_error(error)}"
            )
