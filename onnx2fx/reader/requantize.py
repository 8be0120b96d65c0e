"""Quantises a trained weight again, in the scheme that the file has for it.

Each public function takes the new values, how many of the file's tensors it may change,
and those tensors. It gives new tensors in the same order; those that it leaves
out stay. Values that training hasn't changed keep their codes and their scales.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx2fx.runtime.bnb import bnb4_levels
from onnx2fx.runtime.packing import bit_fields

Parts = list[Tensor | None]

_BAND = 2**20  # the items that are worked on at once


@dataclass(frozen=True)
class _Scheme:
    low: float  # the range of the codes
    high: float
    dtype: torch.dtype  # of the codes
    free_scale: bool
    free_zero: bool
    whole_zero: bool
    signed_scale: bool  # a block's largest item gets the lowest code, whatever its sign

    def encode(self, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        steps = (x / scale).nan_to_num(0) + zero
        return steps if self.dtype.is_floating_point else steps.round()

    def fit(
        self, x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor
    ) -> list[Tensor]:
        """Each row of `x` is a group with one scale."""
        step = scale.float()
        same = ((codes.float() - zero) * step).to(x.dtype) == x
        x = x.float()
        if self.free_scale:
            wanted, middle = self._calibrated(x, zero)
            wanted = wanted.to(scale.dtype)
            plain = self.encode(x, step, zero)
            clips = ((plain < self.low) | (plain > self.high)) & ~same
            coarse = wanted.abs() < step.abs() / 2
            renew = clips.any(1, True) | (coarse & ~same.all(1, True))
            renew &= wanted != 0
            scale, zero = wanted.where(renew, scale), middle.where(renew, zero)
            same &= ~renew
        exact = x.double() if self.dtype.itemsize > 2 else x
        new = self.encode(exact, scale.float(), zero).clamp(self.low, self.high)
        return [codes.to(new.dtype).where(same, new).to(self.dtype), scale, zero]

    def _calibrated(self, x: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
        least, most = x.amin(1, True).clamp(max=0), x.amax(1, True).clamp(min=0)
        if self.free_zero:
            scale = (most - least) / (self.high - self.low)
            zero = self.low - (least / scale).nan_to_num(0)
            return scale, zero.round() if self.whole_zero else zero

        def holding(below: Tensor, above: Tensor) -> Tensor:
            down, up = (zero - self.low).clamp(min=1), (self.high - zero).clamp(min=1)
            return torch.maximum(-below / down, above / up)

        scale, flipped = holding(least, most), holding(-most, -least)
        if self.signed_scale:
            scale = scale.where(scale <= flipped, -flipped)
        return scale, zero


def _scheme(
    codes: Tensor, scale: Tensor, zero: Tensor, bits: int | None, free: int
) -> _Scheme:
    low: float
    high: float
    if codes.is_floating_point():
        high = torch.finfo(codes.dtype).max
        low, middle = -high, 0.0
    else:
        count = 2 ** (bits or 8 * codes.itemsize)
        low = -count // 2 if codes.dtype.is_signed else 0
        high, middle = low + count - 1, low + count // 2
        if count == 256:
            # Kernels may overflow on the codes that the quantiser kept clear of.
            least, most = int(codes.min()), int(codes.max())
            if low and least > low:
                low, high = (-64, 64) if max(-least, most) in (63, 64) else (-127, 127)
            elif not low and most == 127 and zero.max() < 127:
                high, middle = 127, 64
    # The step of an int32 bias follows from other scales.
    free_scale = free > 1 and codes.itemsize < 4 and scale.itemsize > 1
    free_zero = zero.numel() == scale.numel() and bool((zero.float() != middle).any())
    free_zero &= free > 2
    whole, signed = not zero.is_floating_point(), bool((scale.float() < 0).any())
    return _Scheme(low, high, codes.dtype, free_scale, free_zero, whole, signed)


def linear(
    values: Tensor,
    free: int,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int,
    block_size: int = 0,
    bits: int | None = None,
) -> Parts:
    """DequantizeLinear's: one scale in all, per index of `axis`, or per block of it."""
    codes = codes.reshape(values.shape)
    given = codes.new_zeros(()) if zero is None else zero
    scheme = _scheme(codes, scale, given, bits, free)
    if scale.numel() == 1 and given.numel() == 1:
        axis = block_size = 0
    count, last = max(scale.numel(), given.numel()), -1 if block_size else 0

    def rows(x: Tensor) -> Tensor:
        x = x.movedim(axis, last) if x.ndim else x
        if block_size and (rest := -x.shape[-1] % block_size):
            x = torch.cat([x, x[..., -1:].expand(*x.shape[:-1], rest)], -1)
        return x.reshape(count, -1)

    def column(x: Tensor) -> Tensor:
        x = x.movedim(axis, -1) if block_size and x.numel() > 1 else x
        return x.reshape(-1, 1).expand(count, 1)

    def like(old: Tensor, new: Tensor) -> Tensor:
        if not (block_size and old.numel() > 1):
            return new.flatten()[: old.numel()].reshape(old.shape).to(old.dtype)
        return new.reshape(old.movedim(axis, -1).shape).movedim(-1, axis).to(old.dtype)

    operands = rows(values), rows(codes), column(scale), column(given.float())
    height = max(1, _BAND // operands[0].shape[1])
    bands = map(scheme.fit, *(each.split(height) for each in operands))
    new, scales, zeros = map(torch.cat, zip(*bands, strict=True))
    if codes.ndim:
        shape = codes.movedim(axis, last).shape
        new = new.reshape(*shape[:-1], -1)[..., : shape[-1]].movedim(last, axis)
    if not scheme.free_scale:
        return [new]
    return [new, like(scale, scales), like(given, zeros) if scheme.free_zero else None]


def packed_table(
    values: Tensor,
    free: int,
    packed: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int,
    block_size: int,
    bits: int,
) -> Parts:
    """The codes, and any whole zero points, share bytes along their last axis."""
    codes = bit_fields(packed.reshape(*values.shape[:-1], -1), bits)
    width = values.shape[-1]
    zeros = packed.new_tensor(2 ** (bits - 1)) if zero is None else zero
    is_packed = zero is not None and not zero.is_floating_point()
    zeros = bit_fields(zeros, bits) if is_packed else zeros
    used = zeros[..., : scale.shape[-1]] if zeros.ndim else zeros
    parts = linear(
        values,
        free,
        codes[..., :width],
        scale,
        used,
        axis=axis,
        block_size=block_size,
        bits=bits,
    )
    parts[0] = _packed(parts[0], codes, bits)
    if is_packed and len(parts) > 2:
        parts[2] = _packed(parts[2], zeros, bits)
    return parts


def _packed(fields: Tensor | None, old: Tensor, bits: int) -> Tensor | None:
    """The fields past the end of `fields` are padding, and stay as in `old`."""
    if fields is None:
        return None
    fields = torch.cat([fields, old[..., fields.shape[-1] :]], -1)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device="cpu")
    shifted: Tensor = fields.unflatten(-1, (-1, len(shifts))) << shifts
    return shifted.sum(-1, dtype=old.dtype)


