"""Versioned buckets and Object Lock."""

from urllib.parse import unquote

import pytest

from fairpca_spark.storage.filesystems.s3_versions import delete_with_versions
from fairpca_spark.storage.paths.hadoop import HadoopPath
from tests.in_place_tables import build_rows, run_restore, write_days
from tests.integration.lake.remote_files import read_remote_files, upload_parquet
from tests.integration.s3_proxy import ACCESS_DENIED, Fault
from tests.job_helpers import run_job

pytestmark = pytest.mark.integration


@pytest.fixture
def create_versioned_bucket(s3, create_bucket, s3_proxy, set_hadoop_options):
    """In a versioned bucket SeaweedFS answers a HEAD for a directory's name as for a file, so the proxy corrects it."""
    client = s3.create_client()

    def hide_directory(request):
        bucket, _, key = unquote(request.path).lstrip("/").partition("/")
        if request.method != "HEAD" or not key or key.endswith("/"):
            return None
        listing = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
        return None if [entry["Key"] for entry in listing] == [key] else Fault(404, "NoSuchKey")

    def create(**options):
        bucket = create_bucket(**options)
        client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
        set_hadoop_options({f"fs.s3a.bucket.{bucket}.endpoint": s3_proxy.endpoint})
        s3_proxy.select_fault = hide_directory
        return bucket

    return create


@pytest.fixture
def bucket(create_versioned_bucket):
    return create_versioned_bucket()


def list_version_keys(s3, bucket):
    """One key for each version and delete marker, except those of S3A's directory markers."""
    listing = s3.create_client().list_object_versions(Bucket=bucket)
    keys = [entry["Key"] for section in ("Versions", "DeleteMarkers") for entry in listing.get(section, [])]
    return sorted(key for key in keys if not key.endswith("/"))


def test_in_place_leaves_only_versions_of_the_tables_files(spark, model, s3, bucket):
    table, keys = f"s3a://{bucket}/table", [f"table/day={day}/part.parquet" for day in (1, 2)]
    for index, key in enumerate(keys):
        upload_parquet(spark, f"s3a://{bucket}/{key}", build_rows(index * 10, 10))
    s3.create_client().put_object(Bucket=bucket, Key="table/day=1/.fairpca-killed.tmp", Body=b"rows")
    s3.create_client().delete_object(Bucket=bucket, Key="table/day=1/.fairpca-killed.tmp")
    model.transform(table)
    model.assert_scored(spark.read.parquet(table), range(20))
    assert list_version_keys(s3, bucket) == sorted(keys * 2)
    run_restore(table)
    assert list_version_keys(s3, bucket) == sorted(keys * 3)


@pytest.mark.parametrize("denied_query", ["versionId=", "?versions"])
def test_in_place_without_permission_for_versions_exits_2(spark, model, bucket, s3_proxy, denied_query):
    table = upload_parquet(spark, f"s3a://{bucket}/table/part.parquet", build_rows(0, 10)).parent.uri
    original = read_remote_files(spark, table)
    select_fault = s3_proxy.select_fault
    s3_proxy.select_fault = lambda request: ACCESS_DENIED if denied_query in request.path else select_fault(request)
    assert "s3:DeleteObjectVersion" in model.assert_transform_fails(table)
    assert read_remote_files(spark, table) == original


@pytest.mark.parametrize("options", [{}, {"acl.default": "Private"}], ids=["default", "written-by-spark"])
def test_output_model_and_summary_leave_no_staged_version(spark, s3, bucket, set_hadoop_options, tmp_path, options):
    set_hadoop_options({f"fs.s3a.bucket.{bucket}.{key}": value for key, value in options.items()})
    root = f"s3a://{bucket}"
    job = ["fit", "--input", write_days(tmp_path / "source", [1]), "--features", "a", "b", "--no-groups", "-k", 1]
    result = run_job(*job, "--model", f"{root}/model", "--output", f"{root}/out", "--summary", f"{root}/summary.json")
    assert result.exit_status == 0, result.stderr
    assert list_version_keys(s3, bucket) == sorted(read_remote_files(spark, f"{root}/"))
    assert spark.read.parquet(f"{root}/out").count() == 10


def test_versions_of_a_visible_directory_are_never_deleted(spark, s3_directory):
    with pytest.raises(ValueError, match="hidden"):
        delete_with_versions(HadoopPath(spark, s3_directory))


def test_object_lock_is_refused_in_place(spark, model, s3, create_versioned_bucket):
    bucket = create_versioned_bucket(ObjectLockEnabledForBucket=True)
    upload_parquet(spark, f"s3a://{bucket}/table/part.parquet", build_rows(0, 10))
    retention = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    s3.create_client().put_object_lock_configuration(
        Bucket=bucket, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": retention}
    )
    assert "has Object Lock" in model.assert_transform_fails(f"s3a://{bucket}/table")
    assert [key for key in list_version_keys(s3, bucket) if ".fairpca.lock/" not in key] == ["table/part.parquet"]
