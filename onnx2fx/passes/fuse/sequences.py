"""Convolutions and pools over a sequence, which exporters run on a one-row image."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import fx

from onnx2fx.ir.axes import general
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.ops import Trait, has, names_with, op_named, op_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, module_of, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import AnyCall
from onnx2fx.passes.simplify.chains import picks_of, sizes_of
from onnx2fx.passes.simplify.indexing import full_key
from onnx2fx.passes.simplify.views import is_reshape, reads_size, viewed
from onnx2fx.passes.weights import behind_views

RULES = Rules()

_LONGEST = 12
_IN_ONE_AXIS: dict[str, Any] = {
    op_named(flat).name: thin
    for flat, thin in {
        "conv2d": F.conv1d,
        "conv_transpose2d": F.conv_transpose1d,
        "max_pool2d": F.max_pool1d,
        "avg_pool2d": F.avg_pool1d,
    }.items()
}
# The settings that have a number for each axis, and the one that leaves an axis alone.
_IDLE = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}

# Repeats a call on an operand that lacks the axis.
Step = Callable[[Tensor], Tensor]


@RULES.add(lambda: AnyCall(names_with(Trait.RESHAPE | Trait.INDEX)))
def one_row(root: Tensor) -> Tensor | None:
    """Ends where the row's axis is dropped, and looks back for where it was added."""
    source = root.node.all_input_nodes[0]
    if info(source).rank != 4 or not info(source).is_tensor or root.node.kwargs:
        return None
    x, *others = wrap(root.node.args)
    for axis in (a for a in _dropped(root.node) if a and x.shape[a] == 1):
        if (thin := _without(x.node, axis, module_of(root.node))) is not None:
            return call(root.node.target, thin.unsqueeze(axis), *others)
    return None


def _dropped(node: fx.Node) -> list[int]:
    """The axes of an image that may be gone after this view or indexing."""
    if key := full_key(node):
        items = [item for item in key if item is not None]
        return [axis for axis, item in enumerate(items) if isinstance(item, int)]
    return list(range(4)) if is_reshape(node) else []


def _without(node: fx.Node, axis: int, module: str) -> Tensor | None:
    steps: list[tuple[fx.Node, int, Step]] = []
    while not _adds(node, axis):
        step, users = _step(node, axis), [u for u in node.users if not reads_size(u)]
        # Parallel convolutions share the view that makes their row; each repeats it.
        repeats = picks_of(node) and any(op_name(s[0]) in _IN_ONE_AXIS for s in steps)
        is_shared = users[1:] and not repeats
        if not step or is_shared or module_of(node) != module or steps[_LONGEST:]:
            return None
        steps.append((node, axis, step))
        axis = (picks_of(node) or range(4))[axis] or 0
        node = node.all_input_nodes[0]
        if info(node).rank != 4:
            return None
    if not any(op_name(old) in _IN_ONE_AXIS for old, _, _ in steps):
        return None
    with before(steps[-1][0], node):
        x: Tensor = Tensor(node).squeeze(axis)
    for old, axis, step in reversed(steps):
        with before(old):
            x = step(x).typed(info(old).dtype, _but(info(old).shape or (), axis))
        for user in list(filter(reads_size, old.users)):
            index: Any = user.args[1]
            user.args = x.node, index % 4 - (index % 4 > axis)
    return x


def _adds(node: fx.Node, axis: int) -> bool:
    if picks := picks_of(node):
        return picks[axis] is None
    return (sizes_of(node) or ())[axis : axis + 1] == (1,)


def _but(items: Any, index: int) -> tuple[Any, ...]:
    return (*items[:index], *items[index + 1 :])


def _step(node: fx.Node, axis: int) -> Step | None:
    """None if the call does anything along the axis."""
    name, target = op_name(node), node.target
    if not name or not isinstance(node.args[0], fx.Node):
        return None
    _, *args = wrap(node.args)
    kwargs = dict(wrap(dict(node.kwargs)))
    if picks := picks_of(node):
        gone = picks[axis] or 0
        left = tuple(a if a is None else a - (a > gone) for a in _but(picks, axis))
        return lambda x: viewed(x, left)
    if name in _IN_ONE_AXIS:
        return _window(node, axis - 2, args, kwargs) if axis > 1 else None
    if (
        name == "pad"
        and isinstance(args[0], tuple)
        and (axis > 1 or "mode" not in kwargs)
    ):
        at = 2 * (3 - axis)
        if any(amount != 0 for amount in args[0][at : at + 2]):
            return None
        args[0] = args[0][:at] + args[0][at + 2 :]
    elif name == "windows.pad_same" and axis > 1 and args[0][axis - 2] == 1:
        args = [_but(each, axis - 2) for each in args]
    elif op_of(node).axes is general.pointwise:
        weights = all(behind_views(v) for v in args if isinstance(v, Tensor))
        if not weights or any(isinstance(v, Tensor) for v in kwargs.values()):
            return None
        return lambda x: call(target, x, *(_thin(v, axis) for v in args), **kwargs)
    elif not (has(node, Trait.UNARY) or (name == "batch_norm" and axis > 1)):
        return None
    return lambda x: call(target, x, *args, **kwargs)


def _thin(value: Any, axis: int) -> Any:
    reaches = isinstance(value, Tensor) and (value.rank or 0) >= 4 - axis
    return value.squeeze(axis - 4) if reaches else value


def _window(
    node: fx.Node, index: int, args: list[Any], kwargs: dict[str, Any]
) -> Step | None:
    """`index` is 0 for a single row, and 1 for a single column."""

    def pair(value: Any) -> Any:
        return (value, value) if isinstance(value, int) else value

    function, weighted = _IN_ONE_AXIS[op_name(node)], has(node, Trait.CONVOLUTION)
    if weighted:
        data = behind_views(args[0])
        # A checkpoint has this kernel with four axes.
        if data is None or (data.is_named and len(data.shape) == 4):
            return None
    kernel = args[0].shape[2:] if weighted else pair(args[0])
    for key in kwargs.keys() & _IDLE.keys():
        own, other = pair(kwargs[key])[index], pair(kwargs[key])[1 - index]
        # Over one row, a stride or a dilation changes nothing.
        if own and not _IDLE[key]:
            return None
        usual = kernel[1 - index] if key == "stride" and not weighted else _IDLE[key]
        kwargs[key] = other
        if other == usual:
            del kwargs[key]
    if kernel[index] != 1:
        return None
    if not weighted:
        return lambda x: call(function, x, kernel[1 - index], **kwargs)
    return lambda x: call(function, x, args[0].squeeze(2 + index), *args[1:], **kwargs)
