"""Writes a module and its weights, unless that would destroy someone's work."""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnx2fx.errors import OutputError
from onnx2fx.output import stamp
from onnx2fx.output.paths import weights_beside
from onnx2fx.output.staging import staged
from onnx2fx.output.weights import Progress, check_storable, write_weights
from onnx2fx.pipeline import Translation

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass
class GeneratedFiles:
    module: Path
    force: bool
    _seen: object = None
    _stamp: Mapping[str, str] | None = None

    @property
    def weights(self) -> Path:
        return weights_beside(self.module)

    def stamp(self) -> Mapping[str, str] | None:
        """The stamp of the pair that is there, if it is whole and may be kept.

        Raises if either file mustn't be replaced. Rereads only what has changed.
        """
        with self._writing():
            state = [_state(self.module), _state(self.weights)]
            if state != self._seen:
                self._stamp, self._seen = self._examine(), state
        return self._stamp

    def holds(self, code: str, entries: Mapping[str, str]) -> bool:
        """Whether writing would give the files that are there."""
        if (found := self.stamp()) is None:
            return False
        text = stamp.stamped(code, {**entries, "weights": found["weights"]})
        return text.decode().endswith(f" {found['code']}\n")

    def write(
        self,
        translation: Translation,
        entries: Mapping[str, str],
        progress: Progress | None = None,
    ) -> None:
        check_storable(translation.tensors)
        with self._writing(), staged(self.module) as stage:
            if self.holds(translation.code, entries):  # another process was first
                return
            with stage.weights.open("xb") as file:
                digest = write_weights(translation.tensors, file, progress)
            with stage.module.open("xb") as file:
                file.write(
                    stamp.stamped(translation.code, {**entries, "weights": digest})
                )
            self.stamp()  # they may have been edited in the meantime
            stage.commit()

    def _examine(self) -> Mapping[str, str] | None:
        for path in (self.module, self.weights):
            if path.is_dir():
                raise OutputError(f"{path} is a folder; move it, or write elsewhere")
            if os.path.lexists(path) and not path.is_file() and not self.force:
                raise OutputError(
                    f"{path} is not a regular file; move it away, or use --force"
                )
        if self.force:
            return None
        entries = stamp.module_entries(self.module) if self.module.exists() else {}
        digest = stamp.weights_hash(self.weights) if self.weights.exists() else ""
        return entries if entries.get("weights") == digest else None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "check the output folder's path and permissions"
            if error.errno in _FULL:
                advice = "free some space, or write elsewhere"
            raise OutputError(
                f"can't write {self.module} and its weights "
                f"({error.strerror or error}); {advice}"
            ) from error


def _state(path: Path) -> tuple[int, ...] | None:
    if not path.exists():
        return () if os.path.lexists(path) else None
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
