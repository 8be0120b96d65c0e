"""`verify` where onnxruntime's answer is missing, or settles little."""

import os
import signal
import threading

import numpy as np
import pytest

import onnx2fx
from onnx2fx.verification.session import Session
from tests.files import posix_only
from tests.support import parse, randn


def endless():
    return parse(
        """g (float[1] x) => (float[1] y) <bool yes = {1}> {
            y = Loop <body = b (int64 i, bool c, float[1] a) => (bool d, float[1] e) {
                d = Identity(c)  e = Neg(a)
            }> ("", yes, x)
        }"""
    )


@posix_only
@pytest.mark.parametrize("crash", [True, False], ids=["crash", "ctrl-c"])
def test_onnxruntime_can_die_or_be_stopped(crash):
    session = Session(endless().SerializeToString(), None, threads=1)
    stop = (
        (session._process.pid, signal.SIGKILL)
        if crash
        else (os.getpid(), signal.SIGINT)
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(onnx2fx.Error if crash else KeyboardInterrupt) as caught:
            threading.Timer(0.2, os.kill, stop).start()
            list(session.run(None, {"x": randn(1)}))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert ("onnxruntime crashed" in str(caught.value)) == crash
    assert session._process.returncode is not None


def test_a_dequantised_module_is_approximate(tmp_path):
    model = parse(
        """g (float[4, 8] x) => (y) <float scale = {0.05}, int8 zero = {0}> {
            q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
            y = Cos(d)
        }"""
    )
    path = onnx2fx.convert(model, tmp_path, dequantize=True).module_path
    report = onnx2fx.verify(model, module=path)
    assert (report.status, report.ok) == ("approximate", None)
    assert str(report).endswith("approximate: neither passed nor failed")
    assert onnx2fx.verify(model, dequantize=True, rtol=0.05).ok is True
    assert onnx2fx.verify(model, dequantize=True, rtol=1e-3).ok is False
    path.write_text(path.read_text().replace("torch.cos(", "torch.log("))
    assert onnx2fx.verify(model, module=path).ok is False


def test_large_integer_products_pass_on_a_cpu_whose_own_sums_saturate():
    model = parse(
        "g (uint8[2, 16] x) => (y) { y = MatMulInteger(x, w, x_zero, w_zero) }",
        w=np.full((16, 4), 127, np.int8),
        x_zero=np.uint8(0),
        w_zero=np.int8(0),
    )
    assert onnx2fx.verify(model, inputs={"x": np.full((2, 16), 255, np.uint8)}).ok


def test_a_freed_batch_is_compared_at_the_original_size(tmp_path):
    model = parse(
        "g (float[1, 2, 3] x) => (y) { r = Reshape(x, shape)  y = Cos(r) }",
        shape=np.array([1, 6]),
    )
    path = onnx2fx.convert(model, tmp_path, free_batch=True).module_path
    assert onnx2fx.verify(model, module=path, free_batch=True).ok
    path.write_text(path.read_text().replace("torch.cos(", "torch.sin("))
    assert onnx2fx.verify(model, module=path).first_divergence.op == "Cos"


def test_outputs_without_numbers_are_pointed_out():
    model = parse(
        """g (float[4] x) => (y, z, w) {
            zero = Sub(x, x)  y = NonZero(zero)  z = Div(zero, zero)  w = Cos(x)
        }"""
    )
    report = onnx2fx.verify(model)
    assert report.ok
    assert [note.partition(" on ")[0] for note in report.notes[:-1]] == [
        "output 'y' is empty",
        "output 'z' is all NaN",
    ]


@pytest.mark.parametrize("name, code", [("bfloat16", 16), ("float8e4m3fn", 17)])
def test_types_that_numpy_lacks(tmp_path, name, code):
    model = parse(
        f"""g ({name}[2, 3] x, float[3] w) => ({name}[2, 3] y, float[2, 3] b) {{
            a = Cast<to = 1>(x)  b = Mul(a, w)  c = Abs(b)  y = Cast<to = {code}>(c)
        }}""",
        opset=21,
    )
    path = onnx2fx.convert(model, tmp_path).module_path
    assert onnx2fx.verify(model, module=path).ok
    path.write_text(path.read_text().replace("abs(", "neg("))
    assert [o.ok for o in onnx2fx.verify(model, module=path).outputs] == [False, True]


def test_a_newer_file_format_than_onnxruntime_knows():
    model = parse("g (float[3] x) => (y) { y = Cos(x) }")
    model.ir_version = 99
    assert onnx2fx.verify(model).ok
    assert model.ir_version == 99
