"""Elementwise calls that change nothing, or that have a plainer form."""

import math
import operator
from typing import Any

import torch

from onnx2fx.ir import dims
from onnx2fx.ir.infer import dim_of
from onnx2fx.ir.nodes import DEVICE, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, names_with
from onnx2fx.ir.scalars import unwrap
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import inputs_of, same_module, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import AnyCall, Call, Pattern, either
from onnx2fx.passes.predicates import broadcasts_into, fill_of, is_float

RULES = Rules()
# For after the fusions, whose patterns have the exporters' signs.
LATER = Rules()
_MAX_READ_ITEMS = 4096


@RULES.add(lambda x: either(x * 1, x / 1, x + 0, x - 0, x**1))
@RULES.add(lambda x, dtype: x.to(dtype))
def unchanged(x: Tensor, root: Tensor) -> Tensor | None:
    same = (x.info.dtype, x.info.narrow) == (root.info.dtype, root.info.narrow)
    return x if same and x.info.dtype is not None else None


@RULES.add(lambda x, fixed: either(x * fixed, x / fixed, x + fixed, x - fixed))
def neutral_tensor(x: Tensor, fixed: Tensor, root: Tensor) -> Tensor | None:
    """A fixed tensor of ones in a product, or of zeros in a sum."""
    data, neutral = fixed.stored, int(op_name(root.node) in ("mul", "truediv"))
    if not broadcasts_into(fixed.shape, x.shape):
        return None
    if not data:  # Keras's dropout mask at a rate of 0 is made for each call
        # One that a list's first layer is given stays, or that layer would differ.
        maker = notes(fixed.node).origin
        is_own = (maker and maker.indices) or same_module(fixed.node, root.node)
        return unchanged(x, root) if is_own and fill_of(fixed) == neutral else None
    if not (data.foldable and 0 < data.numel <= _MAX_READ_ITEMS):
        return None
    is_neutral = _is_plain(data.dtype) and bool((data.read() == neutral).all())
    return unchanged(x, root) if is_neutral else None


@LATER.add(lambda x, number: either(x + number, x - number))
def negative_term(x: Tensor, number: float, root: Tensor) -> Tensor | None:
    """Not the huge number of a mask, which must follow the model's dtype."""
    signed = is_float(x) or x.info.dtype in (torch.int32, torch.int64)
    if not signed or not -1e4 < number < 0:
        return None
    return x - -number if op_name(root.node) == "add" else x + -number


@LATER.add(lambda x, number: either(x * number, number * x))
def pixel_range(x: Tensor, number: float) -> Tensor | None:
    """Keras's `Rescaling` stores the reciprocal, such as 0.003921569."""
    for top in (255, 127.5):
        if x.info.dtype == torch.float32 and math.isclose(
            number * top, 1, rel_tol=1e-7
        ):
            return x / top
    return None


@RULES.add(lambda x, low, high: x.clamp(low, high))
def infinite_bound(x: Tensor, low: Any, high: Any) -> Tensor | None:
    bounds = {"min": (low, -math.inf), "max": (high, math.inf)}
    given = {key: bound for key, (bound, _) in bounds.items() if bound is not None}
    kept = {key: bound for key, bound in given.items() if bound != bounds[key][1]}
    if len(kept) == len(given) or not is_float(x):
        return None
    return x.clamp(**kept) if kept else x


@RULES.add(lambda x, wide, dtype: x.to(wide).to(dtype))
def merge_casts(x: Tensor, wide: torch.dtype, dtype: torch.dtype) -> Any:
    """A cast that loses nothing needn't come before another."""
    start = x.info.dtype
    if start is None or not _is_plain(wide) or not _is_plain(dtype):
        return None
    return x.to(dtype) if start == torch.bool or _holds(wide, start) else None


