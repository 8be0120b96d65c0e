"""Resize and Upsample: `F.interpolate` where that provably gives the same result."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Floats, Ints, fixed, items_of
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.scalars import Scalar, lowest, value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import compact
from onnx2fx.runtime import resize as runtime

_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinates": (
        *_CENTRED,
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ),
    "rounding": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", ""),
    "policy": ("stretch", "not_larger", "not_smaller"),
}
_SMOOTH_MODES = {
    ("linear", 1): "linear",
    ("linear", 2): "bilinear",
    ("linear", 3): "trilinear",
    ("cubic", 2): "bicubic",
}
_LONGEST_TRIED = 2**16


@dataclass(frozen=True)
class Method:
    """The settings of the `resize` helper, with its defaults."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"  # empty: up when shrinking, else down
    policy: str = "stretch"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    fill: float = 0.0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InvalidModelError(f"{value!r} is none of {', '.join(choices)}")

    def keywords(self) -> dict[str, Any]:
        usual = asdict(Method())
        return {key: v for key, v in asdict(self).items() if v != usual[key]}


@dataclass(frozen=True)
class Change:
    """What happens to one axis."""

    before: Dim
    after: Dim
    size: Any  # `after` as an argument, if it is at hand
    scale: float | None  # None if it is known only at run time
    exact: bool  # whether the scale is after / before, with nothing rounded away

    @property
    def is_nothing(self) -> bool:
        return self.scale == 1


