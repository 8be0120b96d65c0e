"""Makes a module and its weights appear whole, and never as a mismatched pair."""

import importlib.util
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from onnx2fx.errors import OutputError
from onnx2fx.output.paths import weights_beside


class Stage:
    """Hidden files beside the final ones, for the process that holds the lock."""

    def __init__(self, module_path: Path) -> None:
        self.final_module, self.final_weights = module_path, weights_beside(module_path)
        self.module = hidden(self.final_module, "partial")
        self.weights = hidden(self.final_weights, "partial")
        self.old = hidden(self.final_module, "old")
        self.lock = hidden(module_path, "lock")

    def commit(self) -> None:
        # Python trusts bytecode if the source has the same size and second.
        with suppress(OSError):
            os.unlink(importlib.util.cache_from_source(self.final_module))
        new = {self.final_weights: self.weights, self.final_module: self.module}
        put_in_place(new, self.old)

    def clear(self) -> None:
        for path in (self.module, self.weights, self.old):
            path.unlink(missing_ok=True)


def put_in_place(new: Mapping[Path, Path], aside: Path) -> None:
    """Give each final path its new file. The last one reads the others.

    It goes first and comes last, so that it never meets data that isn't its own.
    """
    *data, reader = new
    if set_aside := bool(data) and os.path.lexists(reader):
        reader.replace(aside)
    for path in new:
        try:
            new[path].replace(path)
        except OSError as error:
            if set_aside and path == data[0]:  # so far, nothing else has changed
                aside.replace(reader)
            if isinstance(error, PermissionError) and path.exists():
                raise OutputError(
                    f"can't replace {path}, most likely because it is in use: Windows "
                    "holds on to a file while a loaded model maps it; end that "
                    "program, or write elsewhere"
                ) from error
            raise


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Waits for any other process that writes `path`."""
    lock = hidden(path, "lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with FileLock(lock, timeout=-1 if wait else 0):
            if not lock.exists():  # its last holder has just deleted it
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    lock.unlink()
            return


@contextmanager
def staged(module_path: Path, wait: bool = True) -> Iterator[Stage]:
    """Waits for any other process that writes the same module. Leaves nothing over."""
    stage = Stage(module_path)
    with locked(module_path, wait):
        try:
            stage.clear()
            yield stage
        finally:
            with suppress(OSError):
                stage.clear()


def clean_up(module_path: Path) -> None:
    """Delete what a killed process left behind, unless one is at work there."""
    stage = Stage(module_path)
    if any(map(os.path.lexists, (stage.lock, stage.module, stage.weights, stage.old))):
        with suppress(OSError), staged(module_path, wait=False):
            pass


def hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.onnx2fx-{suffix}")
