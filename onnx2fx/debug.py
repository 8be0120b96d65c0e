"""`python -m onnx2fx.debug`: watch the passes at work. See docs/debugging.md."""

import argparse
import math
from collections import Counter
from collections.abc import Sequence

from onnx2fx import pipeline
from onnx2fx.ir.program import Program
from onnx2fx.ir.show import show
from onnx2fx.options import Options
from onnx2fx.passes import passes
from onnx2fx.passes.engine import RULE_NAMES
from onnx2fx.passes.tracing import Trace
from onnx2fx.reader import read
from onnx2fx.recover import recovery_passes


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    options = Options.of_flags(args)
    names = [each.name for each in (*passes(options), *recovery_passes(options))]
    unknown = {*args.dump_after} - {*names, "all"} | {*args.skip} - {
        *names,
        *RULE_NAMES,
    }
    if unknown:
        parser.error(f"unknown name {min(unknown)!r}; the passes: {', '.join(names)}")

    def dump(name: str, program: Program) -> None:
        if {name, "all"} & {*args.dump_after}:
            print(f"# after {name}\n{show(program)}")

    with Trace(args.skip, args.stop_after).activate() as trace:
        try:
            code = pipeline.translate(
                read(args.model, options),
                "model",
                options,
                skip=args.skip,
                dump=dump,
                check=True,
            ).code
        finally:
            _report(trace, args)
    if not (args.dump_after or args.rules or args.why):
        print(code, end="")


def _report(trace: Trace, args: argparse.Namespace) -> None:
    if args.rules:
        for rule, count in Counter(rule for rule, _ in trace.fired).most_common():
            print(f"{count:6} {rule}")
    for (rule, reason), nodes in trace.declined.items():
        if any(part in rule for part in args.why):
            print(f"{rule} declined {len(nodes)}, first {next(iter(nodes))}: {reason}")
    if trace.fired and args.stop_after < math.inf:
        print("# rewrite {} was {}, at {!r}".format(len(trace.fired), *trace.fired[-1]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m onnx2fx.debug", description=__doc__)
    parser.add_argument("model")
    for flag, metavar, help in [
        ("--dump-after", "PASS", "print the graph after this pass, or after `all`"),
        ("--skip", "NAME", "leave out this pass or rule"),
        ("--why", "RULE", "tell why rules with this in their name declined"),
    ]:
        parser.add_argument(
            flag, action="append", default=[], metavar=metavar, help=help
        )
    parser.add_argument("--stop-after", type=int, default=math.inf, metavar="N")
    parser.add_argument(
        "--rules", action="store_true", help="count each rule's rewrites"
    )
    Options.add_flags(parser.add_argument)
    return parser


if __name__ == "__main__":
    main()
