"""Matrix products and their kin."""

import re
from collections import Counter

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.notes import notes
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.ops import microsoft
from onnx2fx.ops.registry import op
from onnx2fx.ops.unary import as_float
from onnx2fx.reader.model import Node
from onnx2fx.runtime import arithmetic

_TERM = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_floating_point:
        return a @ b
    return call(arithmetic.matmul_of_integers, a, b).like(a @ b)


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
    node: Node,
) -> Tensor:
    if not transA and _is_feature_map(a, b.dim_at(-1 if transB else 0)):
        active().warnings.append(
            "against ONNX's rules, a Gemm takes a feature map, which is flattened first"
        )
        a = a.flatten(1)
    if transA and a.rank != 1:
        a = (
            a.transpose(-2, -1)
            if a.rank
            else call(arithmetic.swap_last_axes, a).like(a)
        )
    c = None if beta == 0 else c
    if not a.dtype.is_floating_point:
        y = matmul(a, b.permute(1, 0) if transB else b)
    elif not transB and not (b.stored and b.stored.learned and b.rank == 2):
        y = a @ b
    else:
        weight = b if transB else _transposed(b, node)
        if alpha == beta == 1 and (bias := _as_bias(c, weight)) is not None:
            return call(F.linear, a, weight, bias)
        y = call(F.linear, a, weight)
    y = _scaled(y, alpha)
    if c is not None:
        c = _scaled(c, beta)
        wide = torch.promote_types(y.dtype, c.dtype)
        y = y.to(wide) + c.to(wide)
    return y.to(a.dtype)


def _is_feature_map(x: Tensor, features: Dim | None) -> bool:
    """Caffe's products take all axes but the batch as the features."""
    if x.shape is None or len(x.shape) <= 2:
        return False
    last = x.shape[-1]
    if isinstance(last, int) and isinstance(features, int):
        return last != features
    return len(x.shape) > 3 and isinstance(x.shape[1], int) and x.shape[1] > 1


def _transposed(weight: Tensor, node: Node) -> Tensor:
    """A weight that PyTorch held as [in, out] stays so, for its checkpoint to load."""
    assert weight.stored
    from_torch = node.name.startswith("/") or "namespace" in node.metadata
    if not from_torch or not weight.stored.name.endswith(".weight"):
        return constant(weight.stored.transposed)
    view: Tensor = weight.transpose(0, 1)
    notes(view.node).keeps_layout = True
    return view


def _as_bias(c: Tensor | None, weight: Tensor) -> Tensor | None:
    features = weight.dim_at(0)
    if c is not None and c.stored and c.shape == (1, features):
        return constant(c.stored.flattened)
    return c if c is not None and c.shape == (features,) else None


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    exact = not x.dtype.is_floating_point and factor % 1 == 0
    return x * int(factor) if exact else as_float(x) * factor


@op("GroupedMatMul")
def grouped_matmul(
    x: Tensor,
    weights: Tensor,
    groups: Tensor,
    bias: Tensor | None = None,
    *,
    transB: int = 0,
) -> Tensor:
    weights = weights.permute(0, 2, 1) if transB else weights
    y = call(arithmetic.grouped_matmul, x, weights, groups)
    y.typed(x.dtype, [groups.dim_at(0), groups.dim_at(1), weights.dim_at(2)])
    return y if bias is None else y + bias[groups]


@op("Det")
def det(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.det().typed(wide.dtype, x.shape and x.shape[:-2]).to(x.dtype)


@op("Inverse", domain=microsoft.DOMAIN)
def inverse(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.inverse().like(wide).to(x.dtype)


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    equation = equation.replace(" ", "")
    if not _EQUATION.fullmatch(equation) or equation.count(",") + 1 != len(operands):
        raise InvalidModelError(f"{equation!r} is no equation of {len(operands)} terms")
    dtype = operands[0].dtype
    function = (
        torch.einsum if dtype.is_floating_point else arithmetic.einsum_of_integers
    )
    result = call(function, equation, *operands)
    return result.typed(dtype, _einsum_shape(equation, operands))


def _einsum_shape(equation: str, operands: tuple[Tensor, ...]) -> list[Dim] | None:
    left, arrow, right = equation.replace("...", ".").partition("->")
    if not arrow:
        once = [
            label for label, n in Counter(left).items() if n == 1 and label.isalpha()
        ]
        right = "." * ("." in left) + "".join(sorted(once))
    sizes: dict[str, dims.Shape] = {}
    for term, operand in zip(left.split(","), operands, strict=True):
        if operand.shape is None:
            return None if "." in right else [dims.fresh() for _ in right]
        spare = len(operand.shape) - len(term.replace(".", ""))
        if spare < 0 or (spare and "." not in term):
            raise InvalidModelError(f"a term doesn't fit rank {len(operand.shape)}")
        rest = operand.shape
        for label in term:
            count = spare if label == "." else 1
            pairs = zip(sizes.get(label, ())[::-1], rest[:count][::-1], strict=False)
            if any(len({*(dims.static(pair) or ())} - {1}) > 1 for pair in pairs):
                raise InvalidModelError(f"the sizes for the label {label!r} differ")
            sizes[label] = dims.broadcast_shapes([sizes.get(label, ()), rest[:count]])
            rest = rest[count:]
    if unknown := set(right) - sizes.keys() - {"."}:
        raise InvalidModelError(f"no input has the label {min(unknown)!r}")
    return [size for label in right for size in sizes.get(label, ())]
