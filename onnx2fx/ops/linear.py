"""Matrix products."""

import torch.nn.functional as F

from onnx2fx.graph.values import Tensor, call
from onnx2fx.ops.registry import op


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    a = a.permute(1, 0) if transA else a
    y = call(F.linear, a, b) if transB else a @ b
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)
