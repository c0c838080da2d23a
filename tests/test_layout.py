import ast
import re
import subprocess
import sys
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import fairpca_spark

LAYERS = [
    "core",
    "compute",
    "spark",
    "storage",
    "tables",
    "formats",
    "io",
    "report",
    "workflows",
    "ml",
    "sklearn",
    "cli",
]
PACKAGE = Path(fairpca_spark.__file__).parent
MODULES = {
    file.relative_to(PACKAGE).with_suffix("").parts: file for file in PACKAGE.rglob("*.py") if file.parent != PACKAGE
}
PER_FORMAT_NAMES = {"__init__.py", "source.py", "sink.py", "in_place.py"}
JVM_PATTERN = re.compile(r"\._(jvm|jsparkSession|jsc|jdf|jbroadcast|gateway)\b|\bpy4j\.|\bjava_path\b")
VERSION_TEST_PATTERN = re.compile(r"get_spark_version\(.*\) *[<>=]|spark\.version\.")


def iter_imports(file):
    """Yield each module of the package that `file` imports, as a key of MODULES."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fairpca_spark."):
            parts = tuple(node.module.split(".")[1:])
            for alias in node.names:
                candidates = (parts, (*parts, alias.name), (*parts, alias.name, "__init__"), (*parts, "__init__"))
                yield next(candidate for candidate in candidates if candidate in MODULES)


def list_loaded_packages(code):
    script = f"import sys\n{code}\nprint(*{{name.split('.')[0] for name in sys.modules}})"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return process.stdout.splitlines()[-1].split()


def find_matching_modules(pattern):
    return {"/".join(module) for module, file in MODULES.items() if pattern.search(file.read_text())}


def test_layers_import_only_lower_layers():
    upward_imports = [
        (module, imported)
        for module, file in MODULES.items()
        for imported in iter_imports(file)
        if LAYERS.index(imported[0]) > LAYERS.index(module[0])
    ]
    assert upward_imports == []


def test_modules_and_subpackages_of_every_package_have_an_import_order():
    dependencies = defaultdict(set)
    for module, file in MODULES.items():
        for imported in set(iter_imports(file)) - {module}:
            depth = next(
                index for index, (left, right) in enumerate(zip(module, imported, strict=False)) if left != right
            )
            dependencies[module[: depth + 1]].add(imported[: depth + 1])
    assert ("formats", "parquet", "encoding") in TopologicalSorter(dependencies).static_order()  # A cycle raises.


def test_no_layer_has_more_than_a_third_of_the_lines():
    line_counts = Counter()
    for module, file in MODULES.items():
        line_counts[module[0]] += file.read_text().count("\n")
    assert max(line_counts.values()) <= line_counts.total() / 3, line_counts


def test_no_file_name_is_used_more_than_twice():
    name_counts = Counter(file.name for file in MODULES.values() if file.name not in PER_FORMAT_NAMES)
    assert [name for name, count in name_counts.items() if count > 2] == []


def test_three_modules_use_the_jvm_and_one_tests_the_spark_version():
    assert find_matching_modules(JVM_PATTERN) == {"spark/internals", "spark/scan_plan", "storage/paths/hadoop"}
    assert find_matching_modules(VERSION_TEST_PATTERN) == {"spark/internals"}


@pytest.mark.parametrize("package", [("core",), ("compute",), ("formats", "parquet", "encoding")], ids="/".join)
def test_kernel_imports_no_pyspark(package):
    names = [".".join(["fairpca_spark", *module]) for module in MODULES if module[: len(package)] == package]
    assert "pyspark" not in list_loaded_packages(f"import {', '.join(names)}")


def test_interface_without_a_jvm_imports_no_pyspark():
    assert "pyspark" not in list_loaded_packages(
        "from fairpca_spark import load_projection, solve; import fairpca_spark.sklearn, fairpca_spark.io.saving"
    )


def test_help_and_an_invalid_argument_import_no_large_library():
    code = (
        "from fairpca_spark.cli import main\nassert main(['fit', '--help']) == 0\nassert main(['fit', '-k', 'x']) == 2"
    )
    assert not {"pyspark", "numpy", "pyarrow"} & set(list_loaded_packages(code))
