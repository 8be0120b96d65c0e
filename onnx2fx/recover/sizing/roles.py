"""Which sizes a person would want to change, told by what they do."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import fx, nn

from onnx2fx.ir.nodes import layer, op_name, placeholders
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has, names_with
from onnx2fx.recover.dataflow import depth_first
from onnx2fx.recover.sizing.classes import class_sizes, step_name
from onnx2fx.recover.sizing.flow import Flow, Kernel
from onnx2fx.recover.sizing.system import Size, Unknown
from onnx2fx.recover.sizing.views import wraps

_NO_TOKENS = re.compile(r"pos|type|segment|mask|speaker|lang|label|class|step", re.I)
_MIN_KERNELS = 3  # fewer make an operator, not a network
_ACTIVATIONS = frozenset(names_with(Trait.ACTIVATION))


@dataclass(frozen=True)
class Candidate:
    name: str
    default: int
    sizes: list[Unknown]  # each grows by one when the keyword does


def candidates(flow: Flow, outputs: Sequence[str]) -> Iterator[Candidate]:
    """Where two can't change apart, the earlier one is offered."""
    classes, count = class_sizes(flow, outputs)
    tokens = _token_rows(flow)
    if tokens and tokens[0].value == count:  # a head that scores the next token
        tokens, classes = [*tokens, *classes], []
    if classes:
        yield Candidate("num_classes", count, classes)
    yield from _agreeing("vocab_size", tokens)
    if len(flow.kernels) >= _MIN_KERNELS:
        yield from _agreeing("in_channels", _input_channels(flow))
    if streams := residual_streams(flow):
        yield from _agreeing("hidden_size", streams)
        yield from _agreeing("num_heads", (q for q, _ in flow.attentions))
        yield from _agreeing("num_kv_heads", (k for _, k in flow.attentions))
        yield from _agreeing("mlp_size", _inner_widths(flow, streams))


def _agreeing(name: str, sizes: Iterable[Size]) -> Iterator[Candidate]:
    """Sizes in one role are one keyword, if they are equal."""
    found = _roots(sizes)
    if len({size.value for size in found}) == 1:
        yield Candidate(name, found[0].value, found)


def _roots(sizes: Iterable[Size]) -> list[Unknown]:
    return [*dict.fromkeys(size.root for size in sizes if size)]


def _token_rows(flow: Flow) -> list[Unknown]:
    """The rows of the tables that an input looks up, but for positions and the like."""
    found = []
    for kernel in (each for each in flow.kernels if each.kind is Trait.LOOKUP):
        source = kernel.operand
        while has(source, Trait.RESHAPE | Trait.CAST) or wraps(source):
            source = source.all_input_nodes[0]
        named = notes(source).name or ""
        if source.op == "placeholder" and not _NO_TOKENS.search(named):
            found += kernel.inputs
    deep = len(flow.kernels) > len(found)
    rows = _roots(found) if deep else []
    largest = [size for size in rows if size.value == max(s.value for s in rows)]
    # A transformer's other tables are small, whatever their inputs are called.
    return largest if largest == rows or residual_streams(flow) else []


def _input_channels(flow: Flow) -> list[Unknown]:
    shapes = (flow.shapes[node][0] or () for node in placeholders(flow.graph)[:1])
    given = _roots(size for sizes in shapes for size in sizes)
    filters = (each for each in flow.kernels if each.kind is Trait.CONVOLUTION)
    found = [s.root for each in filters for s in each.inputs if s and s.root in given]
    # A width that goes on through blocks is that of features, unless it counts colours.
    joined = (s.root for each in flow.system.segments.values() for s in each)
    is_stem = len(found) == 1 and found[0] not in joined
    return [size for size in found if is_stem or size.value in (1, 3)]


def residual_streams(flow: Flow) -> list[Unknown]:
    """A transformer's width: it is normalised, and several matrices add to it."""
    normalised = _roots(
        sizes[-1]
        for node, (sizes, *_) in flow.shapes.items()
        if sizes and _normalises_features(node)
    )
    matrices = [each for each in flow.kernels if each.kind is Trait.LINEAR]
    read = _roots(size for each in matrices for size in each.inputs)
    written = [size.root for each in matrices for size in each.outputs if size]
    found = [size for size in normalised if size in read and written.count(size) > 1]
    return found if len({size.value for size in found}) == 1 else []


def _normalises_features(node: fx.Node) -> bool:
    if called := layer(node):
        return called.cls in (nn.LayerNorm, nn.RMSNorm)
    return op_name(node) in ("layer_norm", "rms_norm")


def _inner_widths(flow: Flow, streams: list[Unknown]) -> Iterator[Size]:
    """Between two matrices on the stream, with only an activation in between."""
    kernels = {kernel.node: kernel for kernel in flow.kernels}

    def before(node: fx.Node) -> list[fx.Node]:
        mixes = has(node, Trait.ATTENTION) or op_name(node) in ("matmul", "einsum")
        return [] if node in kernels or mixes else node.all_input_nodes

    def reads_stream(kernel: Kernel | None) -> bool:
        return bool(kernel and set(_roots(kernel.inputs)) & set(streams))

    for kernel in kernels.values():
        writes = set(_roots(kernel.outputs)) & set(streams)
        if kernel.kind is Trait.LINEAR and writes and not reads_stream(kernel):
            steps = depth_first([kernel.operand], before)
            starts = [n for n in steps if not before(n) and n.op.startswith("call")]
            activates = any(step_name(node) in _ACTIVATIONS for node in steps)
            if (
                activates
                and starts
                and all(reads_stream(kernels.get(n)) for n in starts)
            ):
                yield from kernel.inputs
