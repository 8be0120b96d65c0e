"""The shapes that an operator's inputs must have, where no single torch call tells.

A signature has a pattern for each input, and a pattern a word for each axis:

    N     a size that is the same wherever the letter stands
    4     that size
    _     any size
    ...   any axes
    *s    any axes, with the same sizes wherever it stands
    ~s    any axes, as many wherever it stands
    #C    any shape with C elements
"""

from collections.abc import Sequence

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim, Shape
from onnx2fx.ir.values import info_of
from onnx2fx.lower.operand_shapes import differ, shapes_text
from onnx2fx.lower.standard import Inputs
from onnx2fx.reader.model import Node

Shapes = Sequence[Shape | None]

# One of an operator's signatures must fit.
_SIGNATURES = {
    "AffineGrid": ["_ 2 3, 4", "_ 3 4, 5"],
    "Attention": ["_ _ _ D, _ H S D, _ H S _", "_ _ _", "_ _ _ _, _ _ _"],
    "BatchNormalization": ["_ C ..., #C, #C, #C, #C", "_ *s, *s, *s, *s, *s", "_"],
    "CausalConvWithState": ["N C _, C _ _, C, N C _"],
    "Col2Im": ["_ _ _, K, K"],
    "DeformConv": ["N _ ~s, M _ ~s, N _ ~s, M, N _ ~s"],
    "FlexAttention": ["N _ _ D, N H S D, N H S _"],
    "GridSample": ["N _ ~s, N ~s _"],
    "GroupedMatMul": ["T _, _ _ _, T _"],
    "LinearAttention": ["N T _, N T _, N T _, N _ _ _, N T _, N T _"],
    "MaxUnpool": ["*s, *s"],
    "NonMaxSuppression": ["N B 4, N _ B"],
    "OneHot": ["..., #1, #2"],
    "ReverseSequence": ["_ N ..., N", "N _ ..., N"],
    "RoiAlign": ["_ _ _ _, R 4, R"],
    "TensorScatter": ["N ~s, N ~s, N"],
    **{op: ["... N N"] for op in ("Det", "Inverse")},
    **{op: ["~s, ~s, ~s"] for op in ("Scatter", "ScatterElements")},
    **{
        op: ["N C *s, N *s, C"]
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    },
}
_WEIGHT_INPUT = {"ConvInteger": 1, "DeformConv": 1, "QLinearConv": 3}


def check_signature(node: Node, inputs: Inputs) -> None:
    if node.domain and node.op in ("Attention", "CausalConvWithState"):
        return  # another operator of the same name
    shapes = [None if value is None else info_of(value).shape for value in inputs]
    options = _SIGNATURES.get(node.op)
    fits = not options or any(_fits(option, shapes) for option in options)
    if not fits or _breaks_own_rule(node, shapes):
        known = [shape for shape in shapes if shape is not None]
        raise InvalidModelError(f"it can't take inputs of {shapes_text(*known)}")


def _fits(signature: str, shapes: Shapes) -> bool:
    bound: dict[object, Dim] = {}

    def agrees(word: object, size: Dim) -> bool:
        if word == "_" or not isinstance(size, int):
            return True
        fixed = isinstance(word, str) and word.isdigit()
        return size == (int(str(word)) if fixed else bound.setdefault(word, size))

    for pattern, shape in zip(signature.split(","), shapes, strict=False):
        if shape is not None:
            pairs = _align(pattern.split(), shape)
            if pairs is None or not all(agrees(*pair) for pair in pairs):
                return False
    return True


def _align(words: list[str], shape: Shape) -> list[tuple[object, Dim]] | None:
    """Each word with the number that it stands for; None if the rank is wrong."""
    if words[0].startswith("#"):
        return [(words[0][1:], dims.product(shape))]
    at = next((i for i, word in enumerate(words) if word[0] in ".*~"), None)
    if at is None:
        return (
            list(zip(words, shape, strict=True)) if len(words) == len(shape) else None
        )
    run, count = words[at], len(shape) - len(words) + 1
    if count < 0:
        return None
    inner = [(run, axis) if run[0] == "*" else "_" for axis in range(count)]
    spelled: list[object] = [*words[:at], *inner, *words[at + 1 :]]
    return [("_" if run == "..." else run, count), *zip(spelled, shape, strict=True)]


def _breaks_own_rule(node: Node, shapes: Shapes) -> bool:
    """What a signature can't say."""
    padded: list[Shape | None] = [*shapes, *[None] * 4]
    x, second, third, fourth = padded[:4]
    if x is None:
        return False
    if node.op in _WEIGHT_INPUT:
        w = padded[_WEIGHT_INPUT[node.op]]
        group = node.attributes.get("group", 1)
        return bool(w and w[1:] and x[1:] and differ(x[1], dims.mul(w[1], group)))
    if node.op == "ScatterND" and second and third is not None:
        depth = second[-1]
        if not isinstance(depth, int):
            return False
        wanted = dims.product((*second[:-1], *x[depth:]))
        given = dims.product(third)
        return depth > len(x) or (given != 1 and differ(wanted, given))
    if node.op in ("Resize", "Upsample"):
        count = len(node.attributes.get("axes") or x)
        lists = [second] if node.opset < 11 else [third, fourth]
        lengths = (dims.product(shape) for shape in lists if shape is not None)
        return any(length != 0 and differ(length, count) for length in lengths)
    return False
