import numpy as np
import pytest
import torch

from tests.dequantize.models import cnn, conv_with_integer_bias, quantised, text_model
from tests.ops.quantized_support import codes, scales
from tests.support import arguments, check, code_of, parse, randn


def model_code(model):
    return code_of(model).partition("\nclass Model")[2]


@pytest.mark.parametrize(
    ("build", "call"), [(cnn, "DynamicConv2d("), (text_model, "DynamicLinear(")]
)
def test_dynamic_layers_are_one_call(build, call, tmp_path):
    original, feeds = build()
    model = quantised(original, feeds, tmp_path, "dynamic")
    module, code = check(model, feeds), model_code(model)
    assert call in code
    assert "dynamic_quantize(" not in code
    inputs = arguments(model, feeds)
    expected = module(*inputs).detach()
    y = module.half()(*(x.half() if x.is_floating_point() else x for x in inputs))
    tolerance = 0.02 * float(expected.abs().max())
    torch.testing.assert_close(y, expected.half(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("scales", ["factor", "again", "other"])
def test_an_integer_bias_joins_its_conv_if_their_steps_are_equal(scales):
    model, feeds = conv_with_integer_bias(scales)
    check(model, feeds, rtol=0, atol=0)
    assert ("DynamicConv1d(" in model_code(model)) == (scales != "other")
    assert ("floor" in model_code(model)) == (scales == "other")


def test_a_scale_from_another_tensor_is_not_fused():
    model = parse(
        """g (float[N, 8] x, float[N, 8] other) => (y) {
            a, unused, zero = DynamicQuantizeLinear (x)
            b, scale, b_zero = DynamicQuantizeLinear (other)
            sums = MatMulInteger (a, w, zero)
            wide = Cast <to = 1> (sums)
            factor = Mul (scale, step)
            y = Mul (wide, factor)
        }""",
        w=codes(np.uint8, 8, 4),
        step=scales(4),
    )
    check(model, {"x": randn(2, 8), "other": randn(2, 8, seed=1) * 5})
    assert "dynamic_linear(" not in code_of(model)
