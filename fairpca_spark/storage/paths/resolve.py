"""Resolve a user's path or URI to a StoragePath, as Spark would."""

import re
from collections.abc import Callable, Iterable, Iterator
from weakref import WeakKeyDictionary

from pyspark.sql import SparkSession

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.internals import is_connect
from fairpca_spark.storage.paths.hadoop import LOCAL_FILESYSTEM_CLASSES, HadoopPath, get_default_filesystem
from fairpca_spark.storage.paths.local import LocalPath
from fairpca_spark.storage.paths.path import StoragePath, is_glob, split_uri
from fairpca_spark.storage.paths.spark_listing import list_glob_files

# No bucket's name has `:` or `@`. A secret key may have `/`.
_S3_USER_INFO_PATTERN = re.compile(r"s3[an]?://(?:[^/]*@|[^/]*:.*@)", re.IGNORECASE)

# Cached, since creating a HadoopPath copies the whole Hadoop configuration.
_has_plain_local_filesystem: WeakKeyDictionary[SparkSession, bool] = WeakKeyDictionary()


def resolve_path(spark: SparkSession, uri: str) -> StoragePath:
    """A bare path is on Spark's default filesystem."""
    if not uri.strip():
        raise InputError("A path is empty. Is a variable in the command not set?")
    if _S3_USER_INFO_PATTERN.match(uri):
        raise InputError(
            "An S3 URI must not contain credentials. Set spark.hadoop.fs.s3a.access.key and "
            "spark.hadoop.fs.s3a.secret.key, or put them in a JCEKS store."
        )
    if is_connect(spark):
        from fairpca_spark.storage.paths.connect import ConnectPath  # imports pandas, which is slow

        return ConnectPath(spark, uri)
    prefix = split_uri(uri)[0] or get_default_filesystem(spark)
    if not prefix.startswith("file:"):
        return HadoopPath(spark, uri)
    local_path = LocalPath(uri)
    if spark not in _has_plain_local_filesystem:
        _has_plain_local_filesystem[spark] = HadoopPath(spark, "file:/").filesystem_class in LOCAL_FILESYSTEM_CLASSES
    return local_path if _has_plain_local_filesystem[spark] else HadoopPath(spark, "file:/") / local_path.path


def expand_globs(spark: SparkSession, uris: Iterable[str]) -> Iterator[StoragePath]:
    """Replace each glob in `uris` by its matches that contain a file. An existing path is never treated as a glob."""
    for path in (resolve_path(spark, uri) for uri in uris):
        files = list_glob_files(spark, path.uri) if is_glob(path.path) and not path.exists() else None
        depth = path.path.count("/")
        matches = {"/".join(split_uri(file)[1].split("/")[: depth + 1]) for file in files or ()}
        yield from [path / match for match in sorted(matches)] or [path]


def create_head_reader(spark: SparkSession, root: StoragePath) -> Callable[[str, int], tuple[bytes, bool]]:
    """Return `HadoopPath.read_head` as a function of a file's path relative to `root` and a size."""
    directory = root if hasattr(root, "read_head") else HadoopPath(spark, root.uri)
    return lambda relative_path, size: (directory / relative_path).read_head(size)
