import numpy as np
import pytest

from onnx2fx.ir.nodes import op_name
from tests.passes.support import build, calls, find, randn

ATTEND = """t = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, t) z = Add(s, m)
    p = Softmax(z) y = MatMul(p, k)"""
CUT = "n = Shape<start=2, end=3>(k) m = Slice(mask, first, n, last) "


@pytest.mark.parametrize(("width", "size", "cuts"), [("K", 5, 0), ("W", 7, 1)])
def test_a_mask_that_is_cut_to_the_keys(width, size, cuts):
    inputs = f"float[B, 2, N, 4] q, float[B, 2, K, 4] k, float[B, 1, N, {width}] mask"
    model = build(inputs, CUT + ATTEND, first=[0], last=[-1])
    feeds = {"q": randn(2, 2, 3, 4), "k": randn(2, 2, 5, 4)}
    feeds["mask"] = randn(2, 1, 3, size)
    assert calls(model, feeds).get("getitem", 0) == cuts


def test_a_cut_stays_where_nothing_would_notice_another_length():
    inputs = "float[B, 2, K, 4] k, float[B, K] mask"
    model = build(inputs, CUT + "y = Neg(m)", first=[0], last=[-1])
    feeds = {"k": randn(2, 2, 5, 4), "mask": np.ones((2, 5), np.float32)}
    assert calls(model, feeds)["getitem"] == 1


# Queries come after a cache of P keys, as in the decoders of transformers.
POSITIONS = """L = Shape<start=2, end=3>(q) P = Shape<start=2, end=3>(past)
    B = Shape<end=1>(q) K = Add(P, L) l = Squeeze(L) o = Squeeze(P) n = Squeeze(K)
    b = Squeeze(B) k = Concat<axis=2>(past, q) keys = Range(zero, n, one) """
QUERIES = "at = Range(o, n, one) rows = Unsqueeze(at, last) "
DECODER = "float[B, 2, L, 4] q, float[B, 2, P, 4] past, int64[B, W] padding"
LOWEST = np.finfo(np.float32).min
GATHERED = """flags = Cast<to=9>(padding) flat = Flatten<axis=2>(flags)
    W = Shape<start=1>(padding) s0 = Range(zero, b, one) s1 = Unsqueeze(s0, after)
    starts = Mul(s1, W) wide = Unsqueeze(keys, leading) places = Add(wide, starts)
    picked = Gather(flat, places) sizes = Shape(places) kept = Reshape(picked, sizes)
    seen = LessOrEqual(keys, rows) both = And(seen, kept) m = Where(both, nil, low) """
FILLED = """LK = Concat<axis=0>(L, K)
    full = ConstantOfShape<value=float[1]{-3.4028235e38}>(LK)
    upper = Trilu(full, one) later = Greater(keys, rows) factor = Cast<to=1>(later)
    causal = Mul(upper, factor) c4 = Unsqueeze(causal, front)
    all = Concat<axis=0>(B, ones) c = Expand(c4, all) """
PADDED = """p4 = Unsqueeze(padding, middle) pf = Cast<to=1>(p4) sum = Add(c, pf)
    hide = Equal(sum, nil) m = Where(hide, low, c) """


def decoder(body, inputs=DECODER, outputs="y", **more):
    axes = {"last": [-1], "after": [1, 2, 3], "leading": [0, 1, 2], "front": [0, 1]}
    axes |= {"middle": [1, 2], "ones": [1, 1, 1], "first": [0]}
    numbers = {"zero": 0, "one": 1, "nil": 0.0, "low": LOWEST}
    return build(inputs, POSITIONS + body, outputs, **axes, **numbers, **more)


def steps(spare=0):
    """A prompt and later steps. Padding on the left leaves some queries no key."""
    for length, past in [(4, 0), (1, 3), (3, 2)]:
        padding = np.ones((3, past + length + spare), np.int64)
        padding[0, :2], padding[1, -1], padding[2, 0] = 0, 0, 2
        q, cache = randn(3, 2, length, 4), randn(3, 2, past, 4)
        yield {"q": q, "past": cache, "padding": padding}


