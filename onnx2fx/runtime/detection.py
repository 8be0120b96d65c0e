import itertools

import torch
from torch import Tensor


def roi_samples(
    start: Tensor, extent: Tensor, bins: int, length: int, samples: int
) -> list[tuple[list[tuple[Tensor, Tensor]], Tensor]]:
    """Along one axis, each sample of a bin: its two (index, weight) pairs, and its
    share of the mean. The tensors have shape (regions, bins)."""
    step = extent[:, None] / bins
    counts = torch.full_like(step, samples) if samples else step.ceil()
    edges = start[:, None] + torch.arange(bins, device=step.device) * step
    result = []
    for sample in range(samples or max([1, *counts.long().flatten().tolist()])):
        # A region that has run out of samples repeats its last, with no share.
        at = edges + ((counts - 1).clamp(max=sample) + 0.5) * step / counts.clamp(min=1)
        used = (at >= -1) & (at <= length) & (counts > 0)
        at = at.clamp(0, length - 1)
        low, high = at.long(), (at.long() + 1).clamp(max=length - 1)
        taps = [(low, (1 - at.frac()) * used), (high, at.frac() * used)]
        result.append((taps, (sample < counts) / counts.clamp(min=1)))
    return result


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    size: tuple[int, int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = False,
    mode: str = "avg",
) -> Tensor:
    """Pool each box (x1, y1, x2, y2) of `x[images]` into `size` bins.

    ONNX's "max" takes the largest weighted neighbour, not the largest sample.
    """
    real = torch.promote_types(x.dtype, torch.float32)
    boxes = boxes.to(real) * spatial_scale - (0.5 if aligned else 0.0)
    extents = boxes[:, 2:] - boxes[:, :2]
    extents = extents if aligned else extents.clamp(min=1)
    down = roi_samples(boxes[:, 1], extents[:, 1], size[0], x.shape[2], sampling_ratio)
    across = roi_samples(
        boxes[:, 0], extents[:, 0], size[1], x.shape[3], sampling_ratio
    )
    pixels = x.permute(0, 2, 3, 1).contiguous()
    y = boxes.new_full((), 0.0 if mode == "avg" else -torch.inf)
    for (rows, tall), (columns, wide) in itertools.product(down, across):
        for (row, a), (column, b) in itertools.product(rows, columns):
            values = pixels[images[:, None, None], row[:, :, None], column[:, None]]
            a, b = (a * tall, b * wide) if mode == "avg" else (a, b)
            values = values * (a[:, :, None] * b[:, None])[..., None]
            y = y + values if mode == "avg" else y.maximum(values)
    return y.permute(0, 3, 1, 2).to(x.dtype)


def roi_bins(
    first: Tensor, last: Tensor, bins: int, length: int
) -> tuple[list[Tensor], Tensor]:
    """Along one axis: the indices that sweep each bin, and which bins aren't empty."""
    extent = (last - first + 1).clamp(min=1)[:, None]
    step = extent / torch.full_like(extent, bins)
    edges = torch.arange(bins + 1, device=step.device) * step
    start = (first[:, None] + edges[:, :-1].floor()).long().clamp(0, length)
    stop = (first[:, None] + edges[:, 1:].ceil()).long().clamp(0, length)
    longest = max([1, *(stop - start).amax(dim=1).tolist()])
    sweep = [(start + i).minimum(stop - 1).clamp(min=0) for i in range(longest)]
    return sweep, stop > start


def max_roi_pool(
    x: Tensor, regions: Tensor, size: tuple[int, int], spatial_scale: float = 1.0
) -> Tensor:
    """The maximum in each of `size` bins of each region (image, x1, y1, x2, y2)."""
    images, boxes = regions[:, 0].long(), regions[:, 1:].float() * spatial_scale
    boxes = (boxes + 0.5 * boxes.sign()).trunc()
    rows, tall = roi_bins(boxes[:, 1], boxes[:, 3], size[0], x.shape[2])
    columns, wide = roi_bins(boxes[:, 0], boxes[:, 2], size[1], x.shape[3])
    y = x.new_full((), -torch.inf)
    for row, column in itertools.product(rows, columns):
        y = y.maximum(x[images[:, None, None], :, row[:, :, None], column[:, None]])
    return y.permute(0, 3, 1, 2).where(tall[:, None, :, None] & wide[:, None, None], 0)


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | int = 0,
    iou_threshold: Tensor | float = 0.0,
    score_threshold: Tensor | float | None = None,
    centered: bool = False,
) -> Tensor:
    """Rows of (image, class, box): at most `limit` for each class, the best first."""
    scores, order = scores.sort(dim=-1, descending=True, stable=True)
    alive = ~scores.isnan() if score_threshold is None else scores > score_threshold
    if not torch.compiler.is_compiling():
        wanted = alive.flatten(0, 1).any(dim=0)
        alive, order = alive[..., wanted], order[..., wanted]
    a, b = boxes[:, None].take_along_dim(order[..., None], dim=2).chunk(2, dim=-1)
    low, high = (a - b / 2, a + b / 2) if centered else (a.minimum(b), a.maximum(b))
    areas = (b if centered else high - low).prod(dim=-1)

    def unfinished(alive: Tensor, kept: Tensor) -> Tensor:
        return (alive.any(dim=-1) & (kept.sum(dim=-1) < limit)).any()

    def keep_best(alive: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        chosen = alive & (alive.cumsum(dim=-1) == 1)
        best = chosen.byte().argmax(dim=-1, keepdim=True)
        pair = best[..., None].expand(-1, -1, 1, 2)
        sides = high.minimum(high.gather(2, pair)) - low.maximum(low.gather(2, pair))
        shared = sides.clamp(min=0).prod(dim=-1)
        iou = shared / (areas + areas.gather(2, best) - shared)
        return alive & ~chosen & ~(iou > iou_threshold), kept | chosen

    kept = torch.zeros_like(alive)
    if torch.compiler.is_compiling():
        alive, kept = torch.while_loop(unfinished, keep_best, (alive, kept))
    else:
        while unfinished(alive, kept):
            alive, kept = keep_best(alive, kept)
    image, label, rank = kept.nonzero().unbind(dim=1)
    return torch.stack([image, label, order[image, label, rank]], dim=1)
