"""Finds the float value that a quantised one stands for."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from onnx2fx.dequantize.draft import Draft, plain_name
from onnx2fx.dequantize.ranges import clipped, integer_type
from onnx2fx.errors import InvalidModelError
from onnx2fx.reader import requantize
from onnx2fx.reader.dtypes import ONNX_TYPES, bit_width, torch_dtype
from onnx2fx.reader.model import Node
from onnx2fx.reader.recipes import Inverse
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime.quantization import dequantize, quantize

# Operators that move codes about, and the inputs that hold the codes.
MOVES = {
    **dict.fromkeys(("Identity", "Reshape", "Transpose", "Flatten", "Expand"), (0,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Slice", "Split", "Tile"), (0,)),
    **dict.fromkeys(("Gather", "GatherElements", "MaxPool", "Resize"), (0,)),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), (0,)),
    "Concat": range(2**31),
    "Where": (1, 2),
    "Pad": (0, 2),
}


@dataclass(frozen=True)
class Coding:
    """The inputs and attributes of a DequantizeLinear, less the codes."""

    scale: str
    zero: str = ""
    axis: int = 1
    block_size: int = 0
    output_dtype: int = 0

    @classmethod
    def of(cls, node: Node) -> "Coding":
        scale, zero, *_ = *node.inputs[1:], "", ""
        get = node.attributes.get
        return cls(scale, zero, get("axis", 1), get("block_size", 0))


def real(draft: Draft, beside: Node, codes: str, coding: Coding) -> str:
    """The name of `codes` dequantised. Any new nodes go in the scope of `beside`."""
    if (codes, coding) not in draft.floats:
        found = (
            _weight(draft, codes, coding)
            or _unquantised(draft, codes, coding)
            or _moved(draft, codes, coding)
        )
        draft.floats[codes, coding] = found or _at_run_time(
            draft, beside, codes, coding
        )
    return draft.floats[codes, coding]


def derived(
    draft: Draft,
    names: Sequence[str],
    function: Callable[..., torch.Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    variant: Hashable,
    inverse: Inverse | None = None,
    **layout: Any,
) -> str | None:
    """A float weight in place of `names[0]`, if all of `names` are stored or omitted.

    `function` gets their tensors when the weight is written. Equal requests share one.
    `inverse` gets and gives them as `requantize` describes; `layout` is `Opaque`'s.
    """
    sources = [draft.constant(name) for name in names]
    codes, *others = sources
    if codes is None or any(n and not s for n, s in zip(names, sources, strict=True)):
        return None
    owner, key = draft.owner(names[0]), (*sources, variant)

    def read(*tensors: torch.Tensor) -> torch.Tensor:
        given = iter(tensors)
        try:
            values = function(*(each and next(given) for each in sources))
            is_whole = tensors[0].shape == codes.shape  # not some rows, nor resized
            return (values.reshape(tuple(shape)) if is_whole else values).to(dtype)
        except (RuntimeError, IndexError) as error:
            reason = f"the scales of tensor {names[0]!r} don't fit it"
            raise InvalidModelError(reason) from error

    def undo(
        values: torch.Tensor, free: int, *tensors: torch.Tensor
    ) -> list[torch.Tensor | None]:
        assert inverse
        given = iter(tensors)
        results = inverse(values, free, *(each and next(given) for each in sources))
        return [new for new, old in zip(results, sources, strict=False) if old]

    if key not in owner.floats:
        operands = filter(None, others)
        weight = codes.computed(
            "dequantised", read, shape, dtype, *operands, inverse=inverse and undo
        )
        weight.recipe = replace(weight.recipe, **layout)
        weight.name, weight.former = plain_name(codes.name), plain_name(codes.former)
        owner.floats[key] = owner.store(weight)
    return owner.floats[key]


def is_per_tensor(draft: Draft, scale: str) -> bool:
    data = draft.constant(scale)
    dynamic = draft.producer(scale, "DynamicQuantizeLinear")
    return data.numel == 1 if data else bool(dynamic and scale in dynamic.outputs[1:])


def _weight(draft: Draft, codes: str, coding: Coding) -> str | None:
    """Stored codes, or a stored float that the model rounds when it runs."""
    source = _quantiser(draft, codes, coding)
    rounding = integer_type(draft, source) if source else None
    name = source.inputs[0] if source and rounding else codes
    data, scales = draft.constant(name), draft.constant(coding.scale)
    if data is None or scales is None:
        return None
    axis, block = coding.axis, coding.block_size

    def function(
        x: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None
    ) -> torch.Tensor:
        if rounding:
            to, bits = rounding
            x = quantize(
                x, scale, zero, axis=axis, block_size=block, dtype=to, bits=bits
            )
        return dequantize(x, scale.float(), zero, axis=axis, block_size=block)

    dtype = torch_dtype(coding.output_dtype) if coding.output_dtype else scales.dtype
    names, variant = [name, coding.scale, coding.zero], (axis, block, dtype, rounding)
    inverse: Inverse | None = None
    if rounding:
        inverse = requantize.rounded_at_run_time
    elif not (data.narrow and data.dtype.is_floating_point):
        bits = bit_width(data.narrow) if data.narrow else None
        inverse = partial(requantize.linear, axis=axis, block_size=block, bits=bits)
    along = None if block else axis % max(len(data.shape), 1)
    return derived(
        draft, names, function, data.shape, dtype, variant, inverse, axis=along
    )


def _unquantised(draft: Draft, codes: str, coding: Coding) -> str | None:
    dynamic = draft.producer(codes, "DynamicQuantizeLinear")
    if dynamic and dynamic.outputs == [codes, coding.scale, coding.zero]:
        source, value = dynamic, dynamic.inputs[0]
    elif static := _quantiser(draft, codes, coding):
        source, value = static, clipped(draft, static)
    else:
        return None
    scales = draft.constant(coding.scale)
    if to := coding.output_dtype or (scales and ONNX_TYPES[scales.dtype]):
        return draft.add(source, "Cast", [value], to=to)
    if source is dynamic:
        return value
    return draft.add(source, "CastLike", [value, coding.scale])


def _moved(draft: Draft, codes: str, coding: Coding) -> str | None:
    """With one scale for all, moving the codes is the same as moving the floats."""
    node = draft.producer(codes, *MOVES)
    if node is None or not is_per_tensor(draft, coding.scale):
        return None
    pads_with_code_0 = node.op == "Pad" and not any(node.inputs[2:3])
    if pads_with_code_0 and node.attributes.get("mode", "constant") == "constant":
        return None
    if "extrapolation_value" in node.attributes:
        mode = node.attributes.get("coordinate_transformation_mode")
        if mode == "tf_crop_and_resize":
            return None
    inputs = [
        real(draft, node, name, coding) if name and slot in MOVES[node.op] else name
        for slot, name in enumerate(node.inputs)
    ]
    outputs = [name and draft.fresh(plain_name(name)) for name in node.outputs]
    draft.keep(
        replace(node, name=plain_name(node.name), inputs=inputs, outputs=outputs)
    )
    if node.op == "Split":
        pairs = zip(node.outputs, outputs, strict=True)
        draft.floats.update({(old, coding): new for old, new in pairs})
    return outputs[node.outputs.index(codes)]


def _at_run_time(draft: Draft, beside: Node, codes: str, coding: Coding) -> str:
    return draft.add(
        beside,
        "DequantizeLinear",
        [codes, coding.scale, coding.zero],
        axis=coding.axis,
        block_size=coding.block_size,
        output_dtype=coding.output_dtype,
    )


def _quantiser(draft: Draft, codes: str, coding: Coding) -> Node | None:
    """The QuantizeLinear that made `codes`, if `coding` undoes it."""
    node = draft.producer(codes, "QuantizeLinear")
    if node is None:
        return None
    made = Coding.of(node)
    alike = (made.axis, made.block_size) == (coding.axis, coding.block_size)
    if not alike and not is_per_tensor(draft, made.scale):
        return None
    pairs = (made.scale, coding.scale), (made.zero, coding.zero)
    return node if all(_equal(draft, *pair) for pair in pairs) else None


def _equal(draft: Draft, a: str, b: str) -> bool:
    """Whether two scales or zero points have the same values. An omitted one is 0."""
    if a == b:
        return True
    zero = Stored.of(torch.zeros((), device="cpu"))
    left, right = (draft.constant(name) if name else zero for name in (a, b))
    if left is None or right is None:
        return False
    x, y = left.read().float().flatten(), right.read().float().flatten()
    return (len(x) == len(y) or zero in (left, right)) and bool((x == y).all())
