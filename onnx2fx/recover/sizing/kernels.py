"""The sizes in products, convolutions, norms and attention, as calls and as layers."""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from onnx2fx.ir.axes.routes import Undecided
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import info, layer, op_name
from onnx2fx.ir.ops import Trait, names_with
from onnx2fx.recover.layers import STATELESS
from onnx2fx.recover.sizing.flow import (
    LAYER_RULES,
    Flow,
    Kernel,
    Rule,
    Sizes,
    broadcast,
    rule,
    same,
)
from onnx2fx.recover.sizing.system import Size, Unknown, fix, unify
from onnx2fx.recover.sizing.views import lookup, written
from onnx2fx.runtime.affine import ChannelAffine, ScalarAffine
from onnx2fx.runtime.linear import TransposedLinear

# These make one mask for all heads.
_MASKS = [
    f"attention.{name}"
    for name in ("visible_keys", "causal_mask", "sliding_mask", "padding_bias")
]


def _layers(*classes: type) -> Callable[[Rule], Rule]:
    """Registers a rule that gets the layer, and the sizes of its weight."""

    def register(function: Rule) -> Rule:
        def apply(flow: Flow, node: fx.Node, x: fx.Node) -> None:
            called = layer(node)
            assert called
            tensors = [flow.of(data) for data in called.tensors.values()]
            function(flow, node, x, called, *(sizes for sizes in tensors if sizes))

        LAYER_RULES.update(dict.fromkeys(classes, apply))
        return function

    return register


def _vectors(size: Size, *tensors: Sizes) -> None:
    """Each of the tensors has one number for each index."""
    for first, *rest in tensors:
        unify(size, first)
        fix(*rest)


def _operands(flow: Flow, *values: Any) -> list[Sizes]:
    return [flow[value] for value in values if isinstance(value, fx.Node)]


def _lined_up(result: Sizes, *operands: Sizes) -> None:
    for axis in range(1, len(result) + 1):
        broadcast(result[-axis], [x[-axis] for x in operands if len(x) >= axis])


def _project(flow: Flow, node: fx.Node, x: fx.Node, w: Sizes, *bias: Sizes) -> Kernel:
    if len(w) != 2:
        raise Undecided
    unify(flow[x][-1], w[1])
    _lined_up(flow[node], [*flow[x][:-1], w[0]], *bias)
    return Kernel(node, Trait.LINEAR, x, w[1:], w[:1])


@rule("linear")
def _linear(flow: Flow, node: fx.Node, x: Any, weight: Any, bias: Any = None) -> None:
    kernel = _project(flow, node, x, *_operands(flow, weight, bias))
    flow.kernels += [kernel] * (weight in flow.weights)


@_layers(nn.Linear)
def _linear_layer(
    flow: Flow, node: fx.Node, x: fx.Node, called: Layer, w: Sizes, *bias: Sizes
) -> None:
    flow.kernels.append(_project(flow, node, x, w))
    _vectors(w[0], *bias)
    flow.set(called, in_features=w[1], out_features=w[0])


@_layers(TransposedLinear)
def _transposed_layer(
    flow: Flow, node: fx.Node, x: fx.Node, called: Layer, w: Sizes, *bias: Sizes
) -> None:
    _linear_layer(flow, node, x, called, w[::-1], *bias)


@rule("matmul")
def _matmul(flow: Flow, node: fx.Node, a: fx.Node, b: fx.Node) -> None:
    left, right = flow[a], flow[b]
    if min(len(left), len(right)) < 2:
        raise Undecided
    unify(left[-1], right[-2])
    same(flow[node][-2:], [left[-2], right[-1]])
    _lined_up(flow[node][:-2], left[:-2], right[:-2])
    if b in flow.weights:
        flow.kernels.append(Kernel(node, Trait.LINEAR, a, right[-2:-1], right[-1:]))
    elif a in flow.weights:
        flow.kernels.append(Kernel(node, Trait.LINEAR, b, left[-1:], left[-2:-1]))


