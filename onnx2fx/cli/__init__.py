"""The command line. Nothing here imports torch until a command runs."""

import argparse
import sys
from collections.abc import Sequence

import onnx2fx
from onnx2fx.cli import convert, inspect, verify

# Each has `add_parser(commands)`, which sets `run` to a function giving the exit status.
_COMMANDS = (convert, verify, inspect)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="onnx2fx", description="Turn ONNX models into readable PyTorch source."
    )
    parser.add_argument("--version", action="version", version=onnx2fx.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except onnx2fx.Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
