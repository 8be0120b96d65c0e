"""The image helpers compile, stay on their device and pass gradients."""

import numpy as np
import pytest
import torch

import onnx2fx
from tests.support import arguments, assert_same, randn, single

IMAGE = randn(2, 4, 10, 7)
SCALES = np.float32([1, 1, 0.7, 1.7])
BOXES = np.float32([[0, 1, 5, 6], [2, 2, 4, 9], [1, 1, 5, 6]])
FROM_TORCH = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2]}

# The operator, its inputs (all but the first are initializers) and its attributes.
CASES = {
    "pad_same": (
        "Conv",
        [IMAGE, randn(2, 4, 3, 2)],
        {**WINDOW, "auto_pad": "SAME_UPPER"},
    ),
    "indices": ("MaxPool", [IMAGE], {**WINDOW, "outputs": 2, "storage_order": 1}),
    "dilated": (
        "AveragePool",
        [IMAGE],
        {**WINDOW, "dilations": [2, 2], "ceil_mode": 1},
    ),
    "pad": ("Pad", [IMAGE, [1, 0, 3, -1, 0, 0, 0, 2]], {"mode": "reflect"}),
    "crop": ("CenterCropPad", [IMAGE, [5, 10]], {"axes": [2, 3]}),
    "nearest": ("Resize", [IMAGE, None, SCALES], {}),
    "sized": ("Resize", [IMAGE, None, None, [9, 9]], {**FROM_TORCH, "axes": [2, 3]}),
    "cubic": ("Resize", [IMAGE, None, SCALES], {"mode": "cubic", "antialias": 1}),
    "lrn": ("LRN", [IMAGE], {"size": 2}),
    "fold": ("Col2Im", [randn(2, 8, 6), [3, 3], [2, 2]], {"pads": [1, 0, 0, 0]}),
    "grid": ("GridSample", [randn(2, 3, 5), randn(2, 4, 1)], {"mode": "cubic"}),
    "deform": ("DeformConv", [IMAGE, randn(3, 4, 2, 2), randn(2, 8, 9, 6)], {}),
    "roi": ("RoiAlign", [IMAGE, BOXES, [0, 1, 1]], {"sampling_ratio": 1}),
    "nms": ("NonMaxSuppression", [BOXES[None], randn(1, 2, 3), 2, np.float32(0.5)], {}),
}


def build(name, dtype=np.float32):
    op, inputs, attrs = CASES[name]
    inputs = [x.astype(dtype) if np.ndim(x) > 1 else x for x in inputs]
    model, feeds = single(
        op, *inputs, opset=22, fixed=range(1, 5), shapes="symbolic", **attrs
    )
    return onnx2fx.load(model), arguments(model, feeds)[0]


def outputs(result):
    return list(result) if isinstance(result, tuple) else [result]


@pytest.mark.parametrize("name", CASES)
def test_compiles_as_one_graph(name):
    module, x = build(name)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="eager", fullgraph=True, dynamic=True)
    with torch.no_grad():
        assert_same(compiled(x), outputs(module(x)))


@pytest.mark.parametrize("name", [name for name in CASES if name != "nms"])
def test_gradients(name):
    module, x = build(name, np.float64)
    assert torch.autograd.gradcheck(
        lambda x: outputs(module(x))[0], x.requires_grad_(), fast_mode=True
    )


@pytest.mark.parametrize("name", [name for name in CASES if name != "nms"])
def test_stays_on_the_device(name):
    module, x = build(name)
    assert outputs(module.to("meta")(x.to("meta")))[0].is_meta


@pytest.mark.parametrize("name", [name for name in CASES if name != "nms"])
def test_half_precision(name):
    (module, x), (half, small) = build(name), build(name, np.float16)
    with torch.no_grad():
        expected = outputs(module(x))[0].half()
        assert_same(outputs(half(small))[0], [expected], rtol=0.02, atol=0.02)
