"""Reads what goes into a gate as a sum of products and biases.

Gates may have matrices of their own, share one that is split after the product, or
multiply the input and the state joined. All give the same `Sum`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.keys import ALL
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.recipes import as_stored
from onnx2fx.passes.pattern import arguments, is_number
from onnx2fx.passes.simplify.indexing import full_key
from onnx2fx.reader.stored import Stored, concatenated

_MAX_TERMS = 24


@dataclass(frozen=True)
class Rows:
    """The part of a matrix, as [outputs, inputs], or of a bias that one gate has."""

    data: Stored
    span: range


@dataclass
class Sum:
    products: dict[fx.Node, Rows] = field(default_factory=dict)  # by their operands
    # Each with the operand of the product that it is added to first, if any.
    biases: list[tuple[fx.Node | None, Rows]] = field(default_factory=list)
    offset: float = 0.0
    others: list[fx.Node] = field(default_factory=list)  # the terms that are neither
    steps: set[fx.Node] = field(default_factory=set)  # all that computes the rest


def joined(parts: Sequence[Rows]) -> Stored:
    """The rows one after the other: the file's own tensor, if they are all of it."""
    runs = [parts[0]]
    for part in parts[1:]:
        last = runs[-1]
        if part.data is last.data and part.span.start == last.span.stop:
            runs[-1] = Rows(part.data, range(last.span.start, part.span.stop))
        else:
            runs.append(part)
    return concatenated(
        [run.data.sliced(0, slice(run.span.start, run.span.stop)) for run in runs]
    )


def sum_of(gate: fx.Node) -> Sum | None:
    found, size = Sum(), _width(gate)
    if size is None:
        return None
    # With each term: the columns of it that count, and what it is added to.
    pending: list[tuple[Any, range, fx.Node | None]] = [(gate, range(size), None)]
    for _ in range(_MAX_TERMS):
        if not pending:
            return found if len(found.products) != 1 else _with_parts_apart(found)
        node, span, beside = pending.pop()
        if is_number(node):
            found.offset += node
        elif bias := _weight(node, found):
            if bias.shape[-1:] != (bias.numel,):
                return None
            found.biases.append((beside, Rows(bias.flattened, span)))
        elif op_name(node) == "add" and not node.kwargs:
            a, b = node.args
            if any(not is_number(n) and _width(n) != _width(node) for n in (a, b)):
                return None
            found.steps.add(node)
            pending += [(b, span, _operand(a)), (a, span, _operand(b))]
        elif part := _columns(node):
            whole, columns = part
            found.steps.update({node, *node.all_input_nodes} - {whole})
            pending.append((whole, columns[span.start : span.stop], beside))
        elif x := _operand(node):
            _, weight, added = (*(arguments(node) or ()), None)[:3]
            matrix = _weight(weight, found)
            if not matrix or len(matrix.shape) != 2 or x in found.products:
                return None
            matrix = matrix.transposed if op_name(node) == "matmul" else matrix
            found.products[x] = Rows(matrix, span)
            found.steps.add(node)
            if added is not None:
                if _width(added) != _width(node):
                    return None
                pending.append((added, span, x))
        elif _width(node) == size:
            found.others.append(node)
        else:
            return None
    return None


def _width(node: fx.Node) -> int | None:
    shape = info(node).shape
    return (
        shape[-1] if shape and len(shape) < 3 and isinstance(shape[-1], int) else None
    )


def _operand(node: Any) -> fx.Node | None:
    """What a product multiplies by its weight."""
    is_product = op_name(node) in ("matmul", "linear") and arguments(node)
    return node.args[0] if is_product else None


def _weight(node: Any, found: Sum) -> Stored | None:
    if data := as_stored(node):
        pending = [node]
        while pending:
            found.steps.add(step := pending.pop())
            pending += step.all_input_nodes
    return data


def _columns(node: fx.Node) -> tuple[fx.Node, range] | None:
    """The matrix that `node` is a run of the columns of, and that run."""
    if op_name(node) != "getitem":
        return None
    source, index = node.all_input_nodes[0], node.args[1]
    if op_name(source) in ("chunk", "split") and isinstance(index, int):
        whole, _, axis = arguments(source) or (None, None, None)
        widths = dims.static(
            tuple(
                (part.shape or (dims.fresh(),))[-1] for part in info(source).parts or ()
            )
        )
        if not widths or axis not in (1, -1) or info(node).rank != 2:
            return None
        return whole, range(sum(widths[:index]), sum(widths[:index]) + widths[index])
    match full_key(node), _width(source):
        case [first, slice(step=None) as run], int(width) if first == ALL:
            if len(node.all_input_nodes) == 1:
                return source, range(width)[run]
    return None


def _with_parts_apart(found: Sum) -> Sum:
    """`cat([x, h]) @ w` as one product for each."""
    [(x, rows)] = found.products.items()
    parts, axis = (op_name(x) == "cat" and arguments(x)) or ((), None)
    if found.others or axis not in (1, -1) or len({*parts}) != 2 or len(parts) != 2:
        return found
    if (edge := _width(parts[0])) is not None:
        columns = slice(edge), slice(edge, None)
        halves = [Rows(rows.data.sliced(1, each), rows.span) for each in columns]
        found.products = dict(zip(parts, halves, strict=True))
        found.steps.add(x)
    return found
