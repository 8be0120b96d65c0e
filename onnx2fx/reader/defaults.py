"""Tells an input that has a default from a weight that is merely listed as an input.

In the file both are an initializer with the name of a graph input.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import onnx

from onnx2fx.reader.attributes import text
from onnx2fx.reader.dtypes import ONNX_TYPES
from onnx2fx.reader.model import Graph, Model, Node, Port
from onnx2fx.reader.ports import read_port
from onnx2fx.reader.stored import Stored

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed
# The operands after the first are weights.
_LAYERS = re.compile(r".*(Conv|Gemm|MatMul|Norm|QuantizeLinear|QLinear).*|PRelu", re.I)
_RECURRENT = ("LSTM", "GRU", "RNN")
_RECURRENT_WEIGHTS = (1, 2, 3, 7)
_VIEWS = ("Identity", "Cast", "Transpose", "Reshape", "Unsqueeze", "Squeeze")
# A scope, a counter, or a weight's usual name.
_EXPORTED_NAME = re.compile(
    r"/|::|^_|^\d+$|^(const|val|ortshared)|(weight|bias|kernel)s?[_\d]*$", re.I
)


def optional_inputs(model: Model) -> list[Port]:
    """The inputs that a caller may give, in place of the initializer of that name."""
    if model.proto.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return []
    graph = model.graph
    listed = {
        name: value.type
        for value in model.proto.graph.input
        if (name := text(value.name)) in graph.constants
    }
    if not listed:
        return []
    uses = _Uses(graph)
    weights = {name for name in listed if uses.is_weight(name)}
    exported = {name for name in listed if _EXPORTED_NAME.search(name)}
    # Whatever lists weights lists its other tensors too. A lone number that has a
    # name of someone's choosing is still a setting.
    lists_all = bool(weights or exported)
    if lists_all:  # alone, these might be a `prompt` or a `past.0`
        weights |= {name for name in listed if "." in name or uses.is_bias(name)}
    return [
        read_port(name, declared)
        for name, declared in listed.items()
        if name in uses.read
        and name not in weights | exported
        and _fits(graph.constants[name], declared)
        and not (lists_all and not _is_setting(graph.constants[name]))
    ]


def _is_setting(stored: Stored) -> bool:
    return stored.numel == 1 and stored.dtype.is_floating_point


def _fits(stored: Stored, declared: onnx.TypeProto) -> bool:
    tensor = declared.tensor_type
    if tensor.elem_type != (stored.narrow or ONNX_TYPES[stored.dtype]):
        return False
    sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim]
    if len(sizes) != len(stored.shape):
        return not tensor.HasField("shape")
    return all(a < 0 or a == b for a, b in zip(sizes, stored.shape, strict=True))


class _Uses:
    def __init__(self, graph: Graph) -> None:
        self.constants = graph.constants
        self.users: defaultdict[str, list[tuple[Node, int]]] = defaultdict(list)
        self.makers: dict[str, str] = {}
        for node in graph.all_nodes():
            self.makers.update(dict.fromkeys(node.outputs, node.op))
            for slot, name in enumerate(node.inputs):
                self.users[name].append((node, slot))
        self.read = {*self.users, *(port.name for port in graph.outputs)}

    def is_weight(self, name: str) -> bool:
        return any(self._takes_weight(name, *use) for use in self._past_views(name))

    def is_bias(self, name: str) -> bool:
        """Whether it is an array that is added to a layer's result."""
        return bool(self.constants[name].shape) and any(
            _LAYERS.fullmatch(self.makers.get(other, ""))
            for node, _ in self._past_views(name)
            if node.op == "Add"
            for other in node.inputs
        )

    def _past_views(self, name: str) -> Iterator[tuple[Node, int]]:
        pending, seen = [name], {name}
        while pending:
            for node, slot in self.users[pending.pop()]:
                if slot or node.op not in _VIEWS:
                    yield node, slot
                else:
                    pending += set(node.outputs) - seen
                    seen.update(node.outputs)

    def _takes_weight(self, name: str, node: Node, slot: int) -> bool:
        if node.op in _RECURRENT:
            return slot in _RECURRENT_WEIGHTS
        if node.op in ("Gather", "DequantizeLinear") and not slot:
            return len(self.constants[name].shape) > 1
        return slot > 0 and bool(_LAYERS.fullmatch(node.op))
