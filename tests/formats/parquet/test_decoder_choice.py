"""Which of Spark and pyarrow decodes a Parquet file, and what a job may then use."""

import base64
import os
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

from tests.job_helpers import FAIR_TABLE, assert_fit_fails, assert_fit_optimal, write_parquet

pytestmark = pytest.mark.usefixtures("work")

MODIFIED_AFTER = ["--option", "modifiedAfter=2020-01-01T00:00:00"]


class Base64KmsClient(encryption.KmsClient):
    def wrap_key(self, key_bytes, master_key_identifier):
        return base64.b64encode(key_bytes)

    def unwrap_key(self, wrapped_key, master_key_identifier):
        return base64.b64decode(wrapped_key)


def write_old_and_new_file(columns, **options):
    for name in ("1", "2"):
        write_parquet(f"t/{name}.parquet", columns, **options)
    os.utime("t/1.parquet", (1e9, 1e9))


@pytest.mark.parametrize("compression", ["snappy", "brotli"])
def test_unused_encrypted_column_is_ignored(compression):
    properties = encryption.CryptoFactory(lambda _: Base64KmsClient()).file_encryption_properties(
        encryption.KmsConnectionConfig(),
        encryption.EncryptionConfiguration(footer_key="f", column_keys={"c": ["ssn"]}, plaintext_footer=True),
    )
    write_parquet(
        "t.parquet", FAIR_TABLE | {"ssn": ["x"] * 4}, encryption_properties=properties, compression=compression
    )
    for reader in ("arrow", "spark"):
        assert assert_fit_optimal("t.parquet", "--reader", reader)["rows"] == 4


def test_option_is_rejected_where_pyarrow_decodes():
    write_old_and_new_file(FAIR_TABLE, compression="brotli")
    message = assert_fit_fails("t", *MODIFIED_AFTER)
    assert "Only pyarrow can decode" in message
    assert "--option 'modifiedafter'" in message


def test_option_may_exclude_the_file_that_gives_the_schema():
    write_old_and_new_file(FAIR_TABLE | {"at": pa.array([datetime(2024, 1, 1)] * 4, pa.timestamp("us"))})
    assert assert_fit_optimal("t", *MODIFIED_AFTER, "--output", "out")["rows"] == 4
    assert pq.read_table("out").num_rows == 4


@pytest.mark.parametrize("file_name", ["input_file_name()", "_metadata.file_name"])
def test_file_name_in_sql_with_a_float16_column(spark, file_name):
    write_old_and_new_file(FAIR_TABLE | {"half": np.ones(4, np.float16)})
    condition = f"{file_name} LIKE '%1.parquet'"
    if spark.version.startswith("3."):
        assert "Only pyarrow can decode" in assert_fit_fails("t", "--where", condition)
    else:
        assert assert_fit_optimal("t", "--where", condition)["rows"] == 4
    assert "Only pyarrow can decode" in assert_fit_fails("t", "--where", f"half > 0 AND {condition}")


def test_stored_column_named_metadata_is_readable():
    write_old_and_new_file(FAIR_TABLE | {"_metadata": [1] * 4}, compression="brotli")
    assert assert_fit_optimal("t", "--where", "_metadata = 1")["rows"] == 8
