import numpy as np
import pytest
import torch

from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.notes import notes
from tests.passes.support import build, calls, find, randn
from tests.support import arguments, check

SDPA = "scaled_dot_product_attention"
NAN = "attention.nan_without_keys"
LOWEST = np.finfo(np.float32).min
QKV = "float[B, 2, N, 4] q, float[B, 2, N, 4] k, float[B, 2, N, 4] v"
KEYS = "t = Transpose<perm=[0, 1, 3, 2]>(k) "
SCORES = KEYS + "u = MatMul(q, t) s = Mul(u, half) "
PLAIN = " p = Softmax(z) y = MatMul(p, v)"
GUARDED = " p = Softmax(z) n = IsNaN(p) g = Where(n, zero, p) y = MatMul(g, v)"
NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "root": 0.5**0.5}
# The second sequence is masked altogether.
FLAGS = np.array([[1, 1, 0], [0, 0, 0]], bool).reshape(2, 1, 1, 3)


def feeds(**more):
    return {name: randn(2, 2, 3, 4, seed=ord(name)) for name in "qkv"} | more


def attention(body, inputs=QKV, outputs="y", **constants):
    return build(inputs, body, outputs, **NUMBERS, **constants)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (SCORES + "z = Identity(s)", {}),
        (KEYS + "u = MatMul(q, t) z = Div(u, two)", {}),
        (KEYS + "a = Mul(half, q) z = MatMul(a, t)", {}),
        (KEYS + "a = Mul(q, root) b = Mul(t, root) z = MatMul(a, b)", {}),
        ("b = Mul(k, half) t = Transpose<perm=[0, 1, 3, 2]>(b) z = MatMul(q, t)", {}),
        (KEYS + "z = MatMul(q, t)", {"scale": 1.0}),
        (KEYS + "a = Mul(q, half) u = MatMul(a, t) z = Div(u, two)", {"scale": 0.25}),
        ('u = Einsum<equation="bhid,bhjd->bhij">(q, k) z = Mul(u, half)', {}),
    ],
)
def test_scales(body, options):
    model = attention(body + PLAIN)
    assert calls(model, feeds()) == {SDPA: 1}
    [node] = find(model, SDPA)
    assert (node.kwargs, notes(node).origin.op) == (options, "Softmax")


def test_a_scale_computed_from_the_head_size():
    body = """d = Shape<start=-1>(q) f = Cast<to=1>(d) r = Sqrt(f) i = Div(one, r)
        h = Sqrt(i) a = Mul(q, h) b = Mul(t, h) z = MatMul(a, b)"""
    model = attention(KEYS + body + PLAIN, QKV.replace("4", "D"))
    assert calls(model, feeds()) == {SDPA: 1}


def test_the_dynamo_exporters_transposition():
    body = """f = Reshape(k, flat) e = Transpose<perm=[0, 2, 1]>(f) t = Reshape(e, back)
        u = MatMul(q, t) z = Mul(u, half)"""
    inputs = QKV.replace("B", "2").replace("N", "3")
    model = attention(body + PLAIN, inputs, flat=[-1, 3, 4], back=[2, 2, 4, 3])
    assert calls(model, feeds()) == {SDPA: 1}


def test_operands_read_alike_and_in_order():
    heads = " ".join(
        f"{n}0 = MatMul(x, {n}_weight) {n}1 = Reshape({n}0, heads)" for n in "vkq"
    )
    body = """ q = Transpose<perm=[0, 2, 1, 3]>(q1) v = Transpose<perm=[0, 2, 1, 3]>(v1)
        t = Transpose<perm=[0, 2, 3, 1]>(k1) u = MatMul(q, t) z = Mul(u, half)"""
    weights = {f"{n}_weight": randn(8, 8, seed=ord(n)) for n in "qkv"}
    model = attention(
        heads + body + PLAIN, "float[B, N, 8] x", heads=[0, 0, 2, 4], **weights
    )
    calls(model, {"x": randn(2, 3, 8)})
    [node] = find(model, SDPA)
    assert [(op_name(x), x.args[1:], notes(x).name) for x in node.args] == [
        ("transpose", (1, 2), name) for name in "qkv"
    ]
    assert list(node.args) == sorted(node.args)


