import itertools

import torch
import torch.nn.functional as F
from torch import Tensor


def roi_samples(
    start: Tensor, extent: Tensor, bins: int, length: int, samples: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: the two neighbours of each sample, their weights, and the
    sample's share of the mean. The shapes are (regions, bins, 2 * samples)."""
    step = extent[:, None, None] / bins
    counts = torch.full_like(step, samples) if samples else step.ceil()
    most = samples or max([1, *counts.long().flatten().tolist()])
    sample = torch.arange(most, device=step.device)
    edges = (
        start[:, None, None] + torch.arange(bins, device=step.device)[:, None] * step
    )
    # A region that has run out of samples repeats its last, with no share.
    at = edges + ((counts - 1).minimum(sample) + 0.5) * step / counts.clamp(min=1)
    used = (at >= -1) & (at <= length) & (counts > 0)
    at = at.clamp(0, length - 1)
    index = torch.cat([at.long(), at.long() + 1], dim=-1).clamp(max=length - 1)
    weight = torch.cat([(1 - at.frac()) * used, at.frac() * used], dim=-1)
    return index, weight, ((sample < counts) / counts.clamp(min=1)).repeat(1, 1, 2)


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
    (left, top), (wide, tall) = boxes[:, :2].unbind(1), extents.unbind(1)
    _, channels, height, width = x.shape
    rows, a, a_share = roi_samples(top, tall, size[0], height, sampling_ratio)
    columns, b, b_share = roi_samples(left, wide, size[1], width, sampling_ratio)
    a, b = (a * a_share, b * b_share) if mode == "avg" else (a, b)
    rows = (images[:, None, None] * height + rows) * width
    pixels = x.flatten(2).mT.contiguous().flatten(0, 1).to(real)
    y = boxes.new_full((), 0.0 if mode == "avg" else -torch.inf)
    for row, factor in zip(rows.split(4, dim=-1), a.split(4, dim=-1), strict=True):
        # For each bin, a bag of pixels and their weights.
        bags = row[:, :, None, :, None] + columns[:, None, :, None]
        weights = factor[:, :, None, :, None] * b[:, None, :, None]
        bags, weights = (t.flatten(3).flatten(0, 2) for t in (bags, weights))
        if mode == "avg":
            sums = F.embedding_bag(bags, pixels, per_sample_weights=weights, mode="sum")
            y = y + sums if y.ndim else sums
        else:
            for place, weight in zip(bags.unbind(1), weights.unbind(1), strict=True):
                y = y.maximum(pixels[place] * weight[:, None])
    return y.view(boxes.shape[0], *size, channels).permute(0, 3, 1, 2).to(x.dtype)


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
