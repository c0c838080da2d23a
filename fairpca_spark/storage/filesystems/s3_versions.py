"""Remove the noncurrent versions that a versioned bucket keeps of deleted staging objects."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fairpca_spark.spark.failures import classify_failure, summarize_error
from fairpca_spark.storage.paths.path import StoragePath

log = logging.getLogger(__name__)

_DELETE_THREAD_COUNT = 10


def is_version_id(version_id: str | None) -> bool:
    """S3 calls the only version of an unversioned object `null`."""
    return version_id not in (None, "", "null")


def delete_noncurrent_versions_by_prefix(
    client: Any, bucket: str, prefix: str, matches_key: Callable[[str], bool]
) -> None:
    """Delete the noncurrent versions and the delete markers of the keys under `prefix` that `matches_key` accepts."""
    versions, markers = [], []
    for page in client.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix):
        versions += [entry for entry in page.get("Versions", []) if not entry["IsLatest"] and matches_key(entry["Key"])]
        markers += [entry for entry in page.get("DeleteMarkers", []) if matches_key(entry["Key"])]

    # Some S3 servers reject the checksum of a batch delete, so the requests run in parallel instead.
    with ThreadPoolExecutor(_DELETE_THREAD_COUNT) as executor:
        for entries in (versions, markers):  # Deleting a marker first would make a remaining version current again.
            list(
                executor.map(
                    lambda entry: client.delete_object(Bucket=bucket, Key=entry["Key"], VersionId=entry["VersionId"]),
                    entries,
                )
            )


def delete_with_versions(staged: StoragePath) -> None:
    """Delete the hidden file or directory `staged`, and in a versioned S3 bucket every version of its objects."""
    if not staged.name.startswith("."):
        raise ValueError(f"staged must have a hidden name, not {staged!r}.")
    is_versioned = False
    if staged.supports_versions:
        probe = staged
        if not staged.is_file():
            probe = staged / "_probe"
            probe.touch()
        is_versioned = is_version_id(probe.read_version_id())
    staged.delete()
    if is_versioned:
        delete_noncurrent_versions(staged)


def delete_noncurrent_versions(path: StoragePath) -> None:
    """Delete the noncurrent versions at or below `path`. No result depends on it, so a failure only warns."""
    from fairpca_spark.storage.filesystems.s3_settings import read_s3_settings  # It imports pyspark.

    prefix = path.path[1:]
    try:
        settings = read_s3_settings(path, creates_objects=False)
        delete_noncurrent_versions_by_prefix(
            settings.create_client(), settings.bucket, prefix, lambda key: f"{key}/".startswith(f"{prefix}/")
        )
    except Exception as error:
        cause = classify_failure(error) or summarize_error(error)
        log.warning(f"The bucket keeps noncurrent versions of {path!r}, which could not be deleted: {cause}")
