"""A Delta or Iceberg table as an input, by its path."""

from functools import cached_property

from pyspark.sql import DataFrame, SparkSession

from fairpca_spark.formats.delta_iceberg.connectors import require_connector
from fairpca_spark.formats.parquet.planned.source import PlannedSource
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.tables.catalog.lineage import (
    FILES_TABLE,
    contains_any_file,
    list_storage_paths,
    may_contain_data_files,
)
from fairpca_spark.tables.catalog.table import CatalogTable
from fairpca_spark.tables.source import Source


class TransactionalSource(Source, PlannedSource):
    def __init__(
        self, spark: SparkSession, root: StoragePath, format: str, options: dict[str, str], where: str | None
    ) -> None:
        require_connector(spark, format)
        super().__init__(spark, format, where)
        self.root = root
        self._reader = spark.read.format(format).options(**options)

    def load_frame(self) -> DataFrame:
        return self._reader.load(self.root.uri)

    @cached_property
    def partition_columns(self) -> list[str]:
        if self.format == "delta":
            return CatalogTable.from_delta_path(self.spark, self.root).partition_columns
        partitions = self._reader.load(f"{self.root.uri}#partitions")
        names = partitions.select("partition.*").columns if "partition" in partitions.columns else []
        return [name for name in names if name in self.schema.names]

    def overlaps_path(self, destination: StoragePath) -> bool:
        return any(destination.overlaps_path(path) for path in self.storage_paths) or (
            self.format == "iceberg"
            and may_contain_data_files(destination)
            and contains_any_file(destination, self.spark.read.format("iceberg").load(f"{self.root.uri}#{FILES_TABLE}"))
        )

    @cached_property
    def storage_paths(self) -> list[StoragePath]:
        return [self.root.resolve_links(), *list_storage_paths(self._load_unfiltered_frame(), [])]
