"""Structure never changes a result, whatever the names say."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import onnx2fx
from tests.recover.random_models import RandomModel
from tests.support import arguments, assert_same, check, code_of, run_onnxruntime


@pytest.mark.parametrize("batch", range(4))
@given(seed=st.integers(0, 2**24))
@example(seed=25)  # an If and its result under different names
@example(seed=309)  # a branch that shares a nameless weight with another module
@settings(phases=["explicit", "generate"])  # a smaller seed is no smaller a model
def test_structured_flat_and_fx_agree_with_onnxruntime(batch, seed):
    maker = RandomModel(4 * seed + batch)
    model = maker.build()
    feeds = maker.feeds(2, 3), maker.feeds(3, 5)
    structured = check(model, *feeds, atol=1e-4)
    flat = onnx2fx.load(model, flat=True)
    expected = run_onnxruntime(model, feeds[1])
    assert_same(flat(*arguments(model, feeds[1])), expected, atol=1e-4)
    assert count_parameters(flat) == count_parameters(structured)


@pytest.mark.parametrize("seed", range(10))
def test_the_same_model_gives_the_same_text(seed):
    model = RandomModel(seed).build()
    assert code_of(model) == code_of(model)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())
