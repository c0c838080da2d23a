"""Read CSV files of one layout through Spark, with every column as text and no row silently dropped or shifted."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from fairpca_spark.formats.csv.layout import CsvLayout, parse_rows
from fairpca_spark.formats.csv.options import CsvOptions
from fairpca_spark.formats.csv.quoting import group_files_by_escape
from fairpca_spark.formats.text_files import hash_first_line, locate_record
from fairpca_spark.spark.failures import SQL_ERROR_PREFIX
from fairpca_spark.spark.fields import quote_identifier
from fairpca_spark.tables.files.listing import FileListing

CSV_SQL_CONF = {
    # With either optimization Spark stops parsing a row early, and so does not detect that it is ragged.
    "spark.sql.csv.parser.columnPruning.enabled": "false",
    "spark.sql.csv.filterPushdown.enabled": "false",
    "spark.sql.legacy.javaCharsets": "true",
}

RAGGED_ROW_MESSAGE = "A row has too few or too many fields"

_RAGGED_COLUMN = "__fairpca_ragged"
_CELL_SEPARATOR = "\x1f"
_BYTE_ORDER_MARK = "\ufeff"  # Concatenated files have one before each header.


@dataclass(frozen=True)
class CsvRecords:
    """The records of files that share a layout and an escape character, ragged ones included."""

    frame: DataFrame
    listing: FileListing
    layout: CsvLayout
    options: CsvOptions
    escape: str

    def select_data_rows(self) -> DataFrame:
        """Return the data rows. An action that reads a ragged one fails with RAGGED_ROW_MESSAGE."""
        message = f"{SQL_ERROR_PREFIX}{RAGGED_ROW_MESSAGE} ({len(self.layout.names):,} are expected) in "
        is_data = (
            F.when(_is_blank_or_preamble(self.layout), False)
            .when(F.col(_RAGGED_COLUMN).isNull(), True)
            .otherwise(F.raise_error(F.concat(F.lit(message), F.input_file_name())))
        )
        return self.frame.where(is_data).drop(_RAGGED_COLUMN)

    def describe_ragged_row(self) -> str | None:
        """Return the file, line and column of a ragged row, or None if there is none. It reads the files again."""
        ragged = self.frame.where(F.col(_RAGGED_COLUMN).isNotNull() & ~_is_blank_or_preamble(self.layout))
        row = ragged.select(F.input_file_name(), _RAGGED_COLUMN, hash_first_line(F.col(_RAGGED_COLUMN))).first()
        if row is None:
            return None
        uri, record, line_hash = row
        line, encoding = F.col("line"), self.options.encoding
        line = line if encoding == "utf-8" else F.decode(line.cast("binary"), encoding)
        condition = hash_first_line(line) == line_hash if self.options.has_single_byte_newline else None
        location = locate_record(self.frame.sparkSession, self.listing, uri, condition)
        count, expected_count = self._count_fields(record), len(self.layout.names)
        if count is None or count == expected_count:
            return f"{location} has a row without the expected {expected_count:,} fields."
        return (
            f"{location} has a row of {count:,} fields, where {expected_count:,} are expected: column "
            f"{min(count, expected_count) + 1:,} is {'missing' if count < expected_count else 'extra'}."
        )

    def _count_fields(self, record: str) -> int | None:
        quote = self.options.quote
        text = record.replace(self.escape + quote, quote * 2) if quote else record
        try:
            return len(next(parse_rows(text, self.layout.separator, quote, self.layout.is_padded))[1])
        except (csv.Error, StopIteration):
            return None


def read_csv(spark: SparkSession, listing: FileListing, layout: CsvLayout, options: CsvOptions) -> Iterator[CsvRecords]:
    layout_options = {
        "sep": layout.separator,
        "quote": options.quote,
        "encoding": options.encoding,
        "header": str(bool(layout.preamble)).lower(),  # Spark skips one row, and a filter drops the others.
        "ignoreleadingwhitespace": str(layout.is_padded).lower(),
        "maxcolumns": str(2 * len(layout.names) + 20480),
        "columnnameofcorruptrecord": _RAGGED_COLUMN,
    }
    schema = T.StructType([T.StructField(name, T.StringType()) for name in (*layout.column_names, _RAGGED_COLUMN)])
    for files, quote_options in group_files_by_escape(spark, listing, layout.separator, options):
        frame = files.read_frame(spark, "csv", layout_options | quote_options | options.spark_options, schema)
        yield CsvRecords(frame, files, layout, options, quote_options["escape"])


def _is_blank_or_preamble(layout: CsvLayout) -> Column:
    columns = list(map(quote_identifier, layout.column_names))
    # Testing the first cell first avoids concatenating the cells of nearly every row.
    first_cell = F.trim(F.coalesce(F.col(columns[0]), F.lit("")))
    joined_cells = F.regexp_replace(
        F.expr(f"concat_ws('{_CELL_SEPARATOR}', {', '.join(columns)})"), rf"[\s{_CELL_SEPARATOR}{_BYTE_ORDER_MARK}]", ""
    )
    skipped_rows = [("",), *(row for row in layout.preamble if not layout.can_be_data(row))]
    first_values = [prefix + row[0].strip(" ") for row in skipped_rows for prefix in ("", _BYTE_ORDER_MARK)]
    joined_values = [re.sub(r"\s", "", "".join(row), flags=re.ASCII) for row in skipped_rows]
    return first_cell.isin(first_values) & joined_cells.isin(joined_values)
