"""What stands in for a cache that was left out: no rows, or zeros of a fixed size."""

import inspect
import operator
import re
from functools import partial
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import cache, dims
from onnx2fx.ir.builder import Builder, active
from onnx2fx.ir.cache import Slot
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import DEVICE, info, op_name, placeholders
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.passes.edit import erase_unused
from onnx2fx.recover.cache.bundles import Opened, add_call
from onnx2fx.recover.dataflow import depth_first
from onnx2fx.recover.loop_nodes import add, add_branches

Size = int | tuple[fx.Node, int]  # a number, or an axis of a tensor
Edit = partial[None]


_PAST = re.compile(r"past|cached?_?(seq|len)|history", re.IGNORECASE)


class _NoDefault(Exception):
    """A size of the cache is in no other tensor at hand."""


def allow_empty(program: Program, opened: list[Opened]) -> bool:
    """Let each read of the cache find it empty; or change nothing, if one can't."""
    growing = _growing_axes(program)
    try:
        edits = [edit for each in opened for edit in _edits(each, growing)]
    except _NoDefault:
        return False
    # Concatenations come last, since the others may read a size from one.
    for edit in sorted(edits, key=lambda edit: edit.func is _extend_if_given):
        edit()
    erase_unused(read for each in opened for read in each.reads.values())
    return True


def _growing_axes(program: Program) -> dict[Slot, int | None]:
    assert program.cache and program.cache.inputs
    layout = program.cache.inputs
    inputs = program.root.calls[0].inputs
    axes: dict[Slot, int | None] = {}
    nodes = dict(zip(layout.slots, inputs[layout.start :], strict=False))
    for slot, node in nodes.items():
        shape = info(node).shape or ()
        free = [axis for axis, dim in enumerate(shape) if isinstance(dim, Sym)]
        joined = [
            a for a in map(_joined_axis, map(_after_cast, node.users)) if a in free
        ]
        named = [
            a
            for a, dim in enumerate(shape)
            if _PAST.search(getattr(dim, "name", None) or "")
        ]
        axes[slot] = next(iter(joined or named), None)
    # The encoder's keys are as long as its output, but start empty like the decoder's.
    for (layer, place), node in nodes.items():
        axis, shape = axes[layer, 0], info(node).shape or ()
        alike = len(shape) == info(nodes[layer, 0]).rank
        if axes[layer, place] is None and axis and alike:
            axes[layer, place] = axis if isinstance(shape[axis], Sym) else None
    return axes


def _key(dim: Dim) -> object:
    """Sizes that are declared under one name are equal."""
    return dim.name if isinstance(dim, Sym) and dim.name not in (None, "None") else dim


def _joined_axis(node: fx.Node) -> int | None:
    if op_name(node) != "cat" or not (rank := info(node).rank):
        return None
    axis: Any = node.args[1] if node.args[1:] else node.kwargs.get("dim", 0)
    return int(axis) % rank


def _edits(opened: Opened, growing: dict[Slot, int | None]) -> list[Edit]:
    edits: list[Edit] = []
    joins: dict[fx.Node, fx.Node] = {}  # each `cat` that extends a part, and the part
    for slot, read in opened.reads.items():
        users = []
        for user in read.users:
            if op_name(user) == "size" and type(axis := user.args[-1]) is int:
                size = _size(read, axis, growing[slot], user)
                edits.append(partial(_read_size, read, user, size))
            else:
                users.append(user)
        last = _after_cast(users[0]) if users else read
        if users and not users[1:] and _extends(last, read, growing[slot]):
            joins[last] = read
        elif users and all(_takes_none(user, read) for user in users):
            edits.append(partial(_read_part, read, users, None))
        elif users:
            if (rank := info(read).rank) is None:
                raise _NoDefault
            first = min(users)
            sizes = [_size(read, axis, growing[slot], first) for axis in range(rank)]
            edits.append(partial(_read_part, read, users, sizes))
    if joins:
        edits.append(partial(_extend_if_given, joins))
    return edits


def _extends(user: fx.Node, read: fx.Node, axis: int | None) -> bool:
    """Whether `user` is `cat([read, new])` along the axis that starts empty."""
    items: Any = user.args[0] if axis is not None and _joined_axis(user) == axis else 0
    is_pair = isinstance(items, list | tuple) and len(items) == 2
    if not is_pair or items[0] is items[1]:
        return False
    return read is (items[0].args[0] if has(items[0], Trait.CAST) else items[0])


def _after_cast(node: fx.Node) -> fx.Node:
    """The one user of a cast; or else `node` itself."""
    alone = has(node, Trait.CAST) and len(node.users) == len(node.all_input_nodes) == 1
    return next(iter(node.users)) if alone else node


def _takes_none(user: fx.Node, read: fx.Node) -> bool:
    """Whether `user` is a helper with a parameter such as `past: Tensor | None`."""
    if not inspect.isfunction(user.target) or "." not in op_name(user):
        return False
    signature = inspect.signature(user.target)
    given = signature.bind_partial(*user.args, **user.kwargs).arguments
    found = [signature.parameters[name] for name, x in given.items() if x is read]
    return bool(found) and all(
        p.annotation == torch.Tensor | None and p.name in ("past", "cache", "state")
        for p in found
    )


