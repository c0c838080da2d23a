"""Record which rows of a source a scan read, so that stored moments can be checked for overlap."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from fairpca_spark.core.statistics.overlap import Provenance
from fairpca_spark.core.statistics.row_statistics import SAMPLE_SIZE
from fairpca_spark.spark.sql import contains_identifier, get_column
from fairpca_spark.tables.files.source import FileSource
from fairpca_spark.tables.source import Source

_MIN_ROWS_PER_TEXT_VALUE = 10


def read_provenance(source: Source, row_count: int) -> Provenance:
    names = [name for name in source.schema.names if contains_identifier(source.where or "", name)]
    if isinstance(source, FileSource):
        root, listing = source.listing.root, source.listing
        # A rewritten partition has new file names, so a whole directory is recorded as such.
        paths = [
            (root / name).resolve_links()
            for name in (listing.files if source.selection.pattern else listing.partitions)
        ]
        names = [] if source.filters_whole_partitions else names
    else:
        paths, names = source.storage_paths, list(dict.fromkeys([*names, *source.partition_columns]))
    rows, samples = source.read_rows_to_scan() if names else None, {}
    for name in names:
        if rows and name in rows.columns:
            sample = _sample_values(rows, name)
            # Text that few rows share, such as an address, could be recovered from its hashes.
            if (
                len(sample) < min(SAMPLE_SIZE, row_count / _MIN_ROWS_PER_TEXT_VALUE + 1)
                or source.schema[name].dataType != T.StringType()
            ):
                samples[name.lower()] = sample
    return Provenance([path.uri.rstrip("/") for path in paths], samples, is_filtered=bool(names))


def _sample_values(rows: DataFrame, name: str) -> list[int]:
    # As text, a value keeps its hash when its type is widened. A timestamp's text depends on the time zone.
    value = get_column(name) if rows.schema[name].dataType == T.TimestampType() else get_column(name).cast("string")
    return [row[0] for row in rows.select(F.xxhash64(value).alias("hash")).distinct().sort("hash").take(SAMPLE_SIZE)]
