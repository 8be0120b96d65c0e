"""Plants faults in generated files, and counts those that `onnx2fx verify` catches.

The exit status is 1 if it fails a right file, or catches less than 95% of the faults.
"""

import argparse
import ast
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import onnx2fx
from model_checks.comparisons import TOLERANCE, Outputs, largest_error
from model_checks.environment import ensure_built
from model_checks.errors import UnavailableError
from model_checks.families import CHECKS
from model_checks.mistakes import mistakes_in
from onnx2fx.options import Options
from onnx2fx.reader import read
from onnx2fx.verification.oracle import Feeds, Oracle
from onnx2fx.verification.reference import Reference
from onnx2fx.verification.runner import ModuleError, Runner, from_file
from onnx2fx.verification.session import OracleError
from onnx2fx.verification.verdict import verdict

GOAL = 0.95
_WEIGHT_SHARE = 0.2  # of the faults are in the weights, and the others in the code
_TRIES = 6  # for each fault that is wanted; many raise, or change nothing
_CPU = torch.device("cpu")


@dataclass
class Tally:
    false_alarm: str | None = None
    caught: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--all", action="store_true", help="every check")
    parser.add_argument(
        "--count", type=int, default=12, help="faults a model; 0 only verifies it"
    )
    parser.add_argument("--seed", type=int, default=0)


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if unknown := [name for name in arguments.names if name not in CHECKS]:
        parser.error(f"no check is called {unknown[0]!r}; see the `list` command")
    if not (names := sorted(CHECKS) if arguments.all else arguments.names):
        parser.error("give some names, or --all")
    tallies = []
    for name in names:
        try:
            folder = ensure_built(CHECKS[name])
            feeds = [dict(np.load(f)) for f in sorted(folder.glob("inputs_*.npz"))]
            tally = plant(folder / "model.onnx", feeds, arguments.count, arguments.seed)
        except (UnavailableError, OracleError) as error:
            print(f"{name:26}skipped: {error}", flush=True)
            continue
        except onnx2fx.Error as error:
            tally = Tally(false_alarm=str(error))
        tallies.append(tally)
        print(f"{name:26}{summary([tally])}", flush=True)
        for line in filter(None, [tally.false_alarm, *tally.missed]):
            print("    " + line.replace("\n", "\n    "), flush=True)
    print(f"{f'{len(tallies)} models':26}{summary(tallies)}")
    return int(share(tallies) < GOAL or any(each.false_alarm for each in tallies))


def share(tallies: list[Tally]) -> float:
    missed = sum(len(each.missed) for each in tallies)
    return 1 - missed / (missed + sum(len(each.caught) for each in tallies) or 1)


def summary(tallies: list[Tally]) -> str:
    caught = sum(len(each.caught) for each in tallies)
    planted = caught + sum(len(each.missed) for each in tallies)
    alarms = sum(each.false_alarm is not None for each in tallies)
    return f"caught {caught} of {planted}, {alarms} false alarms"


def plant(source: Path, real: list[Feeds], count: int, seed: int = 0) -> Tally:
    """Only faults that silently change an output on the `real` inputs are counted.

    `verify` doesn't see those inputs.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = onnx2fx.convert(source, folder).module_path
        report = onnx2fx.verify(source, module=path)
        if report.ok is False:
            return Tally(false_alarm=str(report))
        if not count or report.ok is None:  # a random output can't show a change
            return Tally()
        model, tally = read(source), Tally()
        names = [port.name for port in model.graph.inputs]
        real = [{name: feeds[name] for name in names} for feeds in real]
        right = _outputs(from_file(path, _CPU), real)
        with Reference(Oracle(source, model), Options()) as reference:
            for what, runner in _faulty(path, _TRIES * count, random.Random(seed)):
                try:
                    change = max(map(largest_error, _outputs(runner, real), right))
                except ModuleError:
                    continue
                if change > TOLERANCE:
                    ok = verdict(reference, runner, find_cause=False).ok
                    found = tally.caught if ok is False else tally.missed
                    found.append(f"{what}, which changes an output by {change:.1e}")
                if len(tally.caught) + len(tally.missed) == count:
                    break
        return tally


def _outputs(runner: Runner, real: list[Feeds]) -> list[Outputs]:
    return [[np.asarray(y) for y in runner.run(feeds)] for feeds in real]


def _faulty(path: Path, most: int, draw: random.Random) -> Iterator[tuple[str, Runner]]:
    """Modules with one fault each. Every kind of mistake is as likely as the next."""
    code = path.read_text(encoding="utf-8")
    kinds = mistakes_in(ast.parse(code))
    for _ in range(most):
        if kinds and draw.random() > _WEIGHT_SHARE:
            group = kinds[kind := draw.choice(sorted(kinds))]
            mistake = group.pop(draw.randrange(len(group)))
            if not group:
                del kinds[kind]
            path.write_text(mistake.applied(code), encoding="utf-8")
            try:
                yield str(mistake), from_file(path, _CPU)
            except ModuleError:
                continue
        else:
            path.write_text(code, encoding="utf-8")
            runner = from_file(path, _CPU)
            if what := _spoil_a_weight(runner.module, draw):
                yield what, runner


def _spoil_a_weight(module: torch.nn.Module, draw: random.Random) -> str | None:
    tensors = module.state_dict(keep_vars=True).items()
    if not (floats := [(n, t) for n, t in tensors if t.is_floating_point()]):
        return None
    name, tensor = draw.choice(floats)
    how = draw.choice(["zeroed", "scaled by 1.02", "rolled", "zeroed in its last row"])
    new = tensor.detach().clone()
    if how == "scaled by 1.02":
        new *= 1.02
    elif how == "rolled":
        new = new.roll(1)
    else:
        (new if how == "zeroed" else torch.atleast_1d(new)[-1:]).zero_()
    tensor.data = new
    return f"{name} {how}"
