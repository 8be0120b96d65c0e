"""What `update` did."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx2fx.errors import printable
from onnx2fx.verification.report import Report


@dataclass(frozen=True)
class Update:
    path: Path
    data_paths: list[Path]  # its external data
    changed: list[str]  # the keys whose tensors differ from the source's
    # For each that the file's type rounds: the error's norm, as a share of its own.
    rounding: dict[str, float]
    check: Report | None  # None if onnxruntime didn't run; a warning says why
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": True,
            **vars(self),
            "path": str(self.path),
            "data_paths": list(map(str, self.data_paths)),
            "check": self.check and self.check.to_json(),
        }

    def __str__(self) -> str:
        files = ", ".join(
            printable(str(each)) for each in (self.path, *self.data_paths)
        )
        count = len(self.changed)
        lines = [f"wrote {files}, with {count} changed tensor" + "s" * (count != 1)]
        if self.rounding:
            worst = max(self.rounding, key=self.rounding.__getitem__)
            lines.append(
                f"{len(self.rounding)} rounded to the file's types: the largest error "
                f"is {self.rounding[worst]:.2g} of the norm, in {printable(worst)}"
            )
        if self.check:
            error = max(output.error for output in self.check.outputs)
            lines.append(
                f"onnxruntime and the module: {self.check.status}, error {error:.1e}"
            )
        return "\n".join(lines)
