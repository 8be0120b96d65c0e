"""The command line. The exit status is 1 if a check failed; a skip is not a failure."""

import argparse
import sys
import textwrap
import time
from collections import Counter

from model_checks import cache, faults, results, signs, structure, updates
from model_checks.families import CHECKS
from model_checks.fitness import command as fitness
from model_checks.registry import Check
from model_checks.run import run


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m model_checks", description="Check onnx2fx on real models."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="list the checks")
    commands.add_parser("docs", help="write docs/models.md from the latest results")
    runner = commands.add_parser("run", help="build, convert and compare")
    runner.add_argument("names", nargs="*", metavar="NAME")
    runner.add_argument("--quick", action="store_true", help="those that CI runs")
    runner.add_argument("--all", action="store_true", help="every check")
    runner.add_argument("--rebuild", action="store_true", help="ignore cached models")
    trainer = commands.add_parser("fitness", help="train, compile, export and halve")
    fitness.add_arguments(trainer)
    planter = commands.add_parser("faults", help="see if verify catches planted faults")
    faults.add_arguments(planter)
    finder = commands.add_parser("structure", help="find modules without their names")
    structure.add_arguments(finder)
    reader = commands.add_parser("signs", help="count what gives a machine away")
    signs.add_arguments(reader)
    updater = commands.add_parser("update", help="put changed weights back into ONNX")
    updates.add_arguments(updater)
    arguments = parser.parse_args(argv)
    checks = sorted(CHECKS.values(), key=lambda check: (check.family, check.name))

    if arguments.command == "list":
        for check in checks:
            tier = "quick" * check.quick
            print(f"{check.name:26}{check.family:13}{tier:7}{check.origin.source}")
        return 0
    if arguments.command == "fitness":
        return fitness.main(trainer, arguments)
    if arguments.command == "faults":
        return faults.main(planter, arguments)
    if arguments.command == "structure":
        return structure.main(finder, arguments)
    if arguments.command == "signs":
        return signs.main(reader, arguments)
    if arguments.command == "update":
        return updates.main(updater, arguments)
    if arguments.command == "docs":
        path = cache.CHECKOUT / "docs" / "models.md"
        path.write_text(results.page(checks), encoding="utf-8")
        print(path)
        return 0

    if unknown := [name for name in arguments.names if name not in CHECKS]:
        runner.error(f"no check is called {unknown[0]!r}; see the `list` command")
    tier = [c.name for c in checks if arguments.all or (arguments.quick and c.quick)]
    if not (names := dict.fromkeys([*arguments.names, *tier])):
        runner.error("give some names, --quick or --all")
    counts = Counter(_report(CHECKS[name], arguments.rebuild) for name in names)
    print(", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "skipped")))
    return int(counts["failed"] > 0)


def _report(check: Check, rebuild: bool) -> str:
    start = time.monotonic()
    result = run(check, rebuild)
    result.save()
    facts = [f"{time.monotonic() - start:.0f} s"]
    if result.error is not None:
        error = f"error {result.error:.1e} {check.compare.remark}".strip()
        facts[:0] = [f"{result.nodes} nodes", f"{result.lines} lines", error]
    facts += [f"{error:.1e} on {device}" for device, error in result.devices.items()]
    print(f"{result.status:8}{check.name:26}{', '.join(facts)}")
    for reason in filter(None, [*result.problems, result.skipped]):
        print(textwrap.indent(reason, " " * 8))
    sys.stdout.flush()
    return result.status


if __name__ == "__main__":
    sys.exit(main())
