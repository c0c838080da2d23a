"""HDFS. Tasks read and stage through WebHDFS, and the driver commits through Hadoop's own client."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa

from fairpca_spark.core.errors import ConflictError, InputError
from fairpca_spark.spark.failures import UnreachableError, summarize_error
from fairpca_spark.storage.filesystems.filesystem import (
    FILE_REMOVED_MESSAGE,
    MODIFICATION_TIME_STEP_SECONDS,
    STAGED_PATTERN,
    FileVersion,
    RemoteTaskFileSystem,
    StagedFile,
)
from fairpca_spark.storage.filesystems.webhdfs import WebHdfs
from fairpca_spark.storage.paths.hadoop import HadoopPath, suppress_file_not_found
from fairpca_spark.storage.paths.path import Permissions
from fairpca_spark.storage.streams import ByteSink

_HDFS_CLASS = "org.apache.hadoop.hdfs.DistributedFileSystem"


class HdfsTaskFileSystem(RemoteTaskFileSystem):
    def __init__(self, directory: HadoopPath) -> None:
        super().__init__(directory)
        self.webhdfs = _create_webhdfs_client(directory)
        self._root = directory
        self._prepared_permissions: dict[str, Permissions] = {}

    @property
    def _client(self) -> WebHdfs:
        return self.webhdfs

    def exists(self, name: str) -> bool:
        with self._translate_errors("open", name), suppress(FileNotFoundError):
            return bool(self.webhdfs.get_status(self.get_path(name)))
        return False

    def _open_input(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(self.webhdfs.open_reader(path), "r")

    def _read_status(self, name: str) -> dict[str, Any]:
        try:
            return self.webhdfs.get_status(self.get_path(name))
        except FileNotFoundError:
            raise ConflictError(FILE_REMOVED_MESSAGE) from None

    def _read_version(self, name: str, file: pa.NativeFile) -> FileVersion:
        # The length is that of `file`, so that a file that was replaced after it was opened matches no version.
        status = self._read_status(name)
        return status["fileId"], file.size(), status["modificationTime"]

    @contextmanager
    def create_staged_file(self, staged_name: str, name: str) -> Iterator[ByteSink]:
        """Only this user can read the file until `prepare_commit`."""
        status = self._read_status(name)
        replication = {} if status.get("ecBit") else {"replication": status["replication"]}
        options = {"permission": "600", "unmaskedpermission": "600", "blocksize": status["blockSize"], **replication}
        try:
            with self.webhdfs.open_output_stream(self.get_path(staged_name), **options) as upload:
                yield upload
        except PermissionError as error:
            raise InputError(f"this user may not write in the file's directory: {error.strerror}") from None

    def prepare_commit(self, staged: StagedFile) -> None:
        old, new = self._root / staged.name, self._root / staged.suffix_name
        with suppress_file_not_found():
            expected = old.read_permissions()
            new.copy_permissions_from(old)
            actual = new.read_permissions()
            if (actual.owner, actual.group) != (expected.owner, expected.group):
                raise InputError(
                    f"This user cannot keep the owner and group of {old!r}. Run as its owner, or use --output."
                )
            new.copy_user_attributes_from(old)
            # The version ends with the modification time.
            new.set_modification_time(staged.version[-1] + MODIFICATION_TIME_STEP_SECONDS * 1000)
            self._prepared_permissions[staged.name] = expected

    def commit_file(self, staged: StagedFile) -> bool:
        old, new = self._root / staged.name, self._root / staged.suffix_name
        with suppress_file_not_found():
            if old.read_permissions() == self._prepared_permissions.get(staged.name):
                return new.replace_file(old, staged.version)
        return False

    def delete_staged_files(self, directory: str, depth: int) -> None:
        (self._root / directory).delete_matching_files("*/" * depth + STAGED_PATTERN)


def _create_webhdfs_client(directory: HadoopPath) -> WebHdfs:
    """Raise UnreachableError unless WebHDFS is equivalent to Hadoop's client under the settings of `directory`."""
    directory.validate_filesystem_class(_HDFS_CLASS)
    if zone := directory.find_encryption_zone():
        raise UnreachableError(f"it is in the HDFS encryption zone {zone!r}, which WebHDFS decrypts on the server")
    get_option = directory.configuration.get_string
    scheme = "http" if get_option("dfs.http.policy", "HTTP_ONLY").upper() == "HTTP_ONLY" else "https"
    if scheme == "http" and directory.has_encrypted_transfers():
        raise UnreachableError("the cluster encrypts its transfers, and dfs.http.policy gives WebHDFS no HTTPS")
    key, service = f"dfs.namenode.{scheme}-address", directory.authority.partition(":")[0]
    name_node_ids = get_option(f"dfs.ha.namenodes.{service}").replace(",", " ").split()
    keys = [f"{key}.{service}.{name_node_id}" for name_node_id in name_node_ids] or [f"{key}.{service}"]
    addresses = list(filter(None, map(get_option, keys)))
    if not addresses:  # The host in `key` may be another cluster's, so only its port is used.
        port = (get_option(key) or ("9870" if scheme == "http" else "9871")).rpartition(":")[2]
        addresses = [f"{service}:{port}"]
    try:
        identity = directory.fetch_webhdfs_identity()
    except Exception as error:  # Spark may still read what this login cannot delegate.
        raise UnreachableError(f"HDFS gives no delegation token: {summarize_error(error)}") from None
    return WebHdfs(
        [f"{scheme}://{address}" for address in addresses], identity, f"{directory.get_default_file_mode():o}"
    )
