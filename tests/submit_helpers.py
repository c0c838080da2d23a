"""Run a job as users do, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[1]


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def submit_job(job, *arguments, spark_options=("--master", "local[2]"), **options):
    programs = Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    script = PROJECT / "jobs" / f"{job}.py"
    return run_command(programs / "spark-submit", *spark_options, script, *arguments, env=environment, **options)
