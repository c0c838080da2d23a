"""Identify a bad record of a CSV or JSON file by its position. It may be personal data, so no message shows it."""

from urllib.parse import unquote

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

from fairpca_spark.tables.files.listing import FileListing


def decode_file_uri(listing: FileListing, uri: str) -> str:
    """Return the entry of `listing.files` for the percent-encoded `uri`."""
    return listing.root.get_relative_path(unquote(uri))


def locate_record(
    spark: SparkSession, listing: FileListing, uri: str, line: Column | int | None, column_number: int | None = None
) -> str:
    """Return a record's file, line and column for an error message.

    `line` is the line number, None if that is unknown, or a condition that finds the line in one pass over the file.
    """
    file = decode_file_uri(listing, uri)
    line_number = line if isinstance(line, int | None) else listing.find_line_number(spark, file, line)
    column = f", column {column_number:,}" if column_number else ""
    return repr(listing.root / file) + ("" if line_number is None else f" (line {line_number:,}{column})")


def hash_first_line(record: Column) -> Column:
    """Return a key by which to find the line that starts `record`, without putting its text in a query plan."""
    return F.xxhash64(F.regexp_extract(record, r"^[\s\uFEFF]*([^\r\n]*)", 1))
