"""`fairpca show`: describe a saved model, with no JVM where Python can open its path."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from fairpca_spark.core.errors import InputError
from fairpca_spark.core.model.fitted import FittedModel
from fairpca_spark.io.loading import load_model, read_model
from fairpca_spark.report.terminal import render_model_text
from fairpca_spark.spark.failures import UnreachableError, translate_spark_errors
from fairpca_spark.storage.paths.local import LocalPath
from fairpca_spark.storage.paths.path import is_local_uri
from fairpca_spark.workflows import summary_file
from fairpca_spark.workflows.reference import get_model_options
from fairpca_spark.workflows.request import Request

SessionOpener = Callable[[], AbstractContextManager[Any]]


def show_model(request: Request, open_session: SessionOpener) -> str:
    """Write any --summary and --report, and return the text to print."""
    files = _resolve_files(request)
    model = _load_model(request.model or "", open_session)
    settings = get_model_options(model) | (model.summary["source"] or {})
    if request.report:
        summary_file.write_report(files["--report"], model.summary, model.projection, settings)
    if request.summary:
        summary_file.write_summary(files["--summary"], 0, model.summary)
    return render_model_text(model.summary, settings)


def _resolve_files(request: Request) -> dict[str, LocalPath]:
    files: dict[str, LocalPath] = {}
    other_paths = [LocalPath(request.model)] if request.model and is_local_uri(request.model) else []
    for flag, uri in {"--summary": request.summary, "--report": request.report}.items():
        if uri:
            if not is_local_uri(uri):
                raise InputError(f"For show, {flag} takes a local path.")
            path = files[flag] = LocalPath(uri)
            if any(other.resolve_links().overlaps_path(path.resolve_links()) for other in other_paths):
                raise InputError(
                    f"{flag} {path!r} is inside --model, or is another option's file. Use a separate path."
                )
            path.validate_writable()
            summary_file.validate_replaceable_file(path, flag, request.overwrite)
            other_paths.append(path)
    return files


def _load_model(uri: str, open_session: SessionOpener) -> FittedModel:
    try:
        return read_model(uri)
    except UnreachableError:  # Spark may have the filesystem's client or its credentials.
        from fairpca_spark.storage.paths.resolve import resolve_path

        with open_session() as spark, translate_spark_errors():
            return load_model(resolve_path(spark, uri))
