"""Files on S3 or HDFS through Hadoop's client, as another writer would see them."""

from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq

from fairpca_spark.storage.paths.hadoop import HadoopPath


def upload_parquet(spark, uri, columns, **options):
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), buffer, **options)
    path = HadoopPath(spark, uri)
    with closing(path.filesystem.create(path.java_path, True)) as stream:
        stream.write(buffer.getvalue().to_pybytes())
    return path


def read_remote_files(spark, uri):
    """Return the bytes of every file below `uri`, including hidden ones."""
    directory = HadoopPath(spark, uri)
    statuses, files = directory.filesystem.listFiles(directory.java_path, True), {}
    while statuses.hasNext():
        name = directory.get_relative_path(statuses.next().getPath().toString())
        files[name] = b"".join((directory / name).read_lines())
    return files
