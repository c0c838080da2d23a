"""Parquet directories changed in place on S3 and HDFS."""

import socket
import time

import numpy as np
import pytest
from botocore.client import BaseClient

from fairpca_spark.core.errors import ConflictError
from fairpca_spark.formats.parquet.rewrite import rewriter
from fairpca_spark.formats.parquet.rewrite.rewriter import ParquetRewriter
from fairpca_spark.storage import locks
from fairpca_spark.storage.filesystems.hdfs import HdfsTaskFileSystem
from fairpca_spark.storage.filesystems.s3 import S3TaskFileSystem
from fairpca_spark.storage.filesystems.selection import open_filesystem
from fairpca_spark.storage.paths.hadoop import HadoopPath
from tests.in_place_tables import build_rows, raise_interrupt, run_after_staging, run_before_call, run_restore
from tests.integration.lake.remote_files import read_remote_files, upload_parquet
from tests.job_helpers import run_job

pytestmark = pytest.mark.integration


def upload_days(spark, directory, days=(1, 2, 3)):
    return [
        upload_parquet(spark, f"{directory}/day={day}/part.parquet", build_rows(day * 10, 10), row_group_size=4)
        for day in days
    ]


def build_large_rows(first_id):
    """Above the 5 MiB from which S3 copies the old bytes itself."""
    return build_rows(first_id, 3000) | {"noise": [np.random.default_rng(row).bytes(2000) for row in range(3000)]}


def test_transform_rerun_replace_and_restore(spark, models, remote):
    first, second = models
    upload_days(spark, remote, (1, 2))
    upload_parquet(spark, f"{remote}/day=a%2Fb c+d/é [1].parquet", build_large_rows(100), row_group_size=700)
    ids, original = [*range(10, 30), *range(100, 3100)], read_remote_files(spark, remote)
    existing_frame = spark.read.parquet(remote)

    assert first.transform(remote, "--where", "day = '1'")["files"] == 1
    assert first.transform(remote)["files"] == 2
    scored = read_remote_files(spark, remote)
    assert scored.keys() == original.keys()
    assert all(scored[name].startswith(original[name]) for name in original)
    first.assert_scored(spark.read.parquet(remote), ids)
    assert sorted(row.id for row in existing_frame.select("id").collect()) == ids

    assert first.transform(remote)["files"] == 0
    assert first.id in second.assert_transform_fails(remote)
    assert read_remote_files(spark, remote) == scored

    second.transform(remote, "--replace-model", first.id)
    second.assert_scored(spark.read.parquet(remote), ids)
    upload_days(spark, remote, [4])
    assert run_restore(remote)["files"] == 3
    restored = read_remote_files(spark, remote)
    assert restored.pop("day=4/part.parquet")
    assert restored == original


def test_invalid_data_changes_nothing(spark, model, remote):
    upload_days(spark, remote)
    upload_parquet(spark, f"{remote}/day=9/part.parquet", {"id": [90], "a": [float("nan")], "b": [1.0]})
    original = read_remote_files(spark, remote)
    assert "day=9/part.parquet" in model.assert_transform_fails(remote)
    assert read_remote_files(spark, remote) == original


def test_concurrent_changes_are_preserved(spark, model, remote):
    _, deleted, _ = upload_days(spark, remote)

    def write_concurrently():
        upload_parquet(spark, f"{remote}/day=1/part.parquet", build_rows(50, 10), row_group_size=4)
        deleted.delete()
        upload_days(spark, remote, [4])

    with run_after_staging(write_concurrently):
        assert "and 1 more" in model.assert_transform_fails(remote, status=4)
    assert sorted(read_remote_files(spark, remote)) == [f"day={day}/part.parquet" for day in (1, 3, 4)]
    assert model.transform(remote)["files"] == 2
    model.assert_scored(spark.read.parquet(remote), range(30, 60))


def test_file_deleted_before_staging_exits_4(spark, model, remote):
    with run_before_call(ParquetRewriter, "stage_files", upload_days(spark, remote)[1].delete):
        assert "day=2" in model.assert_transform_fails(remote, status=4)


