import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto as T
from onnx.reference import ReferenceEvaluator

import onnx2fx
from onnx2fx.errors import InvalidModelError
from tests.ops.quantized_support import SHAPES, codes, scales
from tests.support import check, code_of, parse, randn, single

INTEGERS = st.sampled_from([np.uint8, np.int8, np.uint16, np.int16])


@st.composite
def layouts(draw):
    """The data's shape, the scale's shape and the attributes that relate them."""
    shape = draw(st.lists(st.integers(2, 7), min_size=1, max_size=4))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    kind = draw(st.sampled_from(["scalar", "single", "axis", "block"]))
    if kind != "block":
        scale = {"scalar": [], "single": [1], "axis": [shape[axis]]}[kind]
        return shape, scale, {"axis": axis}
    size, blocks = draw(st.integers(1, shape[axis] - 1)), list(shape)
    blocks[axis] = -(-shape[axis] // size)
    return shape, blocks, {"axis": axis, "block_size": size}


@given(layouts(), INTEGERS, st.booleans(), SHAPES, st.sampled_from([(), (1, 2)]))
def test_quantize(layout, dtype, zero, shapes, fixed):
    shape, scale, attributes = layout
    inputs = [randn(*shape) * 2, scales(*scale), codes(dtype, *scale)][: 2 + zero]
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    settings = {"opset": 21, "shapes": shapes, "fixed": fixed, "output_dtype": to}
    check(*single("QuantizeLinear", *inputs, **settings, **attributes))


@given(layouts(), INTEGERS, st.booleans(), SHAPES, st.sampled_from([(), (0, 1, 2)]))
def test_dequantize(layout, dtype, zero, shapes, fixed):
    shape, scale, attributes = layout
    inputs = [codes(dtype, *shape), scales(*scale), codes(dtype, *scale, seed=1)]
    settings = {"opset": 21, "shapes": shapes, "fixed": fixed, **attributes}
    check(*single("DequantizeLinear", *inputs[: 2 + zero], **settings), rtol=0, atol=0)


@pytest.mark.parametrize(
    "to",
    "INT4 UINT4 INT2 UINT2 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT4E2M1".split(),
)
def test_round_trip_through_small_types(to):
    model = parse(
        f"""g (float[N, 3] x) => (y) {{
            q = QuantizeLinear <output_dtype = {T.DataType.Value(to)}> (x, scale)
            t = Transpose (q)
            y = DequantizeLinear <axis = 0> (t, scale)
        }}""",
        opset=25,
        scale=np.float32([0.25, 1e-5, 0.75]),
    )
    feeds = {"x": randn(40, 3) * 3}
    check(model, feeds, expected=[ReferenceEvaluator(model).run(None, feeds)], atol=0)


@pytest.mark.parametrize("opset", [19, 23])
def test_half_scale_sets_the_precision_from_opset_23(opset):
    x, scale = (randn(500) * 9).astype(np.float16), np.float16(0.1)
    wide = np.float16 if opset == 23 else np.float32
    expected = np.rint(x.astype(wide) / wide(scale)).clip(-128, 127).astype(np.int8)
    model, feeds = single("QuantizeLinear", x, scale, np.int8(0), opset=opset)
    check(model, feeds, expected=[[expected]])


@pytest.mark.parametrize(
    "x", [randn(3, 50), abs(randn(9)), -abs(randn(9)), randn(4) * 0, randn(0, 3)]
)
def test_dynamic_quantize(x):
    model, feeds = single("DynamicQuantizeLinear", x, outputs=3, shapes="symbolic")
    check(model, feeds, rtol=0, atol=0)


def test_weights_stay_quantised():
    model = parse(
        """g (float[N, 8] x) => (y) {
            w = DequantizeLinear (codes, step, zero)
            y = MatMul (x, w)
        }""",
        codes=codes(np.int8, 8, 4),
        step=scales(4),
        zero=codes(np.int8, 4),
    )
    module = check(model, {"x": randn(2, 8)})
    assert not list(module.parameters())
    largest = max(module.state_dict().values(), key=torch.numel)
    assert (largest.dtype, largest.numel()) == (torch.int8, 32)
    assert (
        "axis=" not in code_of(model).partition("class Model")[2].split("def load")[0]
    )


@pytest.mark.parametrize(
    ("scale", "attributes", "message"),
    [
        (scales(4), {}, "4 scales don't fit an axis of size 6"),
        (scales(2, 2), {"block_size": 2}, "2 scales don't fit"),
        (scales(2, 3), {}, "needs a block_size"),
        (scales(6), {"axis": 2}, "out of range"),
    ],
)
def test_scales_that_dont_fit(scale, attributes, message):
    model, _ = single("QuantizeLinear", randn(2, 6), scale, opset=21, **attributes)
    with pytest.raises(InvalidModelError, match=message):
        onnx2fx.load(model)
