"""`onnx2fx convert`."""

import argparse
from pathlib import Path
from typing import Any

import onnx2fx


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("convert", help="write a module and its weights")
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR")
    parser.add_argument("--force", action="store_true")
    parser.add_argument("--flat", action="store_true")
    parser.add_argument("--explicit-broadcast", action="store_true")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    for path in arguments.inputs:
        result = onnx2fx.convert(
            path,
            arguments.output,
            force=arguments.force,
            flat=arguments.flat,
            explicit_broadcast=arguments.explicit_broadcast,
        )
        print(result.module_path)
    return 0
