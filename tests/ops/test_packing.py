"""onnxruntime has none of these operators, so onnx's evaluator is the oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto as T
from onnx.reference import ReferenceEvaluator

import onnx2fx
from onnx2fx.ops.packing import FORMATS
from tests.ops.quantized_support import SHAPES, codes
from tests.support import check, single

GROUPINGS = st.one_of(
    st.integers(1, 8).map(lambda bits: {"bits": bits}),
    st.sampled_from([(3, 5), (3, 39), (5, 3), (2, 62), (255, 7)]).map(
        lambda pair: {"radix": pair[0], "group_size": pair[1]}
    ),
)


def check_reference(model, feeds):
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
    check(model, feeds, expected=[expected], rtol=0, atol=0)
    return expected[0]


@given(
    GROUPINGS,
    st.sampled_from([(70, 2), (3, 11), (0, 4), (2, 0)]),
    st.integers(-2, 1),
    st.sampled_from([T.UINT8, T.UINT32]),
    SHAPES,
)
def test_pack_and_unpack(grouping, shape, axis, output_type, shapes):
    radix = grouping.get("radix") or 2 ** grouping["bits"]
    x = (codes(np.uint16, *shape) % radix).astype(np.uint8)
    settings = {"opset": 29, "shapes": shapes, "axis": axis, **grouping}
    words = check_reference(*single("Pack", x, output_type=output_type, **settings))
    check(*single("Unpack", words, np.int64(shape[axis]), **settings), expected=[[x]])


@pytest.mark.parametrize("name", FORMATS)
def test_block_formats(name):
    layout = FORMATS[name]
    data = codes(np.uint8, 128, layout.size)
    data[:, 0] = np.arange(128)  # reaches the special scales of the FP4 formats
    shape = [64, 2 * layout.items]
    check_reference(
        *single("DequantizePacked", data.ravel(), opset=29, format=name, shape=shape)
    )


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("Pack", {"bits": 9}, "bits from 1 to 8"),
        ("Pack", {"bits": 2, "radix": 4, "group_size": 1}, "either"),
        ("Pack", {"radix": 3, "group_size": 40}, "fit int64"),
        ("DequantizePacked", {"format": "gguf:q9", "shape": [32]}, "'gguf:q9'"),
        ("DequantizePacked", {"format": "gguf:q4_0", "shape": [64]}, "36 bytes"),
        ("DequantizePacked", {"format": "gguf:q4_0", "shape": [2, 16]}, "can't fill"),
    ],
)
def test_bad_attributes(op, attributes, message):
    model, _ = single(op, codes(np.uint8, 18), opset=29, **attributes)
    with pytest.raises(onnx2fx.Error, match=message):
        onnx2fx.load(model)