@op("Upsample")
def upsample_1(
    x: Tensor, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Tensor:
    return upsample(x, (1.0, 1.0, height_scale, width_scale), mode=mode)


@op("Upsample", since=7)
@op("Resize", since=10)
def upsample(x: Tensor, scales: Floats, *, mode: str = "nearest") -> Tensor:
    growing = (known := fixed(scales)) is not None and min(known, default=1) >= 1
    method = Method("linear" if mode == "bilinear" else mode, "asymmetric")
    if mode == "nearest":
        method = replace(method, rounding="floor" if growing else "")
    return _resize(x, method, (), scales, (), ())


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Ints = (),
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    method = Method(mode, coordinate_transformation_mode)
    if sizes != ():
        method = replace(method, policy=keep_aspect_ratio_policy)
    if mode == "nearest":
        method = replace(method, rounding=nearest_mode)
    elif antialias or mode == "cubic":
        method = replace(
            method,
            antialias=bool(antialias),
            exclude_outside=bool(exclude_outside),
            cubic_a=cubic_coeff_a if mode == "cubic" else method.cubic_a,
        )
    if method.coordinates == "tf_crop_and_resize":
        # The standard's text has the roi shrink the sizes that scales give, but its
        # shape inference, its reference and onnxruntime all leave that out.
        method = replace(method, fill=extrapolation_value)
        return _resize(x, method, axes, scales, sizes, roi)
    return _resize(x, method, axes, scales, sizes, ())


def _resize(
    x: Tensor,
    method: Method,
    axes: Sequence[int],
    scales: Floats,
    sizes: Ints,
    roi: Floats,
) -> Tensor:
    # One that comes at run time may turn out to be empty.
    both = all(isinstance(each, tuple) and each for each in (scales, sizes))
    if both or scales == () == sizes:
        raise InvalidModelError("exactly one of scales and sizes must be given")
    changes = _changes(x, method, axes, scales, sizes)
    unknown = None if x.rank is None else [None] * x.rank
    shape = unknown if changes is None else [change.after for change in changes]
    if changes is not None and roi == ():
        if all(change.is_nothing for change in changes):
            return x
        if (y := _interpolate(x, method, changes)) is not None:
            return y.typed(x.dtype, shape)
        if method.policy == "stretch":  # name only the axes that change
            given = (*(items_of(scales) or ()), *(items_of(sizes) or ()))
            along = dict(zip(axes or range(len(given)), given, strict=True))
            axes = tuple(axis for axis in along if not changes[axis].is_nothing)
            kept = tuple(along[axis] for axis in axes)
            scales, sizes = (kept, ()) if scales else ((), kept)
    operands = {"axes": axes, "scales": scales, "sizes": sizes, "roi": roi}
    options = {name: value for name, value in operands.items() if value != ()}
    y = call(runtime.resize, x, **options, **method.keywords())
    return y.typed(x.info.dtype, shape)


def interpolation(
    x: Tensor, method: Method, axes: Sequence[int], scales: Floats, sizes: Ints
) -> Tensor | None:
    """`F.interpolate`, if that does what the `resize` helper would."""
    changes = _changes(x, method, axes, scales, sizes)
    return None if changes is None else _interpolate(x, method, changes)


def _changes(
    x: Tensor, method: Method, axes: Sequence[int], scales: Floats, sizes: Ints
) -> list[Change] | None:
    """One for each axis of `x`; None if too little is known."""
    if not isinstance(scales, tuple) or not isinstance(sizes, tuple):
        return None
    given = scales or sizes
    if x.shape is None and axes:
        return None
    shape = tuple(dims.fresh() for _ in given) if x.shape is None else x.shape
    along = [x.axis(axis) for axis in axes or range(len(shape))]
    if len(given) != len(set(along)) or len(given) != len(along):
        raise InvalidModelError(f"{len(given)} scales or sizes don't fit axes {along}")
    if any(not isinstance(s, Scalar) and not 0 < s < math.inf for s in scales):
        raise InvalidModelError("a scale is not a positive number")
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise InvalidModelError("a size is negative")
    changes = [_scaled(dim, 1.0) for dim in shape]
    if method.policy == "stretch" or scales:
        for axis, item in zip(along, given, strict=True):
            changes[axis] = (_scaled if scales else _sized)(shape[axis], item)
        return changes
    lengths = dims.static(tuple(shape[axis] for axis in along))
    if lengths is None or fixed(sizes) is None:
        for axis in along:
            changes[axis] = Change(shape[axis], dims.fresh(), None, None, False)
        return changes
    targets = runtime.resize_targets(lengths, (), sizes, method.policy)
    for axis, length, (size, scale) in zip(along, lengths, targets, strict=True):
        changes[axis] = Change(
            length, size, size, scale, _is_ratio(scale, size, length)
        )
    return changes


def _scaled(before: Dim, scale: Any) -> Change:
    if isinstance(scale, Scalar):
        return Change(before, dims.fresh(), None, None, False)
    if isinstance(before, int):
        [(after, _)] = runtime.resize_targets([before], [scale], (), "stretch")
        return Change(before, after, after, scale, _is_ratio(scale, after, before))
    if scale % 1 == 0:
        return Change(before, dims.mul(before, int(scale)), None, scale, True)
    return Change(before, dims.opaque(("scaled", scale), before), None, scale, False)


def _sized(before: Dim, size: Any) -> Change:
    after = value_of(size)
    assert after is not None
    if isinstance(before, int) and isinstance(after, int):
        return Change(
            before, after, size, after / before if before and after else None, True
        )
    times = 1 if after == before else dims.exact_quotient(after, before)
    scale = float(times) if isinstance(times, int) and times else None
    return Change(before, after, size, scale, True)


def _is_ratio(scale: float, after: int, before: int) -> bool:
    rounded = runtime.round_to_float32
    return before > 0 and rounded(after / before) == rounded(scale)


def _is_dyadic(scale: float | None) -> bool:
    """Whether products with this scale are exact in both float32 and float64."""
    return scale is not None and scale * 256 % 1 == 0 and scale <= 256


def _interpolate(x: Tensor, method: Method, changes: list[Change]) -> Tensor | None:
    """The plain call, or None if it might give another result."""
    space = changes[2:]
    if not 1 <= len(space) <= 3 or not x.dtype.is_floating_point:
        return None
    if any(change.after == 0 for change in changes):
        return None
    if not (changes[0].is_nothing and changes[1].is_nothing):
        return None
    if method.mode == "nearest":
        return _nearest(x, method, space)
    return _smooth(x, method, space)


def _nearest(x: Tensor, method: Method, space: list[Change]) -> Tensor | None:
    if all(_is_plain_multiple(method, change) for change in space):
        return call(F.interpolate, x, scale_factor=_scale_factor(space))
    sizes = tuple(change.size for change in space)
    for mode, options in (
        ("nearest", {}),
        ("nearest-exact", {"mode": "nearest-exact"}),
    ):
        if all(_picks_alike(method, change, mode) for change in space):
            return call(F.interpolate, x, size=sizes, **options)
    from_torch = (method.coordinates, method.rounding) == ("asymmetric", "floor")
    if from_torch and all(c.exact and c.size is not None for c in space):
        return call(runtime.interpolate_nearest, x, sizes)
    return None


def _is_plain_multiple(method: Method, change: Change) -> bool:
    """Whether, at any size, this repeats each element or takes every 2^n-th."""
    scale = change.scale
    if scale is None or scale == 1:
        return scale == 1
    if scale < 1:
        halvings = math.log2(scale) % 1 == 0 and method.policy == "stretch"
        return halvings and method.coordinates == "asymmetric"
    # Torch multiplies by the reciprocal, which must not fall short.
    if scale % 1 or runtime.round_to_float32(1 / scale) * scale < 1:
        return False
    if method.coordinates in _CENTRED:
        return method.rounding.startswith("round")
    if method.coordinates == "asymmetric" and method.rounding == "round_prefer_floor":
        return scale == 2
    floored = method.rounding in ("floor", "")
    return floored and method.coordinates in ("asymmetric", "tf_half_pixel_for_nn")


def _picks_alike(method: Method, change: Change, mode: str) -> bool:
    """Try both on an axis of this size. Torch's kernels must have no room to differ."""
    before, after = change.before, change.after
    if not isinstance(before, int) or not isinstance(after, int):
        return change.is_nothing and change.size is not None
    if max(before, after) > _LONGEST_TRIED or change.scale is None:
        return False
    ramp = torch.arange(before, dtype=torch.float32, device="cpu")
    steps = torch.arange(after, dtype=torch.float32, device="cpu")
    positions = runtime.resize_positions(
        steps, before, change.scale, method.coordinates, 0.0, 1.0
    )
    rounding = method.rounding or ("ceil" if change.scale < 1 else "floor")
    wanted = runtime.resize_nearest(ramp, 0, positions, rounding)
    wanted = ramp if change.is_nothing else wanted
    centres = steps + 0.5 if mode == "nearest-exact" else steps
    formula = (centres * (before / after)).floor()
    actual = F.interpolate(ramp[None, None], size=after, mode=mode)[0, 0]
    return torch.equal(wanted, actual) and torch.equal(wanted, formula)


def _smooth(x: Tensor, method: Method, space: list[Change]) -> Tensor | None:
    mode = _SMOOTH_MODES.get((method.mode, len(space)))
    options = _smooth_options(x, method, space)
    if mode is None or options is None:
        return None
    corners = "align_corners" in options
    lone = method.coordinates == "pytorch_half_pixel" and any(map(_may_be_lone, space))
    if all(_scales_alike(change, method) for change in space) and not lone:
        amount = {"scale_factor": _scale_factor(space)}
    elif all(c.size is not None and (c.exact or corners) for c in space):
        amount = {"size": tuple(change.size for change in space)}
    else:
        return None
    if not lone and "antialias" in options:
        return call(runtime.antialiased, x, mode, **amount)
    if not lone:
        return call(F.interpolate, x, **amount, mode=mode, **options)
    if options:
        return None
    return call(runtime.interpolate_smooth, x, amount["size"], mode=mode)


def _smooth_options(
    x: Tensor, method: Method, space: list[Change]
) -> dict[str, Any] | None:
    """What makes torch's filter ONNX's; None if nothing does."""
    shrinks = any(change.scale is None or change.scale < 1 for change in space)
    if method.antialias and shrinks:
        # Torch's is Pillow's, which ignores what lies outside.
        alike = method.exclude_outside and (
            method.mode == "linear" or method.cubic_a == -0.5
        )
        able = len(space) == 2 and x.dtype.itemsize > 2
        centred = method.coordinates in _CENTRED and all(c.exact for c in space)
        return {"antialias": True} if alike and able and centred else None
    if method.mode == "cubic" and (method.exclude_outside or method.cubic_a != -0.75):
        return None
    if method.coordinates == "align_corners":
        return {"align_corners": True}
    return {} if method.coordinates in _CENTRED else None


def _may_be_lone(change: Change) -> bool:
    """Whether several elements may become one."""
    if change.before == 1 or (change.scale or 0) >= 1:
        return False
    return (
        dims.lowest(change.after) if change.size is None else lowest(change.size)
    ) < 2


def _scales_alike(change: Change, method: Method) -> bool:
    """Whether torch, given the scale, finds the same size and positions."""
    if not _is_dyadic(change.scale):
        return False
    assert change.scale
    if change.exact:
        return True
    if method.coordinates == "half_pixel_symmetric" or method.policy != "stretch":
        return False
    # Torch leaves an axis alone if its size comes out the same.
    static = isinstance(change.before, int) and change.before != change.after
    return static or not 1 < change.scale < 1.5


def _scale_factor(space: list[Change]) -> Any:
    scales = [change.scale or 1.0 for change in space]
    return compact([int(scale) if scale % 1 == 0 else scale for scale in scales])
