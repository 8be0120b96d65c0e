"""Numbered inputs and outputs become lists, and the layers that take them a loop."""

from onnx2fx.ir.program import Program
from onnx2fx.recover.cache.bundles import bundle_inputs, bundle_outputs
from onnx2fx.recover.cache.defaults import allow_empty
from onnx2fx.recover.cache.loop import roll_layers
from onnx2fx.recover.cache.ports import find_cache, is_all_state
from onnx2fx.recover.cache.switch import switch_by_presence


def bundle_cache(program: Program) -> None:
    if not (ports := find_cache(program)):
        return
    program.cache = ports
    bundle_outputs(program.root, ports.outputs)
    opened = bundle_inputs(program.root, ports.inputs) if ports.inputs else []
    if ports.inputs and is_all_state(program, ports):
        is_uniform = ports.inputs.is_uniform
        switched = opened and is_uniform and switch_by_presence(program.root, opened)
        ports.optional = switched or allow_empty(program, opened)
    roll_layers(program)
