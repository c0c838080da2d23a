"""Detect a table's format from its files, and distinguish data files from sidecar files."""

import codecs
import re
from collections.abc import Iterable

from fairpca_spark.spark.failures import AccessDeniedError, classify_failure
from fairpca_spark.storage.errors import suppress_matching
from fairpca_spark.storage.paths.path import StoragePath

TRANSACTIONAL_FORMATS = ("delta", "iceberg")

# Each group is named after its format.
_SUFFIX_PATTERN = re.compile(
    r"\.(?:(?P<parquet>parquet|parq|pq)|(?P<orc>orc)|(?P<csv>csv|tsv|tab|psv)|(?P<json>json|jsonl|ndjson))"
    r"(?:\.(?:gz|gzip|bz2|deflate|snappy|lz4|zst|zstd))?$",
    re.IGNORECASE,
)
_SIDECAR_FILE_PATTERN = re.compile(
    r"(readme|license|licence|notice|manifest|schema|metadata|checksums?)(\.(txt|json|rst))?|thumbs\.db|desktop\.ini"
    r"|.*(\.(md|crc|md5|sha1|sha256|ya?ml|toml|html|lock|done|success)|_\$folder\$)"
)
_FORMATS_BY_LOG_DIRECTORY = {"_delta_log": "delta", ".hoodie": "hudi", "_spark_metadata": "stream"}


def detect_format_by_suffix(name: str) -> str | None:
    return match.lastgroup if (match := _SUFFIX_PATTERN.search(name)) else None


def detect_format_by_content(head: bytes) -> str:
    if head.startswith(b"PAR1") and head[4:5] not in (b",", b";", b"|", b"\t"):
        return "parquet"
    if head.startswith(b"ORC") and not head[:64].isascii():
        return "orc"
    return "json" if head.removeprefix(codecs.BOM_UTF8).lstrip()[:1] in (b"{", b"[") else "csv"


def select_data_files(files: Iterable[str]) -> list[str]:
    """Return `files` without documentation and checksums. A file that could contain rows is always kept."""
    candidates = [file for file in files if not _SIDECAR_FILE_PATTERN.fullmatch(file.rpartition("/")[2].lower())]
    formats = set(map(detect_format_by_suffix, candidates)) - {None}
    ignored_suffixes = (".txt", ".log") if formats & {"parquet", "orc"} else (".log",) if "csv" in formats else ()
    return [file for file in candidates if not file.lower().endswith(ignored_suffixes)]


def detect_table_format(directory: StoragePath) -> str | None:
    """Return `delta`, `iceberg`, `hudi` or `stream` if `directory` has a log that lists its data files, else None."""
    for log_directory, table_format in _FORMATS_BY_LOG_DIRECTORY.items():
        if (directory / log_directory).exists():
            return table_format
    return "iceberg" if any(".metadata.json" in name for name in (directory / "metadata").list_children()) else None


def find_enclosing_table(directories: Iterable[StoragePath]) -> tuple[StoragePath, str] | None:
    for directory in directories:
        # A user may have read access to a table and not to its parent directories.
        with suppress_matching(Exception, lambda error: isinstance(classify_failure(error), AccessDeniedError)):
            if table_format := detect_table_format(directory):
                return directory, table_format
    return None
