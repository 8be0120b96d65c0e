"""Keeps Fourier transforms in float32, since torch has few in half precision."""

from dataclasses import replace

from torch import fx

from onnx2fx.graph.nodes import info, op_name
from onnx2fx.graph.notes import notes
from onnx2fx.passes.numerics.casts import (
    cast_after,
    cast_for,
    is_float32,
    takes_any_float,
)

_TRANSFORMS = ("stft", "fft_", "complex", "signal.from_parts")


def widen_transforms(graph: fx.Graph) -> None:
    spectra: set[fx.Node] = set()
    for node in list(graph.nodes):
        if op_name(node).startswith(_TRANSFORMS):
            for operand in node.all_input_nodes:
                if is_float32(operand) and not info(operand).pinned:
                    node.replace_input_with(
                        operand, cast_after(operand, node, pinned=True)
                    )
        elif info(node).host or spectra.isdisjoint(node.all_input_nodes):
            continue
        if is_float32(node):
            notes(node).type = replace(info(node), pinned=True)
            if users := [user for user in node.users if not takes_any_float(user)]:
                cast_for(users, node)
        elif (dtype := info(node).dtype) is None or dtype.is_complex:
            spectra.add(node)
