"""Right conversions that a fixed tolerance, or the smallest size, would fail."""

import numpy as np
import pytest
import torch

import onnx2fx
from onnx2fx.reader import read
from onnx2fx.verification.steering import Matcher
from tests.support import parse, randn
from tests.verification.test_wrong_edits import verified


def unlikely():
    """onnxruntime's sigmoid is about 1e-7 off, however small its result is."""
    return parse("""g (float[40, 50] x) => (y) <float prior = {-12}> {
        t = Tanh(x)  logits = Add(t, prior)  y = Sigmoid(logits)
    }""")


def test_an_output_of_tiny_probabilities(tmp_path):
    report = onnx2fx.verify(unlikely())
    assert report.outputs[0].error > 1e-3
    assert report.ok and not report.node_by_node
    assert verified(unlikely(), tmp_path, "return right(x) * 0.8").ok is False


def test_an_output_that_is_zero_but_for_rounding():
    model = parse("""g (float[40, 50] x) => (y) {
        t = Tanh(x)  s = Sinh(x)  c = Cosh(x)  q = Div(s, c)  y = Sub(t, q)
    }""")
    report = onnx2fx.verify(model, inputs={"x": randn(40, 50)})
    assert report.outputs[0].error > 0.1
    assert report.ok


def test_float16_weights_behind_float32_ports(tmp_path):
    layers = " ".join(f"m{i} = MatMul(h{i}, w) h{i + 1} = Relu(m{i})" for i in range(6))
    model = parse(
        f"""g (float[30, 32] x) => (y) {{
            h0 = Cast <to = 10> (x)  {layers}
            logits = Add(h6, prior)  p = Sigmoid(logits)  y = Cast <to = 1> (p)
        }}""",
        w=(randn(32, 32) / 4).astype(np.float16),
        prior=np.float16([-17]),
    )
    assert onnx2fx.verify(model).ok
    assert verified(model, tmp_path, "return right(x) * 1.1").ok is False


@pytest.mark.parametrize("stride", [1, 70], ids=["empty", "part of a window"])
def test_sizes_leave_a_pool_something(stride):
    model = parse(f"""g (float[1, 1, h, w] x) => (y) {{
        p = MaxPool <kernel_shape = [65, 65], strides = [{stride}, {stride}]> (x)
        y = ReduceSum(p)
    }}""")
    report = onnx2fx.verify(model)
    assert (report.ok, report.inputs) == (True, {"x": "float32 [1, 1, 224, 224]"})


@pytest.mark.parametrize(("factor", "ok"), [(1, True), (1.01, False)])
def test_onnxruntime_s_own_error_in_a_large_instance_norm(tmp_path, factor, ok):
    text = """g (float[1, 2, 700, 700] x) => (y) {
        n = InstanceNormalization(x, w, b)  y = Tanh(n) }"""
    model = parse(text, w=np.ones(2, np.float32), b=randn(2))
    x = randn(1, 2, 700, 700) / 8 - 110
    report = verified(model, tmp_path, f"return right(x) * {factor}", inputs={"x": x})
    assert report.ok is ok
    assert not ok or "from float64" in report.notes[0]


def test_a_quantised_output_may_be_one_step_off(tmp_path):
    """As with QLinearSoftmax, whose table no change in the last bits imitates."""
    model = parse("""g (float[20, 50] x) => (y) <float scale = {0.5}, int8 zero = {0}> {
        q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero)
    }""")
    inputs = {"x": np.zeros((20, 50))}
    body = "x = x.clone(); x[0, {}] += {}; return right(x)"
    for index, (items, change, ok) in enumerate(
        [("0", 0.5, True), ("0", 1, False), (":", 0.5, False)]
    ):
        edit = body.format(items, change)
        assert verified(model, tmp_path / str(index), edit, inputs=inputs).ok is ok


def test_the_floats_of_a_quantised_layer_are_steered_as_its_integers():
    model = parse("""g (float[9, 50] x) => (y) <float s = {0.1}, uint8 z = {7}> {
        y = QuantizeLinear(x, s, z)
    }""")
    codes = torch.arange(450).view(9, 50).byte()
    right = (codes.float() - 7) * 0.1
    for steps, steered in [
        ((1,), True),
        ((2,), False),
        ((0.5,), False),
        (9 * (1,), False),
    ]:
        matcher = Matcher({"y": codes}, read(model).graph, None, 0, steer=True)
        shifted = codes.float()
        shifted[0, : len(steps)] += torch.tensor(steps)
        got = (shifted - 7) * 0.1
        assert torch.equal(matcher.visit(got), right if steered else got)
        assert ("y" in matcher.seen) == steered


def test_a_dequantised_module_may_differ_where_the_model_saturates():
    model = parse(
        """g (float[4, 8] x) => (y) <float scale = {0.0011}, int8 zero = {0}> {
            q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
            y = Neg(d)
        }"""
    )
    report = onnx2fx.verify(model, dequantize=True)
    assert report.outputs[0].error > 1
    assert report.status == "approximate"


def test_an_operator_that_onnxruntime_lacks_is_named():
    model = parse("g (float[3] x) => (y) { y = Erfc(x) }")
    with pytest.raises(onnx2fx.Error, match=r"no kernel for Erfc.*says nothing about"):
        onnx2fx.verify(model)