@pytest.mark.parametrize("spare", [0, 2])
def test_padding_that_is_gathered_key_by_key_is_a_slice(spare):
    found = calls(decoder(QUERIES + GATHERED + ATTEND), *steps(spare))
    assert found["arange"] == 2 and not {"reshape", "add"} & found.keys()


def test_padding_that_is_indexed_by_sample_and_key_is_a_slice():
    """As the dynamo exporter writes it."""
    body = """flags = Cast<to=9>(padding) s0 = Range(zero, b, one)
        s1 = Unsqueeze(s0, after) wide = Unsqueeze(keys, leading)
        both = Max(s1, wide) sizes = Shape(both) i = Expand(s1, sizes)
        j = Expand(wide, sizes) i5 = Unsqueeze(i, last) j5 = Unsqueeze(j, last)
        pairs = Concat<axis=-1>(i5, j5) y = GatherND(flags, pairs)"""
    assert calls(decoder(body), *steps(spare=1)) == {"getitem": 1, "to": 1}


def test_padding_that_is_gathered_in_another_order_stays():
    body = GATHERED.replace("Unsqueeze(keys, leading)", "Unsqueeze(at, leading)")
    body = body.replace("And(seen, kept)", "Identity(kept)")
    model = decoder(QUERIES + body + "y = Neg(m)")
    assert calls(model, *steps())["arange"] == 2 and find(model, "add")


def test_positions_after_the_cache_are_one_range():
    body = "r = Range(zero, l, one) y = Add(r, o)"
    assert calls(decoder(body), *steps()) == {"arange": 1}


def test_a_padding_mask_needs_no_reshape_to_its_own_rows():
    body = "s = Concat<axis=0>(B, last) r = Reshape(padding, s) y = Neg(r)"
    assert calls(decoder(body), *steps()) == {"neg": 1}


def test_a_filled_triangle_with_padding_is_made_from_flags():
    found = calls(decoder(QUERIES + FILLED + PADDED + ATTEND), *steps())
    assert found["or_"] == 1
    assert not {"full", "triu", "masked_fill", "expand"} & found.keys()


def test_a_triangle_stays_if_it_hides_less_than_the_flags():
    earlier = (
        "back = Sub(keys, n) at = Slice(back, first, L) rows = Unsqueeze(at, last) "
    )
    model = decoder(earlier + FILLED + "y = Neg(c)")
    assert calls(model, *steps())["triu"] == 1


def test_a_causal_mask_without_padding_is_boolean():
    ones = "BK = Concat<axis=0>(B, K) u = ConstantOfShape<value=float[1]{1}>(BK) "
    body = ones + PADDED.replace("(padding,", "(u,")
    model = decoder(QUERIES + FILLED + body + ATTEND)
    calls(model, *steps())
    [attention] = find(model, "scaled_dot_product_attention")
    assert op_name(attention.kwargs["attn_mask"]) == "le"


def test_a_position_bias_is_filled_where_the_keys_come_later():
    bias = """far = Sub(rows, keys) steps = Abs(far) e = Gather(bias_weight, steps)
        e3 = Transpose<perm=[2, 0, 1]>(e) m = Add(e3, c) """
    model = decoder(QUERIES + FILLED + bias + ATTEND, bias_weight=randn(8, 2))
    found = calls(model, *steps())
    assert found["masked_fill"] == 1 and "attention.limit_mask" not in found


