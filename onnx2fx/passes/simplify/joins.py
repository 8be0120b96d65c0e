"""One flat `cat`, and the `roll` that exporters spell as a `cat` of two parts."""

from typing import Any

import torch

from onnx2fx.ir import dims
from onnx2fx.ir.keys import ALL
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.scalars import Scalar, lowest, value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import same_module, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import AnyCall, Call, arguments
from onnx2fx.passes.simplify.indexing import full_key

RULES = Rules()
# For after the rules that know a `cat` by its parts.
LATER = Rules()


@LATER.add(lambda parts, dim: parts.cat(dim))
def flat_join(parts: tuple[Tensor, ...], dim: int, root: Tensor) -> Tensor | None:
    # The outermost takes in all at once, or a long chain would take quadratic time.
    if any(_inner_parts(root, Tensor(user)) for user in root.node.users):
        return None
    flat, pending = [], [(part, root) for part in reversed(parts)]
    while pending:
        part, outer = pending.pop()
        if inner := _inner_parts(part, outer):
            pending += [(each, part) for each in reversed(inner)]
        else:
            flat.append(part)
    if len(flat) == len(parts):
        return None
    return call(torch.cat, flat, **({"dim": dim} if dim else {}))


def _inner_parts(x: Tensor, outer: Tensor) -> Any:
    """The parts of `x`, if `outer` could join them itself."""
    if not used_once(x) or not x.rank or not same_module(x.node, outer.node):
        return None
    # Without proxies, which a wide `outer` would get anew for each of its parts.
    joins = [
        arguments(t.node) if op_name(t.node) == "cat" else None for t in (x, outer)
    ]
    if not all(
        j and isinstance(j[0], list | tuple) and type(j[1]) is int for j in joins
    ):
        return None
    inner, around = (join or () for join in joins)
    if around[0].count(x.node) > 1:
        return None  # doubled again and again, its parts would never end
    return wrap(inner[0]) if x.axis(inner[1]) == x.axis(around[1]) else None


@RULES.add(lambda x, a, b, dim: Call("cat", ((x[a], x[b]), dim)))
def roll(x: Tensor, dim: int, root: Tensor) -> Tensor | None:
    keys = [full_key(part.node) for part in wrap(root.node.args[0])]
    if not x.shape or not all(key and len(key) == len(x.shape) for key in keys):
        return None
    axis, (tail, head) = x.axis(dim), (key or [] for key in keys)
    last, first = tail.pop(axis), head.pop(axis)
    if any(item != ALL for item in tail + head):
        return None
    if not isinstance(last, slice) or last != slice(last.start, None):
        return None
    if not isinstance(first, slice) or first != slice(first.stop):
        return None
    cut = _cut(last.start, first.stop, x.shape[axis])
    if cut is None or cut == 0:
        return None
    return x.roll(_negated(cut), dims=-1 if axis + 1 == x.rank else axis)


@RULES.add(lambda parts, dim: Call("cat", ((parts[1], parts[0]), dim)))
def roll_of_split(parts: Any, dim: int) -> Tensor | None:
    """onnxruntime's optimiser makes one split of the two slices."""
    match op_name(parts.node), wrap(arguments(parts.node)):
        # Swapped halves are a rotary embedding's.
        case "split", (x, [int(a), int(b)], int(axis)) if a != b and x.rank:
            if x.axis(axis) == x.axis(dim):
                return x.roll(min(-a, b, key=abs), dims=dim)  # type: ignore[no-any-return]
    return None


def _negated(cut: Any) -> Any:
    is_negated = isinstance(cut, Scalar) and op_name(cut.node) == "neg"
    return wrap(cut.node.args[0]) if is_negated else -cut


def _is_part_of(count: Any, size: dims.Dim) -> bool:
    """Whether `count` lies between 0 and `size`, as `size // 2` does."""
    while (value := value_of(count)) is not None and dims.lowest(value) >= 0:
        if dims.lowest(dims.sub(size, value)) >= 0:
            return True
        if not isinstance(count, Scalar) or op_name(count.node) != "floordiv":
            break
        count, divisor = wrap(count.node.args)
        if lowest(divisor) < 1:
            break
    return False


def _cut(start: Any, stop: Any, size: dims.Dim) -> Any:
    """Where `start:` and `:stop` meet, if that is the same for any length."""
    if isinstance(start, Scalar) and isinstance(stop, Scalar):
        if start.node is not stop.node:
            return None
        name, args = op_name(start.node), wrap(start.node.args)
        if name == "mod" and value_of(args[1]) == size:
            return args[0]
        return start if _is_part_of(args[0] if name == "neg" else start, size) else None
    if type(start) is not int or type(stop) is not int:
        return None
    # On an axis that is shorter than the cut, slices stop at the end and don't wrap.
    if max(abs(start), abs(stop)) > max(dims.lowest(size), 1):
        return None
    if not isinstance(size, int):
        return start if start == stop else None
    is_cut = len(range(size)[start:]) + len(range(size)[:stop]) == size > 0
    return min(start % size, start % size - size, key=abs) if is_cut else None


@RULES.add(lambda: AnyCall(("roll",)))
def merge_rolls(root: Tensor) -> Tensor | None:
    x: Tensor = wrap(root.node.args[0])
    rolls = [x.node, root.node]
    if not all(op_name(n) == "roll" and "dims" in n.kwargs for n in rolls):
        return None
    measured = [user for user in x.node.users if op_name(user) == "size"]
    if len(x.node.users) > len(measured) + 1 or not same_module(*rolls):
        return None
    shifts = tuple(shift for n in rolls for shift in _listed(n.args[1]))
    axes = tuple(axis for n in rolls for axis in _listed(n.kwargs["dims"]))
    source: Tensor = wrap(x.node.args[0])
    if len(set(axes)) < len(axes):
        return None
    for size in measured:
        size.replace_input_with(x.node, source.node)
    return source.roll(shifts, dims=axes)


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
