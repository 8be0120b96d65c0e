"""The command line. Nothing here imports torch until a command runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import onnx2fx
from onnx2fx.cli import convert, inspect, update, verify
from onnx2fx.errors import Error, UsageError

# Each has `add_parser(commands)`, which sets `run`: it returns the exit status.
_COMMANDS = (convert, verify, inspect, update)
_EXAMPLES = """\
examples:
  onnx2fx convert resnet50.onnx -o models
  onnx2fx verify resnet50.onnx --module models/resnet50.py
  onnx2fx inspect resnet50.onnx
  onnx2fx update resnet50.onnx --module models/resnet50.py -o tuned.onnx
"""
_INTERRUPTED = 130  # as shells report Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # the locale may be ASCII
    arguments = _parser().parse_args(argv)
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except Error as error:
        from onnx2fx.cli.display import error_text

        print(error_text(str(error)), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted; run the same command again to finish", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # As after `| head`. Python flushes again on exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnx2fx",
        description="Turn ONNX models into readable PyTorch source.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    version = f"onnx2fx {onnx2fx.__version__}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands)
    return parser