def _is_plain(dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize > 1
    return dtype in (torch.bool, torch.uint8) or (
        dtype.is_signed and not dtype.is_complex
    )


def _holds(wide: torch.dtype, dtype: torch.dtype) -> bool:
    if not _is_plain(dtype) or wide.is_floating_point != dtype.is_floating_point:
        return False
    return torch.promote_types(wide, dtype) == wide


@RULES.add(lambda flags, number, x: flags.where(number, x))
def masked_fill(flags: Tensor, number: float, x: Tensor, root: Tensor) -> Any:
    if x.stored or not broadcasts_into(flags.shape, x.shape):
        return None
    dtype = x.info.dtype
    plain = dtype is not None and dtype == root.info.dtype and _is_plain(dtype)
    return x.masked_fill(flags, number) if plain else None


@RULES.add(lambda flags, a, b: flags.where(a, b))
def fixed_choice(flags: Tensor, a: Any, b: Any, root: Tensor) -> Tensor | None:
    flag = fill_of(flags)
    chosen = None if flag is None else a if flag else b
    whole = isinstance(chosen, Tensor) and chosen.info == root.info
    return chosen if whole and root.shape is not None else None


@RULES.add(lambda flags, true, sizes: true.expand(sizes) & flags)
def and_true(flags: Tensor, true: Tensor, sizes: tuple[Any, ...], root: Tensor) -> Any:
    """TensorFlow broadcasts flags so."""
    if root.info.dtype != torch.bool or not fill_of(true) or flags.shape is None:
        return None
    shape = tuple(map(dim_of, unwrap(sizes)))
    fits = -1 not in sizes and broadcasts_into(flags.shape, shape)
    return flags.expand(*sizes) if fits else None


@LATER.add(lambda a, b: ~Call("eq", (a, b)))
def not_equal(a: Tensor, b: Any) -> Tensor:
    return call(operator.ne, a, b)


@RULES.add(lambda x: ~~x, shared=True)
def double_negation(x: Tensor) -> Tensor:
    return x


@RULES.add(lambda x: either(1 / x.sqrt(), x.sqrt().reciprocal()))
def rsqrt(x: Tensor) -> Tensor:
    return call(torch.rsqrt, x)


@RULES.add(lambda x, bound: either(x.minimum(bound), x.maximum(bound)))
def fixed_bound(x: Tensor, bound: Tensor, root: Tensor) -> Tensor | None:
    """Against `torch.full(...)`. Not for floats: the gradients differ at the bound."""
    number = fill_of(bound)
    if x.info.dtype not in (torch.int32, torch.int64) or not isinstance(number, int):
        return None
    if not broadcasts_into(bound.shape, x.shape):
        return None
    return x.clamp(**{"max" if op_name(root.node) == "minimum" else "min": number})


@RULES.add(lambda x, low, high: x.clamp(low, None).clamp(None, high))
def merge_clamps(x: Tensor, low: float, high: float) -> Tensor:
    return x.clamp(low, high)


_OPERATORS = ("add", "sub", "mul", "truediv", "and_", "or_", "where")


@RULES.add(lambda: AnyCall((*_OPERATORS, *names_with(Trait.COMPARISON))))
def needless_expand(root: Tensor) -> Tensor | None:
    """The call would broadcast its operand just as far."""
    args = list(wrap(root.node.args))
    for position, arg in enumerate(args):
        if expanded := inputs_of(arg, "expand"):
            plain = [*args[:position], expanded[0], *args[position + 1 :]]
            tensors = [x for x in plain if isinstance(x, Tensor)]
            shapes = [x.shape for x in tensors if x.shape is not None]
            alike = len(shapes) == len(tensors) and not root.node.kwargs
            if alike and dims.broadcast_shapes(shapes) == root.shape:
                return call(root.node.target, *plain)
    return None


@RULES.add(lambda flags, sizes, a, b: flags.expand(sizes).where(a, b))
def expand_last(
    flags: Tensor, sizes: tuple[Any, ...], a: float, b: float, root: Tensor
) -> Tensor:
    return call(torch.where, flags, a, b).typed(root.info.dtype).expand(*sizes)


def _lerp(a: Pattern, b: Pattern, weight: Pattern) -> Pattern:
    step = b - a
    return Call("lt", (weight, 0.5)).where(a + weight * step, b - step * (1 - weight))


@RULES.add(_lerp)
def lerp(a: Tensor, b: Tensor, weight: Tensor) -> Tensor | None:
    return call(torch.lerp, a, b, weight) if is_float(a) else None


@RULES.add(lambda: AnyCall(("add",)))
def bias_last(root: Tensor) -> Any:
    first, second = wrap(root.node.args)
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return None
    is_bias = first.stored and first.stored.learned and not second.stored
    return second + first if is_bias and not root.node.kwargs else None


@LATER.add(lambda x, sizes: x.expand(sizes))
def zeros(x: Tensor, sizes: tuple[Any, ...]) -> Tensor | None:
    """An expanded number. `repr` tells the zero that has a sign."""
    if x.rank != 0 or not is_float(x) or x.info.narrow or repr(fill_of(x)) != "0.0":
        return None
    return call(torch.zeros, *sizes, dtype=x.dtype, device=DEVICE) if sizes else None
