"""The driver's own filesystem, which needs no JVM."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fairpca_spark.core.errors import InputError
from fairpca_spark.storage.paths.path import Permissions, StoragePath, is_hidden, split_uri

_ACCESS_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


class LocalPath(StoragePath):
    supports_flock = True

    def __init__(self, uri: str) -> None:
        super().__init__("file:" + os.path.abspath(os.path.expanduser(split_uri(uri)[1])))

    def resolve_links(self) -> "LocalPath":
        return self._copy_with_path(os.path.realpath(self.path))

    def validate_writable(self) -> None:
        ancestor = next((ancestor for ancestor in self.ancestors if ancestor.exists()), self)
        if not os.path.isdir(ancestor.path):
            raise InputError(f"Cannot write {self!r}: {ancestor!r} is a file.")
        if not os.access(ancestor.path, os.W_OK | os.X_OK) and not os.access(self.path, os.W_OK):
            raise InputError(f"Cannot write {self!r}: no permission to write in {ancestor!r}.")

    def can_alias(self, other: StoragePath) -> bool:
        return isinstance(other, LocalPath)

    def is_same_file(self, other: "LocalPath") -> bool:
        inode = self.get_inode()
        return inode is not None and inode == other.get_inode()

    def get_inode(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = os.stat(self.path)
            # Some FUSE filesystems report the inode number 0 for every file.
            return (status.st_dev, status.st_ino) if status.st_ino else None
        return None

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def list_files(self) -> list[str]:
        return [""] if self.is_file() else sorted(_iter_visible_files(self.path, "")) if self.exists() else []

    def list_all_files(self) -> list[str]:
        return [
            self.get_relative_path(os.path.join(parent, name))
            for parent, _, names in os.walk(self.path)
            for name in names
        ]

    def list_children(self) -> list[str]:
        return os.listdir(self.path) if os.path.isdir(self.path) else []

    def read_lines(self) -> Iterator[bytes]:
        with open(self.path, "rb") as file:
            yield from file

    def write_lines(self, lines: Iterable[bytes]) -> None:
        self.parent.create_directory()
        with self._stage_replacement() as staged, open(staged.path, "wb") as file:
            if self.exists():
                staged.copy_permissions_from(self)
            file.writelines(line + b"\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())

    def touch(self) -> None:
        open(self.path, "wb").close()

    def create_directory(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def rename(self, target: "LocalPath") -> None:
        os.rename(self.path, target.path)

    def delete(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            shutil.rmtree(self.path, onerror=_raise_unless_missing)
        else:
            Path(self.path).unlink(missing_ok=True)

    def read_permissions(self) -> Permissions:
        status, acl = os.stat(self.path), b""
        with suppress(OSError, AttributeError):  # There is no ACL, or the platform has no extended attributes.
            acl = os.getxattr(self.path, _ACCESS_ACL)
        return Permissions(
            stat.S_ISDIR(status.st_mode), stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl
        )

    def iter_permissions(self, includes_hidden: bool = True) -> Iterator[tuple[str, Permissions]]:
        def iter_entries(path: LocalPath) -> Iterator[tuple[str, Permissions]]:
            with suppress(FileNotFoundError):  # Another writer may delete an entry after the listing.
                permissions = path.read_permissions()
                yield self.get_relative_path(path.path), permissions
                for name in os.listdir(path.path) if permissions.is_directory else ():
                    if includes_hidden or not is_hidden(name):
                        yield from iter_entries(path / name)

        return iter_entries(self)

    def set_mode(self, mode: int) -> None:
        os.chmod(self.path, mode)

    def copy_permissions_from(self, source: "LocalPath") -> None:
        status = os.stat(source.path)
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(PermissionError):  # Only root may change a file's owner.
                os.chown(self.path, owner, group)
        for attribute in (_ACCESS_ACL, _DEFAULT_ACL):  # An inherited ACL may grant more than that of `source`.
            with suppress(OSError, AttributeError):
                os.removexattr(self.path, attribute)
        shutil.copystat(source.path, self.path)  # the mode, and the extended attributes that store ACLs
        os.utime(self.path)


def _iter_visible_files(directory: str, prefix: str) -> Iterator[str]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if not is_hidden(entry.name):
                yield from (
                    _iter_visible_files(entry.path, f"{prefix}{entry.name}/")
                    if entry.is_dir()
                    else [prefix + entry.name]
                )


def _raise_unless_missing(function: object, path: str, exception_info: tuple[Any, BaseException, Any]) -> None:
    """Before Python 3.13, `rmtree` stops at an entry that another process has deleted, and leaves the others."""
    if not isinstance(exception_info[1], FileNotFoundError):
        raise exception_info[1]
