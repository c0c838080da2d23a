"""Scan every line of the CSV files once, since a quoted line break or an invalid byte may occur anywhere.

Spark can split a file among tasks only if no value spans lines.
"""

import re

from pyspark.sql import Column, Row, SparkSession
from pyspark.sql import functions as F

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.iterables import group_values
from fairpca_spark.formats.csv.layout import build_encoding_error
from fairpca_spark.formats.csv.options import CsvOptions
from fairpca_spark.formats.text_files import decode_file_uri, locate_record
from fairpca_spark.spark.internals import supports_spark_feature
from fairpca_spark.tables.files.listing import FileListing

_MULTILINE_OPTIONS = {"multiline": "true", "unescapedquotehandling": "RAISE_ERROR"}


def group_files_by_escape(
    spark: SparkSession, listing: FileListing, separator: str, options: CsvOptions
) -> list[tuple[FileListing, dict[str, str]]]:
    """Return the files of each escape character, with the options that Spark's reader needs for them."""
    quote = options.quote or '"'
    if not options.has_single_byte_newline:
        return [(listing, _MULTILINE_OPTIONS | {"escape": quote})]
    statistics = _collect_line_statistics(spark, listing, separator, quote, options)
    escapes = _choose_escapes(listing.files, statistics, quote, options)
    for file, escape in escapes.items():
        if file in statistics:
            _validate_encoding_and_quotes(spark, listing, statistics[file], separator, quote, escape, options.encoding)
    multiline_escapes = {
        escape
        for file, escape in escapes.items()
        if file in statistics and _get_odd_line_counts(statistics[file], escape).opening
    }
    return [
        (listing.select_files(files), {"escape": escape} | (_MULTILINE_OPTIONS if escape in multiline_escapes else {}))
        for escape, files in group_values((escape, file) for file, escape in escapes.items()).items()
    ]


def _collect_line_statistics(
    spark: SparkSession, listing: FileListing, separator: str, quote: str, options: CsvOptions
) -> dict[str, Row]:
    """Return one row of statistics for each file that contains a quote or an invalid byte."""
    line, is_valid = F.col("line"), _is_valid_text(spark, options.encoding)
    quote_pattern, separator_pattern = re.escape(quote), re.escape(separator)
    lines = listing.read_lines(spark).where(~is_valid | (line.contains(quote) & F.lit(bool(options.quote))))
    statistics = lines.groupBy("file").agg(
        F.bool_and(is_valid).alias("is_valid_text"),
        F.bool_or(line.rlike(rf"\\{quote_pattern}[^{separator_pattern}{quote_pattern}]")).alias("has_escaped_quote"),
        F.bool_or(line.rlike(rf"[^\\{separator_pattern}]{quote_pattern}{quote_pattern}")).alias("has_doubled_quote"),
        _count_odd_lines(separator, quote, escape=None).alias("raw"),
        _count_odd_lines(separator, quote, escape="\\").alias("unescaped"),
    )
    return {decode_file_uri(listing, row.file): row for row in statistics.collect()}


def _choose_escapes(files: list[str], statistics: dict[str, Row], quote: str, options: CsvOptions) -> dict[str, str]:
    """Return the escape character of each file. A file that shows neither convention follows the other files."""
    default = options.spark_options.get("escape") or (
        "\\" if any(map(_has_backslash_escapes, statistics.values())) else quote
    )
    doubled = {file for file, row in statistics.items() if row.has_doubled_quote and not _has_backslash_escapes(row)}
    return {file: quote if file in doubled and "escape" not in options.spark_options else default for file in files}


def _validate_encoding_and_quotes(
    spark: SparkSession, listing: FileListing, statistics: Row, separator: str, quote: str, escape: str, encoding: str
) -> None:
    if not statistics.is_valid_text:
        location = locate_record(spark, listing, statistics.file, ~_is_valid_text(spark, encoding))
        raise build_encoding_error(location, encoding)
    counts = _get_odd_line_counts(statistics, escape)
    if counts.total % 2 and counts.opening > counts.closing:
        # If several values span lines, the counts do not identify the unclosed one.
        condition = _classify_line(separator, quote, escape)["opening"] if counts.opening == 1 else None
        raise InputError(
            f"{locate_record(spark, listing, statistics.file, condition)} has a quote that is never closed, so the "
            "rows after it would be read as one value. Correct the file, or give --option quote= if its quotes are "
            "literal characters."
        )


def _get_odd_line_counts(statistics: Row, escape: str) -> Row:
    return statistics.unescaped if escape == "\\" else statistics.raw


def _has_backslash_escapes(statistics: Row) -> bool:
    raw = statistics.raw
    return bool(statistics.has_escaped_quote or (raw.opening > raw.closing and statistics.unescaped.total < raw.total))


def _is_valid_text(spark: SparkSession, encoding: str) -> Column:
    if encoding != "utf-8":
        return F.lit(True)
    return F.expr(
        "is_valid_utf8(line)"
        if supports_spark_feature(spark, "is_valid_utf8")
        else "cast(line as binary) = encode(line, 'UTF-8')"
    )


def _count_odd_lines(separator: str, quote: str, escape: str | None) -> Column:
    conditions = _classify_line(separator, quote, escape)
    return F.struct(*(F.count_if(condition).alias(name) for name, condition in conditions.items()))


def _classify_line(separator: str, quote: str, escape: str | None) -> dict[str, Column]:
    """Return whether the column `line` has an odd number of quotes, and whether it can then open or close a value."""
    line = F.regexp_replace("line", r"\\.", "") if escape == "\\" else F.col("line")
    is_odd = (F.length(line) - F.length(F.replace(line, F.lit(quote)))) % 2 == 1
    quote, separator = re.escape(quote), re.escape(separator)
    return {
        "total": is_odd,
        "opening": is_odd & line.rlike(rf"(^|{separator}) *{quote}"),
        "closing": is_odd & line.rlike(rf"^([^{quote}]++|{quote}{quote})*+(?<!{separator}){quote}({separator}|$)"),
    }
