"""Keeps Fourier transforms in float32, since torch has few in half precision."""

from dataclasses import replace

import torch
from torch import fx

from onnx2fx.ir.nodes import info
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.passes.numerics.casts import (
    cast_for,
    is_float32,
    pin_for,
    takes_any_float,
)


def widen_transforms(graph: fx.Graph, dtype: torch.dtype) -> None:
    spectra: set[fx.Node] = set()
    for node in list(graph.nodes):
        if has(node, Trait.FOURIER):
            for operand in node.all_input_nodes:
                if is_float32(operand) and not info(operand).pinned:
                    pin_for(node, operand, torch.float32)
        elif info(node).host or spectra.isdisjoint(node.all_input_nodes):
            continue
        if is_float32(node):
            notes(node).type = replace(info(node), pinned=True)
            users = [user for user in node.users if not takes_any_float(user)]
            if users and dtype == torch.float32:
                cast_for(users, node, dtype)
        elif (own := info(node).dtype) is None or own.is_complex:
            spectra.add(node)
