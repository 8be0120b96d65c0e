"""Keeps onnxruntime's integer products exact on every CPU.

Without VNNI, x86 adds pairs of unsigned-by-signed products in 16 bits, which saturate.
Unsigned weights take an exact kernel, and mean the same if their zero point moves too.
"""

import onnx
from onnx import TensorProto, helper

# Among the inputs: the activation's zero point, the weight, and its zero point.
_SLOTS = {
    **dict.fromkeys(["QLinearConv", "QLinearMatMul", "QGemm"], (2, 3, 5)),
    **dict.fromkeys(["ConvInteger", "MatMulInteger"], (2, 1, 3)),
    "QAttention": (6, 1, 7),
}


def make_weights_unsigned(graph: onnx.GraphProto) -> None:
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    offset, nodes = "onnx2fx/128", []
    for number, node in enumerate(graph.node):
        if node.op_type == "DynamicQuantizeLinear":
            types[node.output[2]] = TensorProto.UINT8
        slots = _SLOTS.get(node.op_type, ())
        given = [types.get(node.input[s]) for s in slots if s < len(node.input)]
        if given == [TensorProto.UINT8, TensorProto.INT8, TensorProto.INT8]:
            for slot in slots[1:]:
                a, b, c = (f"onnx2fx/{number}/{slot}/{step}" for step in range(3))
                nodes += [
                    helper.make_node(
                        "Cast", [node.input[slot]], [a], to=TensorProto.INT32
                    ),
                    helper.make_node("Add", [a, offset], [b]),
                    helper.make_node("Cast", [b], [c], to=TensorProto.UINT8),
                ]
                node.input[slot] = c
        nodes.append(node)
    if len(nodes) > len(graph.node):
        graph.initializer.append(
            helper.make_tensor(offset, TensorProto.INT32, [], [128])
        )
        replaced = onnx.GraphProto(node=nodes)
        graph.ClearField("node")
        graph.MergeFrom(replaced)
