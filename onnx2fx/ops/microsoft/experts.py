"""Mixtures of experts: each token takes the feed-forward networks that it chooses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.info import Info
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.activations import swish
from onnx2fx.ops.attention_steps import sizes_of
from onnx2fx.ops.microsoft import DOMAIN, refuse
from onnx2fx.ops.quantization import given
from onnx2fx.ops.registry import op
from onnx2fx.runtime import experts as runtime

Projection = Callable[[Tensor, Tensor], Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": lambda x: call(F.relu, x),
    "relu2": lambda x: call(F.relu, x).square(),
    "silu": lambda x: call(F.silu, x),
    **dict.fromkeys(("gelu", "geglu"), lambda x: call(F.gelu, x, approximate="tanh")),
}
PREPACKED = (
    "QMoE's weights are read as onnxruntime's CPU reads them; a file that was built "
    "for CUDA may hold them in another order, and then gives wrong results"
)
_NOT_NORMALISED = (
    "QMoE's routing weights aren't normalised, as the file says; onnxruntime's CPU "
    "normalises them all the same"
)


@dataclass(frozen=True)
class _Mixture:
    k: int
    normalize: int
    activation: str
    fusion: int
    alpha: float
    beta: float
    limit: float

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        layers: list[Any],
        mixing: Tensor | None = None,
    ) -> Tensor:
        """`layers` are the first, the second and perhaps the third `Projection`."""
        if x.rank not in (2, 3):
            raise UnsupportedError(
                "it needs an input that is known to have 2 or 3 axes"
            )
        first, second, third = layers
        weights, chosen = self._route(logits, mixing)
        tokens = (x if x.rank == 2 else x.flatten(0, 1)).unsqueeze(1)
        hidden = self._activated(first(tokens, chosen), third and third(tokens, chosen))
        y: Tensor = (second(hidden, chosen) * weights.unsqueeze(-1)).sum(dim=1)
        return y if x.rank == 2 else y.view_as(x).like(x)

    def _route(self, logits: Tensor, mixing: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens, count = sizes_of(logits, 2)
        if self.k < 1 or (isinstance(count, int) and self.k > count):
            raise InvalidModelError(f"a token can't choose {self.k} experts")
        scores = logits if self.normalize or mixing is not None else logits.softmax(-1)
        parts = tuple(Info(t, (tokens, self.k)) for t in (logits.dtype, torch.int64))
        weights, chosen = scores.topk(self.k).typed(parts=parts).unpack(2)
        if mixing is not None:
            weights = mixing.gather(1, chosen).like(weights)
            if self.normalize:
                weights = weights / weights.sum(dim=-1, keepdim=True)
        elif self.normalize:
            weights = weights.softmax(dim=-1)
        return weights.named("weights"), chosen.named("chosen")

    def _activated(self, gate: Tensor, up: Tensor | None) -> Tensor:
        if self.activation != "swiglu" and self.activation not in _ACTIVATIONS:
            raise UnsupportedError(f"activation {self.activation!r} is not supported")
        if self.activation.endswith("glu") and up is None:
            gate, up = self._halves(gate)
        if self.activation != "swiglu" or up is None:
            gate = _ACTIVATIONS[self.activation](gate)
            return gate if up is None else gate * up
        if math.isfinite(self.limit):
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return swish(gate, alpha=self.alpha) * (up + self.beta if self.beta else up)

    def _halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.fusion == 1:
            gate, up = x[..., ::2], x[..., 1::2]
        elif self.fusion == 2:
            gate, up = x.chunk(2, dim=-1).unpack(2)
        else:
            raise InvalidModelError(f"{self.activation} needs swiglu_fusion, or fc3")
        *others, width = sizes_of(x, 3)
        shape = [*others, dims.floordiv(width, 2)]
        return gate.typed(x.dtype, shape), up.typed(x.dtype, shape)


@op("MoE", domain=DOMAIN, fold=False)
def mixture(
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None = None,
    w3: Tensor | None = None,
    b3: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
) -> Tensor:
    refuse(use_sparse_mixer=use_sparse_mixer)
    layers = [
        None if weight is None else _projection(weight, bias)
        for weight, bias in ((w1, b1), (w2, b2), (w3, b3))
    ]
    gating = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    mix = _Mixture(k, normalize_routing_weights, activation_type, *gating)
    return mix(x, logits, layers)


@op("QMoE", domain=DOMAIN, fold=False)
def quantized_mixture(
    x: Tensor,
    logits: Tensor,
    *operands: Tensor | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,  # the scales' shape says as much
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,  # permits less precision than this has
) -> Tensor:
    """`operands`: three layers' codes, scales and biases, then their zero points."""
    parts: list[Any] = [*operands, *[None] * 13][:13]
    refuse(
        use_sparse_mixer=use_sparse_mixer,
        weights_prepacked=weights_prepacked == 1,
        a_quant_type_other_than_int=quant_type != "int",
        a_global_or_activation_scale=any(each is not None for each in operands[13:]),
    )
    if parts[0] is None or parts[3] is None:
        raise InvalidModelError("the weights of fc1 or fc2 are missing")
    if weights_prepacked and x.dtype != torch.float32:
        active().warnings.append(PREPACKED)
    if not normalize_routing_weights and parts[12] is None:
        active().warnings.append(_NOT_NORMALISED)
    widths = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    layers = [
        None
        if parts[3 * i] is None
        else _packed(
            bits or expert_weight_bits, parts[9 + i], *parts[3 * i : 3 * i + 3]
        )
        for i, bits in enumerate(widths)
    ]
    gating = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    mix = _Mixture(k, normalize_routing_weights, activation_type, *gating)
    return mix(x, logits, layers, parts[12])


def _projection(weight: Tensor, bias: Tensor | None) -> Projection:
    def project(x: Tensor, chosen: Tensor) -> Tensor:
        y = call(runtime.expert_linear, *given(x, chosen, weight, bias))
        return _typed(y, x, chosen, weight, 1)

    return project


def _packed(
    bits: int, zero: Tensor | None, codes: Tensor, scale: Tensor, bias: Tensor | None
) -> Projection:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"codes of {bits} bits are not supported")
    if scale is None or scale.rank not in (2, 3):
        raise InvalidModelError("each weight needs scales of rank 2 or 3")
    refuse(a_zero_point_for_each_row=scale.rank == 2 and zero is not None)

    def project(x: Tensor, chosen: Tensor) -> Tensor:
        operands = given(x, chosen, codes, scale, zero, bias)
        y = call(runtime.packed_expert_linear, *operands, bits=bits)
        return _typed(y, x, chosen, codes, 8 // bits)

    return project


def _typed(
    y: Tensor, x: Tensor, chosen: Tensor, weight: Tensor, packing: int
) -> Tensor:
    _, rows, columns = sizes_of(weight, 3)
    widths = dims.static((dims.mul(columns, packing), sizes_of(x, 3)[2]))
    if widths and widths[0] != widths[1]:
        raise UnsupportedError(
            f"the experts' weights have rows of {widths[0]} features, not {widths[1]}; "
            "their layout must be (experts, outputs, inputs)"
        )
    return y.typed(x.dtype, [*sizes_of(chosen, 2), rows])
