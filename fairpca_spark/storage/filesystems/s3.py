"""S3. Tasks stage the new bytes as an object, and the server assembles the new file in a conditional upload.

No data passes through the driver. An upload's parts are invisible until it is completed, and `If-Match` completes it
only over the version of the object that was scored.
"""

import json
import math
import posixpath
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from typing import Any
from urllib.parse import urlencode

import pyarrow as pa

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.failures import translate_storage_errors
from fairpca_spark.storage.errors import suppress_matching
from fairpca_spark.storage.filesystems.filesystem import (
    STAGED_PATTERN,
    FileVersion,
    RemoteTaskFileSystem,
    StagedFile,
    choose_staged_name,
)
from fairpca_spark.storage.filesystems.s3_settings import read_s3_settings
from fairpca_spark.storage.filesystems.s3_versions import delete_noncurrent_versions_by_prefix, is_version_id
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.storage.streams import BLOCK_BYTES, ByteSink

_MIN_PART_BYTES = 5 * 2**20
_MAX_PART_BYTES = 2**30
_UPLOAD_RECORD_SUFFIX = ".upload.tmp"
_OBJECT_CHANGED_CODES = (
    "PreconditionFailed",
    "ConditionalRequestConflict",
    "NoSuchKey",
    "NoSuchUpload",
    "InvalidRange",
    "404",
)
# Where the configuration may not be read, a default retention still shows: S3 refuses to write or delete the probe.
_NO_OBJECT_LOCK_CODES = ("ObjectLockConfigurationNotFoundError", "AccessDenied", "NotImplemented", "MethodNotAllowed")
_VERSION_PERMISSIONS_HINT = " Removing staged versions needs s3:ListBucketVersions and s3:DeleteObjectVersion."
_PRESERVED_HEADERS = (
    *("CacheControl", "ContentDisposition", "ContentEncoding", "ContentLanguage", "ContentType", "Metadata"),
    *("StorageClass", "ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled"),
)
_GRANT_HEADERS = {
    "FULL_CONTROL": "GrantFullControl",
    "READ": "GrantRead",
    "READ_ACP": "GrantReadACP",
    "WRITE_ACP": "GrantWriteACP",
}