MASKS = {
    "added": "a = Where(m, zero, low) z = Add(s, a)",
    "inverted": "i = Not(m) a = Where(i, low, zero) z = Add(a, s)",
    "kept": "z = Where(m, s, low)",
    "filled": "i = Not(m) z = Where(i, low, s)",
}


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("ending", [PLAIN, GUARDED])
@pytest.mark.parametrize("low", [-np.inf, LOWEST, -100.0])
def test_masks_keep_fully_masked_rows(form, ending, low):
    model = attention(
        SCORES + MASKS[form] + ending, QKV + ", bool[B, 1, 1, N] m", low=low
    )
    found = calls(model, feeds(m=FLAGS))
    if low == -np.inf:  # a plain softmax gives NaN there, and torch gives zeros
        assert found == {SDPA: 1} | ({} if ending == GUARDED else {NAN: 1})
    else:  # adding a small number isn't assigning it
        assert (SDPA in found) == (low == LOWEST or form in ("added", "inverted"))


def test_a_mask_of_the_lowest_float():
    body = "f = Cast<to=1>(m) i = Sub(one, f) a = Mul(i, low) z = Add(s, a)"
    model = attention(SCORES + body + PLAIN, QKV + ", int64[B, 1, 1, N] m", low=LOWEST)
    assert SDPA in calls(model, feeds(m=FLAGS.astype(np.int64)))


@pytest.mark.parametrize(
    ("low", "fuses"), [(-2.0, True), (-1e4, False), (LOWEST, True)]
)
def test_two_masks_may_overflow_but_not_round(low, fuses):
    body = "a = Where(m, zero, low) b = Add(s, a) z = Add(b, a)"
    model = attention(SCORES + body + PLAIN, QKV + ", bool[B, 1, 1, N] m", low=low)
    assert (SDPA in calls(model, feeds(m=FLAGS))) == fuses


@pytest.mark.parametrize("ending", [GUARDED, PLAIN])
@pytest.mark.parametrize("low", [-np.inf, LOWEST, -1.0])
def test_an_input_may_hold_minus_infinity(ending, low):
    model = attention(SCORES + "z = Add(s, m)" + ending, QKV + ", float[B, 1, 1, N] m")
    found = calls(model, feeds(m=np.where(FLAGS, 0, low).astype(np.float32)))
    assert (SDPA in found, NAN in found) == (True, ending == PLAIN)


@pytest.mark.parametrize(
    ("diagonal", "options"),
    [(0, ["is_causal"]), (1, ["attn_mask"]), (-1, ["attn_mask"])],
)
def test_fixed_masks(diagonal, options):
    mask = np.where(np.tri(3, k=diagonal), 0, -np.inf).astype(np.float32)
    model = attention(
        SCORES + "z = Add(s, mask)" + PLAIN, QKV.replace("N", "3"), mask=mask
    )
    calls(model, feeds())
    assert [list(node.kwargs) for node in find(model, SDPA)] == [options]


@pytest.mark.parametrize(("diagonal", "fuses"), [(1, True), (0, False)])
def test_a_causal_mask_of_any_length(diagonal, fuses):
    body = """shape = Shape<start=2>(s)
        f = ConstantOfShape<value=float[1] {-inf}>(shape)
        a = Trilu(f, diagonal) z = Add(s, a)"""
    model = attention(SCORES + body + PLAIN, diagonal=diagonal)
    assert (calls(model, feeds()) == {SDPA: 1}) == fuses


def test_a_causal_mask_cut_from_a_buffer():
    body = """ends = Shape<start=2>(s) c = Slice(mask, starts, ends, axes)
        e = Equal(c, zero) z = Where(e, low, s)"""
    mask = np.tri(16, dtype=np.float32)[None, None]
    model = attention(
        SCORES + body + PLAIN, mask=mask, starts=[0, 0], axes=[2, 3], low=-np.inf
    )
    assert calls(model, feeds()) == {SDPA: 1}


