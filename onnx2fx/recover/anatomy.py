"""What each step of a block is for: its main path, a shortcut or a gate."""

from collections.abc import Iterable, Iterator

from torch import fx

from onnx2fx.ir.nodes import info, op_name
from onnx2fx.recover import roles
from onnx2fx.recover.blocks.steps import kernel_of

_MAX_SIDE_STEPS = 16  # of a shortcut or a gate


class Anatomy:
    def __init__(self, steps: Iterable[fx.Node]) -> None:
        self.steps = list(steps)
        self.kernels = {node: kind for node in self.steps if (kind := kernel_of(node))}
        self.depth: dict[fx.Node, int] = {}  # the most kernels on any way to a step
        self.gates: list[list[fx.Node]] = []  # each from its pool to its product
        self.shortcuts: dict[fx.Node, list[fx.Node]] = {}  # by their residual sums
        for node in self.steps:
            operands = streams(node)
            deepest = max((self.depth.get(each, 0) for each in operands), default=0)
            self.depth[node] = deepest + (node in self.kernels)
            if len(operands) == 2:
                operands.sort(key=lambda each: self.depth.get(each, 0))
                self._join(node, *operands)
        aside = {n for chain in (*self.gates, *self.shortcuts.values()) for n in chain}
        self.main = [node for node in self.kernels if node not in aside]

    def _join(self, node: fx.Node, shallow: fx.Node, deep: fx.Node) -> None:
        if is_sum(node):
            chain = self._branch(shallow)
            kernels = sum(each in self.kernels for each in chain)
            lead = self.depth.get(deep, 0) - self.depth.get(shallow, 0)
            fork = streams(chain[0])[0] if chain else shallow
            if kernels <= 1 and lead > 0 and len(fork.users) > 1:
                self.shortcuts[node] = chain
        elif "mul" in op_name(node):
            chain = self._branch(deep)
            pools = any("pool" in k or k == "mean" for k in map(roles.kind, chain))
            if pools and streams(chain[0]) == [shallow]:
                self.gates.append([*chain, node])

    def _branch(self, end: fx.Node) -> list[fx.Node]:
        """The steps from the last fork to `end`."""
        chain: list[fx.Node] = []
        while end in self.depth and len(chain) < _MAX_SIDE_STEPS:
            if len(streams(end)) != 1 or len(takers(end)) > 1:
                break
            chain.append(end)
            [end] = streams(end)
        return chain[::-1]


def is_sum(node: fx.Node) -> bool:
    return op_name(node).rpartition("_")[2] == "add" and len(streams(node)) == 2


def streams(node: fx.Node) -> list[fx.Node]:
    """The operands that are neither sizes nor stored."""
    return [n for n in node.all_input_nodes if n.op != "get_attr" and not info(n).host]


def takers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not info(user).host]


def onward(node: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each of the next few steps with its operand, until the flow forks."""
    for _ in range(_MAX_SIDE_STEPS):
        users = takers(node)
        yield from ((node, user) for user in users)
        if len(users) != 1:
            return
        [node] = users
