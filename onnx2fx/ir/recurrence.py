"""Calls of `nn.LSTM`, `nn.GRU` and `nn.RNN`, and the states that they start from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir import dims
from onnx2fx.ir.coerce import as_host
from onnx2fx.ir.dims import Sym
from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import info, layer, op_name, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.recipes import outermost
from onnx2fx.ir.values import Tensor, call, call_layer

States = Sequence[Tensor | None]  # h, and c if there is one; None stands for zeros


def is_zero(value: Any) -> bool:
    """Exporters spell out the zeros that a missing state stands for."""
    pending, seen = [value], set()
    while pending:
        if not isinstance(node := pending.pop(), fx.Node):
            if node != 0:
                return False
        elif (node := outermost(node)) not in seen:
            seen.add(node)
            if has(node, Trait.SELECTS | Trait.COPY | Trait.CAST | Trait.SPLIT):
                pending.append(node.args[0])
            elif has(node, Trait.JOIN):
                pending += node.all_input_nodes
            elif data := stored(node):
                # An initializer may be a learned state that happens to be untrained.
                if data.learned or data.read().any():
                    return False
            elif op_name(node) not in ("zeros", "new_zeros", "zeros_like"):
                return False
    return True


def are_whole(lengths: Tensor, time: dims.Dim | None) -> bool:
    """Whether every sequence is known to have all `time` steps."""
    node = outermost(lengths.node)
    if has(node, Trait.EXPAND | Trait.REPEAT):
        node = outermost(node.all_input_nodes[0])
    found: list[Any] = [None]
    if op_name(node) == "tensor":
        found = []
        fx.node.map_aggregate(node.args[0], found.append)
    elif host := as_host(Tensor(node)):
        found = list(host.items.flat)
    values = (info(n).value if isinstance(n, fx.Node) else n for n in found)
    if isinstance(time, Sym):  # inputs that give a size one name promise that it is one
        return all(isinstance(v, Sym) and v.by_name == time.by_name for v in values)
    return time is not None and all(value == time for value in values)


def run_layer(
    called: Layer, x: Tensor, states: States, batch: dims.Dim | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The outputs and the last states. Give `batch` if `x` is a packed sequence."""
    arguments = called.arguments
    count, size = 1 + arguments["bidirectional"], arguments["hidden_size"]
    dtype = next(iter(called.tensors.values())).dtype
    if batch is None:
        leading = x.shape[:2] if x.shape else (dims.fresh(), dims.fresh())
        batch = leading[not arguments["batch_first"]]
        outputs = Info(dtype, (*leading, count * size))
    else:
        outputs = x.info
    last = Info(dtype, (count, batch, size))
    paired = called.cls is nn.LSTM
    states = [None if state is None else _dense(state) for state in states]
    result = call_layer(called, x, *initial(states))
    result.typed(parts=(outputs, Info(parts=(last, last)) if paired else last))
    y, final = result.unpack(2)
    finals = final.unpack(2) if paired else [final]
    for state, role in zip(finals, "hc" if paired else ["state"], strict=True):
        notes(state.node).role = role
    return y, finals


def by_direction(y: Tensor) -> Tensor:
    """A bidirectional layer's outputs, with an axis for the direction."""
    return y.reshape(y.size(0), y.size(1), 2, y.size(2) // 2)


def initial(states: States) -> list[Any]:
    """The argument that gives a layer or a cell these states; none if all are zero."""
    given = [state for state in states if state is not None]
    if not given:
        return []
    filled = [
        call(torch.zeros_like, given[0]).like(given[0]) if state is None else state
        for state in states
    ]
    return [tuple(filled) if len(filled) == 2 else filled[0]]


def _dense(state: Tensor) -> Tensor:
    """cuDNN refuses a state that isn't contiguous."""
    node = source = outermost(state.node)
    while op_name(source) == "getitem" and info(source.all_input_nodes[0]).parts:
        source = source.all_input_nodes[0]
    if stored(node) or layer(source) or has(node, Trait.REPEAT | Trait.COPY):
        return state
    return call("contiguous", state).like(state)