class S3TaskFileSystem(RemoteTaskFileSystem):
    """Files are read and written with pyarrow. Only a commit needs boto3."""

    is_object_store = True
    commit_thread_count = 16

    def __init__(self, directory: StoragePath) -> None:
        super().__init__(directory)
        self.settings = read_s3_settings(directory)

    @cached_property
    def _client(self) -> Any:
        return self.settings.create_filesystem()

    @cached_property
    def _boto(self) -> Any:
        return self.settings.create_client(self.commit_thread_count)

    def get_path(self, name: str) -> str:
        return self.settings.bucket + super().get_path(name)

    @contextmanager
    def create_file(self, name: str) -> Iterator[Any]:
        """An upload is atomic. It starts only once the caller's block has succeeded."""
        with tempfile.TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            with (
                self._translate_errors("write", name),
                self._client.open_output_stream(self.get_path(name), compression=None) as output,
            ):
                output.upload(spool, BLOCK_BYTES)

    def _read_version(self, name: str, file: pa.NativeFile) -> FileVersion:
        return (file.metadata()["ETag"].decode().strip('"'),)

    def create_staged_file(self, staged_name: str, name: str) -> AbstractContextManager[ByteSink]:
        return self.create_file(staged_name)

    def can_reuse_prefix(self, length: int) -> bool:
        """S3 copies a range only out of a larger object, and accepts a smaller part only as the last."""
        return length > _MIN_PART_BYTES

    def prepare_staging(self, table_directory: StoragePath | None, directories: Iterable[str]) -> None:
        """Send a write whose condition must fail, since some S3-compatible servers silently ignore conditions."""
        probe_name, suffix_name = choose_staged_name(""), choose_staged_name("")
        with self._translate_client_errors():
            for name in (probe_name, suffix_name):
                self._boto.put_object(**self._locate_object(name), Body=name.encode())
            with self._suppress_error_codes(["PreconditionFailed"]):
                with self._suppress_error_codes(["NotImplemented"]):
                    self.assemble_object(StagedFile(probe_name, ("0" * 32,), 0, suffix_name), {})
                raise InputError(
                    f"The server of bucket {self.settings.bucket!r} has no conditional writes (If-Match). Use --output."
                )

    def commit_file(self, staged: StagedFile) -> bool:
        is_committed = False
        with self._translate_client_errors():
            with self._suppress_error_codes(_OBJECT_CHANGED_CODES):
                head = self._boto.head_object(**self._locate_object(staged.name))
                if (head["ETag"].strip('"'),) == staged.version:
                    self.assemble_object(staged, self._read_properties(staged.name, head))
                    is_committed = True
            if is_committed and staged.suffix_name:
                self._boto.delete_object(**self._locate_object(staged.suffix_name))
        return is_committed

    def delete_staged_files(self, directory: str, depth: int) -> None:
        prefix = self._locate_object(posixpath.join(directory, ""))["Key"]
        listing_prefix = prefix if depth else prefix + STAGED_PATTERN.partition("*")[0]

        def is_staged(key: str) -> bool:
            *directories, name = key.removeprefix(prefix).split("/")
            return len(directories) == depth and fnmatchcase(name, STAGED_PATTERN)

        def list_staged_entries(operation: str, section: str) -> list[dict[str, Any]]:
            pages = self._boto.get_paginator(operation).paginate(Bucket=self.settings.bucket, Prefix=listing_prefix)
            return [entry for page in pages for entry in page.get(section, []) if is_staged(entry["Key"])]

        with self._translate_client_errors():
            is_versioned = self._is_versioned
            for upload in list_staged_entries("list_multipart_uploads", "Uploads"):
                self._abort_upload(upload["Key"], upload["UploadId"])
            for key in [entry["Key"] for entry in list_staged_entries("list_objects_v2", "Contents")]:
                if key.endswith(_UPLOAD_RECORD_SUFFIX):
                    self._abort_upload(*json.load(self._boto.get_object(Bucket=self.settings.bucket, Key=key)["Body"]))
                self._boto.delete_object(Bucket=self.settings.bucket, Key=key)
        if is_versioned:
            with self._translate_client_errors(_VERSION_PERMISSIONS_HINT):
                delete_noncurrent_versions_by_prefix(self._boto, self.settings.bucket, listing_prefix, is_staged)

    @cached_property
    def _is_versioned(self) -> bool:
        """Writes and deletes an empty probe. Raises InputError if staged objects cannot be deleted permanently."""
        with self._suppress_error_codes(_NO_OBJECT_LOCK_CODES):
            response = self._boto.get_object_lock_configuration(Bucket=self.settings.bucket)
            if response.get("ObjectLockConfiguration", {}).get("ObjectLockEnabled") == "Enabled":
                raise InputError(
                    f"Bucket {self.settings.bucket!r} has Object Lock, under which a replaced file would lose its "
                    "retention, and staged copies might never be deleted. Use --output."
                )
        probe = self._locate_object(choose_staged_name(""))
        version_id = self._boto.put_object(**probe, Body=b"").get("VersionId")
        self._boto.delete_object(**probe)
        return is_version_id(version_id)

    def assemble_object(self, staged: StagedFile, properties: dict[str, Any]) -> None:
        """Overwrite the object with server-side copies of its prefix and suffix, on condition of `staged.version`."""
        target = self._locate_object(staged.name)
        sources = [(target, copy_range) for copy_range in _split_copy_ranges(staged.prefix_length)]
        if staged.suffix_name:
            suffix = self._locate_object(staged.suffix_name)
            copy_ranges = _split_copy_ranges(self._boto.head_object(**suffix)["ContentLength"])
            sources += [(suffix, copy_range if copy_ranges[1:] else {}) for copy_range in copy_ranges]
        upload = {**target, "UploadId": self._boto.create_multipart_upload(**target, **properties)["UploadId"]}
        # After a kill, this record distinguishes the upload from another writer's, which must not be aborted.
        record = self._locate_object(choose_staged_name(staged.name).removesuffix(".tmp") + _UPLOAD_RECORD_SUFFIX)
        self._boto.put_object(**record, Body=json.dumps([upload["Key"], upload["UploadId"]]).encode())
        parts = []
        for part_number, (source, copy_range) in enumerate(sources, 1):
            response = self._boto.upload_part_copy(**upload, PartNumber=part_number, CopySource=source, **copy_range)
            parts.append({"PartNumber": part_number, "ETag": response["CopyPartResult"]["ETag"]})
        self._boto.complete_multipart_upload(
            **upload, MultipartUpload={"Parts": parts}, IfMatch=f'"{staged.version[0]}"'
        )
        self._boto.delete_object(**record)

    def _read_properties(self, name: str, head: dict[str, Any]) -> dict[str, Any]:
        """Return the headers, encryption, tags and grants that the replacement of the object `name` inherits."""
        properties = {header: head[header] for header in _PRESERVED_HEADERS if head.get(header)}
        with self._suppress_error_codes(["NotImplemented"]):  # Not every server has tags and ACLs.
            if tags := self._boto.get_object_tagging(**self._locate_object(name)).get("TagSet"):
                properties["Tagging"] = urlencode({tag["Key"]: tag["Value"] for tag in tags})
        with self._suppress_error_codes(["NotImplemented"]):
            acl = self._boto.get_object_acl(**self._locate_object(name))
            grants = [grant for grant in acl.get("Grants", []) if grant["Permission"] in _GRANT_HEADERS]
            if any(grant["Grantee"].get("ID", "") != acl["Owner"].get("ID") for grant in grants):
                for grant in grants:
                    grantee, header = grant["Grantee"], _GRANT_HEADERS[grant["Permission"]]
                    value = f'uri="{grantee["URI"]}"' if "URI" in grantee else f'id="{grantee["ID"]}"'
                    properties[header] = f"{properties[header]}, {value}" if header in properties else value
        return properties

    def _abort_upload(self, key: str, upload_id: str) -> None:
        with suppress(self._boto.exceptions.NoSuchUpload):
            self._boto.abort_multipart_upload(Bucket=self.settings.bucket, Key=key, UploadId=upload_id)

    def _locate_object(self, name: str) -> dict[str, str]:
        return {"Bucket": self.settings.bucket, "Key": self.get_path(name).partition("/")[2]}

    def _suppress_error_codes(self, codes: Collection[str]) -> AbstractContextManager[None]:
        return suppress_matching(
            self._boto.exceptions.ClientError, lambda error: str(error.response.get("Error", {}).get("Code")) in codes
        )

    def _translate_client_errors(self, hint: str = "") -> AbstractContextManager[None]:
        return translate_storage_errors(
            (self._boto.exceptions.ClientError,), f"In bucket {self.settings.bucket!r}", hint=hint
        )


def _split_copy_ranges(length: int) -> list[dict[str, str]]:
    """The ranges are of equal size, so that none is too small to be a part."""
    count = math.ceil(length / _MAX_PART_BYTES)
    offsets = [length * index // count for index in range(count + 1)] if count else []
    return [{"CopySourceRange": f"bytes={start}-{stop - 1}"} for start, stop in pairwise(offsets)]
