"""Measures running models: latency, a training step, and memory."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median

from benchmarks.engines import (
    COMPILED,
    ONNXRUNTIME,
    ORIGINAL,
    ORIGINAL_COMPILED,
    OURS,
    RIVALS,
)
from benchmarks.processes import EngineError, Process, Settings, announce
from benchmarks.workloads import WORKLOADS, prepare
from model_checks.comparisons import TOLERANCE, largest_error

# The engines that each table needs.
ENGINES = {
    "eager": (OURS, ORIGINAL, *RIVALS),
    "compiled": (COMPILED, ONNXRUNTIME),
    "compiled-original": (COMPILED, ORIGINAL_COMPILED),
    "training": (OURS, ORIGINAL),
    "memory": (OURS, ORIGINAL),
}

_TURN = 0.08  # seconds; short, so that a slow spell of the machine hits all engines
_PAUSE = 0.03  # for the last engine's threads to stop spinning


@dataclass
class Figures:
    """Of one model, by engine."""

    latency: dict[str, float] = field(default_factory=dict)
    training: dict[str, float] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def measure(
    models: list[str], tables: Collection[str], settings: Settings
) -> dict[str, Figures]:
    names = dict.fromkeys(engine for table in tables for engine in ENGINES[table])
    processes = [Process(engine, settings) for engine in names]
    try:
        return {name: _measure(name, processes, tables, settings) for name in models}
    finally:
        for process in processes:
            process.close()


def _measure(
    name: str, processes: list[Process], tables: Collection[str], settings: Settings
) -> Figures:
    announce(f"running {name}")
    job, wanted = prepare(WORKLOADS[name])
    figures = Figures()
    for process in processes:
        try:
            error = largest_error(process.ask("load", job), wanted)
            if error > TOLERANCE:
                raise EngineError(f"its answer is off by {error:.0e}")
        except EngineError as failure:
            figures.failures[process.engine] = str(failure)
    right = {p.engine: p for p in processes if p.engine not in figures.failures}
    pair = {engine: right[engine] for engine in (OURS, ORIGINAL) if engine in right}
    if set(tables) - {"training", "memory"}:
        figures.latency = in_turns(right, "latencies", settings.rounds)
    if "memory" in tables:
        figures.memory = {name: p.ask("peak_memory") for name, p in pair.items()}
    if "training" in tables:
        figures.training = in_turns(pair, "training_steps", settings.rounds // 2 + 1)
    return figures


def in_turns(
    processes: dict[str, Process], method: str, rounds: int
) -> dict[str, float]:
    """The median of each one's turns. Each round starts with another."""
    turns = {name: [] for name in processes}
    order = list(processes)
    for _ in range(rounds):
        for name in order:
            time.sleep(_PAUSE)
            turns[name].append(median(processes[name].ask(method, _TURN)))
        order = order[1:] + order[:1]
    return {name: median(times) for name, times in turns.items()}
