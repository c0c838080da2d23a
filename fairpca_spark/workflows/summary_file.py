"""The `--summary` and `--report` files. A summary describes the latest run, even if that failed or was killed."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TYPE_CHECKING

from fairpca_spark.core.errors import FairPCAError, InputError, ModelMismatchError
from fairpca_spark.core.summary import Summary
from fairpca_spark.report.redact import redact_text
from fairpca_spark.storage.paths.path import StoragePath

if TYPE_CHECKING:  # NumPy is slow to import, and --help loads this module.
    from fairpca_spark.core.model.projection import Projection

SIGNATURE = '{\n "format": "fairpca-summary"'
EXIT_INTERRUPTED = 130


def write_summary(path: StoragePath, exit_status: int | None, content: Mapping[str, object]) -> None:
    """`exit_status` is None for a job that has started and not ended."""
    text = json.dumps({"format": "fairpca-summary", "exit_status": exit_status, **content}, indent=1)
    path.resolve_links().write_lines([text.encode()])


def write_report(
    path: StoragePath, summary: Summary, projection: "Projection | None", settings: dict[str, object]
) -> None:
    from fairpca_spark.report.html import render_html  # matplotlib is slow to import.

    path.resolve_links().write_lines([render_html(summary, projection, settings).encode()])


def _read_first_lines(path: StoragePath) -> bytes:
    """Return enough of a summary or a report to compare with its signature."""
    return b"".join(islice(path.read_lines(), 3))


def is_summary(path: StoragePath) -> bool:
    return path.is_file() and _read_first_lines(path).startswith(SIGNATURE.encode())


def validate_replaceable_file(path: StoragePath, flag: str, overwrite: bool) -> None:
    """A previous summary or report is replaced without `overwrite`, so that a rerun needs no extra flag."""
    if not path.exists():
        return
    if path.list_files() != [""]:
        raise InputError(f"{flag} {path!r} is not a regular file. Give the path of a file.")
    if flag == "--summary":
        signature = SIGNATURE
    else:
        from fairpca_spark.report.html import SIGNATURE as signature
    content = _read_first_lines(path)
    if content and not content.startswith(signature.encode()) and not overwrite:
        raise InputError(f"{flag} {path!r} already exists. Choose another file, or replace it with --overwrite.")


@contextmanager
def record_failure(job: str | None, find_path: Callable[[], StoragePath | None]) -> Iterator[None]:
    """Write any failure to the path that `find_path` returns. It returns None or raises if no path is safe to write."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        with suppress(Exception):  # A second failure must not mask the first.
            if path := find_path():
                write_summary(path, get_exit_status(error), {"job": job, **_describe_failure(error)})
        raise


def get_exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return EXIT_INTERRUPTED
    return error.exit_status if isinstance(error, FairPCAError) else FairPCAError.exit_status


def _describe_failure(error: BaseException) -> dict[str, object]:
    # The text of an unclassified exception may quote a record.
    message = redact_text(str(error)) if isinstance(error, FairPCAError) else type(error).__name__
    existing_model_id = error.existing_model_id if isinstance(error, ModelMismatchError) else None
    return {"failure": message, "existing_model_id": existing_model_id}
