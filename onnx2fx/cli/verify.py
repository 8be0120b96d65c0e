"""`onnx2fx verify`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import onnx2fx


def add_parser(commands: Any) -> None:
    summary = "run the generated module beside onnxruntime, and compare the outputs"
    parser = commands.add_parser(
        "verify",
        help=summary,
        description=summary,
        epilog="example: onnx2fx verify minilm.onnx --dim batch_size=2",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx")
    add("--module", type=Path, metavar="FILE.py", help="check this generated file")
    add("--inputs", type=Path, metavar="FILE.npz", help="arrays, by input name")
    add(
        "--dim",
        action="append",
        default=[],
        type=_dimension,
        metavar="NAME=N",
        help="the size of a dynamic dimension; may be repeated",
    )
    add("--device", metavar="D", help="where to run the module (default: cpu)")
    add(
        "--rtol",
        type=float,
        metavar="R",
        help="the error allowed, as a share of the output's scale (default: 1e-4 of "
        "each part's own scale, plus measured noise)",
    )
    add("--atol", type=float, default=0.0, metavar="A", help="added to that error")
    add(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE_OR_FILE",
        help="import this first, to register custom operators; may be repeated",
    )
    add("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        with redirect_stdout(sys.stderr):  # a plugin or an edited module may print
            report = onnx2fx.verify(
                arguments.model,
                module=arguments.module,
                inputs=arguments.inputs,
                dims=dict(arguments.dim),
                device=arguments.device,
                rtol=arguments.rtol,
                atol=arguments.atol,
                plugin=arguments.plugin,
            )
    except onnx2fx.Error as error:
        if arguments.json:
            print(json.dumps({"ok": False, "status": "error", "error": str(error)}))
        raise
    print(json.dumps(report.to_json(), indent=2) if arguments.json else report)
    return int(report.status == "failed")


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=N, such as batch=2")
    return name, int(size)
