"""The stages, in order."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from onnx2fx.batching import free_batch
from onnx2fx.dequantize import dequantize
from onnx2fx.emit import Printed, print_file
from onnx2fx.ir.program import Program, RestoredNorm
from onnx2fx.lower import lower
from onnx2fx.options import Options
from onnx2fx.passes import passes
from onnx2fx.passes.runner import run
from onnx2fx.plugins import load_plugins
from onnx2fx.reader.model import Model
from onnx2fx.reader.stored import Stored
from onnx2fx.recover import recovery_passes
from onnx2fx.reliance import requirements

_OBJECTS_PER_COLLECTION = 100_000
_TRAINING_MODE = (
    "the model has dropout or batch normalisation in training mode, but load() "
    "returns it in eval mode: call train() to compute what the file does"
)


@dataclass(frozen=True)
class Translation:
    printed: Printed
    tensors: dict[str, Stored]  # the state dict, not yet read
    warnings: list[str]
    training: list[str]  # the layers that the ONNX file has in training mode
    sizes: dict[str, int]  # `Model`'s keywords, with their defaults
    shapes: dict[str, tuple[int, ...]]  # of the tensors with a `Named` size, by key
    uses: dict[str, set[str]]  # for each key, the ONNX values that it goes into
    restored: list[tuple[str, str | None, RestoredNorm]]  # see `Program`

    @property
    def code(self) -> str:
        return self.printed.code


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Graphs stay alive, yet searching them for garbage would take a quarter longer."""
    usual = gc.get_threshold()
    raised = 0 < usual[0] < _OBJECTS_PER_COLLECTION
    if raised:
        gc.set_threshold(_OBJECTS_PER_COLLECTION, *usual[1:])
    try:
        yield
    finally:
        if raised:
            gc.set_threshold(*usual)


@_collecting_seldom()
def to_program(model: Model, options: Options, **debugging: Any) -> Program:
    """One flat FX graph of torch calls, simplified and fused. Keywords go to `run`."""
    trimmed = model.options.fix, model.options.cut
    assert trimmed == (options.fix, options.cut), "pass the options to `read` too"
    load_plugins(options.plugin)
    model, warnings = dequantize(model) if options.dequantize else (model, [])
    program = free_batch(model) if options.free_batch else lower(model)
    program.warnings.extend(warnings)
    run(program, passes(options), **debugging)
    program.required = requirements(program)
    return program


@_collecting_seldom()
def translate(
    model: Model, title: str, options: Options, **debugging: Any
) -> Translation:
    """`title` is what the generated docstring calls the model."""
    program = to_program(model, options, **debugging)
    run(program, recovery_passes(options), **debugging)
    warnings = program.warnings + [_TRAINING_MODE] * bool(program.training)
    printed = print_file(program, title)
    tensors, named = program.tensors, program.shapes
    shapes = {key: named[data] for key, data in tensors.items() if data in named}
    return Translation(
        printed,
        tensors,
        warnings,
        program.training,
        program.sizes,
        shapes,
        program.uses,
        program.restored_paths,
    )
