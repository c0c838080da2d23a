"""Replace directories by staged ones, so that a kill at any moment loses neither the old nor the new data."""

import json
import re

from fairpca_spark.storage.filesystems.s3_versions import delete_with_versions
from fairpca_spark.storage.paths.path import StoragePath

Moves = list[tuple[str, str]]
"""Pairs of a directory below the staged one and the directory below the target that it replaces. Both may be empty."""

_BACKUP_SUFFIX, _PLAN_SUFFIX = "replaced", "swap.tmp"


def get_lock_path(target: StoragePath) -> StoragePath:
    return target.get_hidden_sibling("fairpca.lock")


def swap_directories(staged: StoragePath, target: StoragePath, moves: Moves) -> None:
    if not target.has_atomic_rename:
        plan = {"staged": staged.name, "moves": moves}
        target.get_hidden_sibling(_PLAN_SUFFIX).write_lines([json.dumps(plan).encode()])
        _execute_plan(target)
        return
    for new, old in ((staged / source, target / destination) for source, destination in moves):
        old.parent.create_directory()
        _recover_backup(old)
        if old.exists():
            old.rename(old.get_hidden_sibling(_BACKUP_SUFFIX))
        try:
            new.rename(old)
        finally:
            _recover_backup(old)


def is_swap_incomplete(target: StoragePath) -> bool:
    return target.get_hidden_sibling(_BACKUP_SUFFIX if target.has_atomic_rename else _PLAN_SUFFIX).exists()


def recover_swap(target: StoragePath) -> None:
    """Finish or undo an interrupted swap of `target`, and delete its staging directories. Requires the lock."""
    if is_swap_incomplete(target):
        _recover_backup(target) if target.has_atomic_rename else _execute_plan(target)
    for name in target.parent.list_children():
        if re.fullmatch(rf"\.{re.escape(target.name)}\.[0-9a-f]{{8}}(\.cleared)?\.tmp", name):
            delete_with_versions(target.parent / name)


def recover_partitions(target: StoragePath, depth: int) -> None:
    """Recover each partition whose swap was killed between its two renames, even one that this job does not write."""
    for name in target.list_children() if depth and target.has_atomic_rename else ():
        if match := re.fullmatch(rf"\.([^=]+=.*)\.{_BACKUP_SUFFIX}", name):
            _recover_backup(target / match[1])
        elif "=" in name and depth > 1:
            recover_partitions(target / name, depth - 1)


def _recover_backup(target: StoragePath) -> None:
    """Rename the backup to `target` if that is missing, and otherwise delete it."""
    backup = target.get_hidden_sibling(_BACKUP_SUFFIX)
    if backup.exists():
        backup.delete() if target.exists() else backup.rename(target)


def _execute_plan(target: StoragePath) -> None:
    """An object store moves a directory file by file, so a swap cannot be rolled back. Each step is idempotent."""
    plan_file = target.get_hidden_sibling(_PLAN_SUFFIX)
    plan = json.loads(b"".join(plan_file.read_lines()))
    staged = target.parent / plan["staged"]
    cleared_marker = target.parent / f"{staged.name.removesuffix('.tmp')}.cleared.tmp"
    if not cleared_marker.exists():
        for _, destination in plan["moves"]:
            (target / destination).delete()
        cleared_marker.write_lines([])
    for source, destination in plan["moves"]:
        merge_directories(staged / source, target / destination)
    for path in (plan_file, cleared_marker, staged):
        delete_with_versions(path)


def merge_directories(source: StoragePath, target: StoragePath) -> None:
    """Move every file of `source` to the same relative path below `target`."""
    if source.is_file():
        target.delete()
    if not target.exists() and source.exists():
        target.parent.create_directory()
        source.rename(target)
        return
    for name in source.list_children():
        merge_directories(source / name, target / name)
