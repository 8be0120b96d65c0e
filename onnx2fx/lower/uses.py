"""What the graph does with each constant, which is evidence of its role."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

import torch
from onnx import TensorProto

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
    "MMCVModulatedDeformConv2d": (3, 4),
    **dict.fromkeys(("FusedGemm", "com.microsoft.Attention"), (1, 2)),
    **dict.fromkeys(("SimplifiedLayerNormalization", "BiasGelu", "FastGelu"), (1,)),
    "SkipLayerNormalization": (2, 3, 4),
    "SkipSimplifiedLayerNormalization": (2, 3),
    "EmbedLayerNormalization": (2, 3, 4, 5, 6),
    "MultiHeadAttention": (3,),
    "QAttention": (2,),
    "MoE": (2, 3, 4, 5, 6, 7),
    "QMoE": (4, 7, 10),
    **dict.fromkeys(("NhwcConv", "GroupNorm"), (1, 2)),
    "SkipGroupNorm": (1, 2, 4),
    **dict.fromkeys(("BiasSplitGelu", "BiasAdd"), (1,)),
    "GroupQueryAttention": (11, 14, 15),
    **dict.fromkeys(("CausalConvWithState", "LinearAttentionGate"), (1, 2)),
    "GatedRMSNorm": (1,),
    "GatedAdd": (3,),
}
# Operands that configure an op, or hold statistics: no gradient belongs there.
_SETTING_SLOTS: dict[str, Container[int]] = {
    **dict.fromkeys(("Resize", "Upsample", "Pad", "Dropout"), (1, 2, 3)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (1, 2)),
    **dict.fromkeys(("Range", "OneHot"), (0, 1, 2)),
    **dict.fromkeys(("Equal", "Less", "Greater", "Shape"), (0, 1)),
    **dict.fromkeys(("LessOrEqual", "GreaterOrEqual"), (0, 1)),
    "BatchNormalization": (3, 4),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), (2,)),
    "CastLike": (1,),
    "ArrayFeatureExtractor": (0,),
    "MelWeightMatrix": (3, 4),
    **dict.fromkeys(("Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"), (0,)),
    "NonMaxSuppression": (3, 4),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "STFT": (2,),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), (1, 4, 6)),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), (1, 3)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), (1, 3)),
    **dict.fromkeys(("MatMulNBits", "MatMulIntegerToFloat"), (2, 3)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "GatherBlockQuantized"), (2,)),
    "MatMulBnb4": (2,),
    "QMoE": (3, 6, 9),
    "QAttention": (3, 4),
    "QEmbedLayerNormalization": range(8, 13),
    "QLinearConcat": range(0, 2**31, 3),
    "QLinearWhere": (2, 5, 7),
    "QGemm": (1, 4, 7),
    "DynamicQuantizeLSTM": (8, 10),
    **dict.fromkeys(("RotaryEmbedding", "MRotaryEmbedding"), (1, 2, 3)),
    "GroupQueryAttention": (7, 8),
}
_VIEWS = {
    *("Identity", "Cast", "CastLike", "Transpose"),
    *("Reshape", "Unsqueeze", "Squeeze", "Flatten"),
}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow"}
_STEPPED = {"Floor", "Ceil", "Round", "Sign"}
_INTEGER_PRODUCTS = {"MatMulInteger", "ConvInteger", "DynamicQuantizeLinear"}
_FLOATS = {
    *(TensorProto.FLOAT, TensorProto.DOUBLE),
    *(TensorProto.FLOAT16, TensorProto.BFLOAT16),
}


class Uses:
    """Each question takes the name of a constant, and looks through views of it."""

    def __init__(self, graph: Graph) -> None:
        graphs = list(graph.walk())
        nodes = [node for each in graphs for node in each.nodes]
        self.constants = {k: v for each in graphs for k, v in each.constants.items()}
        self.producers = {name: node for node in nodes for name in node.outputs}
        self.direct: defaultdict[str, list[Use]] = defaultdict(list)
        self.data = {port.name for each in graphs for port in each.inputs}
        self.sizes: set[str] = set()  # computed from shapes or counted, without data
        for node in nodes:
            for slot, name in enumerate(node.inputs):
                self.direct[name].append((node, slot))
            outputs = filter(None, node.outputs)
            if node.op in ("Shape", "Size", "Range"):
                self.sizes.update(outputs)
            elif node.graphs or not self.data.isdisjoint(node.inputs):
                self.data.update(outputs)
            elif not self.sizes.isdisjoint(node.inputs):
                self.sizes.update(outputs)
        results = {port.name for each in graphs for port in each.outputs}
        self.trainable = self._with_gradient(nodes, results, _SETTING_SLOTS)
        unclipped = {**_SETTING_SLOTS, "Clip": (1, 2)}
        # The values that get a gradient only as the bound of a Clip.
        self.bounds = self.trainable - self._with_gradient(nodes, results, unclipped)

    def _with_gradient(
        self, nodes: list[Node], outputs: set[str], slots: Mapping[str, Container[int]]
    ) -> set[str]:
        """The values that enter the data or the outputs smoothly, by other slots."""
        found = set(outputs)
        for node in reversed(nodes):
            passes = not found.isdisjoint(node.outputs) and _is_smooth(node)
            if passes or not self.data.isdisjoint(node.outputs):
                settings = slots.get(node.op, ())
                found.update(
                    name for i, name in enumerate(node.inputs) if i not in settings
                )
        return found

    def of(self, name: str) -> Iterator[Use]:
        pending, seen = [name], {name}
        while pending:
            for node, slot in self.direct[pending.pop()]:
                if node.op not in _VIEWS or slot > 0:
                    yield node, slot
                elif node.outputs and node.outputs[0] not in seen:
                    seen.add(node.outputs[0])
                    pending.append(node.outputs[0])

    def is_weight(self, name: str) -> bool:
        """Whether an operator's schema calls it a weight or a bias."""
        return any(
            slot
            in _WEIGHT_SLOTS.get(
                f"{node.domain}.{node.op}", _WEIGHT_SLOTS.get(node.op, ())
            )
            for node, slot in self.of(name)
        )

    def is_looked_up(self, name: str) -> bool:
        return any(
            (node.op, slot) == ("Gather", 0) and not node.attributes.get("axis")
            for node, slot in self.of(name)
        )

    def is_bias(self, name: str, size: int) -> bool:
        """Whether it is added to the `size` features that a learned weight gives."""
        for other in self._partners(name, {"Add"}):
            layer = self.producers.get(other)
            alone = len(self.direct[other]) == 1
            if layer and alone and self._features(layer) == size:
                return True
        return False

    def scales_or_shifts(self, name: str) -> bool:
        return not self.data.isdisjoint(self._partners(name, {"Add", "Mul"}))

    def meets_only_sizes(self, name: str) -> bool:
        partners = list(self._partners(name, _ARITHMETIC))
        return bool(partners) and self.sizes.issuperset(partners)

    def is_under_root(self, name: str) -> bool:
        """Whether it is a term of the `variance + eps` whose root a norm takes."""
        return any(
            user.op == "Sqrt"
            for node, _ in self.of(name)
            if node.op == "Add" and node.outputs
            for user, _ in self.of(node.outputs[0])
        )

    def scales_scores(self, name: str) -> bool:
        """Whether it scales an operand or the result of a product of activations."""
        products = [
            self.producers.get(self._behind_views(other))
            for other in self._partners(name, {"Mul", "Div"})
        ]
        for node, _ in self.of(name):
            if node.op in ("Mul", "Div") and node.outputs:
                products += [user for user, _ in self.of(node.outputs[0])]
        return any(
            node and node.op in ("MatMul", "Einsum") and self.data >= {*node.inputs}
            for node in products
        )

    def scales_integers(self, name: str) -> bool:
        """Whether it turns quantised values back into floats."""
        for other in map(self._behind_views, self._partners(name, {"Mul"})):
            node, stored = self.producers.get(other), self.constants.get(other)
            if node and node.op in _INTEGER_PRODUCTS:
                return True
            if stored and is_quantised(stored):
                return True
        return False

    def _partners(self, name: str, ops: Container[str]) -> Iterator[str]:
        for node, slot in self.of(name):
            if node.op in ops and len(node.inputs) == 2:
                yield node.inputs[1 - slot]

    def _behind_views(self, name: str) -> str:
        seen = set()  # subgraphs may reuse each other's names
        while (node := self.producers.get(name)) and node.op in _VIEWS and node.inputs:
            if name in seen:
                break
            seen.add(name)
            name = node.inputs[0]
        return name

    def _learned(self, name: str) -> Stored | None:
        stored = self.constants.get(self._behind_views(name))
        return stored if stored and stored.learned else None

    def _features(self, node: Node) -> int | None:
        """How many features a layer with a learned weight and no bias gives."""
        operands = [self._learned(name) for name in node.inputs if name]
        if len(operands) != 2:
            return None
        if node.op == "Mul":  # a norm's scale
            return next((w.numel for w in operands if w and w.numel > 1), None)
        if (weight := operands[1]) is None or len(weight.shape) < 2:
            return None
        if node.op == "ConvTranspose":
            return weight.shape[1] * int(node.attributes.get("group", 1))
        if node.op == "Conv" or (node.op == "Gemm" and node.attributes.get("transB")):
            return weight.shape[0]
        return weight.shape[-1] if node.op in ("MatMul", "Gemm") else None


def is_quantised(stored: Stored) -> bool:
    return stored.dtype.itemsize == 1 and stored.dtype != torch.bool


def _is_smooth(node: Node) -> bool:
    if node.op == "Cast":
        return node.attributes.get("to") in _FLOATS
    return node.op not in _STEPPED
