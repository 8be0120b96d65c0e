"""All that a module is held against. It can serve any number of modules."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from onnx2fx.compare import Tolerance
from onnx2fx.conversion import title
from onnx2fx.ir.program import Program
from onnx2fx.options import Options
from onnx2fx.pipeline import Translation, to_program, translate
from onnx2fx.samples.given import Inputs
from onnx2fx.verification.hooks import Meter
from onnx2fx.verification.lowerings import Lowerings
from onnx2fx.verification.oracle import Oracle
from onnx2fx.verification.precision import RTOL, coarse_values
from onnx2fx.verification.runner import ModuleError, Runner
from onnx2fx.verification.search import Sample, find_samples
from onnx2fx.verification.trace import trace
from onnx2fx.verification.trial import Trial


class Reference(ExitStack):
    """Leaving its `with` block stops onnxruntime, and removes temporary files."""

    def __init__(
        self,
        oracle: Oracle,
        settings: Options,
        inputs: Inputs | None = None,
        dims: Mapping[str, int] | None = None,
        rtol: float | None = None,
        atol: float = 0.0,
        brief: bool = False,
    ) -> None:
        super().__init__()
        self.oracle, self.settings = oracle, settings
        self.graph = oracle.model.graph
        self.rtol, self.atol = rtol, atol
        self.coarse = coarse_values(self.graph)
        self.samples = find_samples(oracle, inputs, dims or {}, brief)
        oracle.close()
        self._traced: dict[Sample, dict[str, torch.Tensor]] = {}

    def __exit__(self, *details: Any) -> bool | None:
        self.oracle.close()
        return super().__exit__(*details)

    @cached_property
    def program(self) -> Program:
        return to_program(self.oracle.model, self.settings)

    @cached_property
    def lowerings(self) -> Lowerings:
        return Lowerings(self.program)

    @cached_property
    def translation(self) -> Translation:
        return translate(self.oracle.model, title(self.oracle.source), self.settings)

    def tolerance(self, output: str) -> Tolerance:
        if self.rtol is not None:
            return Tolerance(self.rtol, self.atol)
        limit = self.coarse.get(output, RTOL)
        return Tolerance(RTOL, self.atol, by_part=True, noise_limit=limit)

    def trial(self, runner: Runner, sample: Sample) -> Trial:
        tolerances = [self.tolerance(port.name) for port in self.graph.outputs]
        return Trial(runner, self.oracle, sample, tolerances)

    def values(self, trial: Trial) -> dict[str, torch.Tensor]:
        """onnxruntime's intermediate values. Only one sample's are kept."""
        if trial.sample not in self._traced:
            self._traced.clear()
            self.close()
            meter = Meter()
            with suppress(ModuleError):
                trial.run(meter)
            scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            feeds, folder = trial.sample.feeds, Path(self.enter_context(scratch))
            values = trace(self.oracle, self.program, feeds, meter.total, folder)
            self._traced[trial.sample] = values
        return self._traced[trial.sample]
