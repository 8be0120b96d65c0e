"""Decides which stored tensors are learned, and so become parameters."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator

from onnx2fx.lower import tables
from onnx2fx.reader.model import Graph, Node
from onnx2fx.reader.stored import Stored

Use = tuple[Node, int]

_WEIGHT_SLOTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "Gemm"), (1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3, 7)),
    **dict.fromkeys(("MatMul", "FusedMatMul", "PRelu", "RMSNormalization"), (1,)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), (1, 2)),
    **dict.fromkeys(("LayerNormalization", "GroupNormalization"), (1, 2)),
    "DeformConv": (1, 3),
    **dict.fromkeys(("FusedGemm", "com.microsoft.Attention"), (1, 2)),
    **dict.fromkeys(("SimplifiedLayerNormalization", "BiasGelu", "FastGelu"), (1,)),
    "SkipLayerNormalization": (2, 3, 4),
    "SkipSimplifiedLayerNormalization": (2, 3),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "MultiHeadAttention": (3,),
    "GroupQueryAttention": (11,),
}
# Operands that configure an op, or hold statistics: no gradient belongs there.
_SETTING_SLOTS: dict[str, Container[int]] = {
    **dict.fromkeys(("Resize", "Upsample", "Clip", "Pad", "Dropout"), (1, 2, 3)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (1, 2)),
    **dict.fromkeys(("Range", "OneHot"), (0, 1, 2)),
    **dict.fromkeys(("Equal", "Less", "Greater", "Shape"), (0, 1)),
    **dict.fromkeys(("LessOrEqual", "GreaterOrEqual"), (0, 1)),
    "BatchNormalization": (3, 4),
    "CastLike": (1,),
    "NonMaxSuppression": (3, 4),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "STFT": (2,),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (1, 4, 6)),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), (1, 3)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), (1, 3)),
    **dict.fromkeys(("MatMulNBits", "MatMulIntegerToFloat"), (2, 3)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "GatherBlockQuantized"), (2,)),
    "QLinearConcat": range(0, 2**31, 3),
    "QLinearWhere": (2, 5, 7),
    "QGemm": (1, 4, 7),
    "DynamicQuantizeLSTM": (8, 10),
    "RotaryEmbedding": (1, 2, 3),
    "GroupQueryAttention": (7, 8),
}
_VIEWS = {"Identity", "Cast", "Transpose", "Reshape", "Unsqueeze", "Squeeze"}

_PARAMETER_NAME = re.compile(
    r"(^|[._/])(weight|bias|gamma|beta|kernel|logit_scale|token|embedding)s?\d*$", re.I
)
_TABLE_NAME = re.compile(
    r"(^|[._/:])(running_\w+|(inv_)?freqs?|anchors?|priors?|strides?|grids?|mask"
    r"|mean|std|cos|sin|window|zero_point|const_fold_opt|Constant|val|pe)"
    r"(_cache[d]?|_output|_grid|_cis|_*\d+)*$"
    r"|(quantized|weight|\d)_scales?$"
)
# Tables that are used as if they were a layer's weight.
_KERNEL_NAME = re.compile(r"(^|[._/])(inv_freq|mel_(basis|filters?)|mel_scale\.fb)$")
_MODULE_PATH = re.compile(r"[A-Za-z_]\w*(\.\w+)*\.[A-Za-z_]\w*(\.\d+)?")


def mark_learned(graph: Graph) -> None:
    uses: defaultdict[str, list[Use]] = defaultdict(list)
    for node in graph.all_nodes():
        for slot, name in enumerate(node.inputs):
            uses[name].append((node, slot))
    for each in graph.walk():
        for name, stored in each.constants.items():
            if stored.dtype.is_floating_point and stored.dtype.itemsize > 1:
                found = list(_final_uses(name, uses))
                # A quantiser names each scale like its zero point.
                sibling = f"{name.removesuffix('_scale')}_zero_point"
                fixed = stored.narrow or (name.endswith("_scale") and sibling in uses)
                stored.learned = not fixed and _is_learned(stored, found)


def _final_uses(name: str, uses: dict[str, list[Use]]) -> Iterator[Use]:
    """The uses of a value, looking through changes of layout."""
    pending, seen = [name], {name}
    while pending:
        for node, slot in uses[pending.pop()]:
            if node.op not in _VIEWS or slot > 0:
                yield node, slot
            elif node.outputs and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])


def _is_learned(stored: Stored, uses: list[Use]) -> bool:
    if any(_is_weight_slot(stored, *use) for use in uses):
        return not (_KERNEL_NAME.search(stored.name) or tables.is_fixed_kernel(stored))
    if not stored.initializer:
        return False
    if all(slot in _SETTING_SLOTS.get(node.op, ()) for node, slot in uses):
        return False
    if _TABLE_NAME.search(stored.name):
        return False
    if _PARAMETER_NAME.search(stored.name) and stored.numel > 1:
        return not tables.is_mask(stored)  # a causal mask is often called `bias`
    is_attribute = bool(_MODULE_PATH.fullmatch(stored.name))
    if stored.numel <= 1:
        return is_attribute or stored.name == "logit_scale"
    if is_attribute:
        return not tables.is_fixed_kernel(stored)
    return not tables.looks_computed(stored)


def _is_weight_slot(stored: Stored, node: Node, slot: int) -> bool:
    if node.op == "Gather" and slot == 0:
        is_table = len(stored.shape) == 2 and not node.attributes.get("axis")
        return is_table and not _TABLE_NAME.search(stored.name.replace("Constant", ""))
    qualified = _WEIGHT_SLOTS.get(f"{node.domain}.{node.op}")
    return slot in (qualified or _WEIGHT_SLOTS.get(node.op, ()))
