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


def last_positions(lengths: Tensor, count: int) -> Tensor:
    """Where the last `count` tokens of each sequence are. Padding comes after it."""
    start = (lengths[:, None] - count).clamp(min=0)
    return start + torch.arange(count, device=lengths.device)


def causal_mask(query: Tensor, key: Tensor, lengths: Tensor) -> Tensor:
    """A query sees the keys up to its own, and no padding."""
    last = last_positions(lengths, query.shape[2]).minimum(lengths[:, None] - 1)
    return torch.arange(key.shape[2], device=key.device) <= last[:, None, :, None]


def within_window(mask: Tensor, lengths: Tensor, window: int) -> Tensor:
    """Hide the keys that are `window` or more tokens before the query."""
    hidden = last_positions(lengths, mask.shape[2])[:, None, :, None] - window
    return mask & (torch.arange(mask.shape[3], device=mask.device) > hidden)


def update_cache(
    past: Tensor | None, new: Tensor, lengths: Tensor, total: int
) -> Tensor:
    """At least `total` rows: those of `past`, `new` up to row `lengths`, then zeros."""
    past = new[:, :, :0] if past is None else past
    places = last_positions(lengths, new.shape[2])[:, None, :, None]
    room = max(total - past.shape[2], 0)
    cache = torch.cat([past, new.new_zeros(*new.shape[:2], room, new.shape[3])], dim=2)
    unused = torch.arange(cache.shape[2], device=new.device)[:, None] > places[:, :, :1]
    return cache.masked_fill(unused, 0).scatter(2, places.expand_as(new), new)


def evicted_rows(lengths: Tensor, capacity: int, window: int) -> Tensor:
    """How many rows a sliding cache has dropped. A full one keeps only a window."""
    step = max(capacity - window, 0) + 1
    return (lengths - window).clamp(min=0) // step * step


def slide_cache(
    past: Tensor | None, new: Tensor, lengths: Tensor, total: int, window: int
) -> tuple[Tensor, Tensor]:
    """The rows that the window reaches, which end with `new`, and the next cache."""
    capacity, count = 0 if past is None else past.shape[2], new.shape[2]
    start, size = (lengths - count).clamp(min=0), max(capacity, window)
    old, gone = (evicted_rows(n, capacity, window) for n in (start, lengths))
    rows = update_cache(past, new, lengths - old, size + count + 1)  # zeros at the end

    def rows_from(first: Tensor, number: int) -> Tensor:
        index = (first - old)[:, None] + torch.arange(number, device=new.device)
        index = index.clamp(0, size + count)[:, None, :, None]
        return rows.gather(2, index.expand(-1, rows.shape[1], -1, rows.shape[3]))

    earlier = max(min(window - 1, total - count), 0)
    return rows_from(start - earlier, earlier + count), rows_from(gone, size)


def sliding_mask(query: Tensor, key: Tensor, lengths: Tensor, window: int) -> Tensor:
    """A query sees the last `window` keys up to its own. Both end at the same token."""
    queries = last_positions(lengths, query.shape[2])[:, None, :, None]
    keys = queries[:, :, -1:] - torch.arange(key.shape[2], device=key.device).flip(0)
    is_real = (keys >= 0) & (keys < lengths[:, None, None, None])
    return is_real & (keys <= queries) & (keys > queries - window)


def token_positions(start: Tensor, length: int) -> Tensor:
    """`length` consecutive positions from each start. A 2-D `start` lists them all."""
    if start.ndim == 2:
        return start
    return start.reshape(-1, 1) + torch.arange(length, device=start.device)


def step_positions(positions: Tensor, length: int, total: int) -> Tensor:
    """The positions given, except that a first prompt counts on from the first one."""
    counted = positions[0, 0] + torch.arange(length, device=positions.device)
    return torch.where(positions.new_full((), total) == length, counted, positions)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of (batch, heads, tokens, size)."""
    cos, sin = cos.unsqueeze(-3), sin.unsqueeze(-3)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


def multimodal_rows(
    table: Tensor, positions: Tensor, sections: list[int], interleaved: bool = False
) -> Tensor:
    """Each column of a rotary table follows one of time, height and width."""
    time, height, width = table[positions].unbind()
    column = torch.arange(table.shape[1], device=table.device)
    if interleaved:
        is_height = (column % 3 == 1) & (column < 3 * sections[1])
        is_width = (column % 3 == 2) & (column < 3 * sections[2])
    else:
        is_height, is_width = column >= sections[0], column >= sections[0] + sections[1]
    return torch.where(is_width, width, torch.where(is_height, height, time))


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
