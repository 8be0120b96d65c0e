"""The checks of the inputs at the top of `Model.forward`, as source and as FX nodes."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import fx
from torch.fx.proxy import GraphAppendingTracer

from onnx2fx.graph.nodes import placeholders
from onnx2fx.graph.requirements import (
    Dtype,
    Rank,
    Remainder,
    Requirement,
    SameSize,
    Sizes,
)


def check_lines(required: Iterable[Requirement], names: Sequence[str]) -> Iterator[str]:
    """One statement to a line. `names` are the parameters of `forward`."""
    for each in required:
        x = names[each.input]
        error, found = "ValueError", f"{x}.shape"
        if isinstance(each, Dtype):
            error, found = "TypeError", f"{x}.dtype"
        message = f'f"{_demand(each, names)}, not {{{found}}}"'
        if isinstance(each, Dtype) and not each.wanted:
            message = f'"{_demand(each, names)}"'
        yield f"if {_breach(each, names)}:"
        yield f"    raise {error}({message})"


def add_assertions(graph: fx.Graph, required: Iterable[Requirement]) -> None:
    """At the graph's insertion point. `torch._assert` is FX's traceable `assert`."""
    tracer = GraphAppendingTracer(graph)
    inputs = [fx.Proxy(node, tracer) for node in placeholders(graph)]
    names = [str(node.target) for node in placeholders(graph)]
    for each in required:
        holds = each.holds(inputs).node
        graph.call_function(torch._assert, (holds, _demand(each, names)))


def _breach(required: Requirement, names: Sequence[str]) -> str:
    x = names[required.input]
    match required:
        case Sizes(_, shape, any_rank):
            sizes = {a: size for a, size in enumerate(shape) if size is not None}
            first, end = min(sizes), max(sizes) + 1
            if len(sizes) == len(shape) > 1:
                tests = [f"{x}.shape != {shape}"]
            elif len(sizes) == end - first > 1:
                span = f"{first or ''}:{end if end < len(shape) else ''}"
                tests = [f"{x}.shape[{span}] != {shape[first:end]}"]
            else:
                tests = [f"{x}.shape[{a}] != {size}" for a, size in sizes.items()]
            test = " or ".join(tests)
            if not any_rank:
                return test
            return f"{x}.ndim == {len(shape)} and " + (
                f"({test})" if tests[1:] else test
            )
        case Remainder(_, axes, divisor, remainder):
            unlike = f" != {remainder}" if remainder else ""
            return " or ".join(f"{x}.shape[{a}] % {divisor}{unlike}" for a in axes)
        case Rank(_, rank):
            return f"{x}.ndim != {rank}" if rank else f"{x}.numel() != 1"
        case SameSize(_, axis, other, other_axis):
            return f"{x}.shape[{axis}] != {names[other]}.shape[{other_axis}]"
        case Dtype(_, dtype, wanted):
            return f"{x}.dtype {'!=' if wanted else '=='} {dtype}"


def _demand(required: Requirement, names: Sequence[str]) -> str:
    x = names[required.input]
    match required:
        case Sizes(_, shape):
            sizes = ", ".join("*" if size is None else str(size) for size in shape)
            return f"{x} must have shape [{sizes}]"
        case Remainder(_, axes, divisor, remainder):
            size = f"{divisor}n" + (f" + {remainder}" if remainder else "")
            noun, listed = "axes" if axes[1:] else "axis", " and ".join(map(str, axes))
            return f"{x} must have size {size} on {noun} {listed}"
        case Rank(_, 0):
            return f"{x} must be one number"
        case Rank(_, rank):
            return f"{x} must have {rank} {'axis' if rank == 1 else 'axes'}"
        case SameSize(_, axis, other, other_axis):
            return f"{x}.shape[{axis}] must be {names[other]}.shape[{other_axis}]"
        case Dtype(_, dtype, True):
            return f"{x} must be {str(dtype).removeprefix('torch.')}"
        case Dtype(_, dtype):
            return f"{x} must be a float tensor: {dtype} would wrap around"
