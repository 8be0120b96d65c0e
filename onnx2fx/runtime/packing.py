import torch
import torch.nn.functional as F
from torch import Tensor

from onnx2fx.runtime.quantization import dequantize
from onnx2fx.runtime.recording import is_recording


def bit_fields(data: Tensor, bits: int, run: int = 1, width: int = 8) -> Tensor:
    """Split words of `width` bits along the last axis into fields, lowest first.

    Each `run` of words gives all its first fields, then all its second, and so on.
    """
    shifts = torch.arange(0, width, bits, dtype=data.dtype, device=data.device)
    fields: Tensor = data.unflatten(-1, (-1, 1, run)) >> shifts[:, None]
    return (fields & ((1 << bits) - 1)).flatten(-3)


def join_digits(digits: Tensor, radix: int, count: int) -> Tensor:
    """Read each `count` items along the last axis as a number, lowest digit first."""
    powers = torch.tensor([radix**i for i in range(count)], device=digits.device)
    digits = F.pad(digits.long(), (0, -digits.shape[-1] % count))
    return torch.sum(digits.unflatten(-1, (-1, count)) * powers, dim=-1)


def split_digits(numbers: Tensor, radix: int, count: int) -> Tensor:
    """Write each item along the last axis as `count` digits, lowest first."""
    powers = torch.tensor([radix**i for i in range(count)], device=numbers.device)
    return (numbers.long()[..., None] // powers % radix).flatten(-2)


def pack_codes(
    codes: Tensor, radix: int, group_size: int, axis: int, dtype: torch.dtype
) -> Tensor:
    """Join groups of codes into numbers, and write their bits end to end."""
    width = (radix**group_size - 1).bit_length()
    numbers = join_digits(codes.movedim(axis, -1), radix, group_size)
    words = join_digits(split_digits(numbers, 2, width), 2, 8 * dtype.itemsize)
    return words.to(dtype).movedim(-1, axis)


def unpack_codes(
    words: Tensor, count: int, radix: int, group_size: int, axis: int
) -> Tensor:
    """Read numbers whose bits lie end to end, and split them into `count` codes."""
    width = (radix**group_size - 1).bit_length()
    bits = split_digits(words.movedim(axis, -1), 2, 8 * words.dtype.itemsize)
    codes = split_digits(join_digits(bits, 2, width), radix, group_size)
    return codes.narrow(-1, 0, count).to(torch.uint8).movedim(-1, axis)


def split_bytes(data: Tensor, bits: int) -> Tensor:
    """Give each field of `bits` bits along the last axis a byte, lowest first."""
    if is_recording():  # a trace can't hold a view as another dtype
        fields = [data >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(fields, dim=-1).flatten(-2)
    dtype = {8: torch.uint8, 4: torch.int16, 2: torch.int32}[bits]
    wide = data.new_empty(data.shape, dtype=dtype).copy_(data)
    for _ in range(8 // bits - 1):
        wide |= wide << (8 - bits)
    return wide.view(torch.uint8).bitwise_and_((1 << bits) - 1)


def unpack_blocks(
    packed: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int
) -> Tensor:
    """Rows of floats, from codes of shape (..., blocks, bytes)."""
    steps = split_bytes(packed, bits).float()
    if zero_point is None:
        steps -= 2 ** (bits - 1)
    else:
        steps -= split_bytes(zero_point, bits)[..., : scale.shape[-1], None].float()
    return steps.mul_(scale[..., None].float()).flatten(-2).to(scale.dtype)


def unpack_weight(
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    blocks: Tensor | None = None,
    *,
    shape: tuple[int, int],
    bits: int,
    block_size: int,
) -> Tensor:
    """The weight of a linear layer, from codes with a scale per block of a row.

    `blocks` gives each column's block, where they aren't consecutive.
    """
    rows, columns = shape
    if packed.numel() == 0:
        return scales.new_zeros(shape)
    codes = bit_fields(packed.reshape(rows, -1), bits)[:, :columns]
    scales = scales.reshape(rows, -1)
    if zero_points is None:
        zero_points = torch.full_like(scales, 2 ** (bits - 1))
    elif not zero_points.is_floating_point():
        zero_points = bit_fields(zero_points.reshape(rows, -1), bits)
    zero_points = zero_points.reshape(rows, -1)[:, : scales.shape[1]]
    if blocks is not None:
        blocks, block_size = blocks[:columns], 1
        scales, zero_points = scales[:, blocks], zero_points[:, blocks]
    return dequantize(codes, scales, zero_points, block_size=block_size)


def gather_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    block_size: int,
    bits: int | None = None,
    axis: int = 0,
    block_axis: int = 1,
) -> Tensor:
    """Look up slices of a table with a scale per block. Those out of range are zero.

    With `bits`, the table and the zero points are packed along their last axis.
    """
    axis, block_axis = axis % table.ndim, block_axis % table.ndim
    size, wanted = table.shape[axis], indices.flatten().long()
    picks = wanted % size
    if bits and zero_points is not None:
        zero_points = bit_fields(zero_points, bits)[..., : scales.shape[-1]]
    codes = table.index_select(axis, picks)
    codes = bit_fields(codes, bits) if bits else codes
    block_size = block_size or table.shape[block_axis]

    def per_code(values: Tensor) -> Tensor:
        if axis == block_axis:
            return values.index_select(axis, picks // block_size).float()
        if values.shape[axis] != 1:
            values = values.index_select(axis, picks)
        values = values.float().repeat_interleave(block_size, block_axis)
        return values.narrow(block_axis, 0, codes.shape[block_axis])

    middle = 2 ** (bits - 1) if bits else 0
    zero = middle if zero_points is None else per_code(zero_points)
    slices = ((codes.float() - zero) * per_code(scales)).to(scales.dtype)
    missing = (wanted < -size) | (wanted >= size)
    slices = slices.masked_fill(missing.view(-1, *[1] * (table.ndim - 1 - axis)), 0)
    return slices.reshape(
        *slices.shape[:axis], *indices.shape, *slices.shape[axis + 1 :]
    )
