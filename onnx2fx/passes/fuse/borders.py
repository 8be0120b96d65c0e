"""Pads and crops that a convolution or a pool can do itself."""

from typing import Any

from onnx2fx.ir import dims
from onnx2fx.ir.keys import ALL
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.scalars import value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.windows import compact, settings
from onnx2fx.passes.edit import before, inputs_of, module_of, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import AnyCall
from onnx2fx.passes.simplify.indexing import full_key, indexed

RULES = Rules()

_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
# The order in which torch's layers take them.
_ORDER = ("stride", "padding", "output_padding")


@RULES.add(lambda: AnyCall(("conv1d", "conv2d", "conv3d")))
def padded_convolution(root: Tensor) -> Tensor | None:
    """A convolution can add zeros itself, if both sides of each axis get as many."""
    padded, *weights = wrap(root.node.args)
    found, own = _zeros_around(padded, root), _setting(root, "padding", 0)
    if found is None or own is None or len(weights) > 2:
        return None
    total = [a + b for a, b in zip(own, found[1], strict=True)]
    return _again(root, found[0], padding=total)


@RULES.add(lambda: AnyCall(("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d")))
def padded_pool(root: Tensor) -> Tensor | None:
    """A maximum ignores its padding, and zeros can't change it after a ReLU."""
    padded, kernel, *more = wrap(root.node.args)
    found = _zeros_around(padded, root)
    if found is None or more or root.node.kwargs.keys() - {"stride"}:
        return None
    x, added = found
    sizes = (kernel,) * len(added) if isinstance(kernel, int) else kernel
    if any(count > size // 2 for count, size in zip(added, sizes, strict=True)):
        return None
    rectified = op_name(x.node) in ("relu", "relu6")
    if op_name(root.node).startswith("max") and not rectified:
        return None
    return None if module_of(root.node) else _again(root, x, padding=added)


@RULES.add(lambda y, key: y[key])
def cropped_convolution(y: Tensor, root: Tensor) -> Tensor | None:
    """The `padding` of a transposed convolution is what it cuts from its result."""
    key = full_key(root.node) if op_name(y.node) in _TRANSPOSED else None
    if key is None or key[:2] != [ALL, ALL] or not used_once(y) or module_of(y.node):
        return None
    if not all(isinstance(item, slice) and item.step is None for item in key):
        return None
    starts, stops = [s.start or 0 for s in key[2:]], [s.stop for s in key[2:]]
    if not _are_counts(starts) or not all(s is None or _is_negative(s) for s in stops):
        return None
    strides, own = _setting(y, "stride", 1), _setting(y, "padding", 0)
    extras = _setting(y, "output_padding", 0)
    if strides is None or own is None or extras is None:
        return None
    extras = [n + a + (b or 0) for n, a, b in zip(extras, starts, stops, strict=True)]
    if not all(0 <= n < step for n, step in zip(extras, strides, strict=True)):
        return None
    padding = [a + b for a, b in zip(own, starts, strict=True)]
    with before(root.node, y.node):
        return _again(y, wrap(y.node.args[0]), padding=padding, output_padding=extras)


@RULES.add(lambda y, key: y[key])
def crop_from_end(y: Tensor, root: Tensor) -> Tensor | None:
    """TensorFlow works out how long a transposed convolution's result should be."""
    key = full_key(root.node) if op_name(y.node) in _TRANSPOSED else None
    if key is None or None in key or not y.shape or module_of(y.node):
        return None
    changed = False
    for axis, item in enumerate(key):
        if axis > 1 and isinstance(item, slice):
            stop = value_of(item.stop)
            if stop is not None and dims.lowest(stop) >= 0:
                spare = dims.sub(y.shape[axis], stop)
                if isinstance(spare, int) and 0 <= spare < _kernel(y, axis):
                    key[axis] = slice(item.start, -spare or None, item.step)
                    changed = True
    return indexed(y, key) if changed else None


def _zeros_around(padded: Tensor, user: Tensor) -> tuple[Tensor, list[int]] | None:
    """What was padded, and how many zeros both ends of each spatial axis got."""
    args = inputs_of(padded, "pad")
    if args is None or not used_once(padded):
        return None
    (x, pads, mode, value), count = args, _spatial_axes(user)
    if mode != "constant" or value not in (None, 0) or not _are_counts(pads):
        return None
    if len(pads) > 2 * count or pads[::2] != pads[1::2]:
        return None
    return x, [*pads[::2], *[0] * (count - len(pads) // 2)][::-1]


def _kernel(y: Tensor, axis: int) -> int:
    """The kernel's size along an axis of a convolution's result; 0 if it varies."""
    size = wrap(y.node.args[1]).dim_at(axis)
    return size if isinstance(size, int) else 0


def _spatial_axes(x: Tensor) -> int:
    return int(op_name(x.node)[-2])


def _setting(x: Tensor, name: str, default: int) -> list[int] | None:
    """A number for each spatial axis."""
    value: Any = x.node.kwargs.get(name, default)
    value = [value] * _spatial_axes(x) if isinstance(value, int) else value
    return list(value) if _are_counts(value) else None


def _again(old: Tensor, x: Tensor, **changes: list[int]) -> Tensor:
    """The call that gave `old`, on `x` and with other settings."""
    options = {k: v for k, v in wrap(dict(old.node.kwargs)).items() if k not in changes}
    options |= settings(**{key: (compact(v), 0) for key, v in changes.items()})
    options = {key: options[key] for key in (*_ORDER, *options) if key in options}
    return call(old.node.target, x, *wrap(old.node.args[1:]), **options)


def _is_negative(value: Any) -> bool:
    return isinstance(value, int) and value < 0


def _are_counts(items: Any) -> bool:
    listed = isinstance(items, tuple | list)
    return listed and all(isinstance(item, int) and item >= 0 for item in items)
