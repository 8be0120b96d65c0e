import unittest
import warnings

import ml_dtypes
import numpy as np
import onnx.backend.test
import pytest
from onnx import TensorProto, helper

import onnx2fx
from tests.support import parse, randn

MODEL = (
    "g (float[N] a, float[N] b) => (less, more) { less = Sub(a, b) more = Add(a, b) }"
)


def test_inputs_and_outputs_by_position_or_name():
    prepared, a, b = onnx2fx.backend.prepare(parse(MODEL)), randn(3), randn(3, seed=1)
    np.testing.assert_array_equal(prepared.run([a, b])[0], a - b)
    np.testing.assert_array_equal(prepared.run({"b": b, "a": a})["less"], a - b)
    np.testing.assert_array_equal(prepared.run((a, b)).more, a + b)


@pytest.mark.parametrize("inputs", [randn(3), {"a": randn(3), "c": randn(3)}])
def test_wrong_inputs(inputs):
    with pytest.raises(onnx2fx.Error, match=r"takes inputs \['a', 'b'\]"):
        onnx2fx.backend.run_model(parse(MODEL), inputs)


def test_run_node():
    x = randn(2, 3)
    [y] = onnx2fx.backend.run_node(
        helper.make_node("Clip", ["x", "", "high"], ["y"]), [x, np.float32(0)]
    )
    np.testing.assert_array_equal(y, np.minimum(x, 0))
    node = helper.make_node("ReduceMax", ["x"], ["y"], axes=[1], keepdims=0)
    [y] = onnx2fx.backend.run_node(node, [x], opset_version=11)
    np.testing.assert_array_equal(y, x.max(1))


def test_narrow_types_come_back_as_they_are_declared():
    node = helper.make_node("Cast", ["x"], ["y"], to=TensorProto.INT4)
    [y] = onnx2fx.backend.run_node(
        node, [np.int32([-3])], outputs_info=[(ml_dtypes.int4, (1,))]
    )
    np.testing.assert_array_equal(y, np.array([-3], ml_dtypes.int4), strict=True)


def test_what_is_supported():
    assert onnx2fx.backend.is_compatible(parse(MODEL))
    assert not onnx2fx.backend.is_compatible(parse(MODEL.replace("Sub", "Frob")))
    assert not onnx2fx.backend.supports_device("CUDA:99")
    with pytest.raises(onnx2fx.Error, match="'TPU' is not available"):
        onnx2fx.backend.prepare(parse(MODEL), "TPU")


def test_onnxs_own_runner_drives_the_backend():
    names = [
        "add_bcast",
        "castlike_FLOAT_to_INT4",
        "identity_sequence",
        "sequence_model1",
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        runner = onnx.backend.test.BackendTest(onnx2fx.backend, __name__)
    runner.include(f"^test_({'|'.join(names)})_cpu$")
    result = runner.test_suite.run(unittest.TestResult())
    assert result.errors + result.failures == []
    assert result.testsRun - len(result.skipped) == len(names)