@rule("einsum")
def _einsum(flow: Flow, node: fx.Node, equation: str, *operands: fx.Node) -> None:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, by_label = left.split(","), dict[Any, Sizes]()
    if not arrow or len(terms) != len(operands):
        raise Undecided
    labelled = [_labels(t, flow[x]) for t, x in zip(terms, operands, strict=True)]
    for label, size in (pair for each in labelled for pair in each):
        by_label.setdefault(label, []).append(size)
    kept = dict(_labels(right, flow[node]))
    for label, sizes in by_label.items():
        if label in kept:
            broadcast(kept[label], sizes)
        else:
            same(sizes, sizes[:1] * len(sizes))
    learned = [x in flow.weights for x in operands]
    if sorted(learned) == [False, True]:
        weight = labelled[learned.index(True)]
        inputs, outputs = (
            [size for label, size in weight if (label in kept) == side]
            for side in (False, True)
        )
        x = operands[learned.index(False)]
        flow.kernels.append(Kernel(node, Trait.LINEAR, x, inputs, outputs))


def _labels(term: str, sizes: Sizes) -> list[tuple[Any, Size]]:
    before, _, after = term.partition("...")
    between = range(len(before) + len(after) - len(sizes), 0)
    return list(zip([*before, *between, *after], sizes, strict=True))


