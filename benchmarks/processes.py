"""Starts engines in processes of their own, all with the same settings."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import engines
from benchmarks.workloads import WORKLOADS
from model_checks import cache
from model_checks.environment import export_python, package
from model_checks.families import CHECKS

# glibc keeps freed memory. Otherwise page faults move a timing by up to a quarter.
_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class EngineError(Exception):
    """An engine can't convert or run a model."""


@dataclass(frozen=True)
class Settings:
    device: str
    threads: int
    rounds: int


class Process:
    """A `worker.Worker` elsewhere. It starts when first asked, and after a crash."""

    def __init__(self, engine: str, settings: Settings, python: Path | None = None):
        self.engine, self.settings, self.python = engine, settings, python
        self.log = cache.folder("benchmarks", f"{engine}.log")
        self.child: subprocess.Popen[bytes] | None = None

    def ask(self, method: str, *arguments: Any) -> Any:
        child = self.child = self.child or self._start()
        try:
            pickle.dump((method, arguments), child.stdin)
            child.stdin.flush()
            result, error = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError):
            self.close()
            raise EngineError(f"its process ended; see {self.log}") from None
        if error:
            raise EngineError(error)
        return result

    def close(self) -> None:
        if self.child:
            self.child.communicate()
            self.child = None

    def _start(self) -> subprocess.Popen[bytes]:
        # The export environment has all that the originals and the rivals need.
        python = self.python or export_python()
        folders = [*(package(python, pin) for pin in self._pins()), cache.CHECKOUT]
        inductor = str(cache.folder("benchmarks", "inductor"))
        environment = {
            "TORCHINDUCTOR_CACHE_DIR": inductor,
            **os.environ,
            **_ALLOCATOR,
            "OMP_NUM_THREADS": str(self.settings.threads),
            "TORCHINDUCTOR_FREEZING": "1",
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
        }
        # With -P, the checkout doesn't hide the rival that has this project's name.
        command = [python, "-P", "-m", "benchmarks.worker"]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("wb") as log:
            return subprocess.Popen(
                [*command, self.engine, self.settings.device],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
            )

    def _pins(self) -> list[str]:
        if self.engine in engines.RIVALS:
            return [engines.RIVALS[self.engine]]
        if self.engine in (engines.ORIGINAL, engines.ORIGINAL_COMPILED):
            origins = (CHECKS[each.check].origin for each in WORKLOADS.values())
            return [pin for origin in origins for pin in origin.packages.split()]
        return []


def announce(text: str) -> None:
    print(f"  {text}", file=sys.stderr, flush=True)
