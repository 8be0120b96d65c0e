import numpy as np
import pytest

from onnx2fx import verify
from tests.passes.support import build, calls, randn, tensors_of, x_of

FEEDS = x_of(2, 6, 5, 4), x_of(1, 4, 7, 4)
FIRST, LAST = "Transpose<perm=[0, 3, 1, 2]>", "Transpose<perm=[0, 2, 3, 1]>"


def between_convolutions(middle, channels=4, **constants):
    """`middle` makes `b` from `a`, both with their channels last."""
    body = f"""i = {FIRST}(x) c = Conv(i, first) a = {LAST}(c) {middle}
        j = {FIRST}(b) k = Conv(j, second) y = {LAST}(k)"""
    kernels = {"first": randn(4, 4, 1, 1), "second": randn(2, channels, 1, 1)}
    return build("float[N, H, W, 4] x", body, **kernels, **constants)


def left_between(model):
    found = calls(model, *FEEDS)
    assert (found.pop("conv2d"), found.pop("permute")) == (2, 2)
    return sorted(found)


@pytest.mark.parametrize(
    ("middle", "constants", "left"),
    [
        ("r = Relu(a) b = Add(a, r)", {}, ["add", "relu"]),
        ("b = Softmax(a)", {}, ["softmax"]),
        ("b = Mul(a, const_1)", {"const_1": randn(4)}, ["mul"]),
        ("b = Div(a, n)", {"n": [1.0, 2.0, 4.0, 2.0]}, ["truediv"]),
        ("b = PRelu(a, const_1)", {"const_1": randn(1, 1, 4)}, ["prelu"]),
        ("b = Pad(a, n)", {"n": [0, 1, 1, 0] * 2}, []),
        ('b = Pad<mode="reflect">(a, n)', {"n": [0, 1, 2, 0] * 2}, ["pad"]),
        ('b = Resize(a, "", n)', {"n": [1.0, 2.0, 2.0, 1.0]}, ["interpolate"]),
        ('b = Resize(a, "", n)', {"n": [2.0, 1.0, 1.0, 1.0]}, ["resize.resize"]),
        ('b = Pad<mode="edge">(a, n)', {"n": [1, 0, 0, 0] * 2}, ["padding.pad_axes"]),
        (
            "p, q = Split<axis=3, num_outputs=2>(a) b = Concat<axis=-1>(q, p)",
            {},
            ["cat", "chunk", "getitem"],
        ),
        (
            "q = QuantizeLinear<axis=3>(a, s, z) b = DequantizeLinear<axis=3>(q, s, z)",
            {"s": [0.5, 0.25, 1.0, 2.0], "z": np.array([128, 100, 9, 70], np.uint8)},
            ["quantization.dequantize", "quantization.quantize"],
        ),
        (
            """m = ReduceMean<keepdims=0>(a, n) d = MatMul(m, w) s = Sigmoid(d)
            g = Reshape(s, row) b = Mul(a, g)""",
            {"n": [1, 2], "w": randn(4, 4), "row": [-1, 1, 1, 4]},
            ["linear", "mean", "mul", "reshape", "sigmoid"],
        ),
    ],
)
def test_permutes_are_left_only_at_the_ends(middle, constants, left):
    assert left_between(between_convolutions(middle, **constants)) == left


def test_a_volume_is_mirrored_by_torch_once_its_channels_come_first():
    body = """c = Conv(x, first) a = Transpose<perm=[0, 2, 3, 4, 1]>(c)
        p = Pad<mode="reflect">(a, n) t = Transpose<perm=[0, 4, 1, 2, 3]>(p)
        y = Conv(t, second)"""
    kernels = {"first": randn(2, 2, 1, 1, 1), "second": randn(3, 2, 1, 1, 1)}
    model = build("float[N, 2, 4, 4, 4] x", body, n=[0, 1, 2, 1, 0] * 2, **kernels)
    assert calls(model, {"x": randn(2, 2, 4, 4, 4)}) == {"pad": 1, "conv3d": 2}


@pytest.mark.parametrize(
    ("order", "columns", "left"),
    [
        ([0, 2, 3, 4, 1], [0, 0, 15, 4], ["interpolate"]),
        ([0, 2, 3, 4, 1], [0, 0, 5, -1], ["repeat_interleave"]),
        ([0, 3, 2, 4, 1], [0, 0, 15, 4], ["repeat", "repeat_interleave"]),
    ],
)
def test_keras_enlarges_by_repeating(order, columns, left):
    body = f"""a = Unsqueeze(x, three) b = Tile(a, twice) c = Transpose<perm={order}>(b)
        d = Reshape(c, rows) e = Unsqueeze(d, three) f = Tile(e, thrice)
        g = Reshape(f, columns) y = {FIRST}(g)"""
    counts = {"twice": [1, 1, 1, 2, 1], "thrice": [1, 1, 1, 3, 1], "three": [3]}
    sizes = {"rows": [0, 6, 5, 4], "columns": columns}
    found = calls(
        build("float[N, 4, 3, 5] x", body, **counts, **sizes), x_of(2, 4, 3, 5)
    )
    assert found.keys() >= set(left)
    assert (left == ["interpolate"]) == (found == {"interpolate": 1})


@pytest.mark.parametrize(("name", "shape"), [("ls.gamma", (4,)), ("val_3", (4, 1, 1))])
def test_a_named_weight_keeps_its_shape(name, shape):
    model = between_convolutions("b = Mul(a, w)", w=randn(4))
    model.graph.initializer[-1].name = model.graph.node[3].input[1] = name
    assert calls(model, *FEEDS)["permute"] == 2
    assert {data.name: data.shape for data in tensors_of(model)}[name] == shape


def test_a_product_needs_its_own_layout():
    model = between_convolutions("m = MatMul(a, w) b = Relu(m)", w=randn(4, 4))
    assert calls(model, *FEEDS)["permute"] == 4


@pytest.mark.parametrize(("modules", "count"), [("aaaaaaa", 2), ("aaabccc", 4)])
def test_permutes_stay_in_their_pytorch_modules(modules, count):
    model = between_convolutions("b = Relu(a)")
    for index, node in enumerate(model.graph.node):
        node.name = f"/{modules[index]}/{node.op_type}_{index}"
    assert calls(model, *FEEDS)["permute"] == count


def test_in_a_body():
    body = f"""y = If(flag) <
        then_branch = yes () => (t) {{ a = {LAST}(x) b = Relu(a) t = {FIRST}(b) }},
        else_branch = no () => (e) {{ e = Neg(x) }}>"""
    model = build("float[N, H, W, 4] x, bool flag", body)
    feeds = [FEEDS[0] | {"flag": np.array(flag)} for flag in (True, False)]
    assert "permute" not in calls(model, *feeds)


def test_sizes_are_read_in_the_new_layout():
    model = between_convolutions(
        """b = Slice(a, starts, ends, axes) s = Shape<start=1, end=3>(b)
        t = Cast<to=1>(s) n = ReduceL2(t)""",
        starts=[1, 2],
        ends=[-1, 9],
        axes=[1, 2],
    )
    model.graph.output.add().name = "t"
    assert calls(model, *FEEDS)["permute"] == 2


def test_verify_compares_only_values_that_kept_their_layout():
    model = between_convolutions("r = Relu(a) b = Softmax<axis=1>(r)")
    assert verify(model, inputs=x_of(4, 4, 4, 4)).ok
