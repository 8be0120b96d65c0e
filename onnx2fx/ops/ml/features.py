"""Operators that scale, fill in, encode and select features."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import numbers_in
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.ops.ml import DOMAIN
from onnx2fx.ops.padding import constant_pad
from onnx2fx.ops.registry import op
from onnx2fx.ops.shapes import concat, flatten
from onnx2fx.ops.slicing import gather
from onnx2fx.ops.tables import per_item, table
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime import features


@op("Scaler", domain=DOMAIN)
def scaler(
    x: Tensor, *, offset: Sequence[float] = (), scale: Sequence[float] = ()
) -> Tensor:
    x = x if x.dtype == torch.float64 else x.to(torch.float32)
    axis = _feature_axis(x)
    if any(offset):
        x = x - per_item("offset", offset, x, axis)
    if any(factor != 1 for factor in scale):
        x = x * per_item("scale", scale, x, axis)
    return x.to(torch.float32)


def _feature_axis(x: Tensor) -> int:
    """Counted from the end. Features follow the batch, if there is one."""
    return 1 - x.rank if x.rank and x.rank > 2 else -1


@op("Normalizer", domain=DOMAIN)
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    if x.rank not in (1, 2, None):
        raise InvalidModelError(f"the input has rank {x.rank}, not 1 or 2")
    x = x.to(torch.float32)
    if norm == "MAX":
        return call(features.divide_by_max, x).like(x)
    if norm not in ("L1", "L2"):
        raise InvalidModelError(f"norm can't be {norm!r}")
    if norm == "L1" and op_name(x.node) == "softmax" and x.node.kwargs == {"dim": -1}:
        return x
    # The usual eps would shrink a row of tiny probabilities.
    return call(F.normalize, x, p=int(norm[1]), dim=-1, eps=1e-30)


@op("Imputer", domain=DOMAIN)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    floating = x.dtype.is_floating_point
    values = imputed_value_floats if floating else imputed_value_int64s
    missing = _equals(x, replaced_value_float if floating else replaced_value_int64)
    return call(torch.where, missing, per_item("fill_values", values, x), x).like(x)


def _equals(x: Tensor, number: float) -> Tensor:
    return call(torch.isnan, x) if math.isnan(number) else call(operator.eq, x, number)


@op("Binarizer", domain=DOMAIN)
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).to(x.dtype)


@op("ArrayFeatureExtractor", domain=DOMAIN)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    if x.stored and x.rank == 1:  # a classifier's labels
        x.stored.is_buffer = not x.stored.learned
    picked = gather(x, _as_vector(indices), axis=-1)
    if x.rank is None:
        return call(torch.atleast_2d, picked).typed(x.dtype)
    return picked.unsqueeze(0) if x.rank == 1 else picked


def _as_vector(indices: Tensor) -> Tensor:
    if indices.rank == 1:
        return indices
    if indices.stored:
        return constant(indices.stored.flattened)
    node = indices.node
    if op_name(node) == "argmax" and indices.rank == 2 and node.kwargs.get("keepdim"):
        best = Tensor(node.all_input_nodes[0]).argmax(dim=node.kwargs["dim"])
        return best.typed(torch.int64, [dims.product(indices.shape or ())])
    return indices.flatten()


@op("FeatureVectorizer", domain=DOMAIN)
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Each input is cut, or padded with zeros, to its stated width."""
    if len(inputs) != len(inputdimensions):
        raise InvalidModelError("inputdimensions must have a width for each input")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = flatten(x, axis=int(x.rank != 1)).to(torch.float32)
        if rows.dim_at(1) != width:
            rows = constant_pad(rows, {1: (0, width - rows.size(1))})
        parts.append(rows.typed(shape=(rows.dim_at(0), width)))
    return concat(*parts, axis=1)


@op("OneHotEncoder", domain=DOMAIN)
def one_hot_encoder(x: Tensor, *, cats_int64s: Sequence[int], zeros: int = 1) -> Tensor:
    categories = table("categories", cats_int64s, torch.int64)
    hot = call(operator.eq, x.to(torch.int64).unsqueeze(-1), categories)
    if not zeros:
        hot = call(features.require_category, hot).like(hot)
    return hot.to(torch.float32)


@op("LabelEncoder", domain=DOMAIN, since=2)
def label_encoder(
    x: Tensor,
    *,
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    keys_tensor: Stored | None = None,
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_tensor: Stored | None = None,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Stored | None = None,
    default_string: str = "",
) -> Tensor:
    keys = _exact(keys_tensor) if keys_tensor else keys_int64s or keys_floats
    values = _exact(values_tensor) if values_tensor else values_int64s or values_floats
    if not keys or len(keys) != len(values):
        raise InvalidModelError(f"it has {len(keys)} keys for {len(values)} values")
    dtype = torch.int64 if values_int64s else torch.float32
    dtype = values_tensor.dtype if values_tensor else dtype
    default = default_float if dtype.is_floating_point else default_int64
    default = numbers_in(default_tensor)[0] if default_tensor else default
    pairs = list(zip(keys, values, strict=True))
    ordered = sorted({k: v for k, v in pairs if not math.isnan(k)}.items())
    y = call(torch.full_like, x, default, dtype=dtype)
    if ordered:
        known = table("keys", [key for key, _ in ordered], x.dtype)
        codes = table("codes", [value for _, value in ordered], dtype)
        y = call(features.look_up, x, known, codes, default=default)
    y.typed(dtype, x.shape)
    for_nan = [value for key, value in pairs if math.isnan(key)]
    return y.masked_fill(call(torch.isnan, x), for_nan[-1]) if for_nan else y


def _exact(stored: Stored) -> list[Any]:
    return stored.read().flatten().tolist()
