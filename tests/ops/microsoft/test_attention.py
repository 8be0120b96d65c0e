import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import onnx2fx
from onnx2fx.errors import InvalidModelError, UnsupportedError
from tests.ops.quantized_support import SHAPES, check_microsoft, microsoft, parameters
from tests.support import (
    arguments,
    assert_same,
    check,
    code_of,
    parse,
    randn,
    run_onnxruntime,
)

RANKED = st.sampled_from(["static", "symbolic"])
MASKS = [None, "ends", "keys", "full"]
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "unidirectional": st.just(1),
        "scale": st.just(0.3),
        "mask_filter_value": st.just(-2.0),
    },
)


def mask_of(kind, total):
    if kind in ("ends", "spans"):
        return np.int32([total, total - 1, 0, 0][: 2 if kind == "ends" else 4])
    mask = randn(2, total) if kind == "keys" else randn(2, 3, total)
    mask[..., 0] = 1
    return kind and (mask > 0).astype(np.int32)


@given(
    st.sampled_from([*MASKS, "spans"]),
    st.sampled_from([None, 0, 2]),
    st.booleans(),
    SETTINGS,
    SHAPES,
)
def test_attention(mask, past, biased, attributes, shapes):
    total, width = 3 + (past or 0), 24
    if past is None and biased:
        attributes, width = {**attributes, "qkv_hidden_sizes": [8, 8, 4]}, 20
    inputs = [randn(2, 3, 6), randn(6, width) / 2, randn(width), mask_of(mask, total)]
    inputs.append(None if past is None else randn(2, 2, 2, past, 4))
    inputs.append(randn(1, 2, 3, total) if biased and past is None else None)
    settings = {"outputs": 1 + (past is not None), "fixed": [1, 2], "shapes": shapes}
    module = check_microsoft(
        "Attention", *inputs, num_heads=2, **settings, **attributes
    )
    assert len(parameters(module)) == 2


def test_attention_with_left_padding():
    inputs = randn(2, 4, 6), randn(6, 24), randn(24), np.int32([4, 3, 2, 1])
    check_microsoft("Attention", *inputs, num_heads=2)


@given(
    st.sampled_from(MASKS),
    st.sampled_from(["self", "cross", "past", "heads"]),
    st.booleans(),
    st.booleans(),
    SETTINGS,
    RANKED,
)
def test_multi_head_attention(mask, kind, biased, added, attributes, shapes):
    new = 3 if kind in ("self", "past") or "unidirectional" in attributes else 5
    total, shape = new + 2 * (kind == "past"), (2, new, 8)
    shape = (2, 2, new, 4) if kind == "heads" else shape
    inputs = [randn(2, 3, 8), randn(*shape, seed=1), randn(*shape, seed=2)]
    inputs += [randn(24) if biased else None, mask_of(mask, total)]
    inputs.append(randn(2, 1, 3, total) if added else None)
    inputs += [randn(2, 2, 2, 4, seed=seed) for seed in (0, 1) if kind == "past"]
    settings = {"outputs": 3 if kind == "past" else 1, "shapes": shapes, **attributes}
    check_microsoft("MultiHeadAttention", *inputs, num_heads=2, **settings)


def test_one_causal_query_sees_all_keys():
    inputs = randn(2, 1, 8), randn(2, 2, 5, 4), randn(2, 2, 5, 4, seed=1)
    settings = {"num_heads": 2, "unidirectional": 1, "shapes": "symbolic"}
    check_microsoft("MultiHeadAttention", *inputs, **settings)


def test_multi_head_attention_with_packed_inputs():
    """onnxruntime takes these only on a GPU, so it gets them unpacked."""
    packed, op = randn(2, 3, 2, 3, 4), "MultiHeadAttention"
    parts = [packed[:, :, :, i].reshape(2, 3, 8) for i in range(3)]
    expected = [run_onnxruntime(*microsoft(op, *parts, num_heads=2))]
    check(*microsoft(op, packed, num_heads=2), expected=expected)
    pairs = np.ascontiguousarray(packed[:, :, :, 1:])
    check(*microsoft(op, parts[0], pairs, num_heads=2), expected=expected)


