import math

import torch
import torch.nn.functional as F
from torch import Tensor


def as_heads(x: Tensor, heads: int) -> Tensor:
    """Split the features of a 3-D tensor into heads; a 4-D one has them already."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2) if x.ndim == 3 else x


def heads_like(x: Tensor, other: Tensor) -> Tensor:
    """Merge the heads of `x` again, if `other` is 3-D."""
    return x.transpose(1, 2).flatten(2) if other.ndim == 3 else x


def repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    """Give each query head a copy of the key or value head that it shares."""
    return x.repeat_interleave(query.shape[1] // x.shape[1], dim=1)


def attention_scores(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
    """Scaled dot products. Scaling both sides first keeps float16 from overflowing."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    root = torch.full((), abs(scale) ** 0.5, dtype=query.dtype, device=query.device)
    return (query * (root if scale > 0 else -root)) @ (key * root).mT


def pad_mask(mask: Tensor, key: Tensor) -> Tensor:
    """Hide the keys that lie beyond the end of `mask`."""
    hidden = -math.inf if mask.is_floating_point() else False
    return F.pad(
        torch.atleast_2d(mask), (0, key.shape[2] - mask.shape[-1]), value=hidden
    )


def visible_keys(
    query: Tensor,
    key: Tensor,
    offset: int | Tensor = 0,
    *,
    before: int | None = None,
    after: int | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    """Which keys each query sees, where query `i` is at position `offset + i`.

    It sees at most `before` earlier and `after` later keys, out of the first `lengths`.
    """
    keys = torch.arange(key.shape[2], device=key.device)
    queries = torch.arange(query.shape[2], device=key.device)[:, None]
    if isinstance(offset, Tensor):
        offset = offset.reshape(-1, 1, 1, 1)
    distance = keys - (queries + offset)
    visible = torch.ones_like(distance, dtype=torch.bool)
    if before is not None:
        visible = visible & (distance >= -before)
    if after is not None:
        visible = visible & (distance <= after)
    if lengths is not None:
        visible = visible & (keys < lengths.reshape(-1, 1, 1, 1))
    return visible


def masked_softmax(scores: Tensor) -> Tensor:
    """Softmax over the keys, which is zero where a query sees none of them."""
    blind = (scores == -math.inf).all(dim=-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(dim=-1).masked_fill(blind, 0)


def sink_softmax(scores: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Softmax over the keys and one more score for each head, 0 unless given."""
    extra = scores.new_zeros(*scores.shape[:-1], 1)
    if sinks is not None:
        extra = extra + sinks[:, None, None]
    return torch.cat([scores, extra], dim=-1).softmax(dim=-1)[..., :-1]


def padding_bias(mask: Tensor, key: Tensor, fill: float = -10000.0) -> Tensor:
    """What to add to attention scores: `fill` at padding, else 0.

    `mask` is 0 at padding. Or it lists where each sequence ends, and then perhaps
    where each starts.
    """
    if mask.ndim == 1:
        batch, positions = key.shape[0], torch.arange(key.shape[2], device=key.device)
        kept = positions < mask[:batch, None]
        if mask.shape[0] == 2 * batch:
            kept = kept & (positions >= mask[batch:, None])
        mask = kept
    if mask.ndim > 3:
        raise ValueError("a padding mask has at most 3 dimensions")
    mask = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
    return (mask.int() <= 0).to(key.dtype) * max(fill, torch.finfo(key.dtype).min)


def update_cache(
    past: Tensor | None, new: Tensor, lengths: Tensor, total: int
) -> Tensor:
    """A cache of at least `total` rows, in which `new` ends at row `lengths`.

    `past` is either exactly the earlier rows, or a longer buffer that starts with them.
    """
    past = new[:, :, :0] if past is None else past
    size = max(total, past.shape[2])
    start = (lengths.long() - new.shape[2]).clamp(min=0).reshape(-1, 1, 1, 1)
    rows = torch.arange(size, device=new.device)[:, None]
    cache = F.pad(past, (0, 0, 0, size - past.shape[2])).masked_fill(rows >= start, 0)
    places = start + torch.arange(new.shape[2], device=new.device)[:, None]
    return cache.scatter(2, places.expand_as(new), new)


def token_positions(start: Tensor, length: int) -> Tensor:
    """`length` consecutive positions from each start. A 2-D `start` lists them all."""
    if start.ndim == 2:
        return start
    return start.reshape(-1, 1) + torch.arange(length, device=start.device)


def step_positions(positions: Tensor, length: int, total: int) -> Tensor:
    """The positions given, except that a first prompt counts on from the first one."""
    counted = positions[0, 0] + torch.arange(length, device=positions.device)
    return torch.where(positions.new_full((), total) == length, counted, positions)


def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotate pairs of the leading features of (batch, heads, tokens, size)."""
    cos, sin, width = cos.unsqueeze(-3), sin.unsqueeze(-3), 2 * cos.shape[-1]
    axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = x[..., :width].unflatten(-1, pairs).unbind(axis)
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis).flatten(-2)
    if width == x.shape[-1]:
        return rotated
    return torch.cat([rotated, x[..., width:]], dim=-1)


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    history: bool = False,
) -> tuple[Tensor, ...]:
    """Recurrent attention over (batch, heads, tokens, size), in float32.

    The state fades by `exp(decay)`, and with `beta` it follows the delta rule. Returns
    the output, the last state and, with `history`, the state after each token.
    """
    dtype = query.dtype if state is None else state.dtype
    batch, heads, length, width = value.shape
    groups = max(query.shape[1] // heads, 1)
    q = query.float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    q = q.repeat_interleave(heads * groups // q.shape[1], 1).unflatten(1, (heads, -1))
    k = key.float().repeat_interleave(heads // key.shape[1], 1)
    state = k.new_zeros(batch, heads, k.shape[-1], width) if state is None else state
    state = state.float()
    outputs = [q.new_zeros(batch, heads, groups, 0, width)]
    states = [q.new_zeros(batch, 0, *state.shape[1:])]
    for t in range(length):
        update = value[:, :, t, None].float()
        if decay is not None:
            state = state * decay[:, :, t, :, None].float().exp()
        if beta is not None:
            update = (update - k[:, :, t, None] @ state) * beta[:, t, :, None, None]
        state = state + k[:, :, t, :, None] * update
        outputs.append((q[:, :, :, t] @ state).unsqueeze(3))
        if history:
            states.append(state.unsqueeze(1))
    output = torch.cat(outputs, dim=3).flatten(1, 2).to(query.dtype)
    return output, state.to(dtype), torch.cat(states, dim=1).to(dtype)


def limit_mask(mask: Tensor) -> Tensor:
    """Raise the lowest numbers, in their order: CUDA's attention overflows them."""
    return torch.maximum(mask, mask / 2 + torch.finfo(mask.dtype).min / 8)


def nan_without_keys(x: Tensor, mask: Tensor) -> Tensor:
    """Where `mask` hides every key, the model gives NaN and torch's attention zeros."""
    hidden = mask.isneginf() if mask.is_floating_point() else ~mask
    return x.masked_fill(hidden.all(dim=-1, keepdim=True), torch.nan)
