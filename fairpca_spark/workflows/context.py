"""The inputs and destinations of a job, which are all validated before it reads a row."""

from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import SparkSession

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.model.fitted import FittedModel
from fairpca_spark.core.options import ColumnOptions
from fairpca_spark.io.loading import load_model
from fairpca_spark.io.resolve import open_sink, open_source, resolve_table
from fairpca_spark.io.saving import validate_model_directory
from fairpca_spark.storage.paths.local import LocalPath
from fairpca_spark.storage.paths.path import StoragePath, is_local_uri
from fairpca_spark.storage.paths.resolve import expand_globs, resolve_path
from fairpca_spark.tables.catalog.table import CatalogTable
from fairpca_spark.tables.in_place import InPlaceWriter
from fairpca_spark.tables.output_validation import validate_no_path_overlap
from fairpca_spark.tables.partitions import PartitionScope
from fairpca_spark.tables.sink import Sink
from fairpca_spark.tables.source import Source
from fairpca_spark.workflows import summary_file
from fairpca_spark.workflows.reference import select_inherited_options
from fairpca_spark.workflows.request import JOB_OPTIONS, Request


@dataclass(frozen=True)
class JobContext:
    spark: SparkSession
    request: Request
    source: Source | None
    in_place_writer: InPlaceWriter | None
    moments_paths: list[StoragePath]
    sink: Sink | None
    destinations: dict[str, StoragePath]
    """The paths that the job writes, by flag."""
    group_table: Source | None
    reference: FittedModel | None

    def load_model(self) -> FittedModel:
        return load_model(resolve_path(self.spark, self.request.model or ""))


def create_job_context(
    spark: SparkSession, request: Request, source: Source | None, in_place_writer: InPlaceWriter | None
) -> JobContext:
    """Resolve the paths of `request`. Raise InputError if a destination overlaps an input or cannot be replaced."""
    written_model, read_model = (request.model, None) if request.job == "fit" else (None, request.model)
    directories = {"--model": written_model, "--save-moments": request.save_moments}
    files = {"--summary": request.summary, "--report": request.report}
    destinations = {flag: resolve_path(spark, uri) for flag, uri in directories.items() if uri}
    destinations |= {flag: _resolve_file_path(spark, flag, uri) for flag, uri in files.items() if uri}
    sink = None
    if source and request.output:
        sink = open_sink(
            spark, request.output, request.output_format, request.overwrite, PartitionScope.from_source(source)
        )
        destinations |= {"--output": sink.location} if sink.location else {}
    moments_paths = list(expand_globs(spark, request.moments))
    validate_no_path_overlap(destinations, source, [*moments_paths, *expand_globs(spark, filter(None, [read_model]))])
    group_table = open_source(spark, request.group_table) if request.group_table else None
    if group_table:
        validate_no_path_overlap(destinations, group_table)
    reference = None
    if request.reference_model:
        reference = load_model(reference_path := resolve_path(spark, request.reference_model))
        # A refit may replace its reference.
        validate_no_path_overlap(
            {flag: path for flag, path in destinations.items() if flag != "--model"}, None, [reference_path]
        )
        request = _inherit_options(request, reference)
    for flag, content_type in (("--model", "model"), ("--save-moments", "moments")):
        if flag in destinations:
            validate_model_directory(destinations[flag], content_type, request.overwrite)
    for flag in files.keys() & destinations.keys():
        summary_file.validate_replaceable_file(destinations[flag], flag, request.overwrite)
    if source and sink:
        sink.recover_interrupted_write()
        for table in filter(None, [source, group_table]):
            sink.validate_target(table)
    return JobContext(
        spark, request, source, in_place_writer, moments_paths, sink, destinations, group_table, reference
    )


def _inherit_options(request: Request, reference: FittedModel) -> Request:
    inherited = select_inherited_options(reference, {name: getattr(request, name) for name in request.given_names})
    # Stored moments have their own columns, and a job that only scans has no k.
    omitted = {*(ColumnOptions.__annotations__ if request.moments else ()), *(["k"] if request.is_scan_only else [])}
    omitted |= {"no_groups"} if request.moments else set()
    names = {option.name for option in JOB_OPTIONS[request.job].values()} - omitted
    values: dict[str, Any] = {
        name: [value] if name == "k" else value for name, value in inherited.items() if name in names
    }
    try:
        return replace(request, **values)
    except InputError as error:
        raise InputError(f"{error} Options that are not given come from --reference-model.") from None


def mark_summary_unfinished(spark: SparkSession, request: Request) -> None:
    """Replace the previous run's summary, which would be mistaken for this run's if the job is killed."""
    if request.summary and summary_file.is_summary(path := _resolve_file_path(spark, "--summary", request.summary)):
        summary_file.write_summary(path, None, {"job": request.job})


def resolve_summary_path(spark: SparkSession, request: Request, source: Source | None) -> StoragePath | None:
    """Validate only --summary, for a job that failed. `source` is None if it failed before opening the input."""
    if not request.summary:
        return None
    path = _resolve_file_path(spark, "--summary", request.summary)
    if not summary_file.is_summary(path):
        names = [None if source else request.input, request.output, request.model, request.save_moments]
        names += [request.group_table, request.reference_model]
        targets = {name: resolve_table(spark, name) for name in (*names, *request.moments) if name}
        tables = {name: target for name, target in targets.items() if isinstance(target, CatalogTable)}
        paths = [*expand_globs(spark, (name for name in targets if name not in tables))]
        paths += [table.location for table in tables.values() if table.exists() and table.location]
        validate_no_path_overlap({"--summary": path}, source, paths)
        summary_file.validate_replaceable_file(path, "--summary", request.overwrite)
    return path


def _resolve_file_path(spark: SparkSession, flag: str, uri: str) -> StoragePath:
    """A `uri` without a scheme is local to the driver, where the job's scheduler or user expects the file."""
    path = LocalPath(uri) if is_local_uri(uri) else resolve_path(spark, uri)
    if not path.has_filesystem:
        raise InputError(f"Under Spark Connect, {flag} takes a local path.")
    return path
