"""The interface of an output, and the validation and row counting that all outputs share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import DataFrame, DataFrameWriter, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, MapType, StringType, StructField, StructType

from fairpca_spark.core.errors import InputError, ModelMismatchError
from fairpca_spark.spark.fields import is_vector
from fairpca_spark.spark.result_columns import RowCounts, format_model_comment, get_model_id, is_same_result_type
from fairpca_spark.spark.sql import get_column
from fairpca_spark.storage.locks import LockCheck
from fairpca_spark.storage.paths.path import StoragePath
from fairpca_spark.tables.model_ids import get_model_ids
from fairpca_spark.tables.partitions import PartitionScope
from fairpca_spark.tables.source import Source

_MICROSECOND_TIMESTAMPS = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}
# Spark's defaults would trim values, and escape quotes with a backslash, which few other readers support.
_LOSSLESS_CSV_OPTIONS = {"escape": '"', "ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}
_WRITER_OPTIONS = {
    "csv": {"header": "true"} | _LOSSLESS_CSV_OPTIONS | _MICROSECOND_TIMESTAMPS,
    "json": {"ignoreNullFields": "false"} | _MICROSECOND_TIMESTAMPS,
}


@dataclass(frozen=True)
class RowCounter:
    """Counts written rows by reading them back.

    An Observation would save the read, but it blocks forever if its listener event is dropped or a connector runs its
    own plan, and it reports whichever action on the DataFrame comes first.
    """

    result_column: str
    skip_invalid: bool
    """Without it no result is null, so no column needs to be read."""

    def count_rows(self, written: DataFrame) -> RowCounts:
        scored = F.count(get_column(self.result_column) if self.skip_invalid else "*")
        scored_count, row_count = written.agg(scored, F.count("*")).collect()[0]
        return RowCounts(scored_count, row_count - scored_count)

    def count_files(
        self, directory: StoragePath, format: str, frame: DataFrame, partition_columns: list[str]
    ) -> RowCounts:
        """`directory` has the files that Spark wrote from `frame`, and no others."""
        fields = [field for field in frame.schema if field.name not in partition_columns]
        reader = frame.sparkSession.read.format(format).option("recursiveFileLookup", "true")
        if format == "csv":
            fields = [StructField(field.name, StringType()) for field in fields]
            reader = reader.options(header=True, escape='"', multiLine=True, maxColumns=len(fields) + 1)
        return self.count_rows(reader.schema(StructType(fields)).load(directory.escaped_uri))


@dataclass
class Sink(ABC):
    spark: SparkSession
    format: str
    overwrite: bool
    scope: PartitionScope
    open_existing: Callable[[], Source]

    def __post_init__(self) -> None:
        self.check_lock: LockCheck = lambda: None  # Replaced by `hold_lock` if the output has a lock.
        self.has_published = False  # Set by a write that records the model ids only after it has published the scores.

    @property
    @abstractmethod
    def location(self) -> StoragePath | None:
        """The output's directory, or None if that is unknown before the write."""

    @property
    @abstractmethod
    def exists(self) -> bool:
        """Must be a `cached_property`, so that the validation and the write see the same state until `refresh`."""

    @cached_property
    def existing_table(self) -> Source:
        """The output as a source, cached until `refresh`."""
        return self.open_existing()

    @abstractmethod
    def _acquire_lock(self, stack: ExitStack) -> None:
        """If the output has a lock, enter it on `stack`, set `check_lock`, and then call `refresh`."""

    @abstractmethod
    def write_frame(self, frame: DataFrame, counter: RowCounter) -> RowCounts:
        """Call inside `hold_lock`, after validation. The old rows remain until all of `frame` is written."""

    def refresh(self) -> None:
        for name in ("exists", "existing_table"):
            vars(self).pop(name, None)

    def recover_interrupted_write(self) -> None:  # noqa: B027 (a connector's commit is atomic)
        """Complete or roll back what a killed job left. Call without the lock, before `validate_target`."""

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """The caller repeats every check inside, since another job may have written the output meanwhile."""
        self.refresh()
        with ExitStack() as stack:
            self._acquire_lock(stack)
            yield

    @property
    def partition_columns(self) -> list[str]:
        """The partition columns of the files to write."""
        return self.scope.schema.names

    def create_writer(self, frame: DataFrame) -> DataFrameWriter:
        return (
            frame.write.format(self.format)
            .options(**_WRITER_OPTIONS.get(self.format, {}))
            .partitionBy(*self.partition_columns)
        )

    @property
    def replaces_partitions(self) -> bool:
        """Whether only the partitions that are written are replaced."""
        return self.exists and self.scope.where is not None

    def validate_target(self, source: Source) -> None:
        """Raise InputError if the output cannot be created or replaced, for any model."""
        if self.exists and not self.overwrite:
            raise InputError(f"{self!r} already exists. Choose another --output, or replace it with --overwrite.")
        if not self.replaces_partitions:
            return
        if not self.scope.selects_whole_partitions:
            raise InputError(
                f"With --where, --overwrite replaces whole partitions of {self!r}, so the filter may read only "
                f"partition columns: {', '.join(map(repr, self.scope.schema.names)) or 'the input has none'}."
            )
        existing = self.existing_table
        old_names, new_names = (
            [name.lower() for name in names] for names in (existing.partition_columns, self.scope.schema.names)
        )
        if old_names != new_names or existing.format != self.format:
            raise InputError(
                f"{self!r} is {existing.format} partitioned by {old_names}, and the partitions to write are "
                f"{self.format} partitioned by {new_names}. Choose another --output."
            )

    def validate_types(self, fields: Iterable[StructField]) -> None:
        for field in fields:
            is_nested = isinstance(field.dataType, ArrayType | MapType | StructType)
            if (self.format == "csv" and is_nested) or (
                self.format in ("csv", "iceberg") and is_vector(field.dataType)
            ):
                raise InputError(
                    f"A {self.format} output cannot store column {field.name!r}, of type "
                    f"{field.dataType.simpleString()}. Choose another --output-format or --output-type, or use "
                    "--drop-features or --keep-columns to omit it."
                )

    def validate_columns(self, schema: StructType) -> None:
        """Raise InputError unless rows of `schema`, whose metadata has the model ids, fit the output."""
        if not self.replaces_partitions:
            return
        old_fields, new_fields = (
            {field.name.lower(): field for field in fields} for fields in (self.existing_table.schema, schema)
        )
        new_models = set(map(get_model_id, schema))
        for key, field in old_fields.items():
            model_id = get_model_id(field)
            if model_id and (
                model_id != get_model_id(new_fields[key]) if key in new_fields else model_id not in new_models
            ):
                raise ModelMismatchError(
                    f"Column {field.name!r} of {self!r} contains scores of model {model_id}, which must not be mixed "
                    "with scores of another model. Omit --where to replace the whole output, or choose another "
                    "--output.",
                    model_id,
                )
        self._validate_column_names(
            schema,
            "Every partition must have the same columns. Keep the options that chose them, such as --output-column, "
            "--output-type and --drop-features, or omit --where to replace the whole output.",
        )
        for name, model_id in get_model_ids(schema).items():
            self._validate_result_column(old_fields[name.lower()], schema[name], model_id)

    def _validate_column_names(self, schema: StructType, remedy: str) -> None:
        if differing := set(map(str.lower, self.existing_table.schema.names)) ^ set(map(str.lower, schema.names)):
            raise InputError(f"The rows to write and {self!r} differ in column {min(differing)!r}. {remedy}")

    def _validate_result_column(self, old: StructField, new: StructField, model_id: str) -> None:
        if self.format in ("parquet", "orc") and not is_same_result_type(old.dataType, new.dataType):
            raise InputError(
                f"Column {old.name!r} is {old.dataType.simpleString()} in {self!r} and {new.dataType.simpleString()} "
                "in the partitions to write. Keep its --output-type and --output-dtype, or omit --where to "
                "replace the whole output."
            )
        if (
            not get_model_id(old)
            and not self.existing_table.load_frame().where(get_column(old.name).isNotNull()).isEmpty()
        ):
            raise InputError(
                f"Column {old.name!r} of {self!r} has values but no model id, so they may be another model's. Omit "
                f"--where to replace the whole output. If it is a table and the values are model {model_id}'s, you "
                f"can instead set the column's comment to {format_model_comment(new)!r}."
            )

    def has_scores_of(self, model_id: str) -> bool:
        """Return whether the output now has scores of `model_id`. A write can fail after publishing them."""
        if self.has_published:
            return True
        self.refresh()
        with suppress(Exception):  # An error here must not mask the write's error.
            self.recover_interrupted_write()
            return self.exists and model_id in map(get_model_id, self.existing_table.schema)
        return False

    def reject_empty_input(self) -> None:
        """Call when there are no rows to write."""
        if self.exists:
            raise InputError(f"The input has no rows, so --overwrite would leave {self!r} empty. It is unchanged.")


@dataclass(repr=False)
class PathSink(Sink):
    directory: StoragePath

    def __repr__(self) -> str:
        return repr(self.directory)

    @property
    def location(self) -> StoragePath:
        return self.directory
