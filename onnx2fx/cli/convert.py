"""`onnx2fx convert`."""

import argparse
import os
import signal
from contextlib import closing
from pathlib import Path
from typing import Any

from onnx2fx.errors import UsageError
from onnx2fx.options import Options

_MAX_DEFAULT_JOBS = 4  # each worker holds its own torch
_EXAMPLES = """\
examples:
  onnx2fx convert resnet50.onnx -o models    writes models/resnet50.py and its weights
  onnx2fx convert sdxl -o models --verify    converts and checks a whole folder
"""


def add_parser(commands: Any) -> None:
    summary = "write a PyTorch module and its weights for each model"
    parser = commands.add_parser(
        "convert",
        help=summary,
        description=summary,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="ONNX file, or folder")
    add("-o", "--output", required=True, type=Path, metavar="DIR", help="write here")
    add(
        "--jobs",
        type=_count,
        metavar="N",
        help="models to convert at once (default: one for each core, up to "
        f"{_MAX_DEFAULT_JOBS}; 1 with --verify)",
    )
    add("--force", action="store_true", help="convert anew, overwriting edited files")
    add("--verify", action="store_true", help="check each result against onnxruntime")
    add("--json", action="store_true", help="print the results as JSON, not a table")
    add("--quiet", action="store_true", help="print only errors, and JSON if asked for")
    Options.add_flags(parser.add_argument_group("generated code").add_argument)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from onnx2fx.cli import display, pool
    from onnx2fx.cli.jobs import Job, Outcome, plan
    from onnx2fx.cli.worker import Settings

    if os.path.exists(arguments.output) and not os.path.isdir(arguments.output):
        raise UsageError(f"{arguments.output} is a file, but -o takes a folder")
    jobs = plan(arguments.inputs, arguments.output)
    cores = os.cpu_count() or 1
    default = 1 if arguments.verify else min(cores, _MAX_DEFAULT_JOBS)
    size = min(arguments.jobs or default, len(jobs))
    options = Options.of_flags(arguments)
    threads = max(1, cores // size)
    settings = Settings(options, arguments.force, arguments.verify, threads)

    finished: dict[Job, Outcome] = {}
    stop: BaseException | None = None
    try:
        with (
            pool.handling(signal.SIGTERM, _terminate),
            display.Display(len(jobs), arguments.quiet) as screen,
            closing(pool.run_jobs(jobs, settings, size)) as events,
        ):
            for job, event in events:
                if isinstance(event, Outcome):
                    finished[job] = event
                    screen.finish(event)
                else:
                    screen.update(job, event)
    except (KeyboardInterrupt, SystemExit) as error:
        stop = error
    outcomes = [finished.get(job) or Outcome(job, "interrupted") for job in jobs]
    if arguments.json:
        print(display.as_json(outcomes))
    elif not arguments.quiet:
        print(display.table(outcomes))
    if stop:
        raise stop
    return int(any(outcome.status == "failed" for outcome in outcomes))


def _terminate(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 1 or more")
    return int(text)
