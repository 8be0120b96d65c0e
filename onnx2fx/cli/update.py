"""`onnx2fx update`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import onnx2fx
from onnx2fx.errors import printable


def add_parser(commands: Any) -> None:
    summary = "write a module's trained weights into a copy of its ONNX file"
    parser = commands.add_parser(
        "update",
        help=summary,
        description=summary,
        epilog="example: onnx2fx update resnet50.onnx --module resnet50.py "
        "--weights tuned.safetensors -o tuned.onnx",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx", help="the file that was converted")
    add("--module", type=Path, required=True, metavar="FILE.py", help="its conversion")
    add(
        "--weights",
        type=Path,
        metavar="FILE.safetensors",
        help="the trained state dict (default: the weights beside the module)",
    )
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="NEW.onnx",
        help="the file to write",
    )
    add("--force", action="store_true", help="overwrite it, if it exists")
    add("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        with redirect_stdout(sys.stderr):  # an edited module may print
            result = onnx2fx.update(
                arguments.model,
                arguments.module,
                arguments.output,
                arguments.weights,
                arguments.force,
            )
    except onnx2fx.Error as error:
        if arguments.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        raise
    for warning in result.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if not result.changed and arguments.weights is None:
        print(
            "warning: the weights beside the module are the file's own; "
            "pass the trained ones with --weights",
            file=sys.stderr,
        )
    print(json.dumps(result.to_json(), indent=2) if arguments.json else result)
    return 0
