"""`python -m model_checks fitness`."""

import argparse
import sys
import textwrap
import time

from model_checks.families import CHECKS
from model_checks.fitness import extras, steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all")
    parser.add_argument("--backend", default="aot_eager", help="for torch.compile")
    parser.add_argument("--device", default="cpu", help="where the models run")
    parser.add_argument(
        "--only", action="append", choices=steps.STEPS, help="may be repeated"
    )


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if unknown := [name for name in arguments.names if name not in CHECKS]:
        parser.error(f"no check is called {unknown[0]!r}")
    failed = False
    everything = extras.BY_MODEL if arguments.only == ["extras"] else CHECKS
    for name in arguments.names or sorted(everything):
        start = time.process_time()
        result = steps.run(
            CHECKS[name], arguments.backend, arguments.device, arguments.only
        )
        if "compile" in (arguments.only or steps.STEPS):
            result.save()
        facts = filter(None, [result.compiles, f"{time.process_time() - start:.0f} s"])
        print(f"{result.status:8}{name:26}{', '.join(facts)}")
        for reason in filter(None, [*result.problems, result.skipped]):
            print(textwrap.indent(reason, " " * 8))
        sys.stdout.flush()
        failed |= bool(result.problems)
    return int(failed)
