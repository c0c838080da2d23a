"""Spark's own listing of files, which is parallel, expands globs and also works under Spark Connect."""

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from fairpca_spark.storage.paths.path import decode_uri, is_hidden


def list_glob_files(spark: SparkSession, pattern: str) -> list[str] | None:
    """Return the URIs of the visible files at or below the matches of `pattern`, or None if it has no match."""
    try:
        uris = list_input_files(spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(pattern))
    except AnalysisException as error:
        if "PATH_NOT_FOUND" in str(error):
            return None
        if "DELTA_INVALID_FORMAT" in str(error):
            return []
        raise
    return [uri for uri in uris if not is_hidden(uri.rpartition("/")[2])]


def list_input_files(frame: DataFrame) -> list[str]:
    return list(map(decode_uri, frame.inputFiles()))
