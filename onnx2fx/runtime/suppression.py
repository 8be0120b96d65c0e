import torch
import torch.nn.functional as F
from torch import Tensor


def overlapping(a: Tensor, b: Tensor, iou_threshold: Tensor | float) -> Tensor:
    """1 where boxes overlap too much, else 0. Axis 0 holds y1, x1, y2, x2, area."""
    tall = a[2].minimum(b[2]).sub_(a[0].maximum(b[0])).clamp_min_(0)
    shared = a[3].minimum(b[3]).sub_(a[1].maximum(b[1])).clamp_min_(0).mul_(tall)
    return shared.div_((a[4] + b[4]).sub_(shared)).gt_(iou_threshold)


def suppress_in_blocks(
    boxes: Tensor, groups: Tensor, limit: int, iou_threshold: Tensor | float
) -> Tensor:
    """Which boxes stay, of those that are sorted by group, and then the best first."""
    ends = groups.bincount().cumsum(dim=0).tolist()
    places = torch.arange(len(groups), device=groups.device)
    start, kept, rivals = 0, [places[:0]], places[:0]
    while start < len(groups):
        block = places[start : start + (256 if start else 64)]  # the best beat most
        end = next(end for end in ends if end >= start + len(block))
        start += len(block)
        if len(rivals):  # those kept from the group that the last block ended in
            pairs = boxes[:, rivals, None], boxes[:, block]
            hit = overlapping(*pairs, iou_threshold).amax(dim=0)
            block = block[(hit == 0) | (groups[block] != groups[rivals[0]])]
        some, group = boxes[:, block], groups[block]
        beats = overlapping(some[..., None], some, iou_threshold).triu_(1)
        beats *= group[:, None] == group
        # A box stays if none that stays beats it. Each round settles at least one more.
        stays = beats.new_ones(len(block))
        while not stays.equal(again := (stays @ beats).eq_(0).to(stays.dtype)):
            stays = again
        kept.append(block[stays.bool()])
        rivals = torch.cat([rivals, kept[-1]])
        rivals = rivals[groups[rivals] == groups[end - 1]]
        start = end if len(rivals) >= limit else start
    places = torch.cat(kept)
    first = torch.searchsorted(groups[places], groups[places])
    return places[torch.arange(len(places), device=groups.device) - first < limit]


def suppress_one_by_one(
    boxes: Tensor, alive: Tensor, limit: Tensor | int, iou_threshold: Tensor | float
) -> Tensor:
    """A mask of the sorted boxes that stay. It is slower, but it can be compiled."""

    def unfinished(alive: Tensor, kept: Tensor) -> Tensor:
        return (alive.any(dim=-1) & (kept.sum(dim=-1) < limit)).any()

    def keep_best(alive: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        chosen = alive & (alive.cumsum(dim=-1) == 1)
        place = chosen.byte().argmax(dim=-1, keepdim=True)
        best = boxes.gather(3, place.expand(5, -1, -1, -1))
        clear = overlapping(best, boxes, iou_threshold) == 0
        return alive & ~chosen & clear, kept | chosen

    kept: Tensor
    boxes, alive = F.pad(boxes, (0, 1)), F.pad(alive, (0, 1))  # argmax needs an item
    _, kept = torch.while_loop(unfinished, keep_best, (alive, torch.zeros_like(alive)))
    return kept[..., :-1]


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | int = 0,
    iou_threshold: Tensor | float = 0.0,
    score_threshold: Tensor | float | None = None,
    centered: bool = False,
) -> Tensor:
    """Rows of (image, class, box): at most `limit` for each class, the best first."""
    a, b = boxes.detach().movedim(-1, 0).chunk(2)
    low, high = (a - b / 2, a + b / 2) if centered else (a.minimum(b), a.maximum(b))
    boxes = torch.cat([low, high, (b if centered else high - low).prod(0, True)])
    alive = ~scores.isnan() if score_threshold is None else scores > score_threshold
    if torch.compiler.is_compiling():
        order = scores.argsort(dim=-1, descending=True, stable=True)
        images = torch.arange(len(order), device=order.device)
        boxes = boxes[:, images[:, None, None], order]
        kept = suppress_one_by_one(boxes, alive.gather(2, order), limit, iou_threshold)
        image, label, rank = kept.nonzero().unbind(dim=1)
        return torch.stack([image, label, order[image, label, rank]], dim=1)
    rows = alive.nonzero()
    rows = rows[scores[rows.unbind(dim=1)].argsort(descending=True, stable=True)]
    groups, order = (rows[:, 0] * scores.shape[1] + rows[:, 1]).sort(stable=True)
    rows = rows[order]
    boxes = boxes[:, rows[:, 0], rows[:, 2]]
    return rows[suppress_in_blocks(boxes, groups, int(limit), iou_threshold)]