def test_task_stops_and_deletes_its_staged_file_once_the_sentinel_is_deleted(spark, model, remote):
    upload_days(spark, remote, [1])
    original, leftovers = read_remote_files(spark, remote), []

    def delete_sentinel():
        directory = HadoopPath(spark, remote)
        for name in directory.list_children():
            if name.endswith(".tmp"):
                (directory / name).delete()

    with (
        run_before_call(rewriter, "run_tasks", delete_sentinel),
        run_before_call(
            ParquetRewriter,
            "delete_staged_files",
            lambda: leftovers.extend(read_remote_files(spark, f"{remote}/day=1")),
            call=2,
        ),
    ):
        assert "deleted this job's staged files" in model.assert_transform_fails(remote, status=4)
    assert (leftovers, read_remote_files(spark, remote)) == (["part.parquet"], original)


def test_concurrent_job_exits_4(spark, model, remote):
    upload_days(spark, remote)
    with run_after_staging(lambda: model.assert_transform_fails(remote, status=4)):
        assert model.transform(remote)["files"] == 3


def test_rerun_waits_for_lease_expiry_and_deletes_staged_files(spark, model, remote, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 6.0)
    upload_days(spark, remote)
    names = set(read_remote_files(spark, remote))
    for leftover in (".fairpca.lock/dead.lock", "day=2/.fairpca-dead.tmp", "day=8/.fairpca-dead.tmp"):
        HadoopPath(spark, f"{remote}/{leftover}").touch()
    assert model.transform(remote)["files"] == 3
    assert set(read_remote_files(spark, remote)) == names


def test_lock_check_fails_once_the_lease_file_is_deleted(spark, remote):
    lock = HadoopPath(spark, f"{remote}/.lock")
    with locks.acquire_lock(lock, "the table") as check_lock, pytest.raises(ConflictError, match="lost its lock"):
        for _ in range(100):
            lock.delete()
            time.sleep(0.2)
            check_lock()


def test_many_footers_are_read_on_the_executors(spark, model, remote):
    upload_days(spark, remote, range(12))
    assert model.transform(remote)["files"] == 12
    assert model.transform(remote)["finished_files"] == 12


def test_s3_keeps_headers_and_tags(spark, model, s3, s3_directory, name):
    client, location = s3.create_client(), {"Bucket": s3.bucket, "Key": f"{name}/day=1/part.parquet"}
    upload_days(spark, s3_directory, [1])
    body = client.get_object(**location)["Body"].read()
    client.put_object(
        **location, Body=body, ContentType="application/x-parquet", Metadata={"owner": "ann"}, Tagging="pii=yes"
    )
    for job in (model.transform, run_restore):
        assert job(s3_directory)["files"] == 1
        head = client.head_object(**location)
        assert (head["ContentType"], {key.lower(): value for key, value in head["Metadata"].items()}) == (
            "application/x-parquet",
            {"owner": "ann"},
        )
        assert client.get_object_tagging(**location)["TagSet"] == [{"Key": "pii", "Value": "yes"}]


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_s3_rejects_a_commit_over_a_change_after_the_last_version_check(spark, model, s3_directory, change):
    (file,) = upload_days(spark, s3_directory, [1])
    expected = {}

    def write_concurrently():
        upload_parquet(spark, file.uri, build_rows(50, 10)) if change == "replace" else file.delete()
        expected.update(
            {name: data for name, data in read_remote_files(spark, s3_directory).items() if ".fairpca" not in name}
        )

    with run_before_call(
        S3TaskFileSystem, "assemble_object", write_concurrently, call=2
    ):  # The first call probes the server.
        model.assert_transform_fails(s3_directory, status=4)
    assert read_remote_files(spark, s3_directory) == expected


