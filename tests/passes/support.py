"""Checks a small model against onnxruntime, and tells which calls are left in it."""

import io
import warnings
from collections import Counter

import numpy as np
import onnx
import torch

from onnx2fx import pipeline
from onnx2fx.ir.nodes import all_nodes, info, op_name, stored
from onnx2fx.options import Options
from onnx2fx.reader import read
from tests.support import check, parse, randn


def build(inputs, body, outputs="y", opset=18, **constants):
    """A model from ONNX's text form. `layer_weight=` is named `layer.weight`."""
    arrays = {name: as_array(value) for name, value in constants.items()}
    model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **arrays)
    paths = {n: n.replace("_", ".") for n in arrays if n.endswith(("_weight", "_bias"))}
    for tensor in model.graph.initializer:
        tensor.name = paths.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [paths.get(name, name) for name in node.input]
    return model


def as_array(value):
    array = np.asarray(value)
    plain = not isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if plain and array.dtype == np.float64 else array


def nodes_of(model, **options):
    program = pipeline.to_program(read(model), Options(**options))
    program.graph.lint()
    return list(all_nodes(program.graph))


def find(model, name, **options):
    return [node for node in nodes_of(model, **options) if op_name(node) == name]


def tensors_of(model):
    return list(dict.fromkeys(filter(None, map(stored, nodes_of(model)))))


def calls(model, *feeds, **options):
    """Check the model's results, and count its calls on tensors by name."""
    check(model, *feeds, **options)
    options = {
        k: v for k, v in options.items() if k not in ("rtol", "atol", "expected")
    }
    nodes = [node for node in nodes_of(model, **options) if not info(node).host]
    return dict(Counter(filter(None, map(op_name, nodes))))


def x_of(*shape):
    return {"x": randn(*shape)}


def exported(function, x, free_axes=()):
    """What the TorchScript exporter makes of a function of one tensor."""
    file, module = io.BytesIO(), torch.nn.Module()
    module.forward = function
    sizes = {"x": {axis: f"size{axis}" for axis in free_axes}}
    with warnings.catch_warnings(action="ignore"):
        inputs, options = (
            (torch.from_numpy(x),),
            {"input_names": ["x"], "dynamo": False},
        )
        torch.onnx.export(module, inputs, file, dynamic_axes=sizes, **options)
    return onnx.load_from_string(file.getvalue())
