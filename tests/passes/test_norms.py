import numpy as np
import pytest

from tests.passes.support import build, calls, randn, tensors_of, x_of

CENTRE = "m = ReduceMean(x, axes) c = Sub(x, m) "
POWER = "s = Pow(c, two) v = ReduceMean(s, axes) e = Add(v, eps) r = Sqrt(e) "
AFFINE = "w = Mul(n, norm_weight) y = Add(w, norm_bias)"
LAYER_NORM = CENTRE + POWER + "n = Div(c, r) " + AFFINE
RMS_NORM = (
    "c = Identity(x) " + POWER + "i = Div(one, r) n = Mul(c, i) y = Mul(norm_weight, n)"
)


def norm(body, axes=(-1,), shape=(4,), x="float[N, 4, 4] x", outputs="y"):
    weights = {"norm_weight": randn(*shape), "norm_bias": randn(*shape, seed=1)}
    return build(x, body, outputs, axes=axes, one=1.0, two=2.0, eps=1e-3, **weights)


@pytest.mark.parametrize(
    ("axes", "shape"), [([-1], (4,)), ([2], (1, 1, 4)), ([1, 2], (4, 4))]
)
def test_layer_norm(axes, shape):
    assert calls(norm(LAYER_NORM, axes, shape), x_of(2, 4, 4)) == {"layer_norm": 1}


def test_layer_norm_that_subtracts_the_mean_twice():
    body = CENTRE + POWER + "d = Sub(x, m) n = Div(d, r) " + AFFINE
    assert calls(norm(body), x_of(2, 4, 4)) == {"layer_norm": 1}


def test_layer_norm_as_tensorflow_writes_it():
    body = (
        CENTRE
        + POWER
        + """i = Reciprocal(r) f = Mul(i, norm_weight) a = Mul(x, f)
        b = Mul(m, f) o = Sub(norm_bias, b) y = Add(a, o)"""
    )
    assert calls(norm(body), x_of(2, 4, 4)) == {"layer_norm": 1}


def test_rms_norm():
    assert calls(norm(RMS_NORM), x_of(2, 4, 4)) == {"rms_norm": 1}


@pytest.mark.parametrize("body", [LAYER_NORM, RMS_NORM])
@pytest.mark.parametrize(
    "change", [{"axes": [1]}, {"x": "float[N, 4, C] x"}, {"outputs": "y, v"}]
)
def test_declines(body, change):
    assert not {"layer_norm", "rms_norm"} & set(
        calls(norm(body, **change), x_of(2, 4, 4))
    )


def test_a_scale_along_another_axis_stays_outside():
    found = calls(norm(LAYER_NORM, shape=(4, 1)), x_of(2, 4, 4))
    assert found == {"layer_norm": 1, "mul": 1, "add": 1}


def group_norm(
    grouping=(0, 2, -1), scale=1.0, shape=(6, 1, 1), channels=6, axes="H, W"
):
    body = """g = Reshape(x, grouping) i = InstanceNormalization(g, ones, zeros)
        shape = Shape(x) n = Reshape(i, shape) """
    return build(
        f"float[N, {channels}, {axes}] x",
        body + AFFINE,
        grouping=grouping,
        ones=np.full(grouping[1], scale, np.float32),
        zeros=np.zeros(grouping[1], np.float32),
        norm_weight=randn(*shape),
        norm_bias=randn(*shape, seed=1),
    )


def test_group_norm():
    model = group_norm()
    assert calls(model, x_of(2, 6, 3, 4), x_of(1, 6, 2, 2)) == {"group_norm": 1}
    layouts = {data.name: data.shape for data in tensors_of(model)}
    assert layouts == {"norm.weight": (6,), "norm.bias": (6,)}


@pytest.mark.parametrize(
    "change", [{"scale": 2.0}, {"grouping": (0, 4, -1)}, {"grouping": (1, 2, -1)}]
)
def test_group_norm_declines(change):
    assert "group_norm" not in calls(group_norm(**change), x_of(2, 6, 3, 4))


def test_group_norm_leaves_a_scale_along_the_width():
    found = calls(group_norm(shape=(6,)), x_of(2, 6, 3, 6))
    assert found == {"group_norm": 1, "mul": 1, "add": 1}


