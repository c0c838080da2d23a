"""Spark's daemon for Python workers, with the slow imports done once and not after each kill."""

import pandas  # noqa: F401
import pyspark.worker  # noqa: F401
from pyspark.daemon import manager

import fairpca_spark.formats.parquet.rewrite.operations  # noqa: F401

if __name__ == "__main__":
    manager()
