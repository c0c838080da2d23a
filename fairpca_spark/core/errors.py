"""Failures that a user can act on, including unreadable stored formats. Messages name the cause and the remedy."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

FILE_REPLACED_MESSAGE = "another writer replaced the file while this job ran. Run the job again."

_FLAG_PATTERN = re.compile(r"(?<![^\s(])--([a-z-]+)(?: (skip|error|group|pooled|auto|extra|lp)\b)?")


class FairPCAError(Exception):
    exit_status = 1


class InputError(FairPCAError, ValueError):
    """Invalid arguments or data."""

    exit_status = 2


class ModelMismatchError(InputError):
    """A column contains the scores of `existing_model_id`, which is the value that --replace-model needs."""

    def __init__(self, message: str, existing_model_id: str) -> None:
        super().__init__(message)
        self.existing_model_id = existing_model_id


class ConflictError(FairPCAError):
    """A concurrent writer conflicted with this job. A retry may succeed."""

    exit_status = 4


def validate_format_version(version: int, max_version: int, subject: str) -> None:
    """Raise InputError if `subject` was stored in a format that is newer than this release."""
    if version > max_version:
        raise InputError(
            f"{subject} has format version {version}, and this release reads up to {max_version}. "
            "Upgrade fairpca-spark."
        )


def build_empty_input_error(is_weighted: bool, may_have_skipped_rows: bool = False) -> InputError:
    weighted = " with a positive weight" if is_weighted else ""
    skipped = ", or all were skipped as invalid. Run with --invalid error to see why" if may_have_skipped_rows else ""
    return InputError(f"The input is empty: it has no rows{weighted}, or none that match --where{skipped}.")


@contextmanager
def parse_stored_json(text: str | bytes, max_version: int, subject: str, remedy: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON object in `text`. An error in parsing it, here or in the block, reports `subject` as corrupt."""
    try:
        stored = json.loads(text)
        validate_format_version(stored["format_version"], max_version, subject)
        yield stored
    except InputError:  # a subclass of ValueError
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{subject} is corrupt ({error}). {remedy}") from error


@contextmanager
def rename_flags(names: Mapping[str, str]) -> Iterator[None]:
    """For a Python caller, replace each flag in an InputError's message by its entry in `names`, if it has one."""

    def rename_flag(match: re.Match[str]) -> str:
        return names[match[1]] + (f"={match[2]!r}" if match[2] else "") if match[1] in names else match[0]

    try:
        yield
    except InputError as error:
        error.args = (_FLAG_PATTERN.sub(rename_flag, str(error)),)
        raise