def _convolve(
    flow: Flow, node: fx.Node, x: fx.Node, w: Sizes, groups: int, transposed: bool
) -> Size:
    """Returns the number of groups, which grows with the channels if it equals them."""
    if len(flow[x]) != len(w):
        raise Undecided
    (batch, inputs, *area), (_, outputs, *new_area) = flow[x], flow[node]
    unify(batch, flow[node][0])
    fix(*area, *new_area, *w[2:])
    whole, shared = (inputs, outputs) if transposed else (outputs, inputs)
    unify(whole, w[0])
    if groups == 1:
        unify(shared, w[1])
    elif inputs and inputs.value == groups and whole and w[1]:
        times = Unknown(outputs.value // groups, True) if outputs else None
        flow.system.product([outputs], [inputs, times])
        fix(w[1])
        return inputs
    else:
        flow.system.product([shared], [w[1], Unknown(groups, True)])
        flow.system.multiple(whole, groups)
    return None


@rule(" ".join(names_with(Trait.CONVOLUTION)))
def _convolution(
    flow: Flow, node: fx.Node, x: Any, weight: Any, bias: Any = None, **settings: Any
) -> None:
    transposed = "transpose" in op_name(node)
    groups = _convolve(
        flow, node, x, flow[weight], settings.get("groups", 1), transposed
    )
    _vectors(flow[node][1], *_operands(flow, bias))
    flow.set(node, **{"groups": groups} if groups else {})
    kernel = Kernel(node, Trait.CONVOLUTION, x, flow[x][1:2], flow[node][1:2])
    flow.kernels += [kernel] * (weight in flow.weights)


@_layers(*(getattr(nn, f"Conv{t}{n}d") for t in ("", "Transpose") for n in "123"))
def _convolution_layer(
    flow: Flow, node: fx.Node, x: fx.Node, called: Layer, w: Sizes, *bias: Sizes
) -> None:
    transposed = "Transpose" in called.cls.__name__
    groups = _convolve(flow, node, x, w, called.arguments.get("groups", 1), transposed)
    inputs, outputs = flow[x][1], flow[node][1]
    _vectors(outputs, *bias)
    flow.set(called, in_channels=inputs, out_channels=outputs)
    flow.set(called, **{"groups": groups} if groups else {})
    flow.kernels.append(Kernel(node, Trait.CONVOLUTION, x, [inputs], [outputs]))


@rule("embedding")
def _embedding(flow: Flow, node: fx.Node, indices: fx.Node, table: fx.Node) -> None:
    if table not in flow.weights:
        raise Undecided
    lookup(flow, node, indices, flow[table])


@_layers(nn.Embedding)
def _embedding_layer(
    flow: Flow, node: fx.Node, indices: fx.Node, called: Layer, w: Sizes
) -> None:
    lookup(flow, node, indices, w)
    flow.set(called, num_embeddings=w[0], embedding_dim=w[1])


@rule("layer_norm rms_norm")
def _trailing_norm(
    flow: Flow, node: fx.Node, x: fx.Node, shape: Any, *args: Any, **kwargs: Any
) -> None:
    if not isinstance(shape, tuple | list):
        raise Undecided
    same(flow[x], flow[node])
    last = flow[x][-len(shape) :]
    for sizes in _operands(flow, *args, *kwargs.values()):
        same(last, sizes)
    flow.calls[node] = (x, *written([shape], last), *args)


@_layers(nn.LayerNorm, nn.RMSNorm)
def _trailing_norm_layer(
    flow: Flow, node: fx.Node, x: fx.Node, called: Layer, *tensors: Sizes
) -> None:
    if len(tensors[0]) > 1 or isinstance(called.arguments["normalized_shape"], tuple):
        raise Undecided
    same(flow[x], flow[node])
    _vectors(flow[x][-1], *tensors)
    flow.set(called, normalized_shape=tensors[0][0])


@rule("batch_norm instance_norm group_norm")
def _channel_norm(
    flow: Flow, node: fx.Node, x: fx.Node, *args: Any, **kwargs: Any
) -> None:
    same(flow[x], flow[node])
    _vectors(flow[x][1], *_operands(flow, *args, *kwargs.values()))
    if op_name(node) == "group_norm":
        flow.system.multiple(flow[x][1], args[0])


@_layers(
    *(getattr(nn, f"{kind}Norm{n}d") for kind in ("Batch", "Instance") for n in "123"),
    nn.GroupNorm,
    nn.PReLU,
    ChannelAffine,
)
def _channel_layer(
    flow: Flow, node: fx.Node, x: fx.Node, called: Layer, *tensors: Sizes
) -> None:
    same(flow[x], flow[node])
    name = next(key for key in called.arguments if key != "num_groups")
    channels = flow[x][-len(tensors[0]) if called.cls is ChannelAffine else 1]
    is_shared = called.arguments[name] == 1 and called.cls in (nn.PReLU, ChannelAffine)
    _vectors(None if is_shared else channels, *tensors)
    flow.set(called, **{name: tensors[0][0]})
    if called.cls is nn.GroupNorm:
        flow.system.multiple(channels, called.arguments["num_groups"])


@_layers(ScalarAffine, nn.Dropout, nn.Identity, *{*STATELESS.values()} - {nn.Flatten})
def _plain_layer(
    flow: Flow, node: fx.Node, x: fx.Node, called: Layer, *tensors: Sizes
) -> None:
    same(flow[x], flow[node])
    _vectors(None, *tensors)
    if called.cls is nn.PixelShuffle:
        flow.fix(x, node)
    elif "Pool" in called.cls.__name__ or called.cls is nn.Upsample:
        fix(*flow[x][-2:], *flow[x][2:])


@rule("scaled_dot_product_attention")
def _attention(
    flow: Flow, node: fx.Node, *args: Any, enable_gqa: bool = False, **kwargs: Any
) -> None:
    """The size of a head is fixed, since a scale or a rotary table follows from it."""
    given = [x for x in (*args, *kwargs.values()) if op_name(x) not in _MASKS]
    q, k, v, *mask = _operands(flow, *given)
    if not len(q) == len(k) == len(v) == 4:
        raise Undecided
    for sizes in (q, k, v, flow[node], *mask):
        fix(*sizes[:-3], *sizes[-2:])
    unify(k[1], v[1])
    heads = [q[1], *(each[-3] for each in mask if len(each) > 2)]
    broadcast(flow[node][1], heads if enable_gqa else [*heads, k[1]])
    flow.attentions.append((q[1], k[1]))


@rule("attention.apply_rotary attention.rotate_halves")
def _rotary(flow: Flow, node: fx.Node, x: fx.Node, *_: Any, **__: Any) -> None:
    same(flow[x], flow[node])
    batch, _heads, *rest = flow[x]
    fix(batch, *rest)
    flow.fix(*(n for n in node.all_input_nodes if n is not x))


@rule(" ".join(names_with(Trait.ROTATION)))
def _rotation(flow: Flow, node: fx.Node, x: fx.Node, *tables: fx.Node) -> None:
    fix(*(flow[each][-1] for each in (node, x, *tables)))
    _lined_up(flow[node][:-1], *(flow[each][:-1] for each in (x, *tables)))


@rule("attention.update_cache attention.slide_cache")
def _cache(flow: Flow, node: fx.Node, past: Any, new: Any, *_: Any, **__: Any) -> None:
    flow.fix(*(n for n in node.all_input_nodes if n not in (past, new)))
    for batch, heads, *rest in [*flow.parts(node), flow[new], flow[past or new]]:
        broadcast(heads, flow[new][1:2])
        fix(batch, *rest)


@rule(" ".join([*_MASKS, "attention.pad_mask"]))
def _mask(flow: Flow, node: fx.Node, *_: Any, **__: Any) -> None:
    """These measure queries and keys, but don't count their heads."""
    flow.fix(node)
    mask = node.args[0] if op_name(node).endswith(("pad_mask", "bias")) else None
    for x in node.all_input_nodes:
        if info(x).rank == 4 and x is not mask:
            fix(flow[x][0], *flow[x][2:])
        else:
            flow.fix(x)
