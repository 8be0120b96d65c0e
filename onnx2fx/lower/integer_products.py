"""Recognises a layer that a quantiser wrote as an integer product and its scaling.

That is `Cast(MatMulInteger(a, b)) * (a_scale * b_scale)`, or the same with ConvInteger,
whose sums may first get a bias that is rounded to the same step.
"""

from dataclasses import dataclass

from onnx import TensorProto as T

from onnx2fx.reader.model import Graph, Node
from onnx2fx.reader.stored import Stored


class Definitions:
    """The constants of one graph, and the nodes of it that have been seen so far."""

    def __init__(self, graph: Graph, enclosing: "Definitions | None" = None) -> None:
        self.captured = dict.fromkeys(graph.captures, enclosing)
        self.constants = dict(graph.constants)
        self.producers: dict[str, Node] = {}

    def owner(self, name: str) -> "Definitions":
        """Where to look `name` up. Quantisers put an input's codes outside an If."""
        enclosing = self.captured.get(name)
        return enclosing.owner(name) if enclosing else self

    def keep(self, node: Node) -> None:
        self.producers.update(dict.fromkeys(filter(None, node.outputs), node))

    def constant(self, name: str) -> Stored | None:
        return self.owner(name).constants.get(name)

    def producer(self, name: str, *ops: str) -> Node | None:
        """The standard node that computes `name`, if it is one of `ops`."""
        node = self.owner(name).producers.get(name)
        matches = node and node.op in ops and node.domain in ("", "com.microsoft")
        return node if matches else None


@dataclass(frozen=True)
class ScaledProduct:
    product: Node  # the MatMulInteger or ConvInteger
    quantiser: Node | None  # of its first operand
    a_scale: str
    b_scale: str
    bias: str = ""  # a stored vector of floats
    rounding: str = ""  # of the bias: "Floor" or "Round"


def scaled_product(graph: Definitions, node: Node) -> ScaledProduct | None:
    """The layer that ends in `node`, if there is one."""
    if node.op != "Mul" or len(node.inputs) != 2 or not any(node.outputs):
        return None
    for value, factor in (node.inputs, node.inputs[::-1]):
        cast, scales = graph.producer(value, "Cast"), graph.producer(factor, "Mul")
        if cast and scales and cast.attributes.get("to") in (T.FLOAT, T.FLOAT16):
            return _product(graph, cast.inputs[0], scales)
    return None


def _product(graph: Definitions, sums: str, scales: Node) -> ScaledProduct | None:
    bias: tuple[str, ...] = ()
    if add := graph.producer(sums, "Add"):
        sums, conv = add.inputs[0], graph.producer(add.inputs[0], "ConvInteger")
        bias = _rounded_bias(graph, add.inputs[1], conv, scales) if conv else ()
        if not bias:
            return None
    product = graph.producer(sums, "MatMulInteger", "ConvInteger")
    if product is None:
        return None
    a_scale, b_scale = scales.inputs
    source = graph.producer(
        product.inputs[0], "DynamicQuantizeLinear", "QuantizeLinear"
    )
    if source and b_scale in (*source.inputs[1:], *source.outputs):
        a_scale, b_scale = b_scale, a_scale
    return ScaledProduct(product, source, a_scale, b_scale, *bias)


def _rounded_bias(
    graph: Definitions, name: str, conv: Node, scales: Node
) -> tuple[str, ...]:
    """The bias and the rounding in `Cast(Floor(bias / scales))` along the channels."""
    cast = graph.producer(per_channel(graph, name, conv), "Cast")
    rounding = cast and graph.producer(cast.inputs[0], "Floor", "Round")
    quotient = rounding and graph.producer(rounding.inputs[0], "Div")
    # The quantiser multiplies the scales twice, and an optimiser may merge the two.
    step = quotient and graph.producer(quotient.inputs[-1], "Mul")
    if not (rounding and quotient and step) or {*step.inputs} != {*scales.inputs}:
        return ()
    bias = graph.constant(quotient.inputs[0])
    return (quotient.inputs[0], rounding.op) if bias and len(bias.shape) == 1 else ()


def per_channel(graph: Definitions, name: str, conv: Node) -> str:
    """The `x` of a `Reshape(x, [1, -1, 1, ...])` that fits `conv`, or nothing."""
    reshape = graph.producer(name, "Reshape")
    shape = reshape and graph.constant(reshape.inputs[-1])
    sizes = shape.read().tolist() if shape else []
    weight = graph.constant(conv.inputs[1])
    fits = (
        weight and len(sizes) == len(weight.shape) and {*sizes[:1], *sizes[2:]} == {1}
    )
    return reshape.inputs[0] if reshape and fits else ""