def packed_rows(
    values: Tensor,
    free: int,
    packed: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    blocks: Tensor | None = None,
    *,
    bits: int,
    block_size: int,
) -> Parts:
    """MatMulNBits and experts: a scale for each block of a row."""
    values = values.flatten(0, -2)
    packed, scale = packed.reshape(len(values), -1), scale.reshape(len(values), -1)
    zero = None if zero is None else zero.reshape(len(values), -1)
    if blocks is not None:  # the columns of a block lie anywhere
        blocks, block_size, free = blocks[: values.shape[1]].long(), 1, 1
        if zero is not None:
            zero = zero if zero.is_floating_point() else bit_fields(zero, bits).float()
            zero = zero[:, blocks]
        scale = scale[:, blocks]
    return packed_table(
        values, free, packed, scale, zero, axis=1, block_size=block_size, bits=bits
    )


def bnb4(
    values: Tensor,
    free: int,
    packed: Tensor,
    absmax: Tensor,
    *,
    block_size: int,
    quant_type: str,
) -> Parts:
    """Each code is the nearest of 16 shares of its block's largest magnitude."""
    levels = absmax.new_tensor(bnb4_levels(quant_type))
    old = torch.stack([packed >> 4, packed & 15], dim=-1).flatten()
    x, codes = (
        F.pad(each, (0, -len(each) % block_size)).view(-1, block_size)
        for each in (values.flatten(), old[: values.numel()])
    )
    scale = absmax.reshape(-1, 1)
    same = levels[codes.int()] * scale == x
    same.view(-1)[values.numel() :] = True
    if free > 1:
        renew = ~same.all(1, True)
        scale, same = x.abs().amax(1, True).where(renew, scale), same & ~renew
    ordered, order = levels.float().sort()
    shares = (x.float() / scale.float()).nan_to_num(0)
    nearest = torch.bucketize(shares, (ordered[1:] + ordered[:-1]) / 2, out_int32=True)
    new = codes.where(same, order.byte()[nearest]).flatten()[: values.numel()]
    new = torch.cat([new, old[len(new) :]])
    return [new[::2] << 4 | new[1::2], scale if free > 1 else None]


def gates(
    values: Tensor, free: int, codes: Tensor, scale: Tensor, zero: Tensor
) -> Parts:
    """DynamicQuantizeLSTM: a scale for each direction, or for each of its columns."""
    count = scale.numel()
    rows = codes.transpose(1, 2).reshape(count, -1)
    new, *rest = linear(values.reshape(count, -1), free, rows, scale, zero, axis=0)
    assert new is not None
    return [new.reshape(values.shape).transpose(1, 2), *rest]


def bias(
    values: Tensor, free: int, codes: Tensor, x: Tensor, w: Tensor, *, alpha: float
) -> Parts:
    """int32, in steps of the product of the input's scale and the weight's."""
    return linear(values, 1, codes, alpha * x.reshape(()) * w, None, axis=-1)


def rounded_at_run_time(values: Tensor, free: int, weight: Tensor, *_: Tensor) -> Parts:
    """The file holds floats, and quantises them itself."""
    return [values.to(weight.dtype)]
