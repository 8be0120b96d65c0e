"""`onnx2fx inspect`."""

from __future__ import annotations

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx2fx.errors import Error, about, printable

if TYPE_CHECKING:
    from onnx2fx.inspection import Result, Summary, Value
    from onnx2fx.tree import Branch

_MAX_FILES = 5  # some exporters write a file for each weight
_WIDTH = 74  # of a line, less its title


def add_parser(commands: Any) -> None:
    summary = "describe a model, and list what can't be converted"
    parser = commands.add_parser(
        "inspect",
        help=summary,
        description=summary,
        epilog="example: onnx2fx inspect resnet50.onnx --json",
    )
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument(
        "--values",
        action="store_true",
        help="also list the graph's values, with their operators and shapes",
    )
    parser.add_argument(
        "--tree",
        action="store_true",
        help="also show the modules that convert would recover",
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE_OR_FILE",
        help="import this first, to register custom operators; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from onnx2fx.inspection import inspect
    from onnx2fx.plugins import load_plugins

    try:
        with redirect_stdout(sys.stderr):
            load_plugins(arguments.plugin)
        with about(arguments.model):
            summary = inspect(arguments.model, arguments.tree, arguments.values)
    except Error as error:
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        raise
    print(json.dumps(summary.to_json(), indent=2) if arguments.json else _text(summary))
    if summary.values and not arguments.json:
        print(f"\n{_values_text(summary.values)}")
    if summary.tree and not arguments.json:
        print(f"\n{_tree_text(summary.tree)}")
    return int(bool(summary.unsupported or summary.problems))


def _text(summary: Summary) -> str:
    files = [
        f"{file.location} ({'unusable' if file.bytes is None else _size(file.bytes)})"
        for file in summary.external_files
    ]
    if len(files) > _MAX_FILES:
        total = _size(sum(file.bytes or 0 for file in summary.external_files))
        files[_MAX_FILES:] = [f"and {len(files) - _MAX_FILES} more, {total} in all"]
    # Wrapping must not part an operator from its count.
    ops = " ".join(f"{op}\0{count}," for op, count in summary.ops.items()).rstrip(",")
    rows = {
        "producer": [summary.producer or "unknown"],
        "opsets": [
            ", ".join(f"{k} {version}" for k, version in summary.opsets.items())
        ],
        "inputs": [
            *map(_signature, summary.inputs),
            *(f"{_signature(value)}, optional" for value in summary.optional_inputs),
        ],
        "outputs": list(map(_signature, summary.outputs)),
        "metadata": [_entry(*item) for item in summary.metadata.items()],
        "parameters": [f"{summary.parameters:,}"],
        "data files": files,
        "nodes": [f"{summary.nodes:,}"],
        "operators": [line.replace("\0", " ") for line in textwrap.wrap(ops, _WIDTH)],
        "unsupported": [*map(str, summary.unsupported), *summary.problems],
    }
    if not summary.metadata:
        del rows["metadata"]
    return "\n".join(
        f"{'' if index else title:13}{printable(line)}"
        for title, lines in rows.items()
        for index, line in enumerate(lines or ["none"])
    )


def _values_text(values: list[Result]) -> str:
    width = max(len(printable(value.op)) for value in values)
    return "\n".join(
        f"{printable(value.op):{width}}  {printable(_signature(value))}"
        for value in values
    )


def _tree_text(tree: Branch) -> str:
    rows = [("module", "class", "parameters", "buffers"), *_tree_rows(tree, 0)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "{:<{}}  {:<{}}  {:>{}}  {:>{}}"
    return "\n".join(
        line.format(
            *(x for pair in zip(row, widths, strict=True) for x in pair)
        ).rstrip()
        for row in rows
    )


def _tree_rows(branch: Branch, depth: int) -> Iterator[tuple[str, str, str, str]]:
    name, kind = branch.name or "(model)", branch.type
    if branch.repeats > 1:
        name = f"{name}-{int(name) + branch.repeats - 1}"
        kind = f"{branch.repeats} x {kind}"
    buffers = f"{branch.buffers:,}" if branch.buffers else ""
    yield "  " * depth + name, kind, f"{branch.parameters:,}", buffers
    for inner in branch.modules:
        yield from _tree_rows(inner, depth + 1)


def _entry(key: str, value: str) -> str:
    line = " ".join(f"{key}: {value}".split())
    if len(line) <= _WIDTH:
        return line
    rest = f"... ({len(value):,} characters)"
    return line[: _WIDTH - len(rest)] + rest


def _signature(value: Value) -> str:
    shape = "of any shape"
    if value.shape is not None:
        shape = f"[{', '.join(map(str, value.shape))}]"
    return f"{value.name}: {value.type} {shape}"


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count:,} bytes"
