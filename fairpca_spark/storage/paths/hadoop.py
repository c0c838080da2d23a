"""Any filesystem that Spark has, through Hadoop's API and with Hadoop's credentials. All of storage's JVM calls."""

import io
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import dropwhile
from typing import Any, cast

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import IllegalArgumentException
from pyspark.sql import SparkSession

from fairpca_spark.core.errors import ConflictError, InputError
from fairpca_spark.spark.failures import UnreachableError, summarize_error, translate_storage_errors
from fairpca_spark.storage.errors import suppress_matching
from fairpca_spark.storage.paths.path import Permissions, StoragePath, is_hidden
from fairpca_spark.storage.paths.spark_listing import list_glob_files
from fairpca_spark.storage.streams import BLOCK_BYTES

LOCAL_FILESYSTEM_CLASSES = (
    "org.apache.hadoop.fs.LocalFileSystem",
    "org.apache.hadoop.fs.RawLocalFileSystem",
    "org.apache.hadoop.hive.ql.io.ProxyLocalFileSystem",  # Hive's jar registers it for `file:`.
)
S3A_CLASS = "org.apache.hadoop.fs.s3a.S3AFileSystem"


def get_default_filesystem(spark: SparkSession) -> str:
    return str(spark.sparkContext._jsc.hadoopConfiguration().get("fs.defaultFS"))


translate_java_errors = partial(translate_storage_errors, (Py4JJavaError,))


def suppress_file_not_found() -> AbstractContextManager[None]:
    return suppress_matching(Py4JJavaError, lambda error: "FileNotFoundException" in summarize_error(error))


@dataclass(frozen=True)
class HadoopConfiguration:
    jvm: Any
    java_configuration: Any

    @classmethod
    def from_session(cls, spark: SparkSession) -> "HadoopConfiguration":
        """The result includes the session's own settings, which may contain credentials."""
        return cls(spark._jvm, spark._jsparkSession.sessionState().newHadoopConf())

    def get_string(self, name: str, default: str = "") -> str:
        return str(self.java_configuration.getTrimmed(name, default))

    def get_milliseconds(self, name: str) -> int:
        return int(
            self.java_configuration.getTimeDuration(name, 0, self.jvm.java.util.concurrent.TimeUnit.MILLISECONDS)
        )

    def get_password(self, name: str) -> str:
        """Look in the credential providers, such as a JCEKS store, and then in the options."""
        characters = self.java_configuration.getPassword(name)
        return "" if characters is None else str(self.jvm.java.lang.String(characters)).strip()

    def list_names(self, pattern: str) -> list[str]:
        """Joins the names in the JVM, since py4j makes a round trip for each element of a Java collection."""
        return sorted(
            self.jvm.java.lang.String.join("\n", self.java_configuration.getValByRegex(pattern).keySet()).split()
        )

    def is_default(self, name: str) -> bool:
        return list(self.java_configuration.getPropertySources(name) or ()) == ["core-default.xml"]


