"""The latest fitness of each model."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from model_checks import cache


@dataclass
class Fitness:
    name: str
    skipped: str | None = None  # the reason
    problems: list[str] = field(default_factory=list)
    compiles: str = ""  # how, for the table

    @property
    def status(self) -> str:
        return "failed" if self.problems else "skipped" if self.skipped else "passed"

    def save(self) -> None:
        _file(self.name).parent.mkdir(parents=True, exist_ok=True)
        _file(self.name).write_text(json.dumps(asdict(self)))


def compile_cell(name: str) -> str:
    """What the table of models says of `torch.compile`."""
    if not _file(name).exists():
        return "not run"
    return Fitness(**json.loads(_file(name).read_text())).compiles or "not run"


def _file(name: str) -> Path:
    return cache.folder("results", "fitness", f"{name}.json")
