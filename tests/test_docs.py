import re
import sys

import pytest

from fairpca_spark.cli.arguments import CONFIG_OPTION, parse_request
from fairpca_spark.workflows.option import format_flag
from fairpca_spark.workflows.request import OPTIONS
from tests.doc_commands import (
    COMMAND_PATTERN,
    JOB_PATTERN,
    assert_output_contains,
    execute_command,
    parse_commands,
    parse_job_arguments,
)
from tests.submit_helpers import PROJECT, run_command

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_examples_run(page, work, capsys):
    run_command(sys.executable, PROJECT / "examples/demo_table.py", "build/demo/people")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(code.replace('"build/', f'"{work}/build/'), {})
    assert capsys.readouterr().out


def test_readme_commands_print_the_output_that_it_shows(work):
    run_command(sys.executable, PROJECT / "examples/demo_table.py", "build/demo/people")
    commands = [command for command in parse_commands(PAGES[0].read_text()) if JOB_PATTERN.match(command.text)]
    assert [bool(command.excerpt_lines) for command in commands] == [True, False, False]
    for command in commands:
        result = execute_command(command.text)
        assert result.exit_status == 0, result.stderr
        for line in command.excerpt_lines:
            assert_output_contains(result.stdout, line)


def test_commands_of_the_reference_pages_are_valid(monkeypatch):
    monkeypatch.chdir(PROJECT)
    pages = "\n".join(page.read_text() for page in PAGES if page.name != "tutorial.md")
    blocks = re.findall(r"```sh\n(.*?)```", pages, re.DOTALL)
    jobs = list(filter(None, map(parse_job_arguments, COMMAND_PATTERN.findall("\n".join(blocks)))))
    assert len([parse_request(arguments) for arguments in jobs]) > 10


def test_every_option_is_documented():
    manual = (PROJECT / "docs/jobs.md").read_text()
    flags = [format_flag(option.name) for option in [*OPTIONS.values(), CONFIG_OPTION]]
    assert [flag for flag in flags if f"`{flag}" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
