"""Find from a query's plan which files, rows and stored columns it reads. No public call of Spark proves that.

An operator, a connector, an extension or an option that is not on an allowlist here leaves the query to Spark.
"""

import json
import re
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from fairpca_spark.core.features import ColumnPath
from fairpca_spark.spark.failures import UnreachableError, summarize_error
from fairpca_spark.spark.internals import JVM_CALL_ERRORS, get_partition_count, is_connect, iter_scala
from fairpca_spark.spark.sql import select_with_aliases

FieldKeys = tuple[str | int, ...]
"""The name or the field id by which a file stores each part of a column's path."""

# Any other extension may enforce access rules while it plans or runs a query.
_EXTENSIONS = {
    "io.delta.sql.DeltaSparkSessionExtension",
    "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
}
_PARQUET_FORMAT = "org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat"
_DELTA_FORMAT = "org.apache.spark.sql.delta.DeltaParquetFileFormat"
_ICEBERG_SCAN = "org.apache.iceberg.spark.source.SparkBatchQueryScan"
# These select files or a snapshot, or apply only to writing. Any other may have credentials or change decoded values.
_READ_OPTIONS = {
    *("path", "paths", "basepath", "recursivefilelookup", "pathglobfilter", "modifiedbefore", "modifiedafter"),
    *("mergeschema", "ignoremissingfiles", "versionasof", "timestampasof"),
    *("compression", "parquet.compression", "serialization.format", "partitionoverwritemode", "maxrecordsperfile"),
}
_REQUIRED_OPTION_VALUES = {"ignorecorruptfiles": "false", "parquet.page.verify-checksum.enabled": "true"}
_REQUIRED_SETTINGS = {"spark.sql.caseSensitive": "false", "spark.sql.files.ignoreCorruptFiles": "false"}
# With these in a field's metadata, Spark fills a missing column with a default, or may match it by id.
_UNSUPPORTED_FIELD_KEYS = {"EXISTS_DEFAULT", "parquet.field.id"}
_MAX_ICEBERG_FIELD_ID = 2147483447  # The ids above it are reserved for metadata columns, such as _file.
_FILE_SPLIT_PATTERN = re.compile(r"path: (?P<uri>\S+), range: (?P<start>\d+)-(?P<end>\d+), ")
_METADATA_COLUMN = "_metadata"
_SEPARATOR = uuid.uuid4().hex


@contextmanager
def _translate_inspection_errors() -> Iterator[None]:
    """Spark's own reader raises the error again if the query itself is at fault."""
    try:
        yield
    except (*JVM_CALL_ERRORS, PySparkException) as error:
        raise UnreachableError(f"the query's plan cannot be inspected: {summarize_error(error)}") from error


class _Split(NamedTuple):
    uri: str
    length: int
    min_file_size: int


