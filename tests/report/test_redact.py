from pathlib import Path

import pytest

from fairpca_spark.report.redact import redact_settings, redact_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3a://KEY:SECRET@bucket/table", "s3a://***@bucket/table"),
        ("s3a://KEY:SEC/R+ET@SECRET@bucket/table", "s3a://***@bucket/table"),
        ("s3a://KEY:12/SECRET@bucket/table", "s3a://***@bucket/table"),
        ("ftp://me:my SECRET@host/table", "ftp://***@host/table"),
        ("ftp://me@example.org:SEC/RET@host/table", "ftp://***@host/table"),
        ("HTTPS://SECRET@host/table", "HTTPS://***@host/table"),
        ("abfss://me:SECRET@account/table", "abfss://***@account/table"),
        ("https://host/t.csv?X-Amz-Signature=SECRET&x=1", "https://host/t.csv?***"),
        ("https://host/t.csv?SECRET", "https://host/t.csv?***"),
        ("wasbs://box@account/t?sv=1&sig=SECRET%3D", "wasbs://box@account/t?***"),
        ("gs://bucket/t#token=SECRET", "gs://bucket/t#***"),
        ("sc://host:15002/;token=SECRET", "sc://host:15002/;***"),
        ("jdbc:sqlserver://host;password={my SECRET}", "jdbc:sqlserver://host;***"),
        ("jdbc:oracle:thin:me/SECRET@host:1521", "jdbc:oracle:thin:***@host:1521"),
        ("No 's3a://K:SECRET@a/x', nor 's3a://b/y?sig=SECRET'.", "No 's3a://***@a/x', nor 's3a://b/y?***'."),
    ],
)
def test_credentials_are_redacted_and_path_is_kept(text, expected):
    assert redact_text(text) == expected
    assert redact_text(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://host:443/t?user=me@example.org&sig=SECRET",
        "s3a://me:SECRET?SECRET@host/t?sig=SECRET",
        "s3a://me:SECRET;SECRET@host/t",
        "s3a://a/x,s3a://me:SECRET@b/y",
        "jdbc:postgresql://host:5432/db?password=SECRET@SECRET",
    ],
)
def test_ambiguous_uri_leaks_no_secret(text):
    assert "SECRET" not in redact_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "/data/day=2024-01-0?/part-*.parquet",
        "s3a://bucket/day=0?/hour=1",
        "s3a://bucket/owner=me@example.org/t",
        "file:///data/me@example.org/t",
        "abfss://box@account.dfs.core.windows.net/t",
        "hdfs://node:8020/t is missing. Ask me@example.org?",
        "table:catalog.db.name",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_text(text) == text


def test_reader_options_are_redacted_unless_known_non_secret():
    settings = {
        "option": {"header": "true", "inferSchema": True, "pwd": "SECRET", "x": 7, "basePath": "s3a://K:SECRET@b/t"},
        "moments": ("s3a://K:SECRET@b/m",),
        "model": Path("/models/m"),
        "k": 3,
        "where": None,
    }
    assert redact_settings(settings) == {
        "option": {"header": "true", "inferSchema": True, "pwd": "***", "x": "***", "basePath": "s3a://***@b/t"},
        "moments": ["s3a://***@b/m"],
        "model": "/models/m",
        "k": 3,
        "where": None,
    }
    assert redact_settings({"option": ["pwd=SECRET"]}) == {"option": ["***"]}
