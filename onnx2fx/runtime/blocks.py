from collections.abc import Sequence

import torch
from torch import Tensor

from onnx2fx.runtime.windows import sum_windows


def fold_nd(
    x: Tensor,
    size: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int] = (),
    pads: Sequence[int] = (),
    stride: Sequence[int] = (),
) -> Tensor:
    """`F.fold` for any number of axes. `pads` has all the starts, then all the ends."""
    count = len(size)
    ones, pads = [1] * count, pads or [0] * (2 * count)
    padded = [size[i] + pads[i] + pads[count + i] for i in range(count)]
    image = sum_windows(x, padded, kernel, stride or ones, dilation or ones)
    crops = [-pads[i + end] for i in reversed(range(count)) for end in (0, count)]
    return torch.constant_pad_nd(image, crops)