class ScanPlan(ABC):
    """Filters and projections over one scan of Parquet files. A method raises UnreachableError if it is not sure."""

    has_encoded_uris: bool
    """Whether the URIs from `select_positions` are percent-encoded."""
    _position_columns: Sequence[str]

    def __init__(self, frame: DataFrame, execution: Any, operators: list[Any]) -> None:
        self.frame, self._execution, self._operators, self._scan = frame, execution, operators[:-1], operators[-1]
        self._jvm: Any = frame.sparkSession._jvm
        self.root_uris, self._keys_by_path = self._inspect_table()

    @_translate_inspection_errors()
    def find_stored_keys(self, paths: list[ColumnPath]) -> list[FieldKeys | None]:
        """Return None for each of the frame's columns `paths` whose values are not exactly those in the files."""
        outputs = zip(self.frame.columns, _list_outputs(self._execution.sparkPlan()), strict=True)
        column_ids = {name: attribute_id for name, (_, attribute_id) in outputs}
        traced = {path[0]: column_ids[path[0]] for path in paths}
        for operator in self._operators:
            if _get_class_name(operator) == "ProjectExec":
                traced = _trace_projection(operator, traced)
        names = {attribute_id: name for name, attribute_id in _list_outputs(self._scan)}
        return [
            self._keys_by_path.get((names[traced[path[0]]], *path[1:])) if path[0] in traced else None for path in paths
        ]

    @cached_property
    @_translate_inspection_errors()
    def whole_file_sizes(self) -> dict[str, int] | None:
        """The size of each file by its URI, or None unless the frame has each row of those files once."""
        if "FilterExec" in map(_get_class_name, self._operators) or self._scan.subqueries().nonEmpty():
            return None
        sizes: Counter[str] = Counter()
        read_bytes: Counter[str] = Counter()
        for split in self._iter_splits():
            if split is None:
                return None
            sizes[split.uri] = max(sizes[split.uri], split.min_file_size)
            read_bytes[split.uri] += split.length
        return sizes if read_bytes <= sizes else None

    @_translate_inspection_errors()
    def select_positions(self, columns: list[Column]) -> DataFrame:
        """Return each row's file URI, that file's size or 0 if it is immutable, its index there, and `columns`."""
        *operators, relation = _list_operators(self._get_logical_plan())
        plan = self._add_metadata_columns(relation)
        metadata = plan.output().drop(relation.output().size())
        for operator in reversed(operators):
            name = _get_class_name(operator)
            if name == "Project":
                plan = operator.copy(self._concatenate_sequences(operator.projectList(), metadata), plan)
            elif name == "Filter":
                plan = operator.copy(operator.condition(), plan)
            elif name not in ("SubqueryAlias", "View"):
                raise UnreachableError(f"the query has a {name} operator")
        spark = self.frame.sparkSession
        dataset_class = getattr(self._jvm, self.frame._jdf.getClass().getName())
        frame = DataFrame(dataset_class.ofRows(spark._jsparkSession, plan), spark)
        frame = select_with_aliases(frame, [*map(F.expr, self._position_columns), *columns])
        get_partition_count(frame)  # Plan it now, since a connector may reject the added columns.
        return frame

    def _concatenate_sequences(self, *sequences: Any) -> Any:
        items = self._jvm.java.util.ArrayList()
        for sequence in sequences:
            items.addAll(self._jvm.scala.collection.JavaConverters.seqAsJavaList(sequence))
        return self._jvm.PythonUtils.toSeq(items)

    @abstractmethod
    def _inspect_table(self) -> tuple[list[str], dict[ColumnPath, FieldKeys]]:
        """Return the table's root paths, and the keys of each column that Spark reads from the files alone."""

    @abstractmethod
    def _iter_splits(self) -> Iterator[_Split | None]:
        """Yield None for a split whose rows may not all count."""

    @abstractmethod
    def _get_logical_plan(self) -> Any: ...

    @abstractmethod
    def _add_metadata_columns(self, relation: Any) -> Any: ...


