"""The data files of a table that is a directory, a file or a glob, and their partitions."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from fairpca_spark.core.errors import InputError
from fairpca_spark.spark.failures import translate_spark_errors
from fairpca_spark.spark.fields import quote_identifier
from fairpca_spark.spark.sql import VARIABLE_PREFIX, get_column
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.tables.partitions import (
    build_partition_frame,
    infer_partition_type,
    is_partition_path,
    parse_partition_path,
    parse_partition_value,
    select_directories,
)

_UNBOUND_VARIABLE = "${__fairpca_unbound}"
_STRICT_OPTIONS = {
    "ignoreCorruptFiles": "false",
    "ignoreMissingFiles": "false",
    "parquet.page.verify-checksum.enabled": "true",
}


@dataclass(frozen=True)
class FileListing:
    root: StoragePath
    files: list[str]
    """Relative to the root."""
    partition_schema: T.StructType
    is_complete: bool
    """Whether these are all the files that Spark would find below the root."""

    @classmethod
    def from_files(cls, root: StoragePath, files: list[str], is_complete: bool) -> "FileListing":
        partitions = {
            directory: parse_partition_path(directory) for directory in dict.fromkeys(map(posixpath.dirname, files))
        }
        first_directory, keys = next(
            ((directory, list(values)) for directory, values in partitions.items() if values), ("", [])
        )
        for directory, values in partitions.items():
            if keys and (list(values) != keys or not is_partition_path(directory)):
                raise InputError(
                    f"{root!r} is not one partitioned table: the files in {root / directory!r} are not in "
                    f"directories named {'/'.join(f'{key}=...' for key in keys)} directly below it, as in "
                    f"{first_directory!r}. Give the table's root directory, or a glob."
                )
        texts_by_key = {
            key: {text for values in partitions.values() if (text := values[key]) is not None} for key in keys
        }
        return cls(
            root,
            files,
            T.StructType([T.StructField(key, infer_partition_type(texts_by_key[key])) for key in keys]),
            is_complete,
        )

    @cached_property
    def partitions(self) -> dict[str, dict[str, Any]]:
        """The typed partition values of each directory that contains files."""
        data_types = {field.name: field.dataType for field in self.partition_schema}
        return {
            directory: {
                key: parse_partition_value(text, data_types[key])
                for key, text in parse_partition_path(directory).items()
            }
            for directory in dict.fromkeys(map(posixpath.dirname, self.files))
        }

    def select_files(self, files: list[str]) -> "FileListing":
        return replace(self, files=files, is_complete=self.is_complete and len(files) == len(self.files))

    def prune_partitions(self, spark: SparkSession, where: str) -> "FileListing":
        """`where` must read only partition columns."""
        selected = select_directories(build_partition_frame(spark, self.partition_schema, self.partitions), where)
        return self.select_files([file for file in self.files if posixpath.dirname(file) in selected])

    def with_partition_columns(self, schema: T.StructType) -> T.StructType:
        """Append the partition columns to `schema`. As in Spark, they override file columns of the same name."""
        keys = {name.lower() for name in self.partition_schema.names}
        return T.StructType([*(field for field in schema if field.name.lower() not in keys), *self.partition_schema])

    def read_frame(
        self, spark: SparkSession, format: str, options: dict[str, str], schema: T.StructType | None
    ) -> DataFrame:
        """`schema` is the files' schema. If it is None, Spark infers it."""
        layout_options = {"basePath": self.root.uri} if self.partition_schema else {"recursiveFileLookup": "true"}
        reader = spark.read.format(format).options(**options | layout_options | _STRICT_OPTIONS)
        corrections = self._find_misdecoded_values()
        with translate_spark_errors():
            schema = reader.load(self._paths).schema if schema is None else schema
            frame = self._load_with_schema(reader, format, self.with_partition_columns(schema))
        for key, replacements in corrections.items():
            frame = frame.replace(replacements, subset=[quote_identifier(key)])
        return frame

    def _load_with_schema(self, reader: DataFrameReader, format: str, schema: T.StructType) -> DataFrame:
        if format not in ("parquet", "orc") or VARIABLE_PREFIX not in schema.simpleString():
            return reader.schema(schema).load(self._paths)
        # These readers get the schema through a Hadoop Configuration, which expands variables in the column names, so
        # that those columns read as null. Expansion stops at the first unbound variable; the filter keeps it unpruned.
        guarded = T.StructType([T.StructField(_UNBOUND_VARIABLE, T.IntegerType()), *schema])
        return (
            reader.schema(guarded)
            .load(self._paths)
            .where(get_column(_UNBOUND_VARIABLE).isNull())
            .drop(_UNBOUND_VARIABLE)
        )

    def _find_misdecoded_values(self) -> dict[str, dict[Any, Any]]:
        """Return, for each partition column, a map from the value that Spark decodes to the correct value.

        pyarrow and others write `é` in a directory name as `%C3%A9`, which Spark decodes as two Latin-1 characters.
        """
        corrections: dict[str, dict[Any, Any]] = defaultdict(dict)
        for directory in self.partitions:
            values, spark_values = parse_partition_path(directory), parse_partition_path(directory, "latin-1")
            if "" in values.values() or values.keys() != spark_values.keys():
                raise InputError(
                    f"Spark cannot read the partition {self.root / directory!r}, whose value is empty or whose "
                    "column name is percent-encoded. Rename the directory."
                )
            for key, value in values.items():
                if value != spark_values[key]:
                    corrections[key][spark_values[key]] = value
        return corrections

    def read_lines(self, spark: SparkSession, **options: str) -> DataFrame:
        """Return the columns `line`, with each line of text, and `file`, with its URI."""
        return self._read_text(spark, options).selectExpr("value as line", "_metadata.file_path as file")

    def find_line_number(self, spark: SparkSession, file: str, condition: Column) -> int | None:
        """Return the number, from 1, of the first `line` of `file` that meets `condition`. It takes one pass."""
        lines = (
            self.select_files([file])
            ._read_text(spark, {})
            .select(
                F.col("value").alias("line"),
                F.col("_metadata.file_block_start").alias("offset"),
                F.monotonically_increasing_id().alias("id"),  # consecutive within a file split
            )
        )
        splits = lines.groupBy("offset").agg(F.count("*"), F.min(F.when(condition, F.col("id"))) - F.min("id"))
        line_number = 1
        for _, line_count, match_index in sorted(splits.collect()):
            if match_index is not None:
                return line_number + match_index
            line_number += line_count
        return None

    def _read_text(self, spark: SparkSession, options: dict[str, str]) -> DataFrame:
        return spark.read.format("text").options(recursiveFileLookup=True, **options).load(self._paths)

    @property
    def _paths(self) -> list[str]:
        return [self.root.escaped_uri] if self.is_complete else [(self.root / file).escaped_uri for file in self.files]
