"""Prints figures as Markdown, and holds their ratios against the targets."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

from benchmarks import converting, synthetic
from benchmarks.engines import (
    COMPILED,
    ONNXRUNTIME,
    ORIGINAL,
    ORIGINAL_COMPILED,
    OURS,
    RIVALS,
)
from benchmarks.running import Figures
from benchmarks.workloads import WORKLOADS

Results = dict[str, Figures]


@dataclass(frozen=True)
class Target:
    what: str
    limit: float
    measured: float

    @property
    def holds(self) -> bool:
        return round(self.measured, 2) <= self.limit


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]
    targets: Sequence[Target] = field(default_factory=list)

    def __str__(self) -> str:
        rule = ["---", *["--:"] * (len(self.header) - 1)]
        rows = [self.header, rule, *self.rows]
        lines = [f"| {' | '.join(map(_cell, row))} |" for row in rows]
        return "\n".join([f"### {self.title}", "", *lines, ""])


def eager(results: Results) -> Table:
    engines = [OURS, ORIGINAL, *RIVALS]
    rows = []
    for name, figures in results.items():
        times = [figures.latency.get(engine) for engine in engines]
        ours, original, *rivals = times
        fastest = min(filter(None, rivals), default=None)
        ratios = _ratio(ours, fastest), _ratio(ours, original)
        rows.append([name, *_scaled(times, 1e3), *ratios])
    rivals = [row[-2] for row in rows]
    originals = [row[-1] for row in rows if not WORKLOADS[row[0]].tiny]
    tiny = [row for row in rows if WORKLOADS[row[0]].tiny and row[-1]]
    targets = [
        *_mean("Eager ÷ fastest converter", 0.90, rivals),
        *_worst("Eager ÷ fastest converter", 1.05, rivals),
        *_worst("Eager ÷ original, without Silero VAD", 1.05, originals),
        *(Target(f"Eager ÷ original, {row[0]}", 1.15, row[-1]) for row in tiny),
    ]
    header = ["model", *engines, "÷ fastest converter", "÷ original"]
    return Table("Eager latency (ms)", header, rows, targets)


def compiled(results: Results) -> Table:
    header, rows = _pairs(results, "latency", COMPILED, ONNXRUNTIME, 1e3)
    ratios = [row[-1] for row in rows if not WORKLOADS[row[0]].tiny]
    targets = _mean("Compiled ÷ onnxruntime, without Silero VAD", 1.15, ratios)
    return Table("Compiled latency (ms)", header, rows, targets)


def compiled_original(results: Results) -> Table:
    header, rows = _pairs(results, "latency", COMPILED, ORIGINAL_COMPILED, 1e3)
    return Table("Compiled latency, against the compiled original (ms)", header, rows)


def training(results: Results) -> Table:
    header, rows = _pairs(results, "training", OURS, ORIGINAL, 1e3)
    targets = _worst("Training step ÷ original", 1.05, [row[-1] for row in rows])
    return Table("Training step (ms)", header, rows, targets)


def memory(results: Results) -> Table:
    header, rows = _pairs(results, "memory", OURS, ORIGINAL, 1e-6)
    targets = _worst("Activation memory ÷ original", 1.1, [row[-1] for row in rows])
    return Table("Peak activation memory (MB)", header, rows, targets)


def failures(results: Results) -> str:
    return "".join(
        f"- {engine} doesn't count on {name}: `{reason[:100]}`\n"
        for name, figures in results.items()
        for engine, reason in figures.failures.items()
    )


def conversion(times: dict[str, list[float]]) -> Table:
    baseline = converting.BASELINE
    rows = [[name, ours, other, ours / other] for name, (ours, other) in times.items()]
    targets = [
        Target(f"Converting {name} ÷ {baseline}", converting.LIMITS[name], ratio)
        for name, *_, ratio in rows
        if name in converting.LIMITS
    ]
    header = ["model", f"{OURS}, files written", f"{baseline}, in memory", "ratio"]
    return Table("Conversion (s)", header, rows, targets)


def scaling(times: dict[str, list[float]]) -> Table:
    rows, targets = [], []
    for name, (few, many) in times.items():
        kind = synthetic.KINDS[name]
        rows.append([name, f"{kind.size:,} {kind.unit}", few, many, many / few])
        if kind.limit:
            targets.append(
                Target(f"Ten times the size: {name}", kind.limit, many / few)
            )
    header = ["model", "size", "at that size", "at ten times", "ratio"]
    return Table(
        "Conversion as models grow (s of processor time)", header, rows, targets
    )


def startup(found: dict[str, tuple[float, bool]]) -> Table:
    rows = [
        [f"`onnx2fx {flag}`", seconds, "yes" if torch else "no"]
        for flag, (seconds, torch) in found.items()
    ]
    count = sum(torch for _, torch in found.values())
    targets = [Target("Of `--help` and `--version`, those that import torch", 0, count)]
    return Table("Start-up", ["command", "seconds", "imports torch"], rows, targets)


def summary(targets: Iterable[Target]) -> Table:
    rows = [[t.what, t.limit, t.measured, "yes" if t.holds else "no"] for t in targets]
    return Table("Targets", ["what", "at most", "measured", "holds"], rows)


def _pairs(results: Results, what: str, ours: str, other: str, unit: float):
    rows = []
    for name, figures in results.items():
        pair = [getattr(figures, what).get(engine) for engine in (ours, other)]
        rows.append([name, *_scaled(pair, unit), _ratio(*pair)])
    return ["model", ours, other, "ratio"], rows


def _ratio(ours: float | None, other: float | None) -> float | None:
    """If onnx2fx fails, it misses the target. If the other does, there is no ratio."""
    if ours is None:
        return math.inf
    return ours / other if other else None


def _scaled(values: Iterable[float | None], unit: float) -> list[float | None]:
    return [value and value * unit for value in values]


def _mean(what: str, limit: float, ratios: list[float | None]) -> list[Target]:
    known = list(filter(None, ratios))
    what = f"{what}, geometric mean"
    return [Target(what, limit, geometric_mean(known))] if known else []


def _worst(what: str, limit: float, ratios: list[float | None]) -> list[Target]:
    known = list(filter(None, ratios))
    return [Target(f"{what}, worst", limit, max(known))] if known else []


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        decimals = sum(value < bound for bound in (100, 10, 0.3))
        return f"{value:.{decimals}f}"
    return "fails" if value is None else str(value)
