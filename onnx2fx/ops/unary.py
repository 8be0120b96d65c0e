"""Elementwise functions of one operand."""

import math
import operator

import torch

from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.reader.model import Node

FUNCTIONS = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erfc Exp Expm1 Floor
    IsNaN Log Log1p Reciprocal Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh""".split()


@op(*FUNCTIONS)
def same_name(x: Tensor, *, node: Node) -> Tensor:
    return call(getattr(torch, node.op.lower()), x)


@op("Erf")
def erf(x: Tensor) -> Tensor:
    return call(torch.erf, as_float(x)).to(x.dtype)


@op("Neg")
def neg(x: Tensor) -> Tensor:
    return -x


@op("Not", "BitwiseNot")
def invert(x: Tensor) -> Tensor:
    return ~x


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return call(torch.isinf, x)
    if detect_negative or detect_positive:
        return call(operator.eq, x, math.inf if detect_positive else -math.inf)
    return call(torch.zeros_like, x, dtype=torch.bool).typed(torch.bool, x.shape)


def as_float(x: Tensor) -> Tensor:
    """`x`, for a function that ONNX defines on integers too and torch doesn't."""
    if x.dtype.is_floating_point:
        return x
    # float32 holds only 24 bits of an integer.
    return x.to(torch.float64 if x.dtype.itemsize > 2 else torch.float32)
