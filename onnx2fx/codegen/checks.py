"""The checks of the inputs at the top of `Model.forward`, as source and as FX nodes."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import fx
from torch.fx.proxy import GraphAppendingTracer

from onnx2fx.graph.nodes import placeholders
from onnx2fx.graph.requirements import (
    Between,
    Dtype,
    Product,
    Rank,
    Remainder,
    Requirement,
    SameSize,
    Sizes,
)


def check_lines(required: Iterable[Requirement], names: Sequence[str]) -> Iterator[str]:
    """One statement to a line. `names` are the parameters of `forward`."""
    for each in required:
        error = "TypeError" if isinstance(each, Dtype) else "ValueError"
        yield f"if {_breach(each, names)}:"
        yield f"    raise {error}({_demand(each, names)!r})"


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
        case Product(_, rank, _, _, total):
            return f"{x}.ndim == {rank} and {_span(required, x)}.numel() != {total}"
        case Between(_, axis, 0, high):
            return f"{x}.shape[{axis}] > {high}"
        case Between(_, axis, low, high):
            return f"not {low} <= {x}.shape[{axis}] <= {high}"
        case Remainder(_, axes, divisor, remainder):
            unlike = f" != {remainder}" if remainder else ""
            return " or ".join(f"{x}.shape[{a}] % {divisor}{unlike}" for a in axes)
        case Rank(_, rank):
            return f"{x}.ndim != {rank}" if rank else f"{x}.numel() != 1"
        case SameSize(_, axis, other, other_axis):
            return f"{x}.shape[{axis}] != {names[other]}.shape[{other_axis}]"
        case Dtype(_, dtype, wanted):
            return f"{x}.dtype {'!=' if wanted else '=='} {dtype}"


def _span(product: Product, x: str) -> str:
    stop = product.stop if product.stop < product.rank else ""
    return f"{x}.shape[{product.start or ''}:{stop}]"


def _demand(required: Requirement, names: Sequence[str]) -> str:
    x = names[required.input]
    match required:
        case Sizes(_, shape):
            sizes = ", ".join("*" if size is None else str(size) for size in shape)
            return f"{x} must have shape [{sizes}]"
        case Product(total=total):
            return f"{_span(required, x)} must multiply to {total}"
        case Between(_, axis, low, high):
            sizes = f"{low} to {high}" if low else f"at most {high}"
            return f"{x}.shape[{axis}] must be {sizes}"
        case Remainder(_, axes, divisor, remainder):
            size = f"a multiple of {divisor}" + (
                f", plus {remainder}" if remainder else ""
            )
            listed = " and ".join(f"{x}.shape[{axis}]" for axis in axes)
            return f"{listed} must be {size}"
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
