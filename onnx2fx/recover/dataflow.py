"""The flow of tensors through a graph, leaving sizes and stored tensors aside.

Those belong to no module in particular: each class reads them again for itself.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import fx

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, bodies, info, op_name, stored
from onnx2fx.ir.notes import notes
from onnx2fx.reader.stored import Stored


class Dataflow:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.steps: list[fx.Node] = []  # the calls that work on tensors
        self.sizes: set[fx.Node] = set()  # size reads, and arithmetic on them
        # The steps that a node needs, if only for their sizes.
        self.needs: dict[fx.Node, list[fx.Node]] = {}
        self.learned: set[fx.Node] = set()  # the steps that depend on a weight
        self.position: dict[fx.Node, int] = {}
        for node in graph.nodes:
            needs: dict[fx.Node, None] = {}
            for operand in node.all_input_nodes:
                through = [operand] if operand in self.position else self.needs[operand]
                needs.update(dict.fromkeys(through))
            self.needs[node] = list(needs)
            if self._is_size(node):
                self.sizes.add(node)
            elif node.op not in ("placeholder", "get_attr", "output"):
                self.position[node] = len(self.steps)
                self.steps.append(node)
                if weights(node) or not self.learned.isdisjoint(node.all_input_nodes):
                    self.learned.add(node)

    def users(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user not in self.sizes]

    def producers(self, node: fx.Node) -> list[fx.Node]:
        return [operand for operand in node.all_input_nodes if operand in self.position]

    def _is_size(self, node: fx.Node) -> bool:
        known = info(node)
        if not known.host or known.shape != () or node.op == "placeholder":
            return False
        if op_name(node) == "size":
            return info(node.all_input_nodes[0]).rank is not None
        return bool(node.all_input_nodes) and self.sizes.issuperset(
            node.all_input_nodes
        )


def members(node: fx.Node) -> Iterator[Layer | Stored]:
    """The layers and stored tensors that a step uses, in its bodies too."""
    inner = (each for body in bodies(node) for each in all_nodes(body))
    for each in (node, *filter(stored, node.all_input_nodes), *inner):
        if member := notes(each).member:
            yield member


def weights(node: fx.Node) -> list[Layer | Stored]:
    return [
        member
        for member in members(node)
        if (member.has_weights if isinstance(member, Layer) else member.learned)
    ]


def depth_first(
    roots: Iterable[fx.Node], needs: Callable[[fx.Node], Iterable[fx.Node]]
) -> list[fx.Node]:
    """The roots in order, each right after whatever it needs that hasn't come yet."""
    order: dict[fx.Node, None] = {}
    for root in roots:
        stack: list[tuple[fx.Node, Any]] = [(root, iter(needs(root)))]
        while stack:
            operands = stack[-1][1]
            if pending := next((n for n in operands if n not in order), None):
                stack.append((pending, iter(needs(pending))))
            else:
                order[stack.pop()[0]] = None
    return list(order)


def reorder(graph: fx.Graph) -> None:
    """Put each chain of steps just before its user, and sizes after their tensor."""
    output = graph.output_node()
    shared = [
        node
        for node in graph.nodes
        if not info(node).host
        if sum(op_name(u) != "size" for u in node.users) > 1
        or notes(node).name in ("q", "k", "v")  # these are in the order to be read
    ]
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    order: dict[fx.Node, None] = dict.fromkeys(inputs)
    for node in depth_first([*inputs, *shared, output], lambda n: n.all_input_nodes):
        order[node] = None
        order.update((user, None) for user in node.users if _only_reads(user, node))
    for node in order:
        if node is not output:
            output.prepend(node)
        for body in bodies(node):
            reorder(body)


def _only_reads(user: fx.Node, node: fx.Node) -> bool:
    picks = op_name(user) == "getitem" and info(node).parts is not None
    return (picks or op_name(user) == "size") and len(user.all_input_nodes) == 1
