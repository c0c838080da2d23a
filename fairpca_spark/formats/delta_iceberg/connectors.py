"""Check that Spark has Delta's or Iceberg's connector, and explain how to add a missing one."""

from pyspark.sql import SparkSession

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.internals import get_spark_version

_PACKAGES = {
    "delta": {
        (3, 5): "io.delta:delta-spark_2.12:3.3.2",
        (4, 0): "io.delta:delta-spark_4.0_2.13:4.4.1",
        (4, 1): "io.delta:delta-spark_4.1_2.13:4.4.1",
        (4, 2): "io.delta:delta-spark_4.2_2.13:4.4.1",
    },
    "iceberg": {
        (3, 5): "org.apache.iceberg:iceberg-spark-runtime-3.5_2.12:1.12.0",
        (4, 0): "org.apache.iceberg:iceberg-spark-runtime-4.0_2.13:1.12.0",
        (4, 1): "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0",
    },
}
_CONF_OPTIONS = {
    "delta": "--conf spark.sql.extensions=io.delta.sql.DeltaSparkSessionExtension "
    "--conf spark.sql.catalog.spark_catalog=org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "iceberg": "--conf spark.sql.extensions=org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions "
    "--conf spark.sql.catalog.NAME=org.apache.iceberg.spark.SparkCatalog, and that catalog's type and warehouse",
}


def require_connector(spark: SparkSession, format: str) -> None:
    if format not in _PACKAGES or _has_connector(spark, format):
        return
    packages, version = _PACKAGES[format], get_spark_version(spark)
    major, minor = version if version in packages else max(packages)
    fallback = f"This release knows of none for Spark {spark.version}. Use Spark {major}.{minor}. "
    raise InputError(
        f"This Spark has no {format.title()} connector. {'' if version in packages else fallback}"
        f"Give spark-submit --packages {packages[major, minor]} {_CONF_OPTIONS[format]}."
    )


def _has_connector(spark: SparkSession, format: str) -> bool:
    # Without a path, an installed connector raises a different error.
    try:
        return bool(spark.read.format(format).load().schema)
    except Exception as error:
        return "DATA_SOURCE_NOT_FOUND" not in str(error)