@pytest.mark.parametrize(
    ("reduction", "fuses"), [("ReduceL2", True), ("ReduceL1", False)]
)
@pytest.mark.parametrize("eps", [1e-12, 1.5])
def test_normalize(reduction, fuses, eps):
    body = f"""n = {reduction}(x, axes) c = Clip(n, eps) s = Shape(x) e = Expand(c, s)
        y = Div(x, e)"""
    x = randn(3, 4)
    x[0] = 0
    found = calls(build("float[N, 4] x", body, axes=[1], eps=eps), {"x": x})
    assert (found == {"normalize": 1}) == fuses


@pytest.mark.parametrize(("scale", "fuses"), [(1.0, True), (2.0, False)])
def test_group_norm_with_one_channel_in_each_group(scale, fuses):
    model = group_norm((0, 6, -1), scale, shape=(6, 1), axes="L")
    assert (calls(model, x_of(2, 6, 5)) == {"group_norm": 1}) == fuses


MOMENTS = """q = Mul({0}, {0}) p = ReduceMean(q, axes) k = ReduceMean({0}, axes)
    kk = Mul(k, k) d = Sub(p, kk) v = Relu(d) e = Add(v, eps) r = Sqrt(e) """
SPELLINGS = {
    "flax": CENTRE + MOMENTS.format("x") + "n = Div(c, r) " + AFFINE,
    "keras": CENTRE
    + MOMENTS.format("c")
    + """i = Reciprocal(r) f = Mul(i, norm_weight) w = Mul(c, f)
    y = Add(w, norm_bias)""",
    "pools": "m = GlobalAveragePool(x) c = Sub(x, m) s = Mul(c, c)"
    + " v = GlobalAveragePool(s) e = Add(v, eps) r = Sqrt(e) n = Div(c, r) "
    + AFFINE,
    "scaled first": CENTRE
    + POWER
    + "w = Mul(norm_weight, c) n = Div(w, r) y = Add(n, norm_bias)",
    "negated mean": CENTRE
    + POWER
    + """i = Reciprocal(r) f = Mul(i, norm_weight) a = Mul(x, f)
    g = Neg(m) b = Mul(g, f) o = Add(b, norm_bias) y = Add(a, o)""",
    "axes put back": """k = ReduceMean<keepdims=0>(x, axes) q = Mul(x, x)
    p = ReduceMean<keepdims=0>(q, axes) kk = Mul(k, k) d = Sub(p, kk)
    v = Unsqueeze(d, axes) m = Unsqueeze(k, axes) c = Sub(x, m) e = Add(v, eps)
    r = Sqrt(e) n = Div(c, r) """
    + AFFINE,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_layer_norm(spelling):
    assert calls(norm(SPELLINGS[spelling]), x_of(2, 4, 4)) == {"layer_norm": 1}


@pytest.mark.parametrize(
    ("spelling", "old", "new"),
    [
        ("flax", "Sub(p, kk)", "Add(p, kk)"),
        ("flax", "Mul(k, k)", "Mul(k, p)"),
        ("flax", "Div(c, r)", "Mul(c, r)"),
        ("flax", "Div(c, r)", "Div(x, r)"),
        ("keras", "k = ReduceMean(c", "k = ReduceMean(x"),
        ("negated mean", "Neg(m)", "Identity(m)"),
        ("negated mean", "Add(a, o)", "Sub(a, o)"),
        ("negated mean", "Mul(x, f)", "Mul(c, f)"),
        ("axes put back", "Unsqueeze(d, axes)", "Unsqueeze(d, second)"),
        ("axes put back", "Unsqueeze(k, axes)", "Unsqueeze(k, second)"),
    ],
)
def test_near_misses_of_layer_norm(spelling, old, new):
    body = "second = Constant<value_ints=[1]>() " + SPELLINGS[spelling]
    assert "layer_norm" not in calls(norm(body.replace(old, new)), x_of(2, 4, 4))


@pytest.mark.parametrize(("fill", "fuses"), [(1.0, True), (2.0, False)])
def test_layer_norm_through_a_batch_norm(fill, fuses):
    body = f"""r = Reshape(x, rows) n = Shape<start=1, end=2>(r)
        ones = ConstantOfShape<value=float[1] {{{fill}}}>(n) zeros = ConstantOfShape(n)
        kept = ReduceMean(r, axes) mean = Squeeze(kept, axes) d = Sub(r, kept)
        q = Mul(d, d) variance = ReduceMean<keepdims=0>(q, axes)
        b = BatchNormalization<epsilon=0.001>(r, ones, zeros, mean, variance)
        shape = Shape(x) z = Reshape(b, shape) w = Mul(z, norm_weight)
        y = Add(w, norm_bias)"""
    weights = {"norm_weight": randn(3), "norm_bias": randn(3, seed=1)}
    model = build(
        "float[B, N, 3] x", body, rows=[1, -1, 3, 1], axes=[0, 2, 3], **weights
    )
    assert (calls(model, x_of(2, 4, 3)) == {"layer_norm": 1}) == fuses


@pytest.mark.parametrize(("extreme", "fuses"), [("Min", True), ("Mean", False)])
def test_layer_norm_with_the_guards_of_jax2onnx(extreme, fuses):
    body = f"""m = ReduceMean(x, axes) d = Sub(x, m) low = Reduce{extreme}(x, axes)
        high = ReduceMax(x, axes) level = Equal(low, high) z = Sub(m, m)
        zero = Constant<value_float=0.0>() finite = Equal(z, zero)
        both = And(level, finite) c = Where(both, zero, d) s = Mul(c, c)
        wide = Cast<to=11>(s) p = ReduceMean(wide, axes) v = Cast<to=1>(p)
        e = Add(v, eps) r = Sqrt(e) n = Div(c, r) """
    x = randn(2, 4, 4)
    x[0] = 0.3
    assert (calls(norm(body + AFFINE), {"x": x}) == {"layer_norm": 1}) == fuses


def channels_last(grouping, axes, shape, inside):
    """Keras scales the groups, and Flax the channels once they are joined again."""
    body = "shape = Shape(image) x = Reshape(image, grouping) "
    body += CENTRE + POWER
    if inside:
        body += (
            "n = Div(c, r) " + AFFINE.replace("y =", "o =") + " y = Reshape(o, shape)"
        )
    else:
        body += "o = Div(c, r) n = Reshape(o, shape) " + AFFINE
    weights = {"norm_weight": randn(*shape), "norm_bias": randn(*shape, seed=1)}
    numbers = {"grouping": grouping, "axes": axes, "two": 2.0, "eps": 1e-3}
    model = build("float[N, 6, 6, 6] image", body, **numbers, **weights)
    return set(calls(model, {"image": randn(2, 6, 6, 6)}))


@pytest.mark.parametrize(
    ("grouping", "axes", "shape", "inside", "left"),
    [
        ([0, 6, 6, 2, 3], [1, 2, 4], (2, 3), True, {"group_norm"}),
        ([0, 6, 6, 2, 3], [1, 2, 4], (6,), False, {"group_norm"}),
        ([0, 6, 6, 6, 1], [1, 2, 4], (6,), False, {"instance_norm"}),
        ([0, 6, 6, 6], [1, 2], (6,), False, {"instance_norm"}),
        ([0, 6, 6, 2, 3], [1, 2, 4], (6, 1), False, {"group_norm", "mul", "add"}),
    ],
)
def test_norms_of_channels_that_are_last(grouping, axes, shape, inside, left):
    assert channels_last(grouping, axes, shape, inside) == {"permute", *left}


@pytest.mark.parametrize("axes", [[1, 4], [0, 1, 2], [2, 3, 1], [1, 3, 4]])
def test_other_axes_make_no_group_norm(axes):
    assert "group_norm" not in channels_last([0, 6, 6, 2, 3], axes, (6,), False)


@pytest.mark.parametrize(("eps", "fuses"), [(1e-12, True), (4.0, True), (-1.0, False)])
def test_normalize_as_tensorflow_writes_it(eps, fuses):
    body = """q = Mul(x, x) s = ReduceSum(q, axes) c = Max(s, eps) r = Sqrt(c)
        i = Reciprocal(r) y = Mul(x, i)"""
    x = randn(3, 4)
    x[0] = 0
    found = calls(build("float[N, 4] x", body, axes=[1], eps=eps), {"x": x})
    assert (found == {"normalize": 1}) == fuses
