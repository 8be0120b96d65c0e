"""The modules of a file whose nodes onnxruntime's optimiser has fused and renamed."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.passes.support import build, calls
from tests.support import check, code_of, parse, randn

FEEDS = {
    "ids": np.array([[1, 5, 2], [3, 4, 0]]),
    "mask": np.array([[1] * 3, [1, 1, 0]]),
}


def encoder(layers=3):
    """BERT's attention blocks. Only the result of a fused node tells of its module."""
    casts = "ids32 = Cast <to = 6> (ids)  mask32 = Cast <to = 6> (mask)"
    model = parse(f"g (int64[N, L] ids, int64[N, L] mask) => (y) {{ {casts} }}")
    graph = model.graph

    def weight(name, *shape):
        values = randn(*shape, seed=len(graph.initializer))
        graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def norm(module):
        return [weight(f"{module}.LayerNorm.{slot}", 8) for slot in ("weight", "bias")]

    def fused(op, inputs, *outputs, **attributes):
        name, domain = f"{op}_{len(graph.node)}", "com.microsoft"
        node = helper.make_node(op, inputs, outputs, name, domain=domain, **attributes)
        graph.node.append(node)
        return outputs[0]

    tables = [
        weight(f"embeddings.{kind}.weight", 6, 8) for kind in ("word", "position")
    ]
    operands = ["ids32", "", *tables, "", *norm("embeddings"), "mask32"]
    x = fused("EmbedLayerNormalization", operands, "embedded", "lengths")
    for i in range(layers):
        path, scope = f"encoder.layer.{i}.attention", f"/encoder/layer.{i}/attention"
        qkv = weight(f"Attention_{i}_weight", 8, 24), weight(f"Attention_{i}_bias", 24)
        result = f"{scope}/self/Reshape_3_output_0"
        h = fused("Attention", [x, *qkv, "lengths"], result, num_heads=2)
        name, matrix = f"{scope}/output/dense/MatMul", weight(f"onnx::MatMul_{i}", 8, 8)
        graph.node.append(helper.make_node("MatMul", [h, matrix], [f"{name}_0"], name))
        rest = *norm(f"{path}.output"), weight(f"{path}.output.dense.bias", 8)
        result = "y" if i == layers - 1 else f"{scope}/output/LayerNorm/Add_1_output_0"
        x = fused("SkipLayerNormalization", [f"{name}_0", x, *rest], result)
    return model


def test_attention_lies_inside_its_layer():
    module = check(encoder(), FEEDS, atol=1e-4)
    inside = ["self.qkv", "output.dense", "output.LayerNorm"]
    wanted = {
        f"encoder.layer.{i}.attention.{name}" for i in range(3) for name in inside
    }
    wanted |= {f"embeddings.{name}" for name in ("word", "position", "LayerNorm")}
    assert {key.rpartition(".")[0] for key in module.state_dict()} == wanted
    assert len({type(m) for m in module.modules() if hasattr(m, "dense")}) == 1
    assert "ids.int()" not in code_of(encoder())


@pytest.mark.parametrize(
    ("kind", "left"), [("int64", {"to"}), ("float", {"sub", "to", "add"})]
)
def test_a_last_position_becomes_a_length_again(kind, left):
    body = "last = Sub (x, one)  narrow = Cast <to = 6> (last)  y = Add (narrow, step)"
    dtype = np.int64 if kind == "int64" else np.float32
    model = build(f"{kind}[N] x", body, one=dtype(1), step=np.int32(1))
    assert calls(model, {"x": np.array([0.5, 3, -2]).astype(dtype)}).keys() == left


@pytest.mark.parametrize(("width", "stays"), [(8, False), (4, True)])
def test_heads_are_split_once_if_each_is_normed_alone(width, stays):
    body = """rows = Reshape (x, listed)
        normed = SimplifiedLayerNormalization (rows, norm_weight)
        q = Reshape (normed, joined)
        y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, x, x)"""
    sizes = {"listed": [0, -1, width], "joined": [0, -1, 16]}
    model = build("float[N, L, 16] x", body, norm_weight=randn(width), **sizes)
    found = calls(model, {"x": randn(2, 3, 16)})
    assert ("reshape" in found) == stays


def test_a_convolution_with_a_state_is_named_so():
    body = """x0 = Relu (x)  joined = Concat <axis = 2> (past, x0)
        h = Conv (joined, mix_conv_weight)  present = Slice (joined, start, end, axis)
        g = Tanh (h)  y = Mul (g, x)"""
    ends = {"start": [-2], "end": [2**40], "axis": [2]}
    inputs = "float[N, 4, L] x, float[N, 4, 2] past"
    model = build(inputs, body, "y, present", mix_conv_weight=randn(4, 4, 3), **ends)
    model.graph.initializer[0].name = model.graph.node[2].input[1] = "conv.conv.weight"
    for node in model.graph.node[:-1]:
        node.name = f"/conv/{'conv/' * (node.op_type == 'Conv')}{node.op_type}"
    assert "class CausalConv(" in code_of(model)
