"""Writes a reshape without its named size, so that its module needn't keep that."""

from typing import Any

from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.axes.general import listed
from onnx2fx.ir.dims import all_meet
from onnx2fx.ir.formulas import Named
from onnx2fx.ir.nodes import all_nodes, bodies, info, op_name, remove_dead_code, results
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.recover import roles


def leave_size_out(node: fx.Node) -> None:
    """`unflatten` or `flatten`, if the other sizes are only the operand's own.

    A number among those stays, since it is also a check of the model's inputs.
    """
    x: Any = node.args[0]
    if node.target == "unflatten":
        return _unflatten(node)
    if node.target != "reshape":
        return
    before, after, given = info(x).shape, info(node).shape, listed(node.args[1:])
    if not before or not after or len(before) == len(after):
        return
    short, long = sorted((before, after), key=len)
    for axis in reversed(range(len(short))):
        end = axis + len(long) - len(short) + 1
        kept = *short[:axis], *short[axis + 1 :]
        if not all_meet(kept, (*long[:axis], *long[end:])):
            continue
        stop = end if long is after else axis + 1
        others, sizes = (*given[:axis], *given[stop:]), after[axis:stop]
        if not all(isinstance(n, fx.Node) or n == -1 for n in others):
            continue
        if not all(isinstance(size, int) for size in long[axis:end]):
            continue
        last = axis == len(short) - 1
        if long is after:
            split: Any = tuple(-1 if isinstance(n, Named) else n for n in sizes)
            node.target, node.args = "unflatten", (x, -1 if last else axis, split)
        else:
            node.target, node.args = "flatten", (x, axis, end - 1)[: 2 if last else 3]
        return


def tidy_heads(program: Program) -> None:
    """Attention splits its features into heads and joins them, whatever the batch."""
    for node in all_nodes(program.graph):
        if op_name(node) != "reshape":
            continue
        source = node.all_input_nodes[0]
        joins = has(source, Trait.PERMUTE) and _attends(source.all_input_nodes[0])
        if joins or _is_heads(node, 2):
            leave_size_out(node)
    remove_dead_code(program.graph)


def _is_heads(node: fx.Node, steps: int) -> bool:
    """Whether it is the queries, keys or values, but for a transpose and a norm."""
    later = (n for n in node.users if has(n, Trait.PERMUTE) or roles.is_norm(n))
    return notes(node).name in ("q", "k", "v") or (
        steps > 0 and any(_is_heads(each, steps - 1) for each in later)
    )


def _attends(node: fx.Node) -> bool:
    """Whether it is an attention's result, perhaps from each body of an `if`."""
    index: Any = node.args[1] if op_name(node) == "getitem" else None
    source = node if index is None else node.all_input_nodes[0]
    if source.target is not control.branch:
        return has(node, Trait.ATTENTION)
    return all(has(results(body)[index], Trait.ATTENTION) for body in bodies(source))


def _unflatten(node: fx.Node) -> None:
    """`(-1, 32)` for `(num_heads, -1)`."""
    x, axis, given = node.args
    shape: Any = info(node).shape
    assert isinstance(axis, int) and isinstance(given, tuple | list)
    sizes = shape[axis % (len(shape) - len(given) + 1) :][: len(given)]
    if all(isinstance(size, int) for size in sizes):
        node.args = x, axis, tuple(-1 if isinstance(n, Named) else n for n in sizes)
