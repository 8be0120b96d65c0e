from collections.abc import Sequence

import torch
from torch import Tensor

from onnx2fx.runtime.windows import sliding_windows, sum_windows


def conv_nd(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Convolution over any number of axes."""
    windows = sliding_windows(x, weight.shape[2:], stride, dilation)
    windows = windows.unflatten(1, (groups, -1))
    weight = weight.flatten(2).unflatten(0, (groups, -1))
    return torch.einsum("ngc...k,gmck->ngm...", windows, weight).flatten(1, 2)


def conv_transpose_nd(
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Transposed convolution over any number of axes."""
    kernel = weight.shape[2:]
    size = [
        (x.shape[2 + i] - 1) * stride[i] + (kernel[i] - 1) * dilation[i] + 1
        for i in range(len(kernel))
    ]
    x, weight = x.flatten(2).unflatten(1, (groups, -1)), weight.flatten(1)
    columns = weight.unflatten(0, (groups, -1)).mT @ x
    return sum_windows(columns.flatten(1, 2), size, kernel, stride, dilation)
