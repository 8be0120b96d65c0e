"""Imports run one way: each part of the package uses only those before it."""

import ast
import sys
from pathlib import Path

import pytest

import onnx2fx

PACKAGE = Path(onnx2fx.__file__).parent
ORDER = """errors compare options plugins runtime reader ir samples ops lower
    dequantize passes reliance recover emit batching pipeline tree output
    conversion inspection verification updating api backend cli
    debug __main__""".split()
FILES = sorted(p for p in PACKAGE.rglob("*.py") if p != PACKAGE / "__init__.py")


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


@pytest.mark.parametrize("name", sorted(set(map(part, FILES))))
def test_a_part_imports_only_earlier_ones(name):
    allowed = {*ORDER[: ORDER.index(name) + 1], "__version__"}
    for path in (path for path in FILES if part(path) == name):
        used = {n.split(".")[1] for n in imported(path) if n.startswith("onnx2fx.")}
        assert used <= allowed, path


def test_runtime_helpers_need_only_torch_and_the_standard_library():
    for path in (PACKAGE / "runtime").glob("*.py"):
        others = [n for n in imported(path) if not n.startswith("onnx2fx.runtime.")]
        roots = {name.partition(".")[0] for name in others}
        assert roots <= {"torch", *sys.stdlib_module_names}, path
