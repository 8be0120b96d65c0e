"""Each of `Model`'s keywords must work when changed, and `Model()` must run."""

import inspect
import runpy
import tempfile

import torch

import onnx2fx
from model_checks.fitness.compiling import outputs_of
from onnx2fx.ir.formulas import Named
from onnx2fx.ir.nodes import info, placeholders, results
from onnx2fx.options import Options
from onnx2fx.passes.runner import run
from onnx2fx.pipeline import to_program
from onnx2fx.reader import read
from onnx2fx.recover import recovery_passes


def doubled(candidate) -> None:
    if not inspect.signature(type(candidate.model)).parameters:
        return
    fix = candidate.fix
    options = Options.of({"fix": fix})
    program = to_program(read(candidate.source, options), options)
    run(program, recovery_passes(options))
    with tempfile.TemporaryDirectory() as folder:
        path = onnx2fx.convert(candidate.source, folder, fix=fix).module_path
        generated = runpy.run_path(str(path))
        parameters = inspect.signature(generated["Model"]).parameters
        defaults = {name: each.default for name, each in parameters.items()}
        _runs(generated["Model"]().eval(), candidate, program, defaults)
        for name, default in defaults.items():
            sizes = defaults | {name: 2 * default}
            if sizes.get("num_heads", 1) % sizes.get("num_kv_heads", 1):
                sizes["num_heads"] *= 2
            model = generated["load"](**sizes)
            if _numbers(model) <= _numbers(candidate.model):
                raise AssertionError(f"doubling {name} adds no weight")
            _runs(model, candidate, program, sizes)


def _numbers(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _runs(model, candidate, program, sizes: dict[str, int]) -> None:
    """Its first output must be finite, and have the sizes that were worked out."""
    given = zip(candidate.inputs, placeholders(program.graph), strict=False)
    inputs = [_resized(x.cpu(), info(node).shape, sizes) for x, node in given]
    layout = program.cache and program.cache.inputs
    if layout and sizes.get("num_layers") != program.sizes.get("num_layers"):
        cache = inputs[layout.start : layout.stop]
        width = len(cache) // (len(layout.parts) if layout.by_part else 1)
        runs = (cache[at : at + width] for at in range(0, len(cache), width))
        inputs[layout.start : layout.stop] = [x for each in runs for x in 2 * each]
    with torch.no_grad():
        output = outputs_of(model, inputs)[0]
    shape = info(results(program.graph)[0]).shape
    if output.shape != _resized(output, shape, sizes).shape:
        raise AssertionError(f"with {sizes}, the output is {list(output.shape)}")
    if candidate.wanted[0].isfinite().all() and not output.isfinite().all():
        raise AssertionError(f"with {sizes}, the output isn't finite")


def _resized(x: torch.Tensor, shape, sizes: dict[str, int]) -> torch.Tensor:
    for axis, size in enumerate(shape or ()):
        if isinstance(size, Named):
            x = x.index_select(axis, torch.arange(size.formula(sizes)) % x.shape[axis])
    return x
