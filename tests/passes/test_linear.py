import numpy as np
import pytest

from onnx2fx.ir.nodes import stored
from onnx2fx.ir.notes import notes
from tests.passes.support import build, calls, find, nodes_of, randn, tensors_of, x_of

WEIGHTS = {"fc_weight": randn(4, 5), "fc_bias": randn(5)}


@pytest.mark.parametrize("add", ["Add(p, fc_bias)", "Add(fc_bias, p)"])
@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)])
def test_linear(add, shape):
    body = f"p = MatMul(x, fc_weight) y = {add}"
    model = build(f"float{list(shape)} x", body, **WEIGHTS)
    assert calls(model, x_of(*shape)) == {"linear": 1}
    layouts = {data.name: data.shape for data in tensors_of(model)}
    assert layouts == {"fc.weight": (5, 4), "fc.bias": (5,)}


def test_belongs_to_the_product_and_equals_the_sum():
    body = "p = MatMul(x, fc_weight) y = Add(fc_bias, p)"
    [node] = find(build("float[3, 4] x", body, **WEIGHTS), "linear")
    assert (notes(node).origin.op, notes(node).values) == ("MatMul", ("y",))


@pytest.mark.parametrize("shape", [(5, 1), (1, 1, 5), (5, 5), (1,)])
def test_other_addends_are_no_bias(shape):
    body = "p = MatMul(x, fc_weight) y = Add(p, fc_bias)"
    model = build("float[5, 4] x", body, fc_weight=randn(4, 5), fc_bias=randn(*shape))
    assert calls(model, x_of(5, 4)) == {"linear": 1, "add": 1}


def test_a_computed_matrix_is_no_layer():
    model = build("float[3, 4] x, float[4, 5] w", "y = MatMul(x, w)")
    assert calls(model, {**x_of(3, 4), "w": randn(4, 5)}) == {"matmul": 1}


def test_a_transposed_weight_keeps_its_layout():
    body = "w = Transpose(fc_weight) y = MatMul(x, w)"
    model = build("float[3, 5] x", body, fc_weight=randn(4, 5))
    assert calls(model, x_of(3, 5)) == {"linear": 1}
    assert [data.shape for data in tensors_of(model)] == [(4, 5)]


def test_a_weight_used_both_ways_is_stored_once():
    body = """p = MatMul(x, fc_weight) h = Add(p, fc_bias)
        w = Transpose(fc_weight) y = MatMul(h, w)"""
    model = build("float[3, 4] x", body, **WEIGHTS)
    assert calls(model, x_of(3, 4)) == {"matmul": 1, "add": 1, "linear": 1}
    assert [data.shape for data in tensors_of(model)] == [(4, 5), (5,)]


def test_sharing_survives_a_change_of_dtype_and_layout():
    body = """w = Cast<to=1>(fc_weight) copy = Identity(fc_weight) v = Cast<to=1>(copy)
        a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, v)"""
    model = build("float[3, 4] x", body, fc_weight=randn(4, 4).astype(np.float16))
    assert calls(model, x_of(3, 4)) == {"linear": 3}
    first, copy = tensors_of(model)
    assert (first.name, first.learned, copy.copy_of) == ("fc.weight", True, first)
    assert all(len(node.users) == 1 for node in nodes_of(model) if stored(node))


def test_a_parameter_outside_a_layer_keeps_its_layout():
    body = "w = Unsqueeze(scale_weight, axes) y = Mul(x, w)"
    model = build("float[4, 3] x", body, scale_weight=randn(4), axes=[1])
    assert calls(model, x_of(4, 3)) == {"unsqueeze": 1, "mul": 1}


@pytest.mark.parametrize(("after", "reshapes"), [([2, 3, 5], 0), ([3, 2, 5], 1)])
def test_gemm_between_reshapes(after, reshapes):
    body = "m = Reshape(x, rows) p = Gemm(m, fc_weight, fc_bias) y = Reshape(p, after)"
    model = build("float[2, 3, 4] x", body, rows=[-1, 4], after=after, **WEIGHTS)
    assert calls(model, x_of(2, 3, 4)).get("reshape", 0) == reshapes