def test_a_longer_mask_is_cut_once_for_all_layers():
    inputs = """float[B, 2, L, 4] q, float[B, 2, P, 4] past, float[B, 2, P, 4] other,
        float[B, 1, L, W] mask"""
    first = "m = Slice(mask, first, K, last) " + ATTEND
    second = """ k2 = Concat<axis=2>(other, y) K2 = Shape<start=2, end=3>(k2)
        m2 = Slice(mask, first, K2, last) t2 = Transpose<perm=[0, 1, 3, 2]>(k2)
        s2 = MatMul(y, t2) z2 = Add(s2, m2) p2 = Softmax(z2) y2 = MatMul(p2, k2)"""
    feeds = {"q": randn(2, 2, 3, 4), "past": randn(2, 2, 2, 4)}
    feeds |= {"other": randn(2, 2, 2, 4), "mask": randn(2, 1, 3, 7)}
    model = decoder(first + second, inputs, "y2")
    calls(model, feeds)
    attentions = find(model, "scaled_dot_product_attention")
    assert len({call.kwargs["attn_mask"] for call in attentions}) == 1


def test_inverted_padding_is_one_comparison():
    body = """p4 = Unsqueeze(padding, middle) s4 = Concat<axis=0>(B, unit, L, K)
        wide = Expand(p4, s4) pf = Cast<to=1>(wide) gone = Sub(whole, pf)
        hide = Cast<to=9>(gone) m = Where(hide, low, gone) """
    inputs = DECODER.replace("[B, W]", "[B, ?]")
    found = calls(decoder(body + ATTEND, inputs, unit=[1], whole=1.0), *steps())
    assert found["ne"] == 1 and not {"sub", "masked_fill"} & found.keys()


def test_positions_are_not_repeated_for_each_sample():
    body = """at = Range(o, n, one) row = Unsqueeze(at, first)
        times = Concat<axis=0>(B, unit) all = Tile(row, times)
        e = Gather(table_weight, all) x = Gather<axis=1>(q, zero) y = Add(x, e)"""
    model = decoder(body, unit=[1], table_weight=randn(8, 4))
    assert "repeat" not in calls(model, *steps())


# As transformers built its masks until version 4.38.
SQUARE = """LL = Concat<axis=0>(L, L) r = Range(zero, l, one) next = Add(r, one)
    full = ConstantOfShape<value=float[1]{-3.4028235e38}>(LL)
    L1 = Concat<axis=0>(L, unit) ends = Reshape(next, L1) seen = Less(r, ends)
    square = Where(seen, nil, full) LP = Concat<axis=0>(L, P)
    cached = ConstantOfShape<value=float[1]{0}>(LP)
    causal = Concat<axis=-1>(cached, square) c = Unsqueeze(causal, front)
    p4 = Unsqueeze(padding, middle) pf = Cast<to=1>(p4) gone = Sub(whole, pf)
    hide = Cast<to=9>(gone) low4 = Where(hide, low, gone) again = Cast<to=9>(low4)
    m = Where(again, low, c) """


def test_a_square_beside_zeros_for_the_cache_is_made_from_flags():
    found = calls(decoder(SQUARE + ATTEND, unit=[1], whole=1.0), *steps())
    assert found["or_"] == found["cat"] == 1
    assert not {"full", "zeros", "masked_fill"} & found.keys()


@pytest.mark.parametrize(
    "change",
    [
        ("Add(r, one)", "Add(r, two)"),
        ("(cached, square)", "(square, cached)"),
        ("Where(again, low, c)", "Where(again, whole, c)"),
    ],
)
def test_other_masks_of_that_make_keep_their_values(change):
    body = SQUARE.replace(*change) + "y = Identity(m)"
    calls(decoder(body, unit=[1], whole=1.0, two=2), *steps())


def test_queries_are_a_column_of_positions():
    body = "at = Range(o, n, one) rows = Reshape(at, column) y = Greater(keys, rows)"
    found = calls(decoder(body, column=[-1, 1]), *steps())
    assert found == {"arange": 2, "getitem": 1, "gt": 1}


def test_a_column_of_other_numbers_keeps_its_reshape():
    body = "rows = Reshape(padding, column) y = Greater(keys, rows)"
    assert calls(decoder(body, column=[-1, 1]), *steps())["reshape"] == 1
