"""Reads a `matmul` or an `einsum` as a product of matrices, in any order of axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import before, inputs_of, wrap
from onnx2fx.passes.predicates import meet
from onnx2fx.passes.simplify.views import axis_order, permuted

Labels = tuple[str | int, ...]  # one for each axis


@dataclass(frozen=True)
class Labelled:
    x: Tensor
    labels: Labels

    def size(self, label: str | int) -> Any:
        return self.x.dim_at(self.labels.index(label))

    def source(self) -> "Labelled | None":
        """The operand, if `x` is a permutation of one."""
        if (order := axis_order(self.x.node)) is None:
            return None
        labels = tuple(self.labels[order.index(axis)] for axis in range(len(order)))
        return Labelled(wrap(self.x.node.args[0]), labels)

    def arranged(self, labels: Sequence[str | int]) -> Tensor:
        """`x` with its axes in this order."""
        if self.labels == tuple(labels):
            return self.x
        if (source := self.source()) is None:
            return permuted(self.x, [self.labels.index(label) for label in labels])
        with before(self.x.node):
            return permuted(source.x, [source.labels.index(label) for label in labels])


@dataclass(frozen=True)
class Product:
    """`left` has the rows and `right` the columns. They share the other labels."""

    left: Labelled
    right: Labelled
    result: Labels
    row: str | int
    inner: str | int
    column: str | int

    def flipped(self) -> "Product":
        return Product(
            self.right, self.left, self.result, self.column, self.inner, self.row
        )


def product_of(value: Any) -> Product | None:
    if args := inputs_of(value, "matmul"):
        batch = tuple(range((args[0].rank or 0) - 2))
        terms: list[Labels] = [(*batch, *pair) for pair in ("ij", "jk", "ik")]
    elif (given := inputs_of(value, "einsum")) and len(given) == 3:
        args, terms = given[1:], _terms(given[0], given[1].rank or 0)
    else:
        return None
    if len(terms) != 3 or any(len({*term}) != len(term) for term in terms):
        return None
    if not len(terms[0]) == len(terms[1]) == args[0].rank == args[1].rank:
        return None
    a, b, result = map(set, terms)
    roles = [a & result - b, a & b - result, b & result - a]
    if any(len(role) != 1 for role in roles) or len(a | b | result) != len(a) + 1:
        return None
    row, inner, column = (role.pop() for role in roles)
    left, right = Labelled(args[0], terms[0]), Labelled(args[1], terms[1])
    # An einsum broadcasts even the axis that it sums over.
    sizes = left.size(inner), right.size(inner)
    if not inputs_of(value, "matmul") and 1 in sizes and not meet(*sizes):
        return None
    return Product(left, right, terms[2], row, inner, column)


def _terms(equation: str, rank: int) -> list[Labels]:
    """An ellipsis stands for as many axes as it does in the first term."""
    terms = equation.replace("->", ",").replace("...", ".").split(",")
    spare = range(rank - len(terms[0]) + 1)
    return [
        tuple(
            label for letter in term for label in (spare if letter == "." else letter)
        )
        for term in terms
    ]
