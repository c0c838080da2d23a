"""Format detection from file names, leading bytes and log directories, without Spark."""

import pytest

from fairpca_spark.storage.paths.local import LocalPath
from fairpca_spark.tables.format_detection import (
    detect_format_by_content,
    detect_format_by_suffix,
    detect_table_format,
    find_enclosing_table,
    select_data_files,
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("part-0.snappy.parquet", "parquet"),
        ("rows.PQ", "parquet"),
        ("rows.orc", "orc"),
        ("rows.tsv.gz", "csv"),
        ("rows.csv.json", "json"),
        ("rows.jsonl.zstd", "json"),
        ("rows.csv.bak", None),
        ("rows.gz", None),
        ("parquet", None),
    ],
)
def test_format_is_detected_by_suffix(name, expected):
    assert detect_format_by_suffix(name) == expected


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (b"PAR1\x15\x00", "parquet"),
        (b"ORC\x0a\x80", "orc"),
        (b"ORCID,name\n", "csv"),
        (b'{"a": 1}', "json"),
        (b"\xef\xbb\xbf\n [", "json"),
        (b"PAR1,PAR2\n1,2\n", "csv"),
        (b"", "csv"),
    ],
)
def test_format_is_detected_by_content(head, expected):
    assert detect_format_by_content(head) == expected


@pytest.mark.parametrize(
    ("data_files", "sidecar_files"),
    [
        (["day=1/rows.parquet", "000000_0"], ["README.md", "day=1/schema.json", "notes.txt", "job.log"]),
        (["rows.csv", "more.txt"], ["job.log", "rows.csv.sha256"]),
        (["rows.json", "events.log"], ["LICENSE"]),
    ],
)
def test_sidecar_files_are_omitted(data_files, sidecar_files):
    assert select_data_files([*sidecar_files, *data_files]) == data_files


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("_delta_log/0.json", "delta"),
        ("metadata/v1.metadata.json", "iceberg"),
        (".hoodie/hoodie.properties", "hudi"),
        ("_spark_metadata/0", "stream"),
        ("metadata/generation=1", None),
    ],
)
def test_table_format_is_detected_by_its_log(tmp_path, file, expected):
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).touch()
    root = LocalPath(str(tmp_path))
    assert detect_table_format(root) == expected
    assert find_enclosing_table([root / "day=1", root]) == ((root, expected) if expected else None)
