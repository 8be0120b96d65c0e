"""Operators that the standard has dropped, or that never were in it."""

import math

import numpy as np
import pytest

import onnx2fx
from tests.support import check, randn, run_onnxruntime, single

IMAGE = randn(2, 3, 5, 6)


@pytest.mark.parametrize("shapes", ["static", "symbolic", "unranked"])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, -2.0, 0.25]}),
        ("Crop", {"border": [1, 2, 0, 1]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [3, 2]}),
        ("Scale", {"scale": -1.5}),
        ("Affine", {"alpha": 2.0, "beta": -0.5}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": -0.5}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
    ],
)
def test_matches_onnxruntime(op, attributes, shapes):
    check(*single(op, IMAGE, opset=7, shapes=shapes, **attributes))


@pytest.mark.parametrize(
    ("inputs", "attributes", "wanted"),
    [
        ([], {"shape": [2, 1]}, np.full((2, 1), 2, np.float32)),
        ([randn(3)], {"extra_shape": [2], "dtype": 7}, np.full((3, 2), 2)),
        ([np.array([1, 2])], {"input_as_shape": 1}, np.full((1, 2), 2, np.float32)),
    ],
)
def test_constant_fill(inputs, attributes, wanted):
    model, feeds = single("ConstantFill", *inputs, opset=7, value=2.0, **attributes)
    check(model, feeds, expected=[[wanted]])


def test_given_tensor_fill_is_a_weight():
    model, _ = single("GivenTensorFill", opset=7, values=[0.3, -1.7], shape=[2, 1])
    module = check(model, {}, expected=[[np.float32([[0.3], [-1.7]])]])
    assert len(list(module.parameters())) == 1


@pytest.mark.parametrize("drop", [0, 1])
def test_gru_unit(drop):
    hidden, gates = randn(1, 2, 3), randn(1, 2, 9)
    update = 1 / (1 + np.exp(-gates[..., 3:6]))
    wanted = update * hidden + (1 - update) * np.tanh(gates[..., 6:])
    wanted[:, 1] = 0 if drop else hidden[:, 1]
    inputs = hidden, gates, np.int32([3, 2]), np.int32(2)
    check(*single("GRUUnit", *inputs, opset=7, drop_states=drop), expected=[[wanted]])


def test_erfc():
    x = np.float32([-2, 0, 0.5, 6])
    wanted = np.float32([math.erfc(each) for each in x])
    check(*single("Erfc", x), expected=[[wanted]], atol=0)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Trilu", [IMAGE, np.array(1)], {"upper": 0}),
        ("Inverse", [randn(2, 3, 3) + 4 * np.eye(3, dtype=np.float32)], {}),
        ("GridSample", [IMAGE, randn(2, 2, 4, 2)], {"padding_mode": "border"}),
    ],
)
def test_microsoft(op, inputs, attributes):
    check(*single(op, *inputs, domain="com.microsoft", **attributes))


@pytest.mark.parametrize(
    ("activation", "settings"),
    [
        ("Softplus", []),
        ("Softsign", []),
        ("Elu", ["alpha"]),
        ("ThresholdedRelu", ["alpha"]),
        ("Selu", ["alpha", "gamma"]),
        ("ScaledTanh", ["alpha", "beta"]),
        ("ParametricSoftplus", ["alpha", "beta"]),
    ],
)
def test_fused_gemm(activation, settings):
    attributes = {f"activation_{n}": 0.5 + i for i, n in enumerate(settings)}
    attributes |= {"activation": activation, "domain": "com.microsoft"}
    check(*single("FusedGemm", randn(2, 3), randn(3, 4), randn(4), **attributes))


@pytest.mark.parametrize("domain", ["mmdeploy", "mmcv"])
def test_grid_sampler(domain):
    inputs, corners = (IMAGE, randn(2, 2, 4, 2)), {"align_corners": 1}
    modes = {"mode": "nearest", "padding_mode": "reflection", **corners}
    twin = single("GridSample", *inputs, **modes)
    codes = {"interpolation_mode": 1, "padding_mode": 2, **corners}
    plugin = single("grid_sampler", *inputs, domain=domain, **codes)
    check(*plugin, expected=[run_onnxruntime(*twin)])


def test_modulated_deformable_convolution():
    x, w, b = randn(1, 4, 5, 6), randn(6, 2, 3, 3), randn(6)
    offset, mask = randn(1, 36, 3, 4), randn(1, 18, 3, 4)
    standard = {"strides": [2, 1], "pads": [1, 0, 1, 0], "group": 2, "offset_group": 2}
    twin = single("DeformConv", x, w, offset, b, mask, opset=19, **standard)
    settings = {"stride": [2, 1], "padding": [1, 0], "groups": 2, "deform_groups": 2}
    settings |= {"dilation": 1, "domain": "mmdeploy", "fixed": [3, 4]}
    plugin = single("MMCVModulatedDeformConv2d", x, offset, mask, w, b, **settings)
    module = check(*plugin, expected=[run_onnxruntime(*twin)], atol=1e-4)
    assert len(list(module.parameters())) == 2


@pytest.mark.parametrize(
    ("op", "attributes", "reason"),
    [
        ("Crop", {"border": [0, 4, 0, 2]}, "needs 6 pixels of an axis of 5"),
        ("ImageScaler", {"bias": [1.0, 2.0]}, "2 values of channel_bias don't fit"),
        ("Affine", {"alpha": "text"}, "'alpha' must hold numbers"),
    ],
)
def test_refused(op, attributes, reason):
    with pytest.raises(onnx2fx.Error, match=reason):
        onnx2fx.load(single(op, IMAGE, opset=7, **attributes)[0])