def grouped_inputs(batch, tokens, cached, lengths, packed=False):
    parts = [randn(batch, tokens, n * 16, seed=i) for i, n in enumerate((4, 2, 2))]
    inputs = [np.concatenate(parts, -1), None, None] if packed else parts
    inputs += [
        None if cached is None else randn(batch, 2, cached, 16, seed=i) for i in (0, 1)
    ]
    return [*inputs, np.int32(lengths) - 1, np.int32(max(lengths))]


STEPS = {
    "no cache": (2, 3, None, [3, 3]),
    "empty cache": (2, 3, 0, [3, 3]),
    "first of one token": (1, 1, 0, [1]),
    "prompt in a buffer": (2, 3, 8, [3, 3]),
    "next token": (2, 1, 4, [5, 5]),
    "ragged next token": (2, 1, 4, [5, 3]),
    "next token in a buffer": (2, 1, 8, [5, 3]),
    "next chunk": (1, 3, 4, [7]),
}


@pytest.mark.parametrize("step", STEPS)
def test_group_query_cache(step):
    inputs = [*grouped_inputs(*STEPS[step]), randn(9, 8), randn(9, 8, seed=1)]
    settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    check_microsoft("GroupQueryAttention", *inputs, shapes="symbolic", **settings)


@given(
    st.sampled_from(list(STEPS.values())),
    st.sets(st.sampled_from(["packed", "rotary", "positions", "bias", "sink"])),
    st.fixed_dictionaries(
        {},
        optional={
            "scale": st.just(0.3),
            "softcap": st.just(1.5),
            "local_window_size": st.integers(1, 3),
            "smooth_softmax": st.integers(0, 1),
            "rotary_interleaved": st.just(1),
            "causal": st.just(0),
        },
    ),
    SHAPES,
)
def test_group_query_attention(step, features, attributes, shapes):
    batch, tokens, _, lengths = step
    if "causal" in attributes:
        attributes = {**attributes, "local_window_size": -1}
    inputs, rotary = grouped_inputs(*step, "packed" in features), "rotary" in features
    inputs += [randn(20, 8, seed=seed) if rotary else None for seed in (0, 1)]
    positions = np.arange(batch * tokens).reshape(batch, tokens) * 2 + 3
    inputs.append(positions if rotary and "positions" in features else None)
    inputs.append(randn(1, 4, tokens, max(lengths)) if "bias" in features else None)
    inputs.append(randn(4) if "sink" in features else None)
    settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(rotary)}
    settings |= {"outputs": 3, "shapes": shapes, **attributes}
    check_microsoft("GroupQueryAttention", *inputs, **settings)


def test_padded_prompt_agrees_on_its_real_tokens():
    inputs = grouped_inputs(2, 4, 0, [4, 2])
    settings = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    model, feeds = microsoft("GroupQueryAttention", *inputs, **settings)
    y, *caches = onnx2fx.load(model)(*arguments(model, feeds))
    wanted, *wanted_caches = run_onnxruntime(model, feeds)
    assert_same((y[0], y[1, :2], *caches), [wanted[0], wanted[1, :2], *wanted_caches])


SLIDING = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3}


def decoded(run, capacity, chunks, **settings):
    """The results of each step, where `run` is given its own last cache."""
    cache, total, results = [np.zeros((1, 2, capacity, 16), np.float32)] * 2, 0, []
    for tokens in chunks:
        total += tokens
        inputs = [randn(1, tokens, 128, seed=total), None, None, *cache]
        inputs += [np.int32([total - 1]), np.int32(total), randn(20, 8), randn(20, 8)]
        kinds = {"outputs": 3, "shapes": "symbolic", **SLIDING, **settings}
        results.append(run(*microsoft("GroupQueryAttention", *inputs, **kinds)))
        cache = [np.asarray(each) for each in results[-1][1:]]
    return results


def printed():
    modules = []

    def run(model, feeds):
        modules[:] = modules or [onnx2fx.load(model)]
        return modules[0](*arguments(model, feeds))

    return run


