"""Classify failures: invalid input (exit 2), a concurrent writer (exit 4), or a transient error (exit 1)."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import unquote

from fairpca_spark.core.errors import ConflictError, FairPCAError, InputError
from fairpca_spark.spark.overrides import override_value
from fairpca_spark.spark.traces import get_exception_lines, mask_quoted_values, summarize_message

SQL_ERROR_PREFIX = "fairpca input error: "
"""Starts the text of a `raise_error` whose remainder is the message of an InputError."""


class UnreachableError(InputError):
    """Python cannot read a file by itself, or is not sure to read what Spark would. Spark may be able to read it."""


class UnavailableError(UnreachableError):
    """Python's connection to the storage failed. Spark may be able to connect, and a retry may succeed."""

    exit_status = FairPCAError.exit_status


class AccessDeniedError(InputError):
    """The storage or the catalog denies a request of this identity."""


class TransientError(FairPCAError):
    """Throttling, a server error, a timeout or an exhausted resource: a retry may succeed."""


class _AnalysisError(InputError):
    """Spark rejects a query before it runs."""


def _match_http_status(codes: str) -> str:
    """Return a pattern for the HTTP status `codes`, as the AWS, Azure and Google SDKs, Arrow and boto3 print them."""
    return rf"""(?:Status Code: |HTTP status |error occurred \(|Operation failed: "[^"]*", |Exception: )(?:{codes})\b"""


