import pytest

from onnx2fx.ir.nodes import layer
from tests.passes.support import build, nodes_of


@pytest.mark.parametrize(("divisor", "rates"), [(0.75, [0.25]), (0.5, [])])
def test_a_drawn_mask_is_a_dropout_if_it_keeps_the_mean(divisor, rates):
    body = """draw = RandomUniformLike(x) kept = Less(draw, keep)
        mask = Cast<to=1>(kept) scaled = Div(mask, divisor) y = Mul(x, scaled)"""
    model = build("float[N, 3] x", body, keep=0.75, divisor=divisor)
    layers = filter(None, map(layer, nodes_of(model)))
    assert [each.arguments["p"] for each in layers] == rates