class _FileScanPlan(ScanPlan):
    """A directory, a catalog's Parquet table or a Delta table. Deletion vectors are planned as a filter."""

    _position_columns = tuple(f"{_METADATA_COLUMN}.{name}" for name in ("file_path", "file_size", "row_index"))
    has_encoded_uris = True

    def _inspect_table(self) -> tuple[list[str], dict[ColumnPath, FieldKeys]]:
        relation = self._scan.relation()
        file_format = relation.fileFormat()
        format_class = file_format.getClass().getName()
        if format_class not in (_PARQUET_FORMAT, _DELTA_FORMAT):
            raise UnreachableError(f"the table is read by {format_class.rpartition('.')[2]}")
        for key in _format_each(relation.options().keys()):
            required_value = _REQUIRED_OPTION_VALUES.get(key.lower())
            if key.lower() not in _READ_OPTIONS and required_value != relation.options().apply(key).lower():
                raise UnreachableError(f"only Spark applies the option {key!r}")
        is_delta = format_class == _DELTA_FORMAT
        mapping_mode = file_format.columnMappingMode().name() if is_delta else "none"
        mapping_key = {"name": "delta.columnMapping.physicalName", "id": "delta.columnMapping.id"}.get(mapping_mode)
        partition_names = {field["name"].lower() for field in json.loads(relation.partitionSchema().json())["fields"]}

        def get_key(field: dict[str, Any]) -> str | int | None:
            if _UNSUPPORTED_FIELD_KEYS & field["metadata"].keys():
                return None
            return field["metadata"].get(mapping_key) if mapping_key else field["name"]

        schema = json.loads((file_format.referenceSchema() if is_delta else relation.dataSchema()).json())
        keys = {path: keys for path, keys in _iter_keys(schema, get_key) if path[0].lower() not in partition_names}
        return _format_each(relation.location().rootPaths()), keys

    def _iter_splits(self) -> Iterator[_Split | None]:
        wrap_array = self._jvm.scala.Predef.genericWrapArray
        for partition in iter_scala(self._scan.inputRDD().filePartitions()):
            for match in map(_FILE_SPLIT_PATTERN.match, _format_each(wrap_array(partition.files()))):
                yield match and _Split(
                    unquote(match["uri"]), int(match["end"]) - int(match["start"]), int(match["end"])
                )

    def _get_logical_plan(self) -> Any:
        return self._execution.optimizedPlan()  # Delta has selected a snapshot and its files, and does not repeat that.

    def _add_metadata_columns(self, relation: Any) -> Any:
        if _METADATA_COLUMN in dict(_list_outputs(relation)):
            raise UnreachableError(f"the query reads {_METADATA_COLUMN}")
        files = relation.relation()
        file_format = files.fileFormat()
        if "row_index" not in file_format.createFileMetadataCol().dataType().catalogString():
            # Delta offers it only if the protocol allows deletion vectors. This copy of the protocol is never stored.
            delta = self._jvm.org.apache.spark.sql.delta
            feature = getattr(getattr(delta, "DeletionVectorsTableFeature$"), "MODULE$")
            protocol = file_format.protocol().merge(
                self._jvm.PythonUtils.toSeq([delta.actions.Protocol.forTableFeature(feature)])
            )
            file_format = file_format.copy(protocol, *_list_copy_arguments(file_format)[1:])
            files = files.copy(*_list_copy_arguments(files)[:4], file_format, files.options(), files.sparkSession())
        output = self._concatenate_sequences(
            relation.output(), self._jvm.PythonUtils.toSeq([file_format.createFileMetadataCol()])
        )
        return relation.copy(files, output, *_list_copy_arguments(relation)[2:])


class _IcebergScanPlan(ScanPlan):
    _position_columns = ("_file", "0", "_pos")
    has_encoded_uris = False

    def _inspect_table(self) -> tuple[list[str], dict[ColumnPath, FieldKeys]]:
        scan_class = self._scan.scan().getClass().getName()
        if scan_class != _ICEBERG_SCAN:
            raise UnreachableError(f"the table is read by {scan_class.rpartition('.')[2]}")
        table = self._scan.table().table()
        if (io_class := _get_class_name(table.io())) != "HadoopFileIO":
            raise UnreachableError(f"the catalog's {io_class} may have other credentials than Hadoop's")
        settings = _format_each(self.frame.sparkSession._jsparkSession.conf().getAll().keys())
        if any(key.startswith("spark.sql.catalog.") and ".hadoop." in key for key in settings):
            raise UnreachableError("a catalog has its own Hadoop settings")
        if _get_class_name(table.encryption()) != "PlaintextEncryptionManager":
            raise UnreachableError("the table is encrypted")
        if self._scan.inputPartitions().isEmpty():
            raise UnreachableError("the query reads no file")
        # Spark takes the value of an identity partition from the manifest, and a file need not have it.
        partition_ids = {field_id for spec in table.specs().values() for field_id in spec.identitySourceIds()}

        def get_key(field: dict[str, Any]) -> int | None:
            is_stored = field["id"] not in partition_ids and field["id"] <= _MAX_ICEBERG_FIELD_ID
            return field["id"] if is_stored and "initial-default" not in field else None

        # The scan's schema is that of its snapshot under time travel, and the current one otherwise.
        partition = self._scan.inputPartitions().head()
        projection = partition.projection() if "projection" in dir(partition) else partition.expectedSchema()
        schema = json.loads(self._jvm.org.apache.iceberg.SchemaParser.toJson(projection))
        return [table.location()], dict(_iter_keys(schema, get_key))

    def _iter_splits(self) -> Iterator[_Split | None]:
        for partition in iter_scala(self._scan.inputPartitions()):
            for task in partition.taskGroup().tasks().toArray():
                file, has_delete_files = task.file(), task.filesCount() > 1
                yield None if has_delete_files else _Split(file.path(), task.length(), file.fileSizeInBytes())

    def _get_logical_plan(self) -> Any:
        return self._execution.analyzed()  # The optimized scan has fixed columns.

    def _add_metadata_columns(self, relation: Any) -> Any:
        return relation.withMetadataColumns()