@pytest.mark.parametrize(
    ("declared", "shape", "fuses"),
    [
        ("N", (3,), True),
        ("5, 1, 1, 1, N", (5, 1, 1, 1, 3), False),
        ("C, 1, 1, N", (5, 1, 1, 3), False),
    ],
)
def test_a_mask_must_not_enlarge_the_scores(declared, shape, fuses):
    model = attention(SCORES + "z = Add(s, m)" + GUARDED, f"{QKV}, float[{declared}] m")
    given = {name: x[:1] for name, x in feeds().items()} | {"m": randn(*shape)}
    assert (SDPA in calls(model, given)) == fuses


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("z = Identity(s)" + PLAIN, "y, p"),
        ("z = Identity(s)" + PLAIN, "y, u"),
        ("p = Softmax<axis=2>(s) y = MatMul(p, v)", "y"),
        ("z = Tanh(s)" + PLAIN, "y"),
        ("z = Mul(s, s)" + PLAIN, "y"),
    ],
)
def test_declines(body, outputs):
    assert SDPA not in calls(attention(SCORES + body, outputs=outputs), feeds())


def test_layers_share_one_mask():
    second = """ a2 = Where(m, zero, low) u2 = MatMul(y, t) z2 = Add(u2, a2)
        p2 = Softmax(z2) y2 = MatMul(p2, v)"""
    body = SCORES + MASKS["added"] + PLAIN + second
    model = attention(body, QKV + ", bool[B, 1, 1, N] m", "y2", low=LOWEST)
    assert calls(model, feeds(m=FLAGS)) == {"invert": 1, "to": 1, "mul": 1, SDPA: 2}


def test_a_softmax_in_wider_precision():
    body = """u = MatMul(q, t) w = Cast<to=1>(u) s = Softmax(w) p = Cast<to=10>(s)
        y = MatMul(p, v)"""
    model = attention(KEYS + body, QKV.replace("float", "float16"))
    halves = {name: x.astype(np.float16) for name, x in feeds().items()}
    # A few steps of float16, whose spacing near 1 is 1e-3.
    assert calls(model, halves, rtol=4e-3, atol=4e-3) == {SDPA: 1}


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (5, 4), (5, 2)],
        [(2, 3, 3, 4), (2, 1, 5, 4), (2, 1, 5, 4)],
        [(1, 1, 3, 4), (2, 3, 5, 4), (2, 3, 5, 4)],
        [(1, 3, 3, 4), (1, 3, 5, 4), (2, 3, 5, 4)],
        [(2, 1, 3, 3, 4), (2, 2, 1, 5, 4), (2, 2, 1, 5, 6)],
    ],
)
def test_operands_that_broadcast(shapes):
    given = {n: randn(*s, seed=ord(n)) for n, s in zip("qkv", shapes, strict=True)}
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in given.items())
    *batch, rows, columns = range(len(shapes[0]))
    body = f"""t = Transpose<perm={[*batch, columns, rows]}>(k) u = MatMul(q, t)
        a = Where(m, zero, low) z = Add(u, a)"""
    model = attention(body + GUARDED, inputs + ", bool[3, 1] m", low=-np.inf)
    mask = np.array([[True], [False], [True]])
    assert calls(model, given | {"m": mask}) == {SDPA: 1}


@pytest.mark.parametrize(("rows", "fuses"), [("N", True), ("M", False)])
def test_a_mask_of_unknown_length_fits_if_there_is_a_value_for_each_key(rows, fuses):
    inputs = QKV.replace("N, 4] v", f"{rows}, 4] v") + ", float[B, 1, 1, K] m"
    model = attention(SCORES + "z = Add(s, m)" + GUARDED, inputs)
    assert (calls(model, feeds(m=randn(2, 1, 1, 3))) == {SDPA: 1}) == fuses