# An error from an executor arrives as traceback text, which has only the name of its class.
_ERROR_CLASSES_BY_NAME = {
    error_class.__name__: error_class
    for error_class in (
        FairPCAError,
        InputError,
        ConflictError,
        UnreachableError,
        UnavailableError,
        AccessDeniedError,
        TransientError,
    )
}
_RAISED_IN_PYTHON = re.compile(rf"^fairpca_spark[\w.]*\.({'|'.join(_ERROR_CLASSES_BY_NAME)}): (.*)")
_RAISED_IN_SQL = re.compile(rf"(?:Exception:|Exception\)|\]) {SQL_ERROR_PREFIX}(.*?)(?: SQLSTATE: \w+)?$")
_UNREADABLE_FILE = re.compile(
    r"(?:while reading file|Could not read footer for file:?(?: FileStatus\{path=)?|Malformed ORC file) ?"
    r"(\S+?)(?:[.;](?:\s|$)|\s|$)"
)
_MISSING_FILE = re.compile(r"FILE_NOT_EXIST|FileNotFoundException")
_UNOPENABLE_FILE = re.compile(r"\((?:Permission denied|Too many open files)\)")
_MALFORMED_RECORD = re.compile(r"\[MALFORMED_(?:CSV_)?RECORD|BadRecordException|TextParsingException|jackson\.core\.")
_CONFLICT = re.compile(
    r"\[DELTA_(?:CONCURRENT|METADATA_CHANGED|PROTOCOL_CHANGED|SCHEMA_CHANGE_SINCE_ANALYSIS)"
    r"|(?:Concurrent(?:Append|DeleteRead|DeleteDelete|Transaction|Write)|(?:Metadata|Protocol|RemoteFile)Changed"
    r"|CommitFailed|SparkFileNotFound)Exception|the table has been concurrently modified"
    r"|ValidationException[:)] (?:Found (?:new )?conflicting|Found new|Missing required files|Cannot commit"
    r"|Cannot determine history)"
)
# S3 answers these with a status of 400 or 403, though a retry may succeed.
_TRANSIENT_CLIENT_ERROR = re.compile(
    r"RequestTimeout|REQUEST_TIMEOUT|ExpiredToken|token has expired|RequestTimeTooSkewed|REQUEST_TIME_TOO_SKEWED"
    r"|AWSServiceThrottledException|CommitStateUnknownException"
)
_ACCESS_DENIED = re.compile(
    r"(?:AccessControl|AccessDenied|Authorization|Forbidden|NotAuthorized)Exception|^PermissionError"
    r"|\(Permission denied\)"
    r"|(?:AWS Error |error occurred \()(?:ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|AccessDenied"
    rf"|InvalidAccessKeyId|SignatureDoesNotMatch)|NoCredentialsError|SQLSTATE: 42501|{_match_http_status('401|403')}"
)
_REJECTED_REQUEST = re.compile(
    r"(?:AWSRedirect|AWSBadRequest|UnknownStore|UnsupportedFileSystem|ParentNotDirectory|InstantiationIO)Exception"
    r"|NoSuchBucket|NO_SUCH_BUCKET|PermanentRedirect|AuthorizationHeaderMalformed|Read-only file system"
    r"|error occurred \((?:Invalid(?:Request|Argument|ObjectState)|NotImplemented|MethodNotAllowed)\)"
    rf"|File name too long|{_match_http_status('301|400|405|501')}"
)
_TRANSIENT = re.compile(
    r"\b(?:javax?\.net|org\.apache\.hadoop\.(?:fs\.s3a|fs\.azurebfs|hdfs|ipc|net)|software\.amazon|com\.amazonaws"
    r"|org\.apache\.http|thrift\.transport)\.(?!URISyntax|MalformedURL)[\w.$]*Exception"
    r"|(?:Timeout|InterruptedIO|ServiceUnavailable|ServiceFailure|FetchFailed)Exception|OutOfMemoryError"
    r"|ExecutorLostFailure|No space left on device|Disk quota exceeded|Input/output error|Too many open files"
    r"|Connection reset|Broken pipe|Premature EOF"
    r"|Stale file handle|^OSError: \[Errno|^(?:Timeout|Connection\w*)Error"
    r"|botocore\.exceptions\.\w*(?:Timeout|Connection)"
    r"|AWS Error (?:NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE)"
    r"|error occurred \((?:SlowDown|ServiceUnavailable|InternalError)\)|\(reached max retries"
    rf"|{_match_http_status('408|429|5[0-9][0-9]')}"
)
# SQLSTATE classes 21 to 23 are cardinality, data and constraint violations. Spark 3.5 prints only the error class.
_INVALID_DATA = re.compile(
    r"\[[A-Z_.]+\] .*SQLSTATE: 2[123]\w+|\[(?:CAST_\w+|DIVIDE_BY_ZERO|\w*ARITHMETIC_OVERFLOW|CANNOT_PARSE_\w+"
    r"|NUMERIC_VALUE_OUT_OF_RANGE|USER_RAISED_EXCEPTION|DELTA_EXCEED_CHAR_VARCHAR_LIMIT)[A-Z_.]*\] .*"
)
_VIOLATED_TABLE_RULE = re.compile(
    r"\[(?:DELTA_(?:VIOLATE_CONSTRAINT|NOT_NULL_CONSTRAINT|CANNOT_MODIFY_APPEND_ONLY|REPLACE_WHERE_MISMATCH)"
    r"|CHECK_CONSTRAINT_VIOLATION).*|(?:InvariantViolation|iceberg\.exceptions\.Validation)Exception[:)] .*"
)
# SQLSTATE class 42 is a syntax error or an access rule violation, and 0A an unsupported feature.
_INVALID_QUERY = re.compile(r"^[\w.]*\.(?:Delta)?(?:Analysis|Parse)Exception: |SQLSTATE: (?:42|0A)\w+")
_QUOTES_USER_TEXT = (_INVALID_DATA, _MALFORMED_RECORD, re.compile(r"\[(?:UNRESOLVED_|PARSE_|DELTA_VIOLATE_)"))
_EXCEPTION_PREFIX = re.compile(r"^(?:Caused by: )?(?:[\w$]+\.)*")
_NUMBER = re.compile(r"(?<![\w(,.])-?\d[\w.:-]*")

_is_translating: ContextVar[bool] = ContextVar("is_translating", default=False)


@contextmanager
def translate_spark_errors() -> Iterator[None]:
    """Raise each known failure as `classify_failure` returns it.

    Only the outermost use translates an AnalysisException, so the code in between can catch it and name the table.
    """
    is_nested = _is_translating.get()
    try:
        with override_value(_is_translating.set, True, previous_value=is_nested):
            yield
    except FairPCAError:
        raise
    except Exception as error:
        failure = classify_failure(error)
        if failure is None or (is_nested and isinstance(failure, _AnalysisError)):
            raise
        raise failure from None


@contextmanager
def translate_storage_errors(
    error_classes: tuple[type[Exception], ...],
    context: str,
    default_class: type[FairPCAError] | None = None,
    hint: str = "",
) -> Iterator[None]:
    """Raise `error_classes` as `classify_failure` does, after `context`. An unknown one becomes `default_class`."""
    try:
        yield
    except error_classes as error:
        failure = classify_failure(error) or (default_class(summarize_error(error)) if default_class else None)
        if failure is None:
            raise
        raise type(failure)(f"{context}: {failure}{hint}") from None


