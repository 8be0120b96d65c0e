"""Rotary position embeddings, and the tables of angles that they take."""

from collections.abc import Hashable
from itertools import dropwhile
from typing import Any

from torch import fx

from onnx2fx.ir.dims import Sym
from onnx2fx.ir.keys import ALL, Key
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import unwrap, value_of
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.passes.edit import Editor, before, inputs_of, substitute, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Call
from onnx2fx.passes.predicates import broadcasts_into, is_float, meet
from onnx2fx.passes.simplify.indexing import composed, full_key, indexed, is_fixed
from onnx2fx.passes.simplify.views import axis_order, is_reshape
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime import rotary

RULES = Rules()
_PARTIAL = {
    rotary.apply_rope: rotary.apply_partial_rope,
    rotary.apply_interleaved_rope: rotary.apply_partial_interleaved_rope,
}

Features = tuple[fx.Node, range]  # a tensor, and positions along its last axis


@RULES.add(lambda x, cos, turned, sin: x * cos + turned * sin)
def rope(x: Tensor, cos: Tensor, turned: Tensor, sin: Tensor) -> Tensor | None:
    if not is_float(x) or not used_once(turned) or not (whole := _features(x)):
        return None
    if not all(broadcasts_into(table.shape, x.shape) for table in (cos, sin)):
        return None
    source, run = whole
    half, odd = divmod(len(run), 2)
    if odd:
        return None
    if _turned(turned, "cat") == [(source, run[:half]), (source, run[half:])]:
        return call(rotary.apply_rope, x, cos, sin)
    if not is_reshape(turned.node) or not turned.shape or turned.rank != x.rank:
        return None
    pairs = _turned(wrap(turned.node.args[0]), "stack")
    # The last size follows from the others, though it may be written as -1.
    flat = all(map(meet, turned.shape[:-1], x.shape or ()))
    if flat and pairs == [(source, run[::2]), (source, run[1::2])]:
        return call(rotary.apply_interleaved_rope, x, cos, sin)
    return None


def _turned(x: Tensor, join: str) -> list[Features | None] | None:
    """The features `a` and `b`, if `x` joins `-b` and `a` along its last axis."""
    match inputs_of(x, join):
        case [[Tensor() as first, Tensor() as a], int(dim)] if _is_last(dim, x):
            negated = inputs_of(first, "neg")
            return [_features(a), _features(negated[0])] if negated else None
    return None


def _is_last(dim: Any, x: Tensor) -> bool:
    return x.rank is not None and dim in (-1, x.rank - 1)


def _features(x: Tensor) -> Features | None:
    """Which tensor `x` was cut from along its last axis; else all of `x` itself."""
    if not x.shape or not isinstance(size := x.shape[-1], int):
        return None
    if (cut := _cut(x)) and (outer := _features(cut[0])):
        return outer[0], outer[1][cut[1]]
    return x.node, range(size)


def _cut(x: Tensor) -> tuple[Tensor, slice] | None:
    if op_name(x.node) != "getitem":
        return None
    source, index = wrap(x.node.args)
    if (split := inputs_of(source, "chunk", "split")) and isinstance(index, int):
        sizes: list[Any] = [(p.shape or [None])[-1] for p in source.info.parts or ()]
        known = sizes and all(isinstance(size, int) for size in sizes)
        if not known or not _is_last(split[2], split[0]):
            return None
        start = sum(sizes[:index])
        return split[0], slice(start, start + sizes[index])
    *others, last = full_key(x.node) or [None]
    plain = isinstance(last, slice) and is_fixed(last)
    return (source, last) if plain and all(i == ALL for i in others) else None


@RULES.add(lambda first, rest, dim: Call("cat", ((first, rest), dim)))
def partial_rope(first: Tensor, rest: Tensor, dim: int, root: Tensor) -> Tensor | None:
    helper = _PARTIAL.get(first.node.target)  # type: ignore[arg-type]
    if helper is None or not used_once(first) or not _is_last(dim, root):
        return None
    x, cos, sin = wrap(first.node.args)
    head, tail = _cut(x), _cut(rest)
    if not head or not tail or head[0].node is not tail[0].node or not cos.rank:
        return None
    size, width = head[0].dim_at(-1), cos.dim_at(-1)
    if not isinstance(size, int) or not isinstance(width, int):
        return None
    run = range(size)
    if (run[head[1]], run[tail[1]]) != (run[:width], run[width:]):
        return None
    return call(helper, head[0], cos, sin)


