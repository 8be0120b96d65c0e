"""Names the values of a decoder's attention that is left spelled out."""

from collections.abc import Iterator

from torch import fx

from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.fuse import masking
from onnx2fx.passes.fuse.attention_operands import stages
from onnx2fx.passes.simplify.masks import LOW

_BETWEEN = Trait.VIEW | Trait.BROADCASTS | Trait.UNARY
_MAX_STEPS = 10


def name_open_attention(graph: fx.Graph) -> None:
    for softmax in [node for node in graph.nodes if op_name(node) == "softmax"]:
        scores = _from_product(softmax.all_input_nodes[0], _MAX_STEPS)
        if not scores or not (mixed := _product_after(softmax)):
            continue
        q, k = scores[0].all_input_nodes[0], _joined(scores[0].all_input_nodes[-1])
        v = _joined(mixed.all_input_nodes[-1])
        if not k or not v:
            continue
        for operand, name in zip((q, k, v), "qkv", strict=True):
            for version in stages(operand) if op_name(operand) else ():
                notes(version).name = notes(version).name or name
        for step in scores:
            notes(step).role = notes(step).role or "scores"
        for term in _terms(scores):
            hides = masking.value_range(Tensor(term), {})[0] <= LOW
            name = "attn_mask" if hides else "position_bias"
            notes(term).name = notes(term).name or name


def _from_product(node: fx.Node, steps: int) -> list[fx.Node]:
    """The steps from a product of matrices to `node`; none if there is no product."""
    if op_name(node) == "matmul":
        return [node]
    for operand in node.all_input_nodes if steps and has(node, _BETWEEN) else ():
        if _is_own(operand) and (found := _from_product(operand, steps - 1)):
            return [*found, node]
    return []


def _product_after(node: fx.Node) -> fx.Node | None:
    while _is_own(node):
        [user] = (each for each in node.users if not info(each).host)
        if not has(user, Trait.VIEW):
            return user if op_name(user) == "matmul" and user.args[0] is node else None
        node = user
    return None


def _is_own(node: fx.Node) -> bool:
    return sum(not info(user).host for user in node.users) == 1


def _joined(node: fx.Node) -> fx.Node | None:
    """The cache with its new rows, if `node` is a view of that."""
    while has(node, Trait.VIEW):
        node = node.all_input_nodes[0]
    return node if op_name(node) == "cat" and stages(node)[1:] else None


def _terms(scores: list[fx.Node]) -> Iterator[fx.Node]:
    """What is added to the scores, before a layer cuts it to its keys."""
    for step in (each for each in scores if op_name(each) == "add"):
        for term in (each for each in step.all_input_nodes if each not in scores):
            source = term.all_input_nodes[0] if has(term, Trait.INDEX) else term
            if op_name(source) and info(source).is_tensor:
                yield source
