import pytest

from tests.ops.operands import ints
from tests.support import check, code_of, parse, randn, single


@pytest.mark.parametrize("fixed", [(), (1,)])
@pytest.mark.parametrize("shapes", ["symbolic", "unranked"])
def test_squeeze_with_an_empty_list_removes_every_axis_of_size_1(shapes, fixed):
    check(*single("Squeeze", randn(1, 2, 1), ints(), shapes=shapes, fixed=fixed))


def test_split_with_an_empty_list_makes_equal_parts():
    attrs = {"outputs": 2, "opset": 13, "shapes": "symbolic", "fixed": [1]}
    check(*single("Split", randn(4), ints(), **attrs))


def reshape_in_a_loop(size):
    return parse(
        f"""g (float[N, M] x) => (y) {{
            zero = Constant<value_ints=[0]>()  two = Constant<value_ints=[2]>()
            rest = Constant<value_ints=[-1]>()  trips = Constant<value_int=2>()
            y = Loop(trips, "") <body = b (int64 i, bool c) => (bool d, int64[2] s) {{
                d = Identity(c)  count = Unsqueeze(i, zero)  size = {size}
                shape = Concat<axis=0>(size, rest)  z = Reshape(x, shape)  s = Shape(z)
            }}>
        }}"""
    )


@pytest.mark.parametrize("size", ["Identity(count)", "Mul(count, two)"])
def test_a_loop_counter_of_0_copies_a_size(size):
    check(reshape_in_a_loop(size), {"x": randn(3, 4)})


def test_a_size_from_a_shape_is_a_plain_reshape_in_a_loop_too():
    model = reshape_in_a_loop("Shape<start=1>(x)")
    check(model, {"x": randn(3, 4)})
    assert "reshape_keeping" not in code_of(model)
