"""The static part of a size that is known only at run time."""

import math

from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.axes.general import listed
from onnx2fx.ir.dims import Atom, Dim, Sym
from onnx2fx.ir.nodes import info, op_name


class Estimates:
    def __init__(self) -> None:
        self.values: dict[Atom, int] = {}

    def factor(self, dim: Dim) -> int | None:
        """A size itself, or the 4 of `4 * length`."""
        if isinstance(dim, int):
            return dim
        (atoms, coefficient), *others = dim.terms
        known = [self.values[atom] for atom in atoms if atom in self.values]
        value = coefficient * math.prod(known)
        return value if not others and (value > 1 or len(known) == len(atoms)) else None

    def learn(self, node: fx.Node) -> None:
        """A reshape's -1 is static if its other sizes have the operand's names."""
        if op_name(node) != "reshape" or -1 not in (given := listed(node.args[1:])):
            return
        before, after = info(node.all_input_nodes[0]).shape, info(node).shape
        if not before or not after or len(after) != len(given):
            return
        axis = given.index(-1)
        free, whole = after[axis], dims.product(before)
        rest = dims.product((*after[:axis], *after[axis + 1 :]))
        if isinstance(free, Sym) and isinstance(whole, Sym) and isinstance(rest, Sym):
            a, b = whole.by_name, rest.by_name
            if free.atom and not free.name and len(a) == 1 and a.keys() == b.keys():
                value, left = divmod(a.total(), b.total())
                self.values.update({} if left else {free.atom: value})
