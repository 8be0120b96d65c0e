import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.passes.support import build, calls, exported, randn, tensors_of, x_of
from tests.support import code_of


@pytest.mark.parametrize("free", [(), (0, 2, 3)])
@pytest.mark.parametrize(
    "options",
    [{}, {"padding": (0, 1), "stride": (1, 2)}, {"dilation": 2, "padding": 1}],
)
def test_patches(options, free):
    model = exported(lambda x: F.unfold(x, (2, 3), **options), randn(2, 3, 6, 7), free)
    found = calls(model, x_of(2, 3, 6, 7), *[x_of(1, 3, 5, 8)] * bool(free))
    assert found == {"unfold": 1}


def test_some_of_the_patches_are_looked_up():
    body = """a = Gather<axis=2>(x, i) b = Gather<axis=4>(a, i)
        t = Transpose<perm=[0, 1, 2, 4, 3, 5]>(b) y = Reshape(t, sizes)"""
    index = np.arange(2)[:, None] + np.arange(3)
    model = build("float[1, 3, 6, 6] x", body, i=index, sizes=[1, 12, 9])
    assert "unfold" not in calls(model, x_of(1, 3, 6, 6))


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(("count", "whole"), [(4, True), (3, False)])
def test_frames_by_a_matrix_of_indices(axis, count, whole):
    index = np.arange(count)[:, None] * 2 + np.arange(3)
    model = build("float[2, 10, 9] x", f"y = Gather<axis={axis}>(x, i)", i=index)
    assert ("unfold" in calls(model, x_of(2, 10, 9))) == whole


@pytest.mark.parametrize("axis", [1, 2])
def test_frames_as_a_stack_of_slices(axis):
    model = exported(lambda x: x.unfold(axis, 3, 2), randn(2, 10, 9))
    assert calls(model, x_of(2, 10, 9)) == {"unfold": 1}


def test_a_stack_that_leaves_out_a_frame():
    model = exported(lambda x: torch.stack([x[:, :3], x[:, 2:5]], 1), randn(2, 9))
    assert "unfold" not in calls(model, x_of(2, 9))


def shifted_attention(x, per_item=False):
    batch = x.shape[0]
    x = x.reshape(batch, 3, 4, 2, 5).transpose(2, 3).reshape(batch * 3, 2, 4, 5)
    regions = x.new_zeros(3, 4)
    regions[1:, 2:] = 1
    regions[2, :1] = 2
    mask = (regions[:, None] != regions[:, :, None]) * -100.0
    scores = (x @ x.sin().transpose(2, 3) * 5**-0.5).reshape(batch, 3, 2, 4, 4)
    scores = scores + (mask[:2, None, None] if per_item else mask[None, :, None])
    return scores.reshape(-1, 2, 4, 4).softmax(-1) @ x.cos()


def test_attention_with_a_mask_for_each_window():
    model = exported(shifted_attention, randn(2, 120), [0])
    found = calls(model, x_of(2, 120), x_of(1, 120))
    assert found["scaled_dot_product_attention"] == found["repeat"] == 1
    assert [data.shape for data in tensors_of(model)] == [(3, 1, 4, 4)]


def test_a_mask_for_each_item_is_not_one_for_each_window():
    model = exported(lambda x: shifted_attention(x, per_item=True), randn(2, 120))
    assert "repeat" not in calls(model, x_of(2, 120))


@pytest.mark.parametrize("is_checked", [True, False])
def test_the_number_of_windows_is_left_to_the_reshape(is_checked):
    def windows(x):
        batch = x.shape[0]
        x = x.reshape(batch, 2, 3, 2, 3) if is_checked else x
        return x.transpose(-3, -2).reshape(batch * 4, 9)

    model = exported(windows, randn(2, 6, 3, 2), [0])
    calls(model, x_of(2, 6, 3, 2), x_of(0, 6, 3, 2))
    assert ("reshape(-1, 9)" in code_of(model)) == is_checked