def test_s3_aborts_its_own_unfinished_uploads_and_no_others(spark, model, s3, s3_directory, name):
    upload_days(spark, s3_directory, [1])
    client, original = s3.create_client(), BaseClient._make_api_call
    foreign_upload_id = client.create_multipart_upload(Bucket=s3.bucket, Key=f"{name}/day=1/part.parquet")["UploadId"]

    def list_upload_ids():
        return [
            upload["UploadId"] for upload in client.list_multipart_uploads(Bucket=s3.bucket, Prefix=name)["Uploads"]
        ]

    with pytest.MonkeyPatch.context() as patch:

        def interrupt_upload(self, operation, parameters):
            if operation == "CompleteMultipartUpload" and parameters["Key"].endswith(".parquet"):
                patch.setattr(S3TaskFileSystem, "delete_staged_files", lambda *_: None)  # A killed job runs no cleanup.
                raise_interrupt()
            return original(self, operation, parameters)

        patch.setattr(BaseClient, "_make_api_call", interrupt_upload)
        assert run_job("transform", "--input", s3_directory, "--model", model.path, "--in-place").exit_status == 130
    assert len(list_upload_ids()) > 1
    assert model.transform(s3_directory)["files"] == 1
    assert list_upload_ids() == [foreign_upload_id]
    assert list(read_remote_files(spark, s3_directory)) == ["day=1/part.parquet"]


def test_hdfs_keeps_owner_mode_acl_and_attributes(spark, model, hdfs_directory):
    plain, with_acl = upload_days(spark, hdfs_directory, (1, 2))
    filesystem, permission = plain.filesystem, plain.hadoop.fs.permission
    filesystem.modifyAclEntries(plain.parent.java_path, permission.AclEntry.parseAclSpec("default:user:eve:rwx", True))
    filesystem.modifyAclEntries(with_acl.java_path, permission.AclEntry.parseAclSpec("user:ann:rw-,mask::r--", True))
    filesystem.setPermission(plain.java_path, permission.FsPermission("640"))
    filesystem.setOwner(with_acl.java_path, "bob", "analysts")
    filesystem.setXAttr(with_acl.java_path, "user.origin", b"crm")
    filesystem.setReplication(with_acl.java_path, 2)

    def describe_files():
        statuses = [filesystem.getFileStatus(file.java_path) for file in (plain, with_acl)]
        return [
            (
                status.getPermission().toString(),
                status.getReplication(),
                filesystem.getAclStatus(status.getPath()).toString(),
                dict(filesystem.getXAttrs(status.getPath())),
            )
            for status in statuses
        ]

    def assert_staged_files_private():
        staged = filesystem.globStatus(HadoopPath(spark, f"{hdfs_directory}/day=*/.fairpca-*.tmp").java_path)
        assert [status.getPermission().toString()[:9] for status in staged] == ["rw-------"] * 2

    expected = describe_files()
    for job in (model.transform, run_restore):
        with run_before_call(HdfsTaskFileSystem, "prepare_commit", assert_staged_files_private):
            assert job(hdfs_directory)["files"] == 2
        assert describe_files() == expected


def test_hdfs_over_its_quota_changes_nothing(spark, model, hdfs_directory):
    directory = upload_days(spark, hdfs_directory)[2].parent
    original = read_remote_files(spark, hdfs_directory)
    directory.filesystem.setQuota(directory.java_path, 2**62, 10_000)
    result = run_job("transform", "--input", hdfs_directory, "--model", model.path, "--in-place")
    assert result.exit_status == 1
    assert "quota" in result.stderr
    assert read_remote_files(spark, hdfs_directory) == original


def test_hdfs_fails_over_to_the_available_name_node(spark, hdfs, hdfs_directory):
    (file,) = upload_days(spark, hdfs_directory, [1])
    client = open_filesystem(file.parent).webhdfs
    with socket.socket() as unavailable:  # Bound, to reserve the port, and not listening.
        unavailable.bind(("127.0.0.1", 0))
        client.name_nodes.insert(0, f"http://127.0.0.1:{unavailable.getsockname()[1]}")
        assert client.read_range(file.path, 0, 4) == b"PAR1"
    assert client.name_nodes[0] == f"http://{hdfs.http_address}"
