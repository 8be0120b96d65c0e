"""What `verify` found."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from onnx2fx.errors import printable

Status = Literal["passed", "failed", "random", "approximate"]
_OPEN = ("random", "approximate")


@dataclass(frozen=True)
class Output:
    """One output of the module, against onnxruntime's."""

    name: str
    error: float  # the largest difference, as a share of the output's scale
    ok: bool  # within the tolerance
    problem: str | None = None  # why `error` is infinite, such as a wrong shape


@dataclass(frozen=True)
class Divergence:
    """The first ONNX node whose value the module fails to compute."""

    node: str
    op: str
    value: str
    location: str | None  # in the generated code

    def __str__(self) -> str:
        text = f"node {self.node!r} ({printable(self.op)}), value {self.value!r}"
        return f"{text}\n  in {self.location}" if self.location else text


@dataclass(frozen=True)
class Report:
    status: Status
    inputs: dict[str, str]  # the dtype and shape that each input was given
    outputs: list[Output]
    rtol: float
    atol: float
    first_divergence: Divergence | None = None
    node_by_node: bool = False  # passed only on onnxruntime's intermediate values
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool | None:
        """None if random operators or `dequantize` leave the question open."""
        return None if self.status in _OPEN else self.status == "passed"

    def to_json(self) -> dict[str, Any]:
        """Plain data. JSON has no infinity, so such an error is None."""
        outputs = [
            {**vars(each), "error": each.error if math.isfinite(each.error) else None}
            for each in self.outputs
        ]
        divergence = self.first_divergence and vars(self.first_divergence).copy()
        changed = {"outputs": outputs, "first_divergence": divergence}
        return {"ok": self.ok, **vars(self), **changed}

    def __str__(self) -> str:
        names = [*self.inputs, *(output.name for output in self.outputs)]
        width = max((len(printable(name)) for name in names), default=0)
        lines = [
            f"input   {printable(name):{width}}  {kind}"
            for name, kind in self.inputs.items()
        ]
        for output in self.outputs:
            finding = output.problem or f"error {output.error:.1e}"
            finding += "" if output.ok or output.problem else ", over the tolerance"
            lines.append(f"output  {printable(output.name):{width}}  {finding}")
        lines += [printable(line) for note in self.notes for line in note.split("\n")]
        if self.first_divergence:
            lines.append(f"first divergence: {self.first_divergence}")
        return "\n".join([*lines, self._verdict()])

    def _verdict(self) -> str:
        if self.status in _OPEN:
            return f"{self.status}: neither passed nor failed"
        how = " node by node" * self.node_by_node
        floor = f", plus {self.atol:g}" if self.atol else ""
        return f"{self.status}{how} (tolerance {self.rtol:g} of the scale{floor})"
