"""Parquet tables in a Hive metastore."""

import pytest

from tests.formats.metastore.test_catalog_columns import (  # noqa: F401
    test_files_keep_the_catalog_order_and_one_result_is_restored,
    test_files_that_lack_a_later_column_are_refused,
    test_restore_is_refused_in_a_copy_without_the_features,
)
from tests.formats.metastore.test_catalog_tables import (  # noqa: F401 (collected here, with this directory's session)
    test_bucketed_table_keeps_its_buckets_and_accepts_a_vector,
    test_external_partitions_cached_table_and_later_inserts,
)
from tests.in_place_tables import build_frame, run_restore, write_days
from tests.integration.lake.remote_files import read_remote_files
from tests.tables.test_output_swaps import (  # noqa: F401
    test_a_catalog_table_is_written_replaced_and_kept_after_a_failure,
)

pytestmark = pytest.mark.integration


@pytest.fixture
def table(tmp_path):
    return write_days(tmp_path / "table")


def test_a_hive_table_on_hdfs_with_a_partition_on_s3(spark, model, name, hdfs_directory, s3_directory):
    spark.sql(
        f"CREATE EXTERNAL TABLE {name} (id bigint, a double, b double) PARTITIONED BY (day date) STORED AS PARQUET "
        f"LOCATION '{hdfs_directory}'"
    )
    for day, first_id, directory in (("2024-01-01", 0, f"{hdfs_directory}/2024/01"), ("2024-01-02", 10, s3_directory)):
        build_frame(spark, first_id, 10).write.parquet(directory)
        spark.sql(f"ALTER TABLE {name} ADD PARTITION (day = '{day}') LOCATION '{directory}'")
    original = read_remote_files(spark, hdfs_directory), read_remote_files(spark, s3_directory)
    assert model.transform(f"table:{name}", "--where", "day > date'2024-01-01'")["files"] == 1
    assert model.transform(f"table:{name}")["files"] == 1
    model.assert_scored(spark.table(name), range(20))
    run_restore(f"table:{name}")
    assert (read_remote_files(spark, hdfs_directory), read_remote_files(spark, s3_directory)) == original
    assert (spark.table(name).columns, spark.table(name).count()) == (["id", "a", "b", "day"], 20)