def _size(read: fx.Node, axis: int, growing: int | None, user: fx.Node) -> Size:
    """What an axis of the part measures at the start, as far as `user` can know."""
    if (shape := info(read).shape) is None:
        raise _NoDefault
    axis %= len(shape)
    if axis == growing or isinstance(shape[axis], int):
        return 0 if axis == growing else shape[axis]  # type: ignore[return-value]
    # The parts themselves are no source: they may be missing too.
    tensors = [
        node
        for node in read.graph.nodes
        if node < user and info(node).is_tensor and not _is_part(node)
    ]
    for node in tensors:
        for other, dim in enumerate(info(node).shape or ()):
            if _key(dim) == _key(shape[axis]):
                return node, other
    if _joined_axis(user) not in (None, axis) or op_name(user) == "add":
        for node in filter(tensors.__contains__, user.all_input_nodes):
            if (
                (beside := info(node).shape)
                and len(beside) == len(shape)
                and beside[axis] != 1
            ):
                return node, axis
    raise _NoDefault


def _is_part(node: fx.Node) -> bool:
    if node.op == "placeholder":
        return (
            any(user.target is cache.grouped for user in node.users) or not node.users
        )
    if has(node, Trait.CAST):
        return _is_part(node.all_input_nodes[0])
    return op_name(node) == "getitem" and info(node.all_input_nodes[0]) == cache.CACHE


def _measured(size: Size) -> int | fx.Node:
    if isinstance(size, int):
        return size
    tensor, axis = size
    dim = shape[axis] if (shape := info(tensor).shape) else dims.fresh()
    for user in tensor.users:
        if op_name(user) == "size" and user.args[1:] == (axis,):
            break
    else:
        noted = Notes(Info(torch.int64, (), host=True, value=dim))
        user = create(tensor.graph, "call_method", "size", size, noted=noted)
    max(tensor, *placeholders(tensor.graph)).append(user)
    return user


def _holder(read: fx.Node) -> fx.Node:
    """The tuple that `read` is of. `past[3]` is written again for each use."""
    holder = read.all_input_nodes[0]
    if holder.op == "placeholder":
        return holder
    return add_call(read.graph, holder.target, holder.args, info(holder))


def _read_size(read: fx.Node, user: fx.Node, size: Size) -> None:
    with read.graph.inserting_before(user):
        args = _holder(read), read.args[1], user.args[-1], _measured(size)
        noted = notes(user).copy()
        new = create(read.graph, "call_function", cache.size_or, args, noted=noted)
    user.replace_all_uses_with(new)
    read.graph.erase_node(user)


def _read_part(read: fx.Node, users: list[fx.Node], sizes: list[Size] | None) -> None:
    graph, known, default = read.graph, info(read), None
    with graph.inserting_before(min(users)):
        if sizes is not None:
            default = add_call(
                graph, torch.zeros, (*map(_measured, sizes),) or ((),), known
            )
            default.kwargs = {"dtype": known.dtype, "device": DEVICE}  # type: ignore[dict-item]
        args = _holder(read), read.args[1], default
        part = add_call(graph, cache.part_or, args, known)
    notes(part).role = "state"
    for user in users:
        user.replace_input_with(read, part)


def _extend_if_given(joins: dict[fx.Node, fx.Node]) -> None:
    """One `if` for all the concatenations, unless one needs another's result."""
    graph = next(iter(joins)).graph
    needed = depth_first(
        [n for join in joins for n in join.all_input_nodes], lambda n: n.all_input_nodes
    )
    holders = {read.all_input_nodes[0].args or read.args[0] for read in joins.values()}
    if joins.keys() & needed or len(holders) > 1:
        for join, read in joins.items():
            _extend_if_given({join: read})
        return
    first = min(joins)
    for node in sorted(node for node in needed if node > first):
        first.prepend(node)
    news = [join.all_input_nodes[1] for join in joins]

    def extended() -> list[fx.Node]:
        made = []
        for (join, read), new in zip(joins.items(), news, strict=True):
            part = add(operator.getitem, (holder, read.args[1]), info(read))
            if (cast := join.all_input_nodes[0]) is not read:
                args = part, *cast.args[1:]
                part = active().add(
                    cast.op, cast.target, args, dict(cast.kwargs), info(cast)
                )
            args = [part, new], *join.args[1:]
            made.append(add(torch.cat, args, info(join), **join.kwargs))
        return made

    with Builder(graph).activate(), graph.inserting_before(first):
        holder = _holder(joins[first])
        picks = add_branches(holder, extended, lambda: news)
    for join, pick in zip(joins, picks, strict=True):
        pick.meta["notes"] = notes(join).copy()
        join.replace_all_uses_with(pick)
        erase_unused([join])
