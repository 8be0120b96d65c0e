"""Recognises functional calls that a `torch.nn` layer would make."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, info, op_name, stored
from onnx2fx.ir.notes import create, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.reader.stored import Stored

Recogniser = Callable[..., Layer | None]
_WITH_WEIGHTS: dict[str, Recogniser] = {}

# Calls whose keywords are also their layer's.
STATELESS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "softplus": nn.Softplus,
    "softmax": nn.Softmax,
    "hardswish": nn.Hardswish,
    "hardsigmoid": nn.Hardsigmoid,
    "flatten": nn.Flatten,
    "interpolate": nn.Upsample,
    "pixel_shuffle": nn.PixelShuffle,
    "max_pool2d": nn.MaxPool2d,
    "avg_pool2d": nn.AvgPool2d,
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d,
}
_POSITIONAL = {
    "leaky_relu": ("negative_slope",),
    "elu": ("alpha",),
    "softmax": ("dim",),
    "flatten": ("start_dim", "end_dim"),
    "interpolate": ("size",),
    "pixel_shuffle": ("upscale_factor",),
    "max_pool2d": ("kernel_size", "stride", "padding"),
    "avg_pool2d": ("kernel_size", "stride", "padding"),
    "adaptive_avg_pool2d": ("output_size",),
}


def as_layer(node: fx.Node) -> Layer | None:
    """The layer for a call whose operands, but for the first, are all stored."""
    recognise = _WITH_WEIGHTS.get(op_name(node))
    if recognise is None or not node.args:
        return None
    operands: list[fx.Node] = []
    fx.map_arg((node.args[1:], node.kwargs), operands.append)
    weights = [stored(operand) for operand in operands]
    if not all(w and w.dtype.is_floating_point and w.numel for w in weights):
        return None
    to_stored: Any = stored
    args, kwargs = fx.map_arg((node.args[1:], node.kwargs), to_stored)
    if has(node, Trait.KERNEL) and not any(w and w.learned for w in weights[:1]):
        return None  # a layer would make a fixed table a parameter
    return recognise(node.args[0], *args, **kwargs)


def float_layer(
    call: str, weight: Stored, bias: Stored | None, settings: dict[str, Any]
) -> Layer | None:
    """The layer for a convolution or `linear` with these operands."""
    computed: list[fx.Node] = []
    fx.map_arg(settings, computed.append)
    if computed or call not in _WITH_WEIGHTS:
        return None
    return _WITH_WEIGHTS[call](None, weight, bias, **settings)


def as_stateless_layer(node: fx.Node) -> Layer | None:
    """The layer for an activation or pool, so that it can stand in a Sequential."""
    name = op_name(node)
    names = _POSITIONAL.get(name, ())
    if name not in STATELESS or node.all_input_nodes != list(node.args[:1]):
        return None
    if name == "flatten" and len(node.args) == 1:
        return None  # the function starts at axis 0, the layer at 1
    if len(node.args) - 1 > len(names) or "dtype" in node.kwargs:
        return None
    return Layer(
        STATELESS[name], dict(zip(names, node.args[1:], strict=False), **node.kwargs)
    )


def become_layer(node: fx.Node, layer: Layer, x: fx.Node | None = None) -> fx.Node:
    """Replace a call with one of `layer`, on `x` or else on its first operand."""
    noted, args = notes(node).copy(member=layer), (x,) if x else node.args[:1]
    with node.graph.inserting_before(node):
        call = create(node.graph, "call_module", "layer", args, noted=noted)
    node.replace_all_uses_with(call)
    node.graph.erase_node(node)
    return call


def count_uses(graph: fx.Graph) -> Counter[Stored]:
    """How many calls read each stored tensor."""
    return Counter(filter(None, map(stored, all_nodes(graph))))


def _recognises(*names: str) -> Callable[[Recogniser], Recogniser]:
    def register(function: Recogniser) -> Recogniser:
        _WITH_WEIGHTS.update(dict.fromkeys(names, function))
        return function

    return register


def _layer(
    cls: type[nn.Module],
    arguments: dict[str, Any],
    **slots: tuple[Stored | None, tuple[int, ...]],
) -> Layer | None:
    """`slots` has each tensor with the shape that the layer gives it."""
    tensors = {name: tensor for name, (tensor, _) in slots.items() if tensor}
    dtypes = {tensor.dtype for tensor in tensors.values()}
    if len(dtypes) != 1 or len(set(tensors.values())) < len(tensors):
        return None
    if any(tensor.shape != slots[name][1] for name, tensor in tensors.items()):
        return None
    if (dtype := dtypes.pop()) != torch.float32:
        arguments["dtype"] = dtype
    return Layer(cls, arguments, tensors)


def _per_axis(value: Any) -> Any:
    """`3` for `(3, 3)`."""
    if isinstance(value, tuple | list):
        return value[0] if len(set(value)) == 1 else tuple(value)
    return value


def _sequence(value: Any) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value)


@_recognises("linear")
def _linear(x: fx.Node, weight: Stored, bias: Stored | None = None) -> Layer | None:
    if len(weight.shape) != 2:
        return None
    outputs, inputs = weight.shape
    arguments = {"in_features": inputs, "out_features": outputs, "bias": bool(bias)}
    return _layer(
        nn.Linear, arguments, weight=(weight, weight.shape), bias=(bias, (outputs,))
    )


def _convolution(kind: str) -> Recogniser:
    def recognise(
        x: fx.Node, weight: Stored, bias: Stored | None = None, **settings: Any
    ) -> Layer | None:
        first, second, *kernel = weight.shape
        sizes = [first, second * settings.get("groups", 1)]
        inputs, outputs = sizes if kind == "ConvTranspose" else reversed(sizes)
        arguments = {"in_channels": inputs, "out_channels": outputs}
        arguments["kernel_size"] = _per_axis(kernel)
        arguments |= {name: _per_axis(value) for name, value in settings.items()}
        arguments["bias"] = bool(bias)
        cls = getattr(nn, f"{kind}{len(kernel)}d")
        return _layer(
            cls, arguments, weight=(weight, weight.shape), bias=(bias, (outputs,))
        )

    return recognise


_recognises("conv1d", "conv2d", "conv3d")(_convolution("Conv"))
_recognises(*(f"conv_transpose{n}d" for n in "123"))(_convolution("ConvTranspose"))


@_recognises("embedding")
def _embedding(indices: fx.Node, weight: Stored) -> Layer | None:
    arguments = dict(
        zip(("num_embeddings", "embedding_dim"), weight.shape, strict=True)
    )
    return _layer(nn.Embedding, arguments, weight=(weight, weight.shape))


@_recognises("prelu")
def _prelu(x: fx.Node, weight: Stored) -> Layer | None:
    arguments = {"num_parameters": weight.numel}
    return _layer(nn.PReLU, arguments, weight=(weight, (weight.numel,)))


@_recognises("batch_norm")
def _batch_norm(
    x: fx.Node,
    mean: Stored | None,
    variance: Stored | None,
    weight: Stored | None = None,
    bias: Stored | None = None,
    training: bool = False,
    **settings: Any,
) -> Layer | None:
    rank = info(x).rank
    if not (mean and variance and weight and bias) or rank not in range(2, 6):
        return None
    assert rank
    shape = (mean.numel,)
    layer = _layer(
        getattr(nn, f"BatchNorm{max(rank - 2, 1)}d"),
        {"num_features": mean.numel, **settings},
        weight=(weight, shape),
        bias=(bias, shape),
        running_mean=(mean, shape),
        running_var=(variance, shape),
    )
    if layer:
        layer.training = training
        layer.tensors["num_batches_tracked"] = Stored.of(torch.tensor(0, device="cpu"))
    return layer


@_recognises("instance_norm")
def _instance_norm(
    x: fx.Node,
    *,
    weight: Stored | None = None,
    bias: Stored | None = None,
    **settings: Any,
) -> Layer | None:
    rank = info(x).rank
    if not (weight and bias and rank and 3 <= rank <= 5):
        return None
    cls, shape = getattr(nn, f"InstanceNorm{rank - 2}d"), (weight.numel,)
    arguments = {"num_features": weight.numel, **settings, "affine": True}
    return _layer(cls, arguments, weight=(weight, shape), bias=(bias, shape))


@_recognises("group_norm")
def _group_norm(
    x: fx.Node,
    groups: int,
    weight: Stored | None = None,
    bias: Stored | None = None,
    **settings: Any,
) -> Layer | None:
    if not (weight and bias):
        return None
    arguments = {"num_groups": groups, "num_channels": weight.numel, **settings}
    shape = (weight.numel,)
    return _layer(nn.GroupNorm, arguments, weight=(weight, shape), bias=(bias, shape))


@_recognises("layer_norm")
def _layer_norm(
    x: fx.Node,
    shape: Any,
    weight: Stored | None = None,
    bias: Stored | None = None,
    **settings: Any,
) -> Layer | None:
    if not weight:
        return None
    if bias and weight.initializer and not bias.initializer and not bias.read().any():
        bias = None  # the exporter's filler for a layer that has none
    shape = _sequence(shape)
    arguments = {"normalized_shape": shape if len(shape) > 1 else shape[0], **settings}
    arguments["bias"] = bool(bias)
    return _layer(nn.LayerNorm, arguments, weight=(weight, shape), bias=(bias, shape))


@_recognises("rms_norm")
def _rms_norm(
    x: fx.Node, shape: Any, weight: Stored | None = None, **settings: Any
) -> Layer | None:
    shape = _sequence(shape)
    arguments = {"normalized_shape": shape if len(shape) > 1 else shape[0], **settings}
    return _layer(nn.RMSNorm, arguments, weight=(weight, shape))