@contextmanager
def translate_analysis_errors(context: str, hint: str = "") -> Iterator[None]:
    """Raise Spark's rejection of a query as an InputError that starts with `context`."""
    from pyspark.errors import AnalysisException, ParseException  # The rest of this module needs no pyspark.

    try:
        yield
    except (AnalysisException, ParseException) as error:
        raise InputError(f"{context}: {summarize_error(error)}{hint}") from None


def summarize_error(error: Exception) -> str:
    """Return Spark's message for an invalid query, without the plan and the stack trace that follow it."""
    return summarize_message(str(getattr(error, "java_exception", error)))


def classify_failure(error: BaseException) -> FairPCAError | None:
    """Return `error` as the FairPCAError that has its exit status and a one-line message, or None if it is unknown."""
    if isinstance(error, FairPCAError):
        return error
    if isinstance(error, PermissionError) and error.filename:
        return AccessDeniedError(f"no permission for {error.filename!r}.")
    lines = get_exception_lines(error)
    if raised := _find_innermost(_RAISED_IN_PYTHON, lines):
        return _ERROR_CLASSES_BY_NAME[raised[1]](raised[2])
    if sql_error := _find_innermost(_RAISED_IN_SQL, lines):
        return InputError(sql_error[1])
    file = _find_innermost(_UNREADABLE_FILE, lines)
    context = f"Spark cannot read {unquote(file[1])!r}: " if file else ""
    # A message that quotes a value or a column's name could match any pattern by chance.
    system_lines = [line for line in lines if not any(pattern.search(line) for pattern in _QUOTES_USER_TEXT)]
    # Java throws FileNotFoundException for any local file that it cannot open, with the cause in parentheses.
    missing_file = (
        file and not _find_innermost(_UNOPENABLE_FILE, system_lines) and _find_innermost(_MISSING_FILE, system_lines)
    )
    if conflict := _find_innermost(_CONFLICT, system_lines) or missing_file:
        # Iceberg's message goes on to list the bounds of the conflicting files' columns.
        cause = conflict[0].strip("[")
        return ConflictError(
            f"{context}Another writer changed the table while this job ran ({cause}). Its change is kept. Run it again."
        )
    return _classify_storage_failure(system_lines, context) or _classify_input_failure(lines, context)


def _classify_storage_failure(lines: list[str], context: str) -> FairPCAError | None:
    for pattern, error_class, template in (
        (_TRANSIENT_CLIENT_ERROR, TransientError, "{} A retry may succeed."),
        (_ACCESS_DENIED, AccessDeniedError, "Access denied: {}"),
        (_REJECTED_REQUEST, InputError, "The storage rejects the request: {}"),
        (_TRANSIENT, TransientError, "{} A retry may succeed."),
    ):
        # The outermost match has the path, which the client library's own exception lacks.
        if match := next(filter(None, map(pattern.search, lines)), None):
            cause = re.sub(r".*Lost task .*?\): ", "", match.string)
            return error_class(context + template.format(f"{_describe_exception(cause).rstrip('.')}."))
    return None


def _classify_input_failure(lines: list[str], context: str) -> InputError | None:
    if _find_innermost(_MALFORMED_RECORD, lines if context else [line for line in lines if "[MALFORMED_" in line]):
        return InputError(f"{context or 'Spark cannot read the input: '}it has a malformed record.")
    if violation := _find_innermost(_VIOLATED_TABLE_RULE, lines):
        return InputError(f"The table rejects the change: {mask_quoted_values(summarize_message(violation[0]))}")
    if invalid := _find_innermost(_INVALID_DATA, lines):
        return InputError(context + _NUMBER.sub("***", mask_quoted_values(summarize_message(invalid[0]))))
    if context:
        return InputError(context + mask_quoted_values(_describe_exception(lines[-1]).partition(": ")[2] or lines[-1]))
    if query := next(filter(_INVALID_QUERY.search, lines[:2]), None):
        return _AnalysisError(f"Spark rejects the query: {summarize_message(query.partition(': ')[2])}")
    return None


def _find_innermost(pattern: re.Pattern[str], lines: list[str]) -> re.Match[str] | None:
    return next(filter(None, map(pattern.search, reversed(lines))), None)


def _describe_exception(line: str) -> str:
    return summarize_message(_EXCEPTION_PREFIX.sub("", summarize_message(line)))
