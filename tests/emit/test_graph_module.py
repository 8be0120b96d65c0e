"""A model's names must not clash with those that `torch.fx` uses."""

import pytest

from tests.support import check, parse, randn


@pytest.mark.parametrize(
    "names",
    ["query key value", "slice torch inf", "input input_1 value_1", "a a_in getattr"],
)
def test_inputs_may_have_any_name(names):
    a, b, c = names = [f'"{name}"' for name in names.split()]
    model = parse(
        f"""g (float[N,4] {a}, float[N,4] {b}, float[N,4] {c}) => (y) {{
            one = Constant<value_ints=[1]>()
            three = Constant<value_ints=[3]>()
            low = Constant<value_float=-inf>()
            cut = Slice({a}, one, three, one)
            kept = Max({b}, low)
            sizes = Shape({c})
            zeros = ConstantOfShape(sizes)
            y = Concat<axis=1>(cut, kept, {c}, zeros)
        }}"""
    )
    check(model, {n.strip('"'): randn(2, 4, seed=i) for i, n in enumerate(names)})


@pytest.mark.parametrize("name", ["graph", "code", "meta", "recompile"])
def test_layers_may_have_any_name(name):
    weights = {f"{name}.weight": randn(3, 4), f"{name}.bias": randn(3)}
    model = parse(
        f"""g (float[N,4] x) => (y) {{
            y = Gemm<transB=1>(x, "{name}.weight", "{name}.bias")
        }}""",
        **weights,
    )
    assert check(model, {"x": randn(2, 4)}).state_dict().keys() == weights.keys()
