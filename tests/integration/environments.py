"""Clean Python environments, outside the checkout."""

import sys
from importlib.metadata import version
from pathlib import Path

from tests.submit_helpers import run_command

UV = Path(sys.executable).with_name("uv")


def install_packages(python, *packages):
    run_command(UV, "pip", "install", "--python", python, *packages)


def create_environment(directory, *packages):
    """Return the path of the new environment's interpreter."""
    run_command(UV, "venv", "--python", sys.executable, directory)
    install_packages(directory / "bin/python", *packages)
    return directory / "bin/python"


def create_executor_environment(directory):
    """Return an interpreter with NumPy, pandas and pyarrow, and without this package or SciPy."""
    return create_environment(directory, *(f"{name}=={version(name)}" for name in ("numpy", "pandas", "pyarrow")))