@pytest.mark.parametrize(
    "masking",
    [
        MASKS["added"],
        MASKS["kept"],
        "f = Cast<to=1>(m) i = Sub(one, f) a = Mul(i, low) z = Add(s, a)",
        "b = Where(m, zero, low) a = Where(m, b, low) z = Add(s, a)",
    ],
)
def test_a_mask_survives_the_scaling_in_cuda_kernels(masking, monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    scaled = []

    def spy(*operands, attn_mask, **options):
        scaled.append(attn_mask * np.log2(np.e))
        return attend(*operands, attn_mask=attn_mask, **options)

    model = attention(
        SCORES + masking + PLAIN, QKV + ", bool[B, 1, 1, N] m", low=LOWEST
    )
    module = check(model, feeds(m=FLAGS))
    monkeypatch.setattr(torch.nn.functional, SDPA, spy)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        *operands, flags = arguments(model, feeds(m=FLAGS))
        module.to(dtype)(*(x.to(dtype) for x in operands), flags)
    assert [bool(mask.isfinite().all()) for mask in scaled] == [True] * 3


def test_a_mask_fits_caches_that_are_declared_alike():
    inputs = """float[B, 2, N, 4] q, float[B, 2, P, 4] old, float[B, 2, P, 4] other,
        bool[B, 1, 1, P] seen, bool[B, 1, 1, N] new"""
    body = """k = Concat<axis=2>(old, q) v = Concat<axis=2>(other, q)
        m = Concat<axis=3>(seen, new)"""
    model = attention(body + SCORES + MASKS["added"] + GUARDED, inputs, low=-np.inf)
    given = {name: randn(2, 2, 3, 4, seed=i) for i, name in enumerate(["q", "old"])}
    given |= {"other": randn(2, 2, 3, 4, seed=2), "seen": FLAGS, "new": ~FLAGS}
    assert SDPA in calls(model, given)


@pytest.mark.parametrize(
    ("axis", "wide", "merged", "fires"),
    [
        (2, [1, 1, 3, 1], [2, 6, 4], True),
        (1, [1, 3, 1, 1], [6, 2, 4], True),
        (1, [1, 3, 1, 1], [2, 6, 4], False),  # that tiles the heads
        (2, [1, 1, 3, 1], [2, 2, 12], False),
    ],
)
def test_repeated_heads(axis, wide, merged, fires):
    body = "a = Unsqueeze(x, axis) b = Expand(a, wide) y = Reshape(b, merged)"
    model = build("float[2, 2, 4] x", body, axis=[axis], wide=wide, merged=merged)
    assert ("repeat_interleave" in calls(model, {"x": randn(2, 2, 4)})) == fires


def test_masks_of_two_depths_keep_their_order():
    body = """a = Where(m, zero, low) b = Where(n, zero, low) both = Add(a, b)
        z = Add(s, both)"""
    inputs = QKV + ", bool[B, 1, 1, N] m, bool[B, 1, 1, N] n"
    model = attention(SCORES + body + PLAIN, inputs, low=LOWEST / 2)
    assert SDPA in calls(model, feeds(m=FLAGS, n=FLAGS[:1].repeat(2, axis=0)))


def test_a_mask_of_zeros_is_dropped():
    body = "a = Constant<value = float[3] {0, 0, 0}>() z = Add(s, a)"
    model = attention(SCORES + body + PLAIN, QKV.replace("N", "3"))
    calls(model, feeds())
    assert [node.kwargs for node in find(model, SDPA)] == [{}]


LAYOUTS = {
    "channels first": """a = Transpose<perm=[0, 1, 3, 2]>(q) u = MatMul(a, k)
        s = Mul(u, half) p = Softmax(s) t = Transpose<perm=[0, 1, 3, 2]>(p)
        y = MatMul(v, t)""",
    "keys as rows": """a = Transpose<perm=[0, 1, 3, 2]>(q) s = MatMul(k, a)
        p = Softmax<axis=2>(s) t = Transpose<perm=[0, 1, 3, 2]>(p) y = MatMul(t, v)""",
    "keys as rows, masked": """a = Transpose<perm=[0, 1, 3, 2]>(q) u = MatMul(k, a)
        s = Add(u, m) p = Softmax<axis=2>(s) y = MatMul(v, p)""",
    "flax": """a = Div(q, two) s = Einsum<equation="...qhd,...khd->...hqk">(a, k)
        z = Add(s, m) p = Softmax(z)
        y = Einsum<equation="...hqk,...khd->...qhd">(p, v)""",
    "keras": """s = Einsum<equation="aecd,abcd->acbe">(k, q) p = Softmax(s)
        y = Einsum<equation="acbe,aecd->abcd">(p, v)""",
    "heads last": """u = Einsum<equation="bihd,bjhd->bijh">(q, k) s = Add(u, m)
        p = Softmax<axis=2>(s) y = Einsum<equation="bjhd,bijh->hbdi">(v, p)""",
    "turned scores": """t = Transpose<perm=[0, 1, 3, 2]>(k) u = MatMul(q, t)
        s = Transpose<perm=[1, 0, 3, 2]>(u) p = Softmax(s) y = MatMul(p, v)""",
    "heads in the batch": """a = Reshape(q, three) b = Reshape(k, three)
        t = Transpose<perm=[0, 2, 1]>(b) u = MatMul(a, t) w = Reshape(u, five)
        r = Reshape(w, four) s = Mul(r, half) z = Add(s, m) p = Softmax(z)
        f = Reshape(p, three) c = Reshape(v, three) y = MatMul(f, c)""",
    "heads for the mask alone": """a = Reshape(q, three) b = Reshape(k, three)
        u = MatMul(a, b) r = Reshape(u, four) z = Add(r, m) f = Reshape(z, three)
        p = Softmax(f) c = Reshape(v, three) y = MatMul(p, c)""",
}


def cubic(body):
    """All sizes are equal, so that only the values tell one axis from another."""
    given = {name: randn(3, 3, 3, 3, seed=ord(name)) for name in "qkv"}
    inputs = ", ".join(f"float[3, 3, 3, 3] {name}" for name in given)
    shapes = {"three": [9, 3, 3], "four": [3, 3, 3, 3], "five": [3, 3, 3, 3, 1]}
    model = attention(body, inputs + ", float[3, 1, 3] m", **shapes)
    return calls(model, given | {"m": randn(3, 1, 3)})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_order_of_axes(layout):
    found = cubic(LAYOUTS[layout])
    assert SDPA in found
    assert not {"matmul", "einsum", "softmax", "mul", "truediv"} & set(found)


@pytest.mark.parametrize(
    ("layout", "old", "new"),
    [
        ("channels first", "Softmax(s)", "Softmax<axis=2>(s)"),
        ("keras", "aecd,abcd->acbe", "aecd,abcd->aceb"),
        ("keras", "aecd,abcd->acbe", "aecd,abcd->abce"),
        ("keras", "acbe,aecd->abcd", "aceb,aecd->abcd"),
        ("keras", "acbe,aecd->abcd", "acbe,aecd->abd"),
        ("turned scores", "[1, 0, 3, 2]", "[0, 2, 1, 3]"),
        ("heads in the batch", "Mul(r, half)", "Mul(r, m)"),
    ],
)
def test_other_orders_are_right_whether_or_not_they_fuse(layout, old, new):
    found = cubic(LAYOUTS[layout].replace(old, new))
    assert (SDPA in found) == new.endswith("aceb")


def test_a_scale_before_the_heads_are_split():
    body = """a = Mul(x, half) b = Reshape(a, heads) q = Transpose<perm=[0, 2, 1, 3]>(b)
        t = Transpose<perm=[0, 1, 3, 2]>(k) z = MatMul(q, t)"""
    inputs = QKV.replace("[B, 2, N, 4] q", "[B, N, 8] x")
    model = attention(body + PLAIN, inputs, heads=[0, 0, 2, 4])
    given = feeds(x=randn(2, 3, 8))
    del given["q"]
    assert calls(model, given) == {"reshape": 1, "transpose": 1, SDPA: 1}


CHOSEN = """i = Not(m) a = Cast<to=1>(m) b = Cast<to=1>({}) c = Mul(a, s)
    d = Mul(low, b) z = Add(c, d)"""


@pytest.mark.parametrize(("other", "fuses"), [("i", True), ("m", False)])
def test_a_choice_as_tf2onnx_writes_it(other, fuses):
    body = SCORES + CHOSEN.format(other) + PLAIN
    model = attention(body, QKV + ", bool[B, 1, 1, N] m", low=-2.4e38)
    assert (SDPA in calls(model, feeds(m=FLAGS))) == fuses


@pytest.mark.parametrize(
    ("low", "zeroing", "fuses"),
    [
        (LOWEST, "g = Where(m, p, zero)", True),
        (-1e9, "f = Cast<to=1>(m) g = Mul(p, f)", True),
        (-np.inf, "f = Cast<to=1>(m) g = Mul(p, f)", False),
        (LOWEST, "g = Where(m, zero, p)", False),
    ],
)
@pytest.mark.parametrize("bias", ["b = Identity(s)", "r = Tanh(t2) b = Add(s, r)"])
def test_hidden_keys_get_zeros_after_the_softmax(low, zeroing, fuses, bias):
    """As in DeBERTa, which also adds scores for the positions."""
    body = f"""t2 = MatMul(v, t) {bias} z = Where(m, b, low) p = Softmax(z) {zeroing}
        y = MatMul(g, v)"""
    model = attention(SCORES + body, QKV + ", bool[B, 1, 1, N] m", low=low)
    found = calls(model, feeds(m=FLAGS))
    assert (SDPA in found, NAN in found) == (fuses, False)


@pytest.mark.parametrize(("low", "fuses"), [(LOWEST, 1), (-np.inf, 1), (-1e9, 0)])
def test_a_bias_and_then_a_choice(low, fuses):
    body = "r = MatMul(v, t) b = Add(s, r) i = Not(m) z = Where(i, low, b)"
    model = attention(SCORES + body + PLAIN, QKV + ", bool[B, 1, 1, N] m", low=low)
    assert calls(model, feeds(m=FLAGS)).get(SDPA, 0) == fuses


@pytest.mark.parametrize(("axis", "fuses"), [(3, True), (2, False)])
def test_weights_that_are_masked_and_scaled_again(axis, fuses):
    body = """p = Softmax(s) f = Cast<to=1>(m) kept = Mul(p, f)
        t2 = ReduceSum(kept, axis) some = Greater(t2, zero) d = Where(some, t2, one)
        r = Div(kept, d) g = Where(some, r, zero) y = MatMul(g, v)"""
    model = attention(SCORES + body, QKV + ", bool[B, 1, 1, N] m", axis=[axis])
    assert (calls(model, feeds(m=FLAGS)) == {SDPA: 1}) == fuses


def test_a_bias_in_one_shape_and_a_mask_in_another():
    body = """a = Reshape(q, three) b = Reshape(k, three) c = Reshape(v, three)
        u = MatMul(a, b) bias = Tanh(c) s = Add(u, bias) r = Reshape(s, four)
        z = Add(r, m) p = Softmax(z) f = Reshape(p, three) y = MatMul(f, c)"""
    found = cubic(body)
    assert (SDPA in found, "matmul" in found) == (True, False)


def test_heads_as_tf2onnx_expands_an_einsum():
    """It adds spare axes, and puts the heads into the batch for each product."""
    body = "q = Tanh(x) k = Neg(x) v = Abs(x) " + "".join(
        f"""{x}0 = Reshape({x}, spare) {x}1 = Squeeze({x}0, last)
        {x}2 = Unsqueeze({x}1, second) {x}3 = Transpose<perm=[0, 3, 1, 2, 4]>({x}2)
        {x}4 = Reshape({x}3, flat) """
        for x in "qkv"
    )
    body += """t = Transpose<perm=[0, 2, 1]>(k4) u = MatMul(q4, t)
        r = Reshape(u, scores) e = Squeeze(r, last) z = Mul(e, half) p = Softmax(z)
        f = Reshape(p, rows) o = MatMul(f, v4) y = Reshape(o, heads)"""
    sizes = {"spare": [0, 0, 2, 4, 1], "flat": [-1, 3, 4], "rows": [-1, 3, 3]}
    sizes |= {"scores": [-1, 2, 3, 3, 1], "heads": [-1, 2, 3, 4]}
    model = attention(body, "float[B, 3, 8] x", last=[4], second=[1], **sizes)
    found = calls(model, {"x": randn(2, 3, 8)})
    assert (found["reshape"], found["transpose"], found[SDPA]) == (3, 3, 1)


def test_heads_repeated_by_a_tile():
    body = "a = Unsqueeze(x, axis) b = Tile(a, counts) y = Reshape(b, merged)"
    sizes = {"axis": [2], "counts": [1, 1, 3, 1], "merged": [2, 6, 4]}
    model = build("float[2, 2, 4] x", body, **sizes)
    assert calls(model, {"x": randn(2, 2, 4)}) == {"repeat_interleave": 1}