@pytest.mark.parametrize("capacity", [3, 5])
def test_sliding_cache(capacity):
    chunks = (2, 1, 1, 1, 1, 7, 1, 2)
    got = decoded(printed(), capacity, chunks, sliding_window_cache=1)
    wanted = decoded(run_onnxruntime, capacity, chunks, sliding_window_cache=1)
    for total, ours, theirs in zip(np.cumsum(chunks), got, wanted, strict=True):
        # The rows beyond these are unspecified.
        step = capacity - 2
        rows = total - step * max(-((capacity - total) // step), 0)
        assert ours[1].shape == theirs[1].shape
        assert_same(
            (ours[0], *(each[:, :, :rows] for each in ours[1:])),
            [theirs[0], *(each[:, :, :rows] for each in theirs[1:])],
        )


def test_sliding_cache_may_start_empty():
    """onnxruntime refuses that, so it keeps every row instead."""
    chunks = (2, 1, 1, 4, 1)
    got = decoded(printed(), 0, chunks, sliding_window_cache=1)
    wanted = decoded(run_onnxruntime, 0, chunks)
    assert_same(tuple(each[0] for each in got), [each[0] for each in wanted])
    assert got[-1][1].shape == (1, 2, 3, 16)


def test_sliding_cache_compiles_whole():
    compiled = []

    def run(model, feeds):
        settings = {"fullgraph": True, "dynamic": True, "backend": "eager"}
        compiled[:] = compiled or [torch.compile(onnx2fx.load(model), **settings)]
        return compiled[0](*arguments(model, feeds))

    got, wanted = (
        decoded(each, 4, (2, 5, 1), sliding_window_cache=1) for each in (run, printed())
    )
    assert_same(got[-1], wanted[-1])


def test_sliding_cache_of_a_ragged_batch():
    inputs = [*grouped_inputs(2, 1, 3, [7, 3]), randn(9, 8), randn(9, 8, seed=1)]
    settings = {"sliding_window_cache": 1, "outputs": 3, **SLIDING}
    check_microsoft("GroupQueryAttention", *inputs, shapes="symbolic", **settings)


def test_norms_of_queries_and_keys():
    """onnxruntime's CPU has no kernel for them, so it gets normalised heads."""
    q, k, *rest = grouped_inputs(*STEPS["next chunk"])
    rest += [randn(9, 8), randn(9, 8, seed=1)]
    weights = randn(16), randn(16, seed=1)

    def normalised(x, weight, eps):
        heads = x.reshape(1, 3, -1, 16)
        scale = weight / np.sqrt((heads**2).mean(-1, keepdims=True) + eps)
        return (heads * scale).reshape(x.shape)

    op, settings = "GroupQueryAttention", {"outputs": 3, **SLIDING}
    plain = normalised(q, weights[0], 0.5), normalised(k, weights[1], 0.25)
    wanted = run_onnxruntime(*microsoft(op, *plain, *rest, **settings))
    settings |= {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25, "fixed": [14, 15]}
    inputs = q, k, *rest, *[None] * 5, *weights
    module = check(*microsoft(op, *inputs, **settings), expected=[wanted])
    assert sum(isinstance(each, torch.nn.RMSNorm) for each in module.modules()) == 2


@pytest.mark.parametrize(
    ("extra", "attributes", "message"),
    [
        ([], {"sliding_window_cache": 1}, "needs a local_window_size"),
        ([*[None] * 7, randn(16)], {}, "go together"),
    ],
)
def test_group_query_settings_that_do_not_fit(extra, attributes, message):
    settings = {"num_heads": 4, "kv_num_heads": 2, **attributes}
    model, _ = microsoft("GroupQueryAttention", *GROUPED, *extra, **settings)
    with pytest.raises(InvalidModelError, match=message):
        onnx2fx.load(model)


@pytest.mark.parametrize("heads", [4, 2])
def test_heads_are_not_merged_between_fused_operators(heads):
    """Unless the rotation takes other heads than the attention does."""
    model = parse(
        """g (float[1, S, 64] x, float[1, S, 32] k, int32[1] last, int32 total)
            => (y) {
            q = com.microsoft.RotaryEmbedding (x, start, cosines, sines)
            y, new_k, new_v = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2> (q, k, k, "", "", last, total)
        }""",
        start=np.int64([0]),
        cosines=randn(9, 32 // heads),
        sines=randn(9, 32 // heads, seed=1),
    )
    feeds = {"x": randn(1, 3, 64), "k": randn(1, 3, 32), "last": np.int32([2])}
    check(model, feeds | {"total": np.array(3, np.int32)})
    assert code_of(model).count(".flatten(2)") == (1 if heads == 4 else 2)


def test_decoding_from_an_empty_cache_compiles_whole():
    model = parse(
        """g (float[1, S, 128] x, int64[1, T] mask, float[1, 2, P, 16] k,
              float[1, 2, P, 16] v) => (y, new_k, new_v) {
            shape = Shape (mask)
            size = Gather (shape, one)
            total = Cast <to = 6> (size)
            count = ReduceSum (mask, axes)
            last = Sub (count, one)
            lengths = Cast <to = 6> (last)
            y, new_k, new_v = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
                (x, "", "", k, v, lengths, total, cosines, sines)
        }""",
        one=np.int64(1),
        axes=np.int64([1]),
        cosines=randn(9, 8),
        sines=randn(9, 8, seed=1),
    )
    module = onnx2fx.load(model)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    k = v = randn(1, 2, 0, 16)
    for tokens in (3, 1, 1):
        mask = np.ones((1, k.shape[2] + tokens), np.int64)
        feeds = {
            "x": randn(1, tokens, 128, seed=mask.size),
            "mask": mask,
            "k": k,
            "v": v,
        }
        _, k, v = expected = run_onnxruntime(model, feeds)
        assert_same(compiled(*arguments(model, feeds)), expected)
    assert not parameters(module)
    assert "F.scaled_dot_product_attention(" in code_of(model)
    assert ".item()" not in code_of(model)


@given(st.booleans(), st.booleans(), st.integers(0, 1), st.sampled_from([0, 4]), SHAPES)
def test_rotary_embedding(flat, listed, interleaved, width, shapes):
    x = randn(2, 5, 24) if flat else randn(2, 3, 5, 8)
    positions = np.arange(10).reshape(2, 5) % 9 if listed else np.int64([2])
    cos, sin = (randn(9, (width or 8) // 2, seed=seed) for seed in (0, 1))
    settings = {"interleaved": interleaved, "shapes": shapes}
    settings |= {"rotary_embedding_dim": width, "num_heads": 3} if width else {}
    check_microsoft("RotaryEmbedding", x, positions, cos, sin, **settings)


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(layout):
    positions = np.arange(30).reshape(3, 2, 5) % 7
    inputs = randn(2, 5, 48), positions, randn(9, 8), randn(9, 8, seed=1)
    settings = {"mrope_section": [4, 2, 2], "mrope_layout": layout, "scale": 0.5}
    settings |= {"num_heads": 3 - layout, "rotary_embedding_dim": 16 * layout}
    check_microsoft("MRotaryEmbedding", *inputs, shapes="symbolic", **settings)


GROUPED = grouped_inputs(*STEPS["next token"])
X = randn(2, 3, 8)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Attention", [X, randn(8, 24)], {"do_rotary": 1}, "do_rotary"),
        ("Attention", [X, randn(8, 24)], {"past_present_share_buffer": 1}, "share"),
        ("Attention", [X, randn(8, 24), None, randn(2, 1, 3, 3)], {}, "rank_4"),
        ("MultiHeadAttention", [X, X, X, *[None] * 6, X], {}, "cache_indirection"),
        ("MultiHeadAttention", [X[:, :2], X, X], {"unidirectional": 1}, "as many"),
        ("MultiHeadAttention", [X, X, X], {"outputs": 4}, "output 3"),
        ("GroupQueryAttention", GROUPED, {"k_quant_type": "PER_TENSOR"}, "k_quant"),
        ("GroupQueryAttention", [*GROUPED, *[None] * 9, X], {}, "query_seqlens"),
        ("RotaryEmbedding", [X] * 4, {"is_packed_batching": 1}, "packed"),
    ],
)
def test_what_is_not_implemented_is_refused(op, inputs, attributes, message):
    shared = {"kv_num_heads": 2} if op == "GroupQueryAttention" else {}
    model, _ = microsoft(op, *inputs, num_heads=4, **shared, **attributes)
    with pytest.raises(UnsupportedError, match=message):
        onnx2fx.load(model)
