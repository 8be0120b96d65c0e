"""Decoders of GGUF's block formats: a row of bytes, as int64, becomes floats."""

import torch
from torch import Tensor

from onnx2fx.runtime.packing import bit_fields, join_digits

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def half_at(blocks: Tensor, offset: int) -> Tensor:
    """The float16 that each block has at this byte, as a column."""
    word = join_digits(blocks[:, offset : offset + 2], 256, 2)
    return word.short().view(torch.float16).float()


def stretch(values: Tensor) -> Tensor:
    """Repeat the values of a block's equal parts, to one for each of its 256 items."""
    return values.repeat_interleave(256 // values.shape[1], dim=1)


def level_of(codes: Tensor, levels: tuple[int, ...]) -> Tensor:
    return torch.tensor(levels, device=codes.device)[codes]


def five_bit_codes(data: Tensor) -> Tensor:
    """32 codes, from 4 bytes of their top bits and 16 bytes of the rest."""
    return bit_fields(data[:, :4], 1) * 16 + bit_fields(data[:, 4:], 4, 16)


def decode_q1_0(blocks: Tensor) -> Tensor:
    return half_at(blocks, 0) * (bit_fields(blocks[:, 2:], 1) * 2 - 1)


def decode_q2_0(blocks: Tensor) -> Tensor:
    return half_at(blocks, 0) * (bit_fields(blocks[:, 2:], 2) - 1)


def decode_q4_0(blocks: Tensor) -> Tensor:
    return half_at(blocks, 0) * (bit_fields(blocks[:, 2:], 4, 16) - 8)


def decode_q4_1(blocks: Tensor) -> Tensor:
    return half_at(blocks, 0) * bit_fields(blocks[:, 4:], 4, 16) + half_at(blocks, 2)


def decode_q5_0(blocks: Tensor) -> Tensor:
    return half_at(blocks, 0) * (five_bit_codes(blocks[:, 2:]) - 16)


def decode_q5_1(blocks: Tensor) -> Tensor:
    return half_at(blocks, 0) * five_bit_codes(blocks[:, 4:]) + half_at(blocks, 2)


def decode_q8(blocks: Tensor) -> Tensor:
    return half_at(blocks, 0) * blocks[:, -32:].to(torch.int8)


def decode_q2_k(blocks: Tensor) -> Tensor:
    scales, minima = bit_fields(blocks[:, :16], 4, 16).chunk(2, dim=1)
    values = stretch(half_at(blocks, 80) * scales) * bit_fields(blocks[:, 16:80], 2, 32)
    return values - stretch(half_at(blocks, 82) * minima)


def decode_q3_k(blocks: Tensor) -> Tensor:
    codes = bit_fields(blocks[:, :32], 1, 32) * 4 + bit_fields(blocks[:, 32:96], 2, 32)
    low, high = (
        bit_fields(blocks[:, 96:104], 4, 8),
        bit_fields(blocks[:, 104:108], 2, 4),
    )
    return stretch(half_at(blocks, 108) * (high * 16 + low - 32)) * (codes - 4)


def scale_k_codes(blocks: Tensor, codes: Tensor) -> Tensor:
    """Apply the eight scales and eight minima, of 6 bits each, that lead a block."""
    first, tails = blocks[:, 4:12], bit_fields(blocks[:, 12:16], 4, 4)
    halves = torch.stack([first % 64, first // 64 * 16 + tails], dim=1)
    scales, minima = halves[..., :4].flatten(1), halves[..., 4:].flatten(1)
    values = stretch(half_at(blocks, 0) * scales) * codes
    return values - stretch(half_at(blocks, 2) * minima)


def decode_q4_k(blocks: Tensor) -> Tensor:
    return scale_k_codes(blocks, bit_fields(blocks[:, 16:], 4, 32))


def decode_q5_k(blocks: Tensor) -> Tensor:
    high, low = bit_fields(blocks[:, 16:48], 1, 32), bit_fields(blocks[:, 48:], 4, 32)
    return scale_k_codes(blocks, high * 16 + low)


def decode_q6_k(blocks: Tensor) -> Tensor:
    low, high = (
        bit_fields(blocks[:, :128], 4, 64),
        bit_fields(blocks[:, 128:192], 2, 32),
    )
    scales = half_at(blocks, 208) * blocks[:, 192:208].to(torch.int8)
    return stretch(scales) * (high * 16 + low - 32)


def decode_q8_k(blocks: Tensor) -> Tensor:
    scale = join_digits(blocks[:, :4], 256, 4).int().view(torch.float32)
    return scale * blocks[:, 4:260].to(torch.int8)


def decode_tq1_0(blocks: Tensor) -> Tensor:
    # A byte is a fraction of 256, and its ternary digits are the codes.
    powers = torch.tensor([[1], [3], [9], [27], [81]], device=blocks.device)
    runs = blocks[:, None, :52].split([32, 16, 4], dim=2)
    shifted = torch.cat([(run * powers).flatten(1) for run in runs], dim=1)[:, :256]
    return half_at(blocks, 52) * (shifted % 256 * 3 // 256 - 1)


def decode_tq2_0(blocks: Tensor) -> Tensor:
    return half_at(blocks, 64) * (bit_fields(blocks[:, :64], 2, 32) - 1)


def decode_mxfp4(blocks: Tensor) -> Tensor:
    # 2 ** (exponent - 128), whose two smallest values are subnormal.
    exponent = blocks[:, :1]
    bits = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    values = level_of(bit_fields(blocks[:, 1:], 4, 16), FP4_DOUBLED)
    return bits.int().view(torch.float32) * values


def decode_nvfp4(blocks: Tensor) -> Tensor:
    exponent, mantissa = blocks[:, :4] // 8 % 16, blocks[:, :4] % 8
    steps = torch.where(exponent == 0, mantissa * 2, (mantissa + 8) << exponent)
    scales = steps.masked_fill(blocks[:, :4] == 127, 0).float() / 2048
    values = level_of(bit_fields(blocks[:, 4:], 4, 8), FP4_DOUBLED)
    return scales.repeat_interleave(16, dim=1) * values


def decode_iq4_nl(blocks: Tensor) -> Tensor:
    return half_at(blocks, 0) * level_of(bit_fields(blocks[:, 2:], 4, 16), IQ4_LEVELS)


def decode_iq4_xs(blocks: Tensor) -> Tensor:
    scales = bit_fields(blocks[:, 2:4], 2) * 16 + bit_fields(blocks[:, 4:8], 4) - 32
    values = level_of(bit_fields(blocks[:, 8:], 4, 16), IQ4_LEVELS)
    return stretch(half_at(blocks, 0) * scales) * values


def signed_points(points: Tensor, negative: Tensor, scales: Tensor) -> Tensor:
    """Points of a codebook, with a sign bit for each item, scaled."""
    return stretch(scales) * points.flatten(1) * (1 - 2 * negative)


def with_parity(signs: Tensor) -> Tensor:
    """Eight bits from each seven, such that an even number of them is set."""
    bits = bit_fields(signs[..., None], 1, width=7)
    return torch.cat([bits, bits.sum(dim=-1, keepdim=True) % 2], dim=-1).flatten(1)


def decode_iq2_xxs(blocks: Tensor, codebook: Tensor) -> Tensor:
    picks, rest = blocks[:, 2:].unflatten(1, (8, 8)).chunk(2, dim=2)
    words = join_digits(rest.flatten(1), 256, 4)
    scales = half_at(blocks, 0) * ((words >> 28) * 2 + 1) / 8
    negative = with_parity(bit_fields(words, 7, width=28))
    return signed_points(codebook[picks], negative, scales)


def decode_iq2_xs(blocks: Tensor, codebook: Tensor) -> Tensor:
    words = join_digits(blocks[:, 2:66], 256, 2)
    scales = half_at(blocks, 0) * (bit_fields(blocks[:, 66:], 4) * 2 + 1) / 8
    return signed_points(codebook[words % 512], with_parity(words // 512), scales)


def decode_iq2_s(blocks: Tensor, codebook: Tensor) -> Tensor:
    picks = bit_fields(blocks[:, 66:74], 2) * 256 + blocks[:, 2:34]
    scales = half_at(blocks, 0) * (bit_fields(blocks[:, 74:], 4) * 2 + 1) / 8
    return signed_points(codebook[picks], bit_fields(blocks[:, 34:66], 1), scales)


def decode_iq3_xxs(blocks: Tensor, codebook: Tensor) -> Tensor:
    words = join_digits(blocks[:, 66:], 256, 4)
    scales = half_at(blocks, 0) * ((words >> 28) * 2 + 1) / 4
    negative = with_parity(bit_fields(words, 7, width=28))
    return signed_points(codebook[blocks[:, 2:66]], negative, scales)


def decode_iq3_s(blocks: Tensor, codebook: Tensor) -> Tensor:
    picks = bit_fields(blocks[:, 66:74], 1) * 256 + blocks[:, 2:66]
    scales = half_at(blocks, 0) * (bit_fields(blocks[:, 106:], 4) * 2 + 1)
    return signed_points(codebook[picks], bit_fields(blocks[:, 74:106], 1), scales)


def shifted_points(points: Tensor, down: Tensor, scales: Tensor) -> Tensor:
    """Points of a codebook, each moved up or down by an eighth, and scaled."""
    return stretch(scales) * (points.flatten(1) + stretch(1 - 2 * down).float() / 8)


def decode_iq1_s(blocks: Tensor, codebook: Tensor) -> Tensor:
    words = join_digits(blocks[:, 34:], 256, 2)
    picks = bit_fields(words, 3, width=12) * 256 + blocks[:, 2:34]
    scales = half_at(blocks, 0) * ((words >> 12) % 8 * 2 + 1)
    return shifted_points(codebook[picks], words >> 15, scales)


def decode_iq1_m(blocks: Tensor, codebook: Tensor) -> Tensor:
    nibbles, words = (
        bit_fields(blocks[:, 32:48], 4),
        join_digits(blocks[:, 48:], 256, 2),
    )
    # The block's own scale is spread over the top four bits of four words.
    scale = half_at(join_digits(words >> 12, 16, 2), 0)
    scales = scale * (bit_fields(words, 3, width=12) * 2 + 1)
    picks = nibbles % 8 * 256 + blocks[:, :32]
    return shifted_points(codebook[picks], nibbles // 8, scales)