@pytest.mark.parametrize(
    ("equation", "name"),
    [
        ("bij,bjk->bik", "matmul"),
        ("bij,bkj->bik", "matmul"),
        ("bij,bjk->bki", "einsum"),
        ("bij,bij->bij", "einsum"),
    ],
)
def test_einsum(equation, name):
    body = f'y = Einsum<equation="{equation}">(x, z)'
    model = build("float[2, 3, 3] x, float[2, 3, 3] z", body)
    assert name in calls(model, {**x_of(2, 3, 3), "z": randn(2, 3, 3, seed=1)})


@pytest.mark.parametrize(("sizes", "reshapes"), [([2, -1, 5], 1), ([2, 5, -1], 2)])
def test_heads_are_joined_in_one_reshape(sizes, reshapes):
    body = "r = Reshape(x, rows) p = Gemm(r, fc_weight, fc_bias) y = Reshape(p, sizes)"
    model = build("float[2, N, 2, 2] x", body, rows=[-1, 4], sizes=sizes, **WEIGHTS)
    assert calls(model, x_of(2, 3, 2, 2)) == {"linear": 1, "reshape": reshapes}


@pytest.mark.parametrize(("shape", "joins"), [((3, 1), True), ((3,), False)])
def test_a_bias_behind_a_view_joins_its_convolution(shape, joins):
    body = "c = Conv(x, conv_weight) s = Squeeze(c, axis) y = Add(s, conv_bias)"
    weights = {"conv_weight": randn(3, 2, 1, 1), "conv_bias": randn(*shape)}
    model = build("float[N, 2, 1, 3] x", body, axis=[2], **weights)
    assert ("add" not in calls(model, {"x": randn(2, 2, 1, 3)})) == joins


def test_projections_that_share_one_flattening():
    body = """m = Reshape(x, rows) lead = Shape<end=2>(x)
        heads = Concat<axis=0>(lead, split) whole = Concat<axis=0>(lead, six)
        p = Gemm(m, a_weight) y = Reshape(p, heads)
        q = Gemm(m, b_weight) z = Reshape(q, whole)"""
    weights = {"a_weight": randn(4, 6), "b_weight": randn(4, 6, seed=1)}
    model = build(
        "float[B, N, 4] x", body, "y, z", rows=[-1, 4], split=[2, 3], six=[6], **weights
    )
    assert calls(model, x_of(2, 3, 4)) == {"linear": 2, "reshape": 1}


@pytest.mark.parametrize(
    ("equation", "x", "kernel", "bias", "fuses"),
    [
        ("abc,cde->abde", (2, 3, 4), (4, 2, 3), (2, 3), True),
        ("abcd,cde->abe", (2, 3, 2, 4), (2, 4, 5), (5,), True),
        ("abcd,edc->abe", (2, 3, 2, 4), (5, 4, 2), (5,), True),
        ("...c,cde->...ed", (2, 3, 4), (4, 3, 3), (3, 3), True),
        ("abc,cd->abd", (2, 3, 4), (4, 5), (5,), True),
        ("abc,bcd->abd", (2, 3, 4), (3, 4, 5), (5,), False),
        ("abc,cd->bad", (2, 3, 4), (4, 5), (5,), False),
        ("abc,bd->adc", (2, 3, 4), (3, 5), (4,), False),
    ],
)
def test_an_einsum_with_a_kernel(equation, x, kernel, bias, fuses):
    body = f'p = Einsum<equation="{equation}">(x, kernel) y = Add(p, bias)'
    model = build(
        f"float[N, {str(x[1:])[1:-1]}] x",
        body,
        kernel=randn(*kernel),
        bias=randn(*bias),
    )
    found = calls(model, x_of(*x))
    assert ("linear" in found and not {"add", "permute"} & set(found)) == fuses


def test_a_kernel_that_pytorch_named_keeps_its_axes():
    body = 'y = Einsum<equation="abc,cde->abde">(x, q_weight)'
    model = build("float[N, 3, 4] x", body, q_weight=randn(4, 2, 3))
    assert calls(model, x_of(2, 3, 4)) == {"einsum": 1}
