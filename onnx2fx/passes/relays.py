"""Keeps it cheap to replace the operands of a node that has very many.

FX rebuilds all of a node's arguments to change one, so replacing each operand of a wide
`cat` in turn would take quadratic time. For a while, each gets a relay of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx

from onnx2fx.ir.nodes import info
from onnx2fx.ir.notes import Notes, create

_WIDE = 64


def relay(value: Any) -> Any:
    return value


def is_relay(node: fx.Node) -> bool:
    return node.target is relay


def swap_operands(node: fx.Node, swaps: dict[fx.Node, Any]) -> None:
    node.args, node.kwargs = fx.map_arg(
        (node.args, node.kwargs), lambda n: swaps.get(n, n)
    )


@contextmanager
def spread_operands(graph: fx.Graph) -> Iterator[Callable[[fx.Node], None]]:
    """Gives a function that takes one node's relays away early, to look at it."""
    wide = dict.fromkeys(n for n in graph.nodes if len(n.all_input_nodes) > _WIDE)
    for node in wide:
        with graph.inserting_before(node):
            relays = {
                x: create(graph, "call_function", relay, (x,), noted=Notes(info(x)))
                for x in node.all_input_nodes
            }
        swap_operands(node, relays)

    def restore(node: fx.Node) -> None:
        if node in wide:
            del wide[node]
            sources = {x: x.args[0] for x in node.all_input_nodes if is_relay(x)}
            swap_operands(node, sources)
            for each in sources:
                graph.erase_node(each)

    yield restore
    for node in list(wide):
        restore(node)
