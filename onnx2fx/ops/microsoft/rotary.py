"""Rotary embeddings whose tables have a row for each position."""

from collections.abc import Sequence

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops import attention_steps as steps
from onnx2fx.ops.microsoft import DOMAIN, refuse
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import settings
from onnx2fx.runtime import attention as runtime


@op("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    split = _heads(x, num_heads, cos, rotary_embedding_dim)
    if positions.rank != 2:
        positions = call(runtime.token_positions, positions, split.size(2))
        positions.typed(torch.int64, [None, split.dim_at(2)])
    y = steps.rotated(split, *rows_at(positions, cos, sin), interleaved)
    return steps.merge_heads(y, like=x).like(x)


@op("MRotaryEmbedding", domain=DOMAIN)
def multimodal_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching, mrope_layout=mrope_layout > 1)
    split, half = _heads(x, num_heads, cos, rotary_embedding_dim), cos.dim_at(1)
    if len(mrope_section) != 3 or (
        isinstance(half, int) and sum(mrope_section) != half
    ):
        raise InvalidModelError("mrope_section must divide the tables into three parts")
    layout = settings(interleaved=(bool(mrope_layout), False))
    shape = [*steps.sizes_of(positions, 3)[1:], half]

    def rows(table: Tensor, name: str) -> Tensor:
        y = call(runtime.multimodal_rows, table, positions, [*mrope_section], **layout)
        y.typed(table.dtype, shape)
        return (y if scale == 1 else y * scale).named(name)

    y = steps.rotated(split, rows(cos, "cos"), rows(sin, "sin"), interleaved)
    return steps.merge_heads(y, like=x).like(x)


def rows_at(positions: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return cos[positions].named("cos"), sin[positions].named("sin")


def _heads(x: Tensor, count: int, cos: Tensor, width: int) -> Tensor:
    if x.rank != 4 and not count:
        count = x.size(-1) // (2 * cos.size(1))
    split = steps.split_heads(x, count)
    steps.check_rotary_width(cos, width or split.dim_at(3))
    return split
