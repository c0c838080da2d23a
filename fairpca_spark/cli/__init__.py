"""The entry point for spark-submit, the `fairpca` command and Python: parse, open a session, run the job, print."""

import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from fairpca_spark.cli.arguments import find_summary_argument, parse_request
from fairpca_spark.cli.process_state import PROCESS_STATE, add_spark_home_to_path
from fairpca_spark.core.errors import FairPCAError
from fairpca_spark.report.redact import redact_text
from fairpca_spark.report.text import escape_control_characters
from fairpca_spark.spark.overrides import override_value
from fairpca_spark.spark.traces import format_traceback
from fairpca_spark.storage.paths.local import LocalPath
from fairpca_spark.storage.paths.path import is_local_uri
from fairpca_spark.workflows.request import JOBS, Request
from fairpca_spark.workflows.summary_file import get_exit_status, is_summary, record_failure

_logger = logging.getLogger("fairpca_spark")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a job, and return its exit status. An active Spark session is used and left unchanged."""
    arguments = sys.argv[1:] if argv is None else [str(argument) for argument in argv]
    job = next((argument for argument in arguments[:1] if argument in JOBS), None)
    try:
        with record_failure(job, partial(_find_previous_summary, arguments)):
            request = parse_request(arguments)
            add_spark_home_to_path()
            with _print_log_records(request.verbose):
                text, exit_status = _run_request(request)
            print(text)
            for name, path in {"summary": request.summary, "report": request.report}.items():
                if path:
                    print(escape_control_characters(f"Wrote the {name} to {redact_text(path)}"))
            return exit_status
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, FairPCAError):
            _print_to_stderr(f"error: {error}")
        elif isinstance(error, Exception):
            _print_to_stderr(format_traceback(error))
        return get_exit_status(error)


def _run_request(request: Request) -> tuple[str, int]:
    """Return the text to print and the exit status. Imports are late, so that --help does not wait for pyspark."""

    def open_session() -> AbstractContextManager[Any]:
        from fairpca_spark.cli.session import open_job_session

        return open_job_session(request)

    if request.job == "show":
        from fairpca_spark.workflows.show import show_model

        return show_model(request, open_session), 0
    from fairpca_spark.report.terminal import render_text
    from fairpca_spark.workflows.jobs import run_job

    with open_session() as spark:
        summary, exit_status = run_job(spark, request)
    return render_text(summary), exit_status


def _find_previous_summary(arguments: Sequence[str]) -> LocalPath | None:
    """Before Spark has started, only a local file that is already a summary is known to be safe to replace."""
    uri = find_summary_argument(arguments)
    return path if uri and is_local_uri(uri) and is_summary(path := LocalPath(uri)) else None


def _print_to_stderr(message: str) -> None:
    print("\n".join(map(escape_control_characters, redact_text(message).split("\n"))), file=sys.stderr)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_to_stderr(f"note: {record.getMessage()}")


@contextmanager
def _print_log_records(verbose: bool) -> Iterator[None]:
    """Print the log records of this thread to stderr, and not those of jobs in other threads."""
    handler, thread_id = _NoteHandler(logging.INFO if verbose else logging.WARNING), threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread_id)
    with PROCESS_STATE.enter_context(_lower_log_level(handler.level)):
        _logger.addHandler(handler)
        try:
            yield
        finally:
            _logger.removeHandler(handler)


@contextmanager
def _lower_log_level(level: int) -> Iterator[None]:
    """A generator, so that the logger's levels are read on entry, under the lock of PROCESS_STATE."""
    with override_value(_logger.setLevel, min(level, _logger.getEffectiveLevel()), previous_value=_logger.level):
        yield