@RULES.add(lambda column, row, a, b: (column @ row).transpose(a, b))
def outer_product(column: Tensor, row: Tensor, root: Tensor) -> Tensor | None:
    """Fixed frequencies times positions, as a product of matrices of one column."""
    if axis_order(root.node) != (0, 2, 1) or row.rank != 3 or row.dim_at(1) != 1:
        return None
    table = column
    if has(column.node, Trait.EXPAND | Trait.REPEAT):
        table = wrap(column.node.args[0])
    data, cast = table.stored, inputs_of(row, "to")
    if not data or not data.foldable or data.shape != (1, data.numel, 1):
        return None
    if not column.shape or column.shape[1:] != data.shape[1:] or not cast:
        return None
    if not broadcasts_into(column.shape[:1], row.shape and row.shape[:1]):
        return None
    positions, key = cast[0], full_key(cast[0].node)
    if not key or key[1] is not None:
        return None
    source = wrap(positions.node.args[0])
    if any(item not in (None, ALL) for item in key):
        return None
    positions = indexed(source, [key[0], key[2], None])
    frequencies = data.flattened
    frequencies.is_buffer = True  # however few, so that the tables follow its dtype
    return positions.to(row.dtype) * constant(frequencies)


def share_tables(graph: fx.Graph) -> None:
    """Each layer cuts a fixed table to its keys, and looks up the same positions."""
    seen: dict[Hashable, fx.Node] = {}
    rotations = [node for node in graph.nodes if has(node, Trait.ROTATION)]
    for table in wrap([*dict.fromkeys(n for node in rotations for n in node.args[1:])]):
        key = _lookup(table)
        if key and (first := seen.setdefault(key, table.node)) is not table.node:
            substitute(table.node, first)


def _lookup(x: Tensor) -> Hashable:
    """What `table[:length][positions].unsqueeze(axis)` depends on; else None."""
    rows, axis = inputs_of(x, "unsqueeze") or (None, None)
    cut, positions = inputs_of(rows, "getitem") or (None, None)
    match inputs_of(cut, "getitem"):
        case [Tensor(stored=Stored() as data), slice(start=None, step=None) as key]:
            length = value_of(key.stop)
            looks_up = isinstance(positions, Tensor) and not data.learned
            if looks_up and isinstance(length, Sym):
                terms = frozenset(length.by_name.items())
                return data.root, terms, positions.node, axis
    return None


def shape_tables(graph: fx.Graph) -> None:
    """Give the positions the axis for the heads, which each table would get later."""
    operands = (n.args[1:] for n in graph.nodes if has(n, Trait.ROTATION))
    for pair in dict.fromkeys(operands):
        tables: list[Tensor] = list(wrap(pair))
        for table, role in zip(tables, ("cos", "sin"), strict=True):
            notes(table.node).role = role
        key = full_key(tables[0].node)
        if not key or key != full_key(tables[1].node) or key[-1] != ALL:
            continue
        users = (user for table in tables for user in table.node.users)
        if any(not has(user, Trait.ROTATION) for user in users):
            continue
        if all(item in (None, ALL) for item in key):
            with Editor(graph).activate():
                _move_view([table.node for table in tables], key)


def _move_view(views: list[fx.Node], key: Key) -> None:
    steps, starts = _steps_before(views)
    if len(starts) != 1 or not (inner := full_key(start := starts.pop())):
        return
    # Tables of other frequencies may share the positions. Each gets its own view.
    inside = {*steps, *views}
    casts = {n for n in start.users if n in steps and op_name(n) == "to"}
    own = sorted(steps - casts)
    if not own or not all(inside.issuperset(node.users) for node in own):
        return
    source: Tensor = wrap(start.args[0])
    if (whole := composed(inner, key, list(source.shape or ()))) is None:
        return
    with before(start, own[0]):
        # Broadcasting adds the leading axes.
        whole[:-1] = dropwhile(lambda item: item is None, whole[:-1])
        made = {start: indexed(source, whole).node}
    for step in sorted(steps):
        args = wrap(fx.map_arg(step.args, lambda node: made.get(node, node)))
        with before(step, own[0] if step in casts else None):
            if op_name(step) == "cat":
                made[step] = unwrap(call(step.target, args[0], dim=-1))
            else:
                made[step] = unwrap(call(step.target, *args, **step.kwargs))
        if any(op_name(u) in ("cos", "sin", "cat") for u in step.users):
            notes(made[step]).role = "angles"
    for view in views:
        substitute(view, made[view.all_input_nodes[0]])


def _steps_before(views: list[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
    """The calls that only the last axis matters to, and the tensors before those."""
    steps, starts = set[fx.Node](), set[fx.Node]()
    pending = [view.all_input_nodes[0] for view in views]
    while pending:
        node = pending.pop()
        operands = [n for n in node.all_input_nodes if info(n).rank not in (0, 1)]
        joined = inputs_of(Tensor(node), "cat")
        plain = op_name(node) in ("to", "cos", "sin", "mul")
        if operands and (plain or (joined and _is_last(joined[1], Tensor(node)))):
            steps.add(node)
            pending += [n for n in operands if n not in steps]
        else:
            starts.add(node)
    return steps, starts
