import pytest

from tests.passes.support import build, calls, randn, tensors_of, x_of

FEEDS = x_of(2, 9, 3), x_of(1, 12, 3)


def keras(middle, **constants):
    """`middle` makes `b` from `a`, an image with one row."""
    body = f"""row = Unsqueeze(x, one) a = Transpose<perm=[0, 3, 1, 2]>(row) {middle}
        last = Transpose<perm=[0, 2, 3, 1]>(b) y = Squeeze(last, one)"""
    return build("float[N, T, 3] x", body, one=[1], **constants)


@pytest.mark.parametrize(
    ("middle", "inner"),
    [
        ("b = Conv<pads=[0, 1, 0, 1], strides=[1, 2]>(a, w)", ["conv1d"]),
        ("b = Conv<pads=[0, 4, 0, 0], dilations=[1, 2]>(a, w)", ["pad", "conv1d"]),
        (
            'b = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(a, w)',
            ["windows.pad_same", "conv1d"],
        ),
        ("b = ConvTranspose<strides=[1, 2]>(a, w)", ["conv_transpose1d"]),
        ("b = MaxPool<kernel_shape=[1, 2], strides=[1, 2]>(a)", ["max_pool1d"]),
        ("b = AveragePool<kernel_shape=[1, 3], pads=[0, 1, 0, 1]>(a)", ["avg_pool1d"]),
        (
            """c = Conv(a, w) d = Mul(c, const_1) e = Relu(d)
            b = MaxPool<kernel_shape=[1, 2]>(e)""",
            ["conv1d", "mul", "relu", "max_pool1d"],
        ),
    ],
)
def test_a_row_is_a_sequence(middle, inner):
    model = keras(middle, w=randn(3, 3, 1, 3), const_1=randn(1, 3, 1, 1))
    assert calls(model, *FEEDS) == {"transpose": 2, **dict.fromkeys(inner, 1)}


def test_parallel_convolutions_share_their_row():
    body = """row = Unsqueeze(x, one) a = Transpose<perm=[0, 3, 1, 2]>(row)
        b = Conv(a, w) c = Squeeze(b, two) d = Conv(a, v) e = Squeeze(d, two)
        y = Concat<axis=2>(c, e)"""
    weights = {"w": randn(4, 3, 1, 2), "v": randn(4, 3, 1, 3)}
    model = build("float[N, T, 3] x", body, one=[1], two=[2], **weights)
    assert calls(model, *FEEDS) == {"transpose": 1, "conv1d": 2, "cat": 1}


def test_a_column_is_one_too_and_keeps_its_checkpoints_kernel():
    body = """a = Unsqueeze(x, last) w = Unsqueeze(conv_weight, last)
        b = Conv<strides=[2, 1]>(a, w) y = Squeeze(b, last)"""
    model = build("float[N, 9, T] x", body, last=[3], conv_weight=randn(4, 9, 2))
    assert calls(model, x_of(2, 9, 7)) == {"conv1d": 1}
    assert [data.shape for data in tensors_of(model)] == [(4, 9, 2)]


def test_reshapes_may_add_and_drop_the_row():
    body = "a = Reshape(x, wide) b = Conv(a, w) y = Reshape(b, narrow)"
    sizes = {"wide": [-1, 9, 1, 3], "narrow": [-1, 4, 2]}
    model = build("float[N, 9, 3] x", body, w=randn(4, 9, 1, 2), **sizes)
    assert calls(model, x_of(2, 9, 3)) == {"conv1d": 1}


@pytest.mark.parametrize(("length", "end"), [("T", -1), (7, 15)])
def test_a_cropped_transposed_convolution_with_its_bias(length, end):
    body = """a = Unsqueeze(x, two) b = ConvTranspose<strides=[1, 2]>(a, w)
        c = Slice(b, one, end, three) d = Squeeze(c, two) y = Add(d, const_1)"""
    numbers = {"one": [1], "two": [2], "three": [3], "end": [end]}
    weights = {"w": randn(9, 4, 1, 4), "const_1": randn(4, 1)}
    model = build(f"float[N, 9, {length}] x", body, **numbers, **weights)
    assert calls(model, x_of(2, 9, 7)) == {"conv_transpose1d": 1}


def test_the_length_is_read_from_the_sequence():
    body = """a = Unsqueeze(x, two) b = MaxPool<kernel_shape=[1, 2], strides=[1, 2]>(a)
        n = Shape<start=3>(b) y = Squeeze(b, two)"""
    model = build("float[N, 9, T] x", body, "y, n", two=[2])
    assert "max_pool1d" in calls(model, x_of(2, 9, 7))


@pytest.mark.parametrize(
    "middle",
    [
        "b = Conv<pads=[1, 0, 1, 0]>(a, square)",
        "b = Conv<pads=[1, 0, 0, 0], strides=[2, 1]>(a, w)",
        "b = Conv(a, conv_weight)",
        "c = Conv(a, w) b = Softmax<axis=2>(c)",
    ],
)
def test_an_image_stays_one(middle):
    kernels = {"w": randn(3, 3, 1, 3), "conv_weight": randn(3, 3, 1, 3)}
    model = keras(middle, square=randn(3, 3, 3, 3), **kernels)
    assert "conv2d" in calls(model, *FEEDS)