class HadoopPath(StoragePath):
    def __init__(self, spark: SparkSession, uri: str) -> None:
        self.spark = spark
        self._jvm = cast(Any, spark._jvm)
        self.configuration = HadoopConfiguration.from_session(spark)
        self.hadoop = self._jvm.org.apache.hadoop
        self._path_class = self.hadoop.fs.Path
        with translate_storage_errors(
            (Py4JJavaError, IllegalArgumentException), f"Spark cannot open {uri!r}", InputError
        ):
            path = self._path_class(uri)
            self.filesystem = path.getFileSystem(self.configuration.java_configuration)
        self.filesystem_class: str = self.filesystem.getClass().getName()
        super().__init__(self.filesystem.makeQualified(path).toString())
        self.has_atomic_rename = self.scheme in ("file", "hdfs", "viewfs", "webhdfs", "swebhdfs")
        self.supports_versions = self.filesystem_class == S3A_CLASS

    @cached_property
    def java_path(self) -> Any:
        return self._path_class(self.uri)

    def _copy_with_path(self, path: str) -> "HadoopPath":
        other = super()._copy_with_path(path)
        vars(other).pop("java_path", None)
        return other

    def _read_status(self) -> Any:
        return self.filesystem.getFileStatus(self.java_path)

    def validate_filesystem_class(self, *allowed_classes: str) -> None:
        if self.filesystem_class not in allowed_classes:
            raise UnreachableError(f"its filesystem class is {self.filesystem_class}, not {allowed_classes[0]}")

    # Reading and writing

    def exists(self) -> bool:
        return bool(self.filesystem.exists(self.java_path))

    def is_file(self) -> bool:
        return bool(self.filesystem.isFile(self.java_path))

    def list_files(self) -> list[str]:
        return sorted(map(self.get_relative_path, list_glob_files(self.spark, self.escaped_uri) or []))

    def list_all_files(self) -> list[str]:
        if not self.filesystem.isDirectory(self.java_path):
            return []
        return [self.get_relative_path(status.getPath().toString()) for status in self._iter_file_statuses()]

    def _iter_file_statuses(self) -> Iterator[Any]:
        """An object store answers with one flat listing, and not with one request for each partition."""
        listing = self.filesystem.listFiles(self.java_path, True)
        while listing.hasNext():
            yield listing.next()

    def list_children(self) -> list[str]:
        if not self.filesystem.isDirectory(self.java_path):
            return []
        return [status.getPath().getName() for status in self.filesystem.listStatus(self.java_path)]

    def list_modification_times(self) -> dict[str, int]:
        """Return the time for each name in this directory, or nothing if the directory does not exist."""
        with suppress_file_not_found():
            return {
                status.getPath().getName(): status.getModificationTime()
                for status in self.filesystem.listStatus(self.java_path)
            }
        return {}

    def read_head(self, size: int) -> tuple[bytes, bool]:
        """Return the first `size` bytes, decompressed as by Spark's text readers, and whether the file ends there."""
        codec = self.hadoop.io.compress.CompressionCodecFactory(self.configuration.java_configuration).getCodec(
            self.java_path
        )
        with (
            translate_java_errors(f"Cannot read {self!r}", InputError),
            closing(self.filesystem.open(self.java_path)) as stream,
        ):
            head = self._read_bytes(codec.createInputStream(stream) if codec else stream, size)
        return head, len(head) < size

    def read_lines(self) -> Iterator[bytes]:
        with closing(self.filesystem.open(self.java_path)) as stream:
            return iter(io.BytesIO(b"".join(iter(lambda: self._read_bytes(stream, BLOCK_BYTES), b""))))

    def _read_bytes(self, stream: Any, size: int) -> bytes:
        commons = self._jvm.org.apache.commons.io
        return bytes(commons.IOUtils.toByteArray(commons.input.BoundedInputStream(stream, size)))

    def write_lines(self, lines: Iterable[bytes]) -> None:
        # An S3 upload is atomic, and a versioned bucket would keep a staged copy.
        if self.filesystem_class == S3A_CLASS:
            self._write_directly(lines)
            return
        with self._stage_replacement() as staged:
            staged._write_directly(lines)
            if self.exists():
                staged.copy_permissions_from(self)
                self.delete()

    def _write_directly(self, lines: Iterable[bytes]) -> None:
        stream = self.filesystem.create(self.java_path, True)
        try:
            for line in lines:
                stream.write(line + b"\n")
        except BaseException:
            # Closing would complete an S3 upload.
            stream.abort() if self.filesystem_class == S3A_CLASS else stream.close()
            raise
        stream.close()

    def touch(self) -> None:
        self._write_directly([])

    def create_directory(self) -> None:
        self.filesystem.mkdirs(self.java_path)

    def rename(self, target: "HadoopPath") -> None:
        # Hadoop would move a directory into an existing one, and report success.
        if target.exists() or not self.filesystem.rename(self.java_path, target.java_path):
            raise ConflictError(
                f"Could not rename {self!r} to {target!r}, which another writer may be using. Try again."
            )

    def delete(self) -> None:
        self.filesystem.delete(self.java_path, True)

    def delete_if_empty(self) -> None:
        with suppress(Py4JJavaError):
            self.filesystem.delete(self.java_path, False)

    def delete_matching_files(self, pattern: str) -> None:
        """`pattern` is a glob relative to this directory."""
        for status in self.filesystem.globStatus(self._path_class(posixpath.join(self.escaped_uri, pattern))) or ():
            self.filesystem.delete(status.getPath(), False)

    # Permissions

    def read_permissions(self) -> Permissions:
        return self._convert_status(self._read_status())

    def iter_permissions(self, includes_hidden: bool = True) -> Iterator[tuple[str, Permissions]]:
        def iter_entries(status: Any, relative_path: str) -> Iterator[tuple[str, Permissions]]:
            permissions = self._convert_status(status)
            yield relative_path, permissions
            for child in self.filesystem.listStatus(status.getPath()) if permissions.is_directory else ():
                name = child.getPath().getName()
                if includes_hidden or not is_hidden(name):
                    yield from iter_entries(child, posixpath.join(relative_path, name))

        return iter_entries(self._read_status(), "")

    def _convert_status(self, status: Any) -> Permissions:
        acl = self.filesystem.getAclStatus(status.getPath()).toString() if status.hasAcl() else ""
        return Permissions(
            status.isDirectory(), status.getPermission().toShort(), status.getOwner(), status.getGroup(), acl
        )

    def set_mode(self, mode: int) -> None:
        self.filesystem.setPermission(self.java_path, self.hadoop.fs.permission.FsPermission(f"{mode & 0o1777:04o}"))

    def copy_permissions_from(self, source: "HadoopPath") -> None:
        filesystem, path = self.filesystem, self.java_path
        expected, actual = source._read_status(), self._read_status()
        if (expected.getOwner(), expected.getGroup()) != (actual.getOwner(), actual.getGroup()):
            for owner, group in ((None, expected.getGroup()), (expected.getOwner(), None)):
                with suppress(Py4JJavaError):  # Only the superuser may change a file's owner.
                    filesystem.setOwner(path, owner, group)
        if actual.hasAcl():  # An inherited ACL may grant more than that of `source`.
            filesystem.removeAcl(path)
        if expected.hasAcl():
            entries = [entry.toStringStable() for entry in filesystem.getAclStatus(source.java_path).getEntries()]
            if not all(entry.startswith("default:") for entry in entries):  # Hadoop would compute a wider mask.
                entries.append(f"mask::{expected.getPermission().toString()[3:6]}")
            filesystem.modifyAclEntries(path, self.hadoop.fs.permission.AclEntry.parseAclSpec(",".join(entries), True))
        filesystem.setPermission(path, expected.getPermission())

    # File identity

    def can_alias(self, other: StoragePath) -> bool:
        return (
            isinstance(other, HadoopPath)
            and (self.prefix != other.prefix or self.scheme == "viewfs")
            and self.has_atomic_rename == other.has_atomic_rename
        )

    def is_same_file(self, other: "HadoopPath") -> bool:
        """This path is read twice, since another writer may modify it between two calls."""
        with suppress(Py4JError):  # A path is missing or unreadable, or its filesystem has no file ids.
            if self.has_atomic_rename:
                return self._read_identity() <= other._read_identity() <= self._read_identity()
            if self.path == other.path:  # Two names of one bucket list the same first object under the same key.
                before, actual, after = (path._describe_first_object() for path in (self, other, self))
                return actual in (before, after) and (actual is not None or self.authority == other.authority)
        return False

    def _read_identity(self) -> tuple[int, int]:
        """Every HDFS cluster numbers its inodes from the same start, so the modification time is included."""
        status = self._resolve_mount_points()[1]
        return status.getFileId(), status.getModificationTime()

    def _resolve_mount_points(self) -> tuple[Any, Any]:
        """Return the filesystem and the status of this path behind any ViewFs mount points."""
        resolved = self.filesystem.resolvePath(self.java_path)
        filesystem = resolved.getFileSystem(self.configuration.java_configuration)
        return filesystem, filesystem.getFileStatus(resolved)

    def _describe_first_object(self) -> tuple[str, int, int] | None:
        status = next(self._iter_file_statuses(), None)
        return status and (status.getPath().toUri().getPath(), status.getLen(), status.getModificationTime())

    # S3A

    def read_version_id(self) -> str | None:
        """S3A reports it with no further permission, and without boto3."""
        return self._read_status().getVersionId() if self.supports_versions else None

    def get_filesystem_configuration(self) -> HadoopConfiguration:
        """Return the configuration to which S3A has applied this bucket's own options."""
        return HadoopConfiguration(self._jvm, self.filesystem.getConf())

    # HDFS

    def can_contain_encryption_zone(self) -> bool:
        """A cluster without a key provider has no zones."""
        return (
            self.has_atomic_rename
            and self.exists()
            and (self.scheme != "hdfs" or bool(self.filesystem.getServerDefaults(self.java_path).getKeyProviderUri()))
        )

    def find_encryption_zone(self) -> str | None:
        paths = list(dropwhile(lambda path: not path.exists(), (self, *self.ancestors)))
        filesystem, status = paths[0]._resolve_mount_points()
        if not status.isEncrypted():
            return None
        if filesystem.getScheme() == "hdfs":
            return str(filesystem.getEZForPath(status.getPath()).getPath())
        # WebHDFS reports only whether a path is encrypted, so this is the outermost zone.
        return [path.path for path in paths if path._read_status().isEncrypted()][-1]

    def has_encrypted_transfers(self) -> bool:
        protection = self.configuration.get_string("dfs.data.transfer.protection")
        return "privacy" in protection.lower() or self.filesystem.getServerDefaults().getEncryptDataTransfer()

    def get_default_file_mode(self) -> int:
        """Return the mode of a new file under the client's umask."""
        permission = self.hadoop.fs.permission.FsPermission
        return int(
            permission.getFileDefault().applyUMask(permission.getUMask(self.configuration.java_configuration)).toShort()
        )

    def fetch_webhdfs_identity(self) -> dict[str, str]:
        """Return the user name, or under Kerberos a delegation token: the driver's own, or else a new one."""
        user_class = self.hadoop.security.UserGroupInformation
        user = user_class.getCurrentUser()
        if not user_class.isSecurityEnabled():
            return {"user.name": user.getShortUserName()}
        service = self.hadoop.io.Text(self.filesystem.getCanonicalServiceName())
        token = user.getCredentials().getToken(service) or self.filesystem.getDelegationToken(user.getShortUserName())
        return {"delegation": token.encodeToUrlString()}

    def copy_user_attributes_from(self, source: "HadoopPath") -> None:
        for name, value in self.filesystem.getXAttrs(source.java_path).items():
            if name.startswith("user."):
                self.filesystem.setXAttr(self.java_path, name, value)

    def set_modification_time(self, milliseconds: int) -> None:
        self.filesystem.setTimes(self.java_path, milliseconds, -1)  # -1 keeps the access time.

    def replace_file(self, target: "HadoopPath", expected_version: tuple[Any, ...]) -> bool:
        """Rename this file over `target` atomically, if that is closed and has `expected_version`.

        The version consists of the file id, the length and the modification time.
        """
        # Evaluated first, so that the rename directly follows the check.
        arguments = self.java_path, target.java_path, _build_overwrite_options(self.spark)
        if not self.filesystem.isFileClosed(target.java_path):
            return False
        status = target._read_status()
        if (status.getFileId(), status.getLen(), status.getModificationTime()) != expected_version:
            return False
        self.filesystem.rename(*arguments)
        return True


@lru_cache(maxsize=1)
def _build_overwrite_options(spark: Any) -> Any:
    option_class = spark._jvm.org.apache.hadoop.fs.Options.Rename
    options = spark.sparkContext._gateway.new_array(option_class, 1)
    options[0] = option_class.OVERWRITE
    return options
