import torch.nn.functional as F
from torch import Tensor, nn


def unmasked_first(x: Tensor, mask: Tensor) -> Tensor:
    """Move the steps that count to the front of each sequence, in their order."""
    order = (~mask).int().argsort(dim=1, stable=True)
    return x.gather(1, order.unsqueeze(-1).expand_as(x))


def repeat_over_masked(y: Tensor, mask: Tensor) -> Tensor:
    """Put outputs back at their steps. A masked step repeats the last, or is zero."""
    counts = mask.cumsum(dim=1).unsqueeze(-1).expand(-1, -1, y.shape[2])
    return F.pad(y, (0, 0, 1, 0)).gather(1, counts)


def pack_unmasked(x: Tensor, mask: Tensor) -> nn.utils.rnn.PackedSequence:
    """Only the steps that count. A sequence with none keeps one, as torch demands."""
    lengths = mask.sum(dim=1).clamp(min=1).cpu()
    return nn.utils.rnn.pack_padded_sequence(
        unmasked_first(x, mask), lengths, batch_first=True, enforce_sorted=False
    )


def unpack_over_masked(y: nn.utils.rnn.PackedSequence, mask: Tensor) -> Tensor:
    padded, _ = nn.utils.rnn.pad_packed_sequence(y, batch_first=True)
    return repeat_over_masked(padded, mask)
