"""A call of a recurrent layer, while this package works on it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, info, layer, op_name, replace
from onnx2fx.ir.recurrence import States, run_layer
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import erase_unused

LAYERS: dict[type[nn.Module], type[nn.Module]] = {
    nn.LSTMCell: nn.LSTM,
    nn.GRUCell: nn.GRU,
    nn.RNNCell: nn.RNN,
}


@dataclass(frozen=True)
class Mask:
    """Where it is false a step is skipped, and the states stay as they were."""

    flags: fx.Node  # [time, batch]
    repeats: bool  # a skipped step's output is the one before it, and not zero


@dataclass(frozen=True)
class Run:
    """The call holds its mask in keywords, which `finish_calls` takes away."""

    node: fx.Node

    @classmethod
    def add(
        cls, called: Layer, x: Tensor, states: States, mask: Mask | None
    ) -> tuple[Tensor, list[Tensor]]:
        y, finals = run_layer(called, x, states)
        if mask:
            y.node.all_input_nodes[0].kwargs = dict(vars(mask))
        return y, finals

    @property
    def layer(self) -> Layer:
        found = layer(self.node)
        assert found
        return found

    @property
    def x(self) -> fx.Node:
        return self.node.all_input_nodes[0]

    @property
    def mask(self) -> Mask | None:
        keywords: Any = self.node.kwargs
        return Mask(**keywords) if keywords else None

    @property
    def states(self) -> list[Tensor | None]:
        found: list[Tensor | None] = [
            Tensor(node.all_input_nodes[0] if op_name(node) == "contiguous" else node)
            for node in states_given(self.node)
        ]
        return found or [None] * (1 + (self.layer.cls is nn.LSTM))

    @property
    def outputs(self) -> list[fx.Node]:
        """The nodes that take the outputs of all steps from the results."""
        return [user for user in self.node.users if user.args[1] == 0]

    @property
    def finals(self) -> Iterator[tuple[int, fx.Node]]:
        """Those that take a last state, each with that state's position."""
        for last in [user for user in self.node.users if user.args[1] == 1]:
            if info(last).parts:
                yield from [(_position(user), user) for user in last.users]
            else:
                yield 0, last

    def replace(self, outputs: dict[fx.Node, Tensor], finals: Sequence[Tensor]) -> None:
        """`outputs` has new values for the outputs, or for all views of them."""
        new = outputs | {node: finals[position] for position, node in self.finals}
        for node, value in new.items():
            replace(node, value.node)
        erase_unused(new)


def layer_of(cell: Layer) -> Layer | None:
    """The layer that runs `cell` along time, unless a checkpoint knows it as a cell."""
    if cell.tensors["weight_ih"].name.endswith(".weight_ih"):
        return None
    arguments = cell.arguments | {"batch_first": False, "bidirectional": False}
    tensors = {f"{slot}_l0": data for slot, data in cell.tensors.items()}
    return Layer(LAYERS[cell.cls], arguments, tensors)


def states_given(call: fx.Node) -> list[fx.Node]:
    """Those that a cell or a layer is called with."""
    found: list[fx.Node] = []
    fx.map_arg(call.args[1:], found.append)
    return found


def time_at(axis: int) -> list[int]:
    """The order of axes that stacking a layer's outputs along `axis` gives."""
    order = [1, 2]
    order.insert(axis % 3, 0)
    return order


def runs_by_layer(root: fx.Graph) -> dict[Layer, list[Run]]:
    found: defaultdict[Layer, list[Run]] = defaultdict(list)
    for node in all_nodes(root):
        if (called := layer(node)) and issubclass(called.cls, nn.RNNBase):
            found[called].append(Run(node))
    return found


def _position(item: fx.Node) -> int:
    assert isinstance(item.args[1], int)
    return item.args[1]
