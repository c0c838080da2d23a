"""Give new files permissions no wider than those of the files that they replace or are derived from."""

import posixpath
import stat
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import islice
from operator import and_

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.iterables import group_values
from fairpca_spark.storage.paths.path import Permissions, StoragePath, is_hidden

_GROUP_BITS = 0o070
_OTHER_BITS = 0o007

_Template = tuple[str, Permissions]
"""The relative path of the old entry whose owner and ACL are copied, and the resulting permissions."""
_MAX_SAMPLE_SIZE = 1000  # A table may have millions of files.
_OWNER_BITS, _ALL_BITS = 0o7700, 0o7777


def restrict_to_writers(staging: StoragePath, target: StoragePath) -> None:
    """Restrict `staging` to the users who may write in `target`, which may include that of the executors."""
    mode = target.read_permissions().mode if not target.is_file() else 0
    writer_bits = sum(bits for bits in (_GROUP_BITS, _OTHER_BITS) if mode & bits & 0o222)
    if writer_bits:
        staging.copy_permissions_from(target)
    staging.set_mode(0o700 | mode & (writer_bits | stat.S_ISGID))


def inherit_permissions(new_root: StoragePath, old_root: StoragePath) -> None:
    """Copy the permissions at the same relative path below `old_root`, or else the narrowest ones below it."""
    old_entries = dict(old_root.iter_permissions(includes_hidden=False))
    directories = {path: permissions for path, permissions in old_entries.items() if permissions.is_directory}
    files = {path: permissions for path, permissions in old_entries.items() if not permissions.is_directory}
    files_by_directory = group_values((posixpath.dirname(path), (path, entry)) for path, entry in files.items())
    file_templates = {
        directory: _intersect_permissions(dict(entries)) for directory, entries in files_by_directory.items()
    }
    default_directory = _intersect_permissions(directories)
    # Rows may move out of a partition directory that alone kept others from reading them.
    default_file = _intersect_permissions(
        files, _compute_traversal_mask([entry for path, entry in directories.items() if path])
    )
    for path, current in reversed(list(new_root.iter_permissions())):  # A directory comes after its entries.
        if current.is_directory:
            template = (path, directories[path]) if path in directories else default_directory
        else:
            template = file_templates.get(posixpath.dirname(path), default_file)
        if template and template[1] != current:
            try:
                _copy_permissions(new_root / path, old_root / template[0], template[1])
            except PermissionError:
                if not is_hidden(posixpath.basename(path)) and _is_wider(current, template[1]):
                    raise InputError(
                        f"The executors wrote files with mode {current.mode:o} and group {current.group} as another "
                        f"user, so the driver cannot give them the mode {template[1].mode:o}, group and ACL of "
                        f"{old_root!r}. Give --reader spark with spark.hadoop.fs.permissions.umask-mode=077, or "
                        "run the driver as the executors' user, or choose a new --output."
                    ) from None


def _is_wider(actual: Permissions, limit: Permissions) -> bool:
    other_bits = limit.mode & _OTHER_BITS
    has_same_members = (actual.group, actual.acl) == (limit.group, limit.acl)
    group_bits = limit.mode & _GROUP_BITS if has_same_members else other_bits << 3
    return bool(actual.mode & (_GROUP_BITS | _OTHER_BITS) & ~(group_bits | other_bits))


def _copy_permissions(path: StoragePath, source: StoragePath, expected: Permissions) -> None:
    path.copy_permissions_from(source)
    actual = path.read_permissions()
    # Only a member of the old group can assign it, and its bits must not pass to another group.
    mode = expected.mode if actual.group == expected.group else expected.mode & ~_GROUP_BITS
    if mode != actual.mode:
        path.set_mode(mode)


def _intersect_permissions(entries: dict[str, Permissions], mask: int = _ALL_BITS) -> _Template | None:
    if not entries:
        return None
    mode = reduce(and_, (entry.mode for entry in entries.values()), mask)
    if len({(entry.group, entry.acl) for entry in entries.values()}) > 1:
        mode &= ~_GROUP_BITS  # With an ACL these bits are its mask, so this disables its named entries too.
    path = min(entries)
    return path, replace(entries[path], mode=mode)


def _compute_traversal_mask(directories: list[Permissions]) -> int:
    denied = (
        bits for bits in (_GROUP_BITS, _OTHER_BITS) if any(not entry.mode & bits & 0o111 for entry in directories)
    )
    return _ALL_BITS - sum(denied)


def compute_mode_mask(destination: StoragePath, sources: list[StoragePath]) -> int:
    """Return the mode bits that the existing file `destination` may keep. `sources` are files or directories."""
    # An object store has no modes, so who may read a source there is unknown.
    if not sources or not all(source.has_filesystem and source.has_atomic_rename for source in sources):
        return _OWNER_BITS
    entries, actual = set(_iter_source_permissions(destination, sources)), destination.read_permissions()
    if all(_is_accessible(entry, shift) for entry in entries for shift in (0, 3)):
        return _ALL_BITS
    # With an ACL, the group bits are a mask for its named users.
    is_group_allowed = not actual.acl and all(
        not entry.acl and _is_accessible(entry, 3 if entry.group == actual.group else 0) for entry in entries
    )
    return _OWNER_BITS | (_GROUP_BITS if is_group_allowed else 0)


def _iter_source_permissions(destination: StoragePath, sources: list[StoragePath]) -> Iterator[Permissions]:
    # The ancestors of `destination` restrict it too.
    visited = {directory.uri for directory in destination.resolve_links().ancestors}
    for source in filter(lambda path: path.exists(), sources[:: len(sources) // _MAX_SAMPLE_SIZE + 1]):
        yield from (entry for _, entry in islice(source.iter_permissions(includes_hidden=False), _MAX_SAMPLE_SIZE))
        for directory in source.ancestors:
            if directory.uri not in visited:
                visited.add(directory.uri)
                yield directory.read_permissions()


def _is_accessible(entry: Permissions, shift: int) -> bool:
    """`shift` is 3 for the group's bits and 0 for those of others. A directory needs x, and a file r."""
    return bool(entry.mode >> shift & (0o1 if entry.is_directory else 0o4))
