"""Shows a batch: progress and errors on stderr, the results on stdout.

Names go through `printable` and never into rich's markup, since models choose them.
"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

from rich import progress
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column

from onnx2fx.cli.jobs import Job, Outcome
from onnx2fx.cli.worker import Activity
from onnx2fx.errors import printable
from onnx2fx.output.paths import weights_beside

_WORDS = {"skipped": "up to date"}


class Display:
    """Bars on a terminal, and plain lines elsewhere."""

    def __init__(self, total: int, quiet: bool) -> None:
        self.total, self.finished, self.quiet = total, 0, quiet
        self.console = Console(stderr=True)
        self.live = not quiet and sys.stderr.isatty() and self.console.is_interactive
        name = Column(no_wrap=True, overflow="ellipsis", ratio=2)
        self.bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False, table_column=name),
            progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            progress.TimeElapsedColumn(),
            console=self.console,
            transient=True,
            expand=True,
            redirect_stdout=False,
        )
        self.overall = self.bars.add_task(
            "all models", total=total, visible=total > 1, detail=f"0 of {total}"
        )
        self.tasks: dict[Job, progress.TaskID] = {}

    def __enter__(self) -> Self:
        if self.live:
            self.bars.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self.live:
            self.bars.stop()

    def update(self, job: Job, activity: Activity) -> None:
        name = printable(str(job.source))
        if job not in self.tasks:
            self.tasks[job] = self.bars.add_task(name, total=None, detail=activity.verb)
            if not self.live and not self.quiet:
                self.line(f"{activity.verb} {name}")
        elif total := activity.total:
            done = activity.done
            detail = f"{activity.verb} {_size(done)} of {_size(total)}"
            self.bars.update(
                self.tasks[job], completed=done, total=total, detail=detail
            )
        else:
            self.bars.update(self.tasks[job], detail=activity.verb)

    def finish(self, outcome: Outcome) -> None:
        self.finished += 1
        if outcome.job in self.tasks:
            self.bars.remove_task(self.tasks.pop(outcome.job))
        detail = f"{self.finished} of {self.total}"
        self.bars.update(self.overall, completed=self.finished, detail=detail)
        name = printable(str(outcome.job.source))
        if outcome.error:
            self.line(error_text(outcome.error))
        if not self.quiet:
            for warning in outcome.warnings:
                self.line(f"warning: {name}: {printable(warning)}")
            if not self.live:
                status = _WORDS.get(outcome.status, outcome.status)
                self.line(f"[{self.finished}/{self.total}] {status}: {name}")

    def line(self, text: str) -> None:
        if self.live:
            self.console.out(text, highlight=False)
        else:
            print(text, file=sys.stderr, flush=True)


def error_text(message: str) -> str:
    """Later lines are indented, so that none can pass for a message of its own."""
    return "error: " + message.replace("\n", "\n  ")


def table(outcomes: Sequence[Outcome]) -> str:
    """Never wrapped or shortened, so that the paths can be copied."""
    rows = [["model", "status", "output", "weights", "time", "verify"]]
    for outcome in outcomes:
        job, size = outcome.job, _weights_bytes(outcome)
        rows.append(
            [
                printable(str(job.source)),
                _WORDS.get(outcome.status, outcome.status),
                printable(str(job.module)) if outcome.written else "-",
                "-" if size is None else _size(size),
                f"{outcome.seconds:.1f} s",
                (outcome.verification or {}).get("status", "-"),
            ]
        )
    if not any(outcome.verification for outcome in outcomes):
        rows = [row[:-1] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell + " " * (width - cell_len(cell))
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
    counts = [f"{n} {_WORDS.get(s, s)}" for s, n in _counts(outcomes).items() if n]
    return "\n".join([*lines, ", ".join(counts)])


def as_json(outcomes: Sequence[Outcome]) -> str:
    ok = all(outcome.status in ("converted", "skipped") for outcome in outcomes)
    models = list(map(_entry, outcomes))
    return json.dumps({"ok": ok, **_counts(outcomes), "models": models}, indent=2)


def _entry(outcome: Outcome) -> dict[str, Any]:
    module = outcome.job.module
    return {
        "source": str(outcome.job.source),
        "status": outcome.status,
        "module_path": str(module) if outcome.written else None,
        "weights_path": str(weights_beside(module)) if outcome.written else None,
        "seconds": round(outcome.seconds, 3),
        "warnings": outcome.warnings,
        "error": outcome.error,
        "verify": outcome.verification,
    }


def _counts(outcomes: Sequence[Outcome]) -> dict[str, int]:
    counts = Counter[str](outcome.status for outcome in outcomes)
    return {s: counts[s] for s in ("converted", "skipped", "failed", "interrupted")}


def _weights_bytes(outcome: Outcome) -> int | None:
    if not outcome.written:
        return None
    try:
        return weights_beside(outcome.job.module).stat().st_size
    except OSError:
        return None


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
