"""Inputs that are a file, a directory or a glob."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.failures import summarize_error
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.tables.files.listing import FileListing
from fairpca_spark.tables.model_ids import attach_model_ids, read_model_ids
from fairpca_spark.tables.source import Source


@dataclass(frozen=True)
class FileSelection:
    """The files, format and reader options that an `--input` path resolves to."""

    listing: FileListing
    pattern: str
    """Relative to `listing.root`: a glob, a file name, or empty for the whole directory."""
    format: str
    options: dict[str, str]


class FileSource(Source):
    format: str

    def __init__(self, spark: SparkSession, files: FileSelection, where: str | None) -> None:
        super().__init__(spark, files.format, where)
        self.selection = files
        self.options = dict(files.options)
        self.listing = (
            files.listing.prune_partitions(spark, where) if where and self.filters_whole_partitions else files.listing
        )
        if not self.listing.files:
            raise InputError(f"The input is empty: no partition of {self.listing.root!r} matches --where {where!r}.")

    @property
    def partition_columns(self) -> list[str]:
        return self.listing.partition_schema.names

    @property
    def partition_schema(self) -> StructType:
        return self.selection.listing.partition_schema  # `schema` would read the rows of a text format.

    @property
    def storage_paths(self) -> list[StoragePath]:
        return [(self.listing.root / file).resolve_links() for file in self.listing.files]

    def load_frame(self) -> DataFrame:
        return self.listing.read_frame(self.spark, self.format, self._get_reader_options(), self._stored_schema)

    def overlaps_path(self, destination: StoragePath) -> bool:
        listing = self.selection.listing
        root = listing.root.resolve_links()
        if destination.contains_path(root):
            return True
        if (relative := root.find_relative_path(destination)) is not None:
            patterns = re.sub(r"\{[^}]*\}", "*", self.selection.pattern).split("/") if self.selection.pattern else []
            if all(map(fnmatchcase, relative.split("/"), patterns)):
                return True
        if destination.exists() and any(
            destination.is_prefix_of((root / file).resolve_links()) for file in listing.files
        ):
            return True
        # A link or a mount may give one subdirectory of the input a path outside the root.
        enclosing = [destination] if self.selection.pattern else [destination, *destination.ancestors]
        inodes = {path.get_inode() for path in enclosing} - {None}
        return any((root / subdirectory).get_inode() in inodes for subdirectory in listing.partitions)

    def _get_reader_options(self) -> dict[str, str]:
        return {"mergeSchema": "true"} | self.options

    def _infer_schema(self) -> StructType:
        return self.listing.read_frame(self.spark, self.format, self._get_reader_options(), None).schema

    @cached_property
    def _stored_schema(self) -> StructType:
        try:
            schema = self._infer_schema()
        except Exception as error:
            if isinstance(error, InputError) or not (
                isinstance(error, AnalysisException) or "CANNOT_MERGE" in str(error)
            ):
                raise
            raise InputError(
                f"Spark cannot read {self.listing.root!r} as {self.format}: {summarize_error(error)}"
            ) from None
        return attach_model_ids(schema, read_model_ids(self.listing.root))
