import torch
from torch import Tensor


def reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bits, read as another dtype."""
    return x.view(dtype)


def truncate_to_bits(x: Tensor, bits: int, signed: bool) -> Tensor:
    """Floats as integers of so many bits, held in 8. One that doesn't fit gives 0."""
    whole, low = x.float().trunc(), -(2 ** (bits - 1)) if signed else 0
    fitting = torch.where((whole >= low) & (whole < low + 2**bits), whole, 0)
    return fitting.to(torch.int8 if signed else torch.uint8)


def wrap_to_bits(x: Tensor, bits: int, signed: bool) -> Tensor:
    """Keep the low `bits` of each integer, held in 8 bits."""
    offset = 2 ** (bits - 1) if signed else 0
    wrapped: Tensor = ((x.long() + offset) & (2**bits - 1)) - offset
    return wrapped.to(torch.int8 if signed else torch.uint8)


def round_to_bits(x: Tensor, mantissa_bits: int, smallest_normal: float) -> Tensor:
    """Round to a shorter mantissa, with ties to even. The exponent has no top."""
    magnitude = x.detach().float().abs().clamp(smallest_normal, 2.0**100)
    leading_bit = (magnitude.view(torch.int32) & 0x7F800000).view(torch.float32)
    step: Tensor = leading_bit.to(x.dtype) / 2**mantissa_bits
    return (x / step).round() * step


def to_minifloat(x: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """The nearest 4-bit or 6-bit float, held in float32. These have no inf or NaN."""
    top = 2 ** (exponent_bits - 1)
    largest = 2**top * (2 - 2**-mantissa_bits)
    x = x.nan_to_num(-0.0).clamp(-largest, largest)
    return round_to_bits(x, mantissa_bits, 2.0 ** (2 - top)).float()


def to_float8_unsaturated(x: Tensor) -> Tensor:
    """Cast to `float8_e4m3fn`, where what rounds to more than 448 becomes NaN."""
    return x.masked_fill(x.abs() > 464, torch.nan).to(torch.float8_e4m3fn)


def to_power_of_two(x: Tensor, round_mode: str, saturate: bool) -> Tensor:
    """Cast to `float8_e8m0fnu`, which is an exponent from -127 to 127."""
    inside = x.abs().clamp(2.0**-127, 2.0**127)
    mantissa, exponent = torch.frexp(inside)
    if round_mode != "down":
        exponent = exponent + (
            mantissa > 0.5 if round_mode == "up" else mantissa >= 0.75
        )
    invalid = x.isnan() if saturate else inside != x.abs()
    code = (exponent + 126).masked_fill(invalid, 255)
    return code.to(torch.uint8).view(torch.float8_e8m0fnu)


def minifloat_values(exponent_bits: int, mantissa_bits: int, like: Tensor) -> Tensor:
    """Every 4-bit or 6-bit float, in the order of their bit patterns."""
    codes = torch.arange(2 ** (exponent_bits + mantissa_bits), device=like.device)
    exponent, mantissa = codes >> mantissa_bits, codes % 2**mantissa_bits
    scale = 2.0 ** (exponent.clamp(min=1) + 1 - 2 ** (exponent_bits - 1))
    values = ((exponent > 0) + mantissa / 2**mantissa_bits) * scale
    return torch.cat([values, -values])


def minifloat_from_bits(x: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    values = minifloat_values(exponent_bits, mantissa_bits, x)
    return values[x.long() % len(values)]


def minifloat_to_bits(x: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    values = minifloat_values(exponent_bits, mantissa_bits, x)
    half = len(values) // 2
    return torch.bucketize(x.abs(), values[:half]) + x.signbit() * half
