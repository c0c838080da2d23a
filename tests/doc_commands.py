"""Extract the shell commands of a Markdown page, and run them."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.job_helpers import JobResult, run_job
from tests.submit_helpers import run_command

# A here-document, or a line with its backslash continuations.
COMMAND_PATTERN = re.compile(r"[^\n]*<<'EOF'\n.*?\nEOF|(?:\\\n|[^\n])+", re.DOTALL)
JOB_PATTERN = re.compile(r"fairpca (\w+) |spark-submit jobs/(\w+)\.py ")


@dataclass
class Command:
    text: str
    expected_exit_status: int
    excerpt_lines: list[str] = field(default_factory=list)


def parse_commands(markdown):
    """Return the commands of the `sh` blocks. Each `text` block is an excerpt of the preceding command's output."""
    commands = []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE):
        assert language in ("sh", "text"), f"untested code block with language {language!r}"
        if language == "text":
            commands[-1].excerpt_lines += filter(None, block.splitlines())
            continue
        for text in COMMAND_PATTERN.findall(block):
            status_comment = re.search(r"# exit status (\d)$", text)
            commands.append(Command(text, int(status_comment[1]) if status_comment else 0))
    return commands


def run_bash(script):
    """Return the stdout of `script`, which must exit 0."""
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run_command("bash", "-ec", script, env=os.environ | {"PATH": search_path}).stdout


def parse_job_arguments(text):
    """Return the job and its arguments as bash expands them, or None if `text` runs no job."""
    if match := JOB_PATTERN.match(text):
        return [match[1] or match[2], *run_bash(r"printf '%s\0' " + text[match.end() :]).split("\0")[:-1]]
    return None


def execute_command(text):
    """Run a job in this process, and any other command in bash."""
    arguments = parse_job_arguments(text)
    return run_job(*arguments) if arguments else JobResult(0, run_bash(text), "")


def assert_output_contains(output, excerpt_line):
    """Ignore line wrapping and column padding. In `excerpt_line`, `...` matches one model id or path."""
    pattern = r"\s+".join(re.escape(word).replace(re.escape("..."), r"\S+") for word in excerpt_line.split())
    assert re.search(rf"(?<!\S){pattern}(?!\S)", output), f"{excerpt_line!r} is not in:\n{output}"
