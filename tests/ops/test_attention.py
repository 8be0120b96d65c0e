"""The standard's own tests cover each attribute; these cover their combinations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import onnx2fx
from onnx2fx.errors import InvalidModelError
from tests.ops.quantized_support import SHAPES
from tests.support import arguments, assert_same, check, code_of, randn, single


def merged(x):
    return x.transpose(0, 2, 1, 3).reshape(len(x), x.shape[2], -1)


@given(
    st.booleans(),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, "past", "lengths"]),
    st.sampled_from([None, bool, np.float32]),
    st.sampled_from([(3,), (2, 1, 3), (4, 1), ()]),
    st.integers(0, 1),
    st.fixed_dictionaries(
        {},
        optional={
            "is_causal": st.just(1),
            "scale": st.just(0.3),
            "softcap": st.just(1.5),
            "left_window_size": st.integers(0, 2),
            "right_window_size": st.integers(0, 2),
            "qk_matmul_output_mode": st.integers(0, 3),
        },
    ),
    SHAPES,
)
def test_attention(flat, shared, cache, mask_type, mask_shape, short, attrs, shapes):
    inputs = [randn(2, 4, 3, 8), randn(2, shared, 5, 8), randn(2, shared, 5, 6)]
    if flat:
        inputs = list(map(merged, inputs))
        attrs = {**attrs, "q_num_heads": 4, "kv_num_heads": shared}
    mask = randn(*mask_shape, (7 if cache == "past" else 5) - short)
    inputs.append(mask_type and (mask > -0.3 if mask_type is bool else mask))
    if cache == "past":
        inputs += [randn(2, shared, 2, 8), randn(2, shared, 2, 6)]
    elif cache:
        inputs += [None, None, np.int64([2, 4])]
    if len(mask_shape) in (0, 2) and attrs.get("is_causal") and mask_type:
        # onnx's evaluator takes the number of queries from the mask.
        inputs[3] = inputs[3][..., None, :] if not mask_shape else inputs[3]
        inputs[3] = inputs[3].repeat(3, axis=-2)
    outputs = 4 if "qk_matmul_output_mode" in attrs else 3
    settings = {"opset": 25, "outputs": outputs, "shapes": shapes, **attrs}
    model, feeds = single("Attention", *inputs, **settings)
    expected = ReferenceEvaluator(model).run(None, feeds)
    if attrs.get("qk_matmul_output_mode") == 0:
        # The standard asks for the raw scores here, but onnx's evaluator caps them.
        uncapped, _ = single("Attention", *inputs, **settings | {"softcap": 0.0})
        expected = [*expected[:3], ReferenceEvaluator(uncapped).run(None, feeds)[3]]
    check(model, feeds, expected=[expected])


def test_the_common_case_is_one_call():
    x = randn(2, 4, 3, 8)
    model, feeds = single("Attention", x, x * 2, -x, opset=23, is_causal=1)
    check(model, feeds)
    assert "F.scaled_dot_product_attention(x0, x1, x2, is_causal=True)" in code_of(
        model
    )


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_masked_rows_compile_and_have_finite_gradients(softcap):
    x, mask = randn(2, 2, 3, 8), np.tri(3, k=-1, dtype=bool)
    settings = {"opset": 24, "shapes": "symbolic", "is_causal": 1, "softcap": softcap}
    model, feeds = single("Attention", x, x * 2, -x, mask, **settings)
    module, inputs = onnx2fx.load(model), arguments(model, feeds)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    assert_same(compiled(*inputs), [module(*inputs)])
    y = module(*(x.requires_grad_() for x in inputs[:3]), inputs[3])
    y.square().sum().backward()
    assert not y[:, :, 0].any()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in inputs[:3])


@given(st.booleans(), st.booleans(), st.integers(0, 1), st.sampled_from([0, 4]), SHAPES)
def test_rotary_embedding(flat, looked_up, interleaved, width, shapes):
    x, rows = randn(2, 3, 5, 8), (9,) if looked_up else (2, 5)
    cos, sin = (randn(*rows, (width or 8) // 2, seed=seed) for seed in (0, 1))
    inputs = [merged(x) if flat else x, cos, sin]
    inputs += [np.arange(10).reshape(2, 5) % 9] * looked_up
    attrs = {"interleaved": interleaved, "rotary_embedding_dim": width, "num_heads": 3}
    check(*single("RotaryEmbedding", *inputs, opset=23, shapes=shapes, **attrs))


@given(
    st.sampled_from(["linear", "gated", "delta", "gated_delta"]),
    st.sampled_from([(2, 2, 0), (4, 2, 0), (2, 2, 6)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 1, 4]),
    SHAPES,
)
def test_linear_attention(rule, counts, past, fine, tokens, shapes):
    queries, keys, values = counts
    heads = values or keys
    inputs = [randn(2, tokens, n) / 2 for n in (queries * 4, keys * 4, heads * 3)]
    inputs.append(randn(2, heads, 4, 3) if past else None)
    decay = -abs(randn(2, tokens, heads * (4 if fine else 1)))
    inputs.append(decay if "gated" in rule else None)
    inputs.append(randn(2, tokens, heads if fine else 1) if "delta" in rule else None)
    attrs = {"q_num_heads": queries, "kv_num_heads": keys, "v_num_heads": values}
    settings = {"opset": 29, "outputs": 3, "shapes": shapes, "update_rule": rule}
    model, feeds = single("LinearAttention", *inputs, **settings, **attrs)
    check(model, feeds, expected=[ReferenceEvaluator(model).run(None, feeds)])


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("Attention", {}, "into 0 heads"),
        ("Attention", {"q_num_heads": 3, "kv_num_heads": 3}, "into 3 heads"),
        ("RotaryEmbedding", {"num_heads": 1}, "can't rotate 8 features"),
        ("LinearAttention", {"q_num_heads": 2, "kv_num_heads": 2}, "'gated_delta'"),
    ],
)
def test_inputs_that_dont_fit(op, attributes, message):
    model, _ = single(op, *[randn(2, 3, 8)] * 3, opset=27, **attributes)
    with pytest.raises(InvalidModelError, match=message):
        onnx2fx.load(model)
