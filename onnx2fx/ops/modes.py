"""Operators that were exported in training mode."""

from onnx2fx.ir.builder import active
from onnx2fx.reader.model import Model, Node


def may_be_training(model: Model) -> bool:
    """False if no layer can be in training mode. It spares lowering the model."""
    return any(
        is_training_norm(node) or node.op in ("Dropout", "RandomUniformLike")
        for node in model.graph.all_nodes()
    )


def is_training_norm(node: Node) -> bool:
    if node.op != "BatchNormalization":
        return False
    if node.opset < 14:  # the number of outputs tells the mode
        return any(node.outputs[1:]) and not node.attributes.get("is_test")
    return bool(node.attributes.get("training_mode"))


def uses_first_output_only(node: Node) -> bool:
    """Exporters name a dropout's mask and a norm's statistics even if unused."""
    return active().root.unread.issuperset(filter(None, node.outputs[1:]))