@_translate_inspection_errors()
def inspect_scan(frame: DataFrame) -> ScanPlan:
    """Raise UnreachableError, with the cause as a clause, unless `frame` selects from one table of Parquet files."""
    spark = frame.sparkSession
    if is_connect(spark):
        raise UnreachableError("Spark Connect gives no access to a query's plan")
    extensions = set(str(spark.conf.get("spark.sql.extensions", "")).replace(",", " ").split()) - _EXTENSIONS
    if extensions:
        raise UnreachableError(f"the extension {min(extensions)} may apply access rules")
    for key, value in _REQUIRED_SETTINGS.items():
        if str(spark.conf.get(key)).lower() != value:
            raise UnreachableError(f"only Spark applies the setting {key}")
    execution = frame._jdf.queryExecution()
    if not execution.analyzed().deterministic():
        raise UnreachableError("the query is not deterministic")
    *operators, scan = _list_operators(execution.sparkPlan())
    plan_class = {"FileSourceScanExec": _FileScanPlan, "BatchScanExec": _IcebergScanPlan}.get(_get_class_name(scan))
    if unknown := set(map(_get_class_name, operators)) - {"ProjectExec", "FilterExec"}:
        raise UnreachableError(f"the query has a {min(unknown)} operator")
    if plan_class is None:
        raise UnreachableError(f"the query's rows come from a {_get_class_name(scan)} operator")
    return plan_class(frame, execution, [*operators, scan])


def _list_operators(plan: Any) -> list[Any]:
    """Return `plan` and its descendants, down to the first that does not have exactly one child."""
    operators = [plan]
    while (children := operators[-1].children()).size() == 1:
        operators.append(children.head())
    return operators


def _list_copy_arguments(case_class: Any) -> list[Any]:
    """Their number differs among versions."""
    return list(map(case_class.productElement, range(case_class.productArity())))


def _list_outputs(operator: Any) -> list[tuple[str, str]]:
    """Return the name and the id of each output attribute. Only the id is the same in every operator."""
    return [text.rpartition("#")[::2] for text in _format_each(operator.output())]


def _trace_projection(projection: Any, attribute_ids: dict[str, str]) -> dict[str, str]:
    """Replace each id by that of the input attribute that `projection` passes through or renames, or else drop it."""
    expressions, outputs = projection.projectList(), _list_outputs(projection)
    indices = {attribute_id: index for index, (_, attribute_id) in enumerate(outputs)}
    texts, traced = _format_each(expressions), {}
    for name, attribute_id in attribute_ids.items():
        index = indices[attribute_id]
        if texts[index] == "#".join(outputs[index]):
            traced[name] = attribute_id
        elif _get_class_name(child := expressions.apply(index).child()) == "AttributeReference":
            traced[name] = child.toString().rpartition("#")[2]
    return traced


def _iter_keys(
    struct: dict[str, Any], get_key: Callable[[dict[str, Any]], str | int | None]
) -> Iterator[tuple[ColumnPath, FieldKeys]]:
    """Yield the path and keys of each field of `struct`, in Spark's or Iceberg's JSON, unless `get_key` gives None."""
    for field in struct["fields"]:
        if (key := get_key(field)) is not None:
            yield (field["name"],), (key,)
            if isinstance(field["type"], dict) and field["type"]["type"] == "struct":
                for path, keys in _iter_keys(field["type"], get_key):
                    yield (field["name"], *path), (key, *keys)


def _format_each(collection: Any) -> list[str]:
    """Call the JVM once for all items, since a table may have thousands of columns or files."""
    return text.split(_SEPARATOR) if (text := collection.mkString(_SEPARATOR)) else []


def _get_class_name(java_object: Any) -> str:
    return str(java_object.getClass().getSimpleName())
