from pyspark.sql.conf import RuntimeConfig

from fairpca_spark import FairPCA
from tests.in_place_tables import build_frame


def test_fit_accepts_auto_as_the_shuffle_partition_count(spark, monkeypatch):
    """Apache Spark rejects this value of Databricks, so the session only reports it."""
    get_setting = RuntimeConfig.get

    def get_with_auto(config, key, *default):
        return "auto" if key == "spark.sql.shuffle.partitions" else get_setting(config, key, *default)

    monkeypatch.setattr(RuntimeConfig, "get", get_with_auto)
    shuffled = build_frame(spark, 0, 50).repartition("a")  # Its partition count is not known before it runs.
    assert FairPCA(k=1, inputCols=["a", "b"], noGroups=True).fit(shuffled).summary.rows == 50
