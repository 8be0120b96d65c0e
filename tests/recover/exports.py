"""Exports small PyTorch modules, and compares what comes back with the original."""

import io
import warnings

import onnx
import torch

from tests.support import check

EXPORTERS = ["torchscript", "dynamo"]


def export(net, *inputs, exporter="torchscript", axes=None, fresh=False, **options):
    """`axes` are the dynamic axes of the first input. `fresh` keeps ones and zeros."""
    torch.manual_seed(0)
    for parameter in [] if fresh else net.parameters():
        parameter.data.normal_(0, 0.3)
    names = [f"input{index}" for index in range(len(inputs))]
    options.update(input_names=names, verbose=False)
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            shapes = (axes, *[None] * len(inputs[1:])) if axes else None
            program = torch.onnx.export(
                net.eval(), inputs, dynamic_shapes=shapes, **options
            )
            return program.model_proto
        file = io.BytesIO()
        options.update(dynamic_axes={names[0]: axes or {}}, dynamo=False)
        torch.onnx.export(net.eval(), inputs, file, **options)
    return onnx.load_from_string(file.getvalue())


def convert(model, *inputs, **options):
    feeds = {f"input{index}": x.numpy() for index, x in enumerate(inputs)}
    return check(model, feeds, atol=1e-4, **options)


def without_names(model, keep_weights=False):
    graph, numbers = model.graph, {}
    kept = {"", *(value.name for value in [*graph.input, *graph.output])}
    kept |= {tensor.name for tensor in graph.initializer if keep_weights}

    def rename(name):
        return name if name in kept else numbers.setdefault(name, str(len(numbers)))

    for tensor in graph.initializer:
        tensor.name = rename(tensor.name)
    for node in graph.node:
        node.ClearField("name")
        node.ClearField("metadata_props")
        node.input[:] = list(map(rename, node.input))
        node.output[:] = list(map(rename, node.output))
    graph.ClearField("value_info")
    return model


def assert_same_parameters(module, original):
    wanted = dict(original.named_parameters())
    torch.testing.assert_close(dict(module.named_parameters()), wanted, rtol=0, atol=0)
