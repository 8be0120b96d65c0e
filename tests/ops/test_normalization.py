import numpy as np
import pytest

from tests.support import check, code_of, randn, run_onnxruntime, single

ALL_SHAPES = ["static", "symbolic", "unranked"]


def statistics(*shape):
    """Scale, bias, mean and variance."""
    scale, bias, mean, std = (randn(*shape, seed=seed) for seed in range(1, 5))
    return scale, bias, mean, std * std + 0.1


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (1, 3, 4, 2), (1, 3, 2, 2, 2, 2)])
@pytest.mark.parametrize("shapes", ["static", "unranked"])
def test_batch_norm(shape, shapes):
    attrs = {"fixed": [1, 2, 3, 4], "shapes": shapes, "epsilon": 1e-3}
    check(*single("BatchNormalization", randn(*shape), *statistics(3), **attrs))


def test_batch_norm_of_a_vector():
    check(*single("BatchNormalization", randn(5), *statistics(1), fixed=[1, 2, 3, 4]))


@pytest.mark.parametrize("fixed", [(), (1, 2, 3, 4)])
def test_batch_norm_per_activation(fixed):
    inputs = randn(2, 3, 4, 2), *statistics(3, 4, 2)
    check(*single("BatchNormalization", *inputs, opset=7, spatial=0, fixed=fixed))


@pytest.mark.parametrize(
    ("data", "weights"),
    [(np.float16, np.float32), (np.float32, np.float16), (np.float32, np.float64)],
)
def test_batch_norm_with_mixed_types(data, weights):
    inputs = [randn(2, 3, 4).astype(data), *(s.astype(weights) for s in statistics(3))]
    wide = [each.astype(np.float32) for each in inputs]
    [y] = run_onnxruntime(*single("BatchNormalization", *wide))
    model, feeds = single("BatchNormalization", *inputs, fixed=[1, 2, 3, 4])
    check(model, feeds, expected=[[y.astype(data)]], rtol=2e-3)


@pytest.mark.parametrize(
    "attrs",
    [{"opset": 15, "outputs": 3, "training_mode": 1}, {"opset": 9, "outputs": 5}],
)
def test_batch_norm_in_training(attrs):
    x, (scale, bias, mean, var) = randn(4, 3, 5), statistics(3)
    m, v = x.mean((0, 2)), x.var((0, 2))
    y = (x - m[:, None]) * (scale / np.sqrt(v + 1e-5))[:, None] + bias[:, None]
    expected = [y, mean * 0.8 + m * 0.2, var * 0.8 + v * 0.2, m, v][: attrs["outputs"]]
    inputs = x, scale, bias, mean, var
    model, feeds = single(
        "BatchNormalization", *inputs, fixed=[1, 2, 3, 4], momentum=0.8, **attrs
    )
    check(
        model, feeds, feeds, expected=[expected] * 2
    )  # the statistics stay as they are


@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 3, 4, 2), (2, 3, 1, 1)])
@pytest.mark.parametrize("fixed", [(), (1, 2)])
def test_instance_norm(shape, fixed):
    inputs = randn(*shape), *statistics(3)[:2]
    check(*single("InstanceNormalization", *inputs, fixed=fixed), atol=1e-4)


@pytest.mark.parametrize("shapes", ALL_SHAPES)
@pytest.mark.parametrize(
    ("axis", "weights"),
    [(-1, (4,)), (1, (3, 4)), (1, (4,)), (-1, (1,)), (2, (2, 1, 4))],
)
def test_layer_and_rms_norm(shapes, axis, weights):
    x, (scale, bias, *_) = randn(2, 3, 4), statistics(*weights)
    attrs = {"axis": axis, "shapes": shapes, "fixed": [1, 2], "epsilon": 1e-3}
    check(*single("LayerNormalization", x, scale, bias, outputs=3, **attrs))
    check(*single("RMSNormalization", x, scale, opset=23, **attrs))


@pytest.mark.parametrize(("opset", "count"), [(18, 2), (21, 6)])
@pytest.mark.parametrize("shapes", ALL_SHAPES)
def test_group_norm(opset, count, shapes):
    x, (scale, bias, *_) = randn(2, 6, 5), statistics(count)
    groups = x.reshape(2, 2, -1)
    y = groups - groups.mean(-1, keepdims=True)
    y = (y / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)).reshape(2, count, -1)
    y = (y * scale[:, None] + bias[:, None]).reshape(x.shape)
    attrs = {"opset": opset, "shapes": shapes, "num_groups": 2, "fixed": [1, 2]}
    check(*single("GroupNormalization", x, scale, bias, **attrs), expected=[[y]])


@pytest.mark.parametrize("p", [1, 2])
def test_lp_norm_of_zero_and_tiny_vectors(p):
    x = randn(3, 4) * np.array([[1], [0], [1e-15]], dtype=np.float32)
    check(*single("LpNormalization", x, p=p))
    half = np.array([[0, 0], [0, 2]], dtype=np.float16)
    check(*single("LpNormalization", half, p=p), expected=[[half / 2]])


@pytest.mark.parametrize("attrs", [{}, {"axes": [1, -1]}])
def test_mean_variance_norm(attrs):
    check(*single("MeanVarianceNormalization", randn(2, 3, 4, 5), **attrs))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 3), (1, 5, 2, 3)])
def test_lrn(size, shape):
    x = randn(*shape)
    regions = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(5)]
    sums = np.stack([(region**2).sum(1) for region in regions], axis=1)
    model, feeds = single("LRN", x, size=size, alpha=0.5, beta=0.6, bias=2.0)
    check(model, feeds, expected=[[x / (2 + 0.5 / size * sums) ** 0.6]])


@pytest.mark.parametrize(
    ("op", "count", "attrs", "printed"),
    [
        ("BatchNormalization", 4, {}, "nn.BatchNorm2d(4)"),
        ("InstanceNormalization", 2, {}, "nn.InstanceNorm2d(4, affine=True)"),
        ("LayerNormalization", 2, {}, "nn.LayerNorm(4)"),
        ("RMSNormalization", 1, {}, "nn.RMSNorm(4, eps=1e-5)"),
        ("GroupNormalization", 2, {"num_groups": 2}, "nn.GroupNorm(2, 4)"),
    ],
)
def test_prints_as_a_layer(op, count, attrs, printed):
    inputs = randn(1, 4, 4, 4), *statistics(4)[:count]
    model, _ = single(
        op, *inputs, opset=23, fixed=[1, 2, 3, 4], shapes="symbolic", **attrs
    )
    assert printed in code_of(model)
