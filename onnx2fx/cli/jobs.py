"""Finds the models that `convert` was given, and decides where each is written."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from onnx2fx.errors import UsageError, printable
from onnx2fx.output.paths import module_name

# Other suffixes of ONNX's, such as .json and .pb, are mostly something else.
_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext", ".onnxjson")

Status = Literal["converted", "skipped", "failed", "interrupted"]


@dataclass(frozen=True)
class Job:
    source: Path
    module: Path
    problem: str | None = None  # why it has failed before it began


@dataclass(frozen=True)
class Outcome:
    job: Job
    status: Status
    seconds: float = 0.0
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    written: bool = False  # whether the files are there and up to date
    verification: dict[str, Any] | None = None


def plan(inputs: Sequence[Path], out_dir: Path) -> list[Job]:
    jobs = []
    for path in inputs:
        if os.path.isdir(path):
            found = list(_search(path, out_dir, frozenset()))
            empty = "there are no .onnx files in this folder; check the path"
            jobs += found or [Job(path, out_dir, empty)]
        else:
            jobs.append(_job(path, out_dir))
    return _without_clashes(jobs)


def _job(source: Path, folder: Path) -> Job:
    return Job(source, folder / f"{module_name(source.stem)}.py")


def _search(folder: Path, target: Path, above: frozenset[str]) -> Iterator[Job]:
    """Follows links, but not round in circles. Passes over what is hidden."""
    real = os.path.realpath(folder)
    if real in above:
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        problem = f"can't search the folder ({error.strerror}); check its permissions"
        yield Job(folder, target, problem)
        return
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if os.path.isdir(entry):
            yield from _search(entry, target / module_name(entry.name), above | {real})
        elif entry.suffix.lower() in _SUFFIXES:
            yield _job(entry, target)


def _without_clashes(jobs: list[Job]) -> list[Job]:
    """Drops a model that was given twice, and refuses two with one output."""
    kept, clashes = [], []
    # By default, macOS and Windows don't tell upper case from lower.
    first: dict[str, Job] = {}
    for job in jobs:
        other = job if job.problem else first.setdefault(str(job.module).lower(), job)
        if other is job:
            kept.append(job)
        elif _location(other.source) != _location(job.source):
            clash = f"{other.source} and {job.source} would both become {other.module}"
            clashes.append(printable(clash))
    if clashes:
        advice = "rename them, convert them into separate folders, or give their parent"
        raise UsageError("\n".join([*clashes, f"nothing was converted: {advice}"]))
    return kept


def _location(path: Path) -> tuple[str, str]:
    return os.path.realpath(path.parent), path.name
