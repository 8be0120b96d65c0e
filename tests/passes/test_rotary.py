import numpy as np
import pytest
import torch
import torch.nn.functional as F

import onnx2fx
from tests.passes.support import build, calls, exported, find, randn

X = randn(2, 4, 3, 8)


def halves(x):
    half = int(x.shape[-1]) // 2
    return torch.cat([-x[..., half:], x[..., :half]], dim=-1)


def chunks(x):
    a, b = x.chunk(2, dim=-1)
    return torch.cat([-b, a], dim=-1)


def pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)


def swapped(x):
    return torch.cat([-x[..., :4], x[..., 4:]], dim=-1)


def rotated(turn, width, rest=None):
    def function(x):
        angles = x[:, :1, :, :width].tanh()
        part = x[..., :width] if width < 8 else x
        y = part * angles.cos() + turn(part) * angles.sin()
        return torch.cat([y, x[..., rest or width :]], dim=-1) if width < 8 else y

    return exported(function, X, free_axes=(0, 2))


@pytest.mark.parametrize(
    ("turn", "width", "rest", "helper"),
    [
        (halves, 8, None, "apply_rope"),
        (chunks, 8, None, "apply_rope"),
        (pairs, 8, None, "apply_interleaved_rope"),
        (halves, 4, None, "apply_partial_rope"),
        (pairs, 4, None, "apply_partial_interleaved_rope"),
        (halves, 4, 6, "apply_rope"),
        (swapped, 8, None, None),
    ],
)
def test_a_rotation_is_one_call(turn, width, rest, helper):
    found = calls(rotated(turn, width, rest), {"x": X}, {"x": randn(1, 4, 5, 8)})
    helpers = [name for name in found if name.startswith("rotary.")]
    assert helpers == ([f"rotary.{helper}"] if helper else [])


def with_tables(outputs="y"):
    body = """B = Shape<end=1>(ids) s = Concat<axis=0>(B, ones) f = Expand(freq, s)
        row = Unsqueeze(ids, second) r = Cast<to=1>(row) p = MatMul(f, r)
        a = Transpose<perm=[0, 2, 1]>(p) angles = Concat<axis=-1>(a, a)
        cos = Cos(angles) sin = Sin(angles) c = Unsqueeze(cos, second)
        n = Unsqueeze(sin, second) x1, x2 = Split<axis=-1, num_outputs=2>(x)
        m = Neg(x2) t = Concat<axis=-1>(m, x1) u = Mul(x, c) v = Mul(t, n)
        y = Add(u, v)"""
    freq = np.float32(0.3) ** np.arange(12, dtype=np.float32).reshape(1, 12, 1)
    inputs = "float[B, 2, L, 24] x, int64[B, L] ids"
    return build(inputs, body, outputs, freq=freq, ones=[1, 1], second=[1])


FEED = {"x": randn(2, 2, 3, 24), "ids": np.array([[0, 1, 2], [5, 6, 300]])}


def test_angles_are_positions_times_frequencies():
    found = calls(with_tables(), FEED)
    assert found["getitem"] == found["mul"] == 1
    assert not {"matmul", "expand", "unsqueeze"} & found.keys()


def test_tables_that_are_used_elsewhere_keep_their_shape():
    assert calls(with_tables("y, cos"), FEED)["unsqueeze"] == 2


def test_frequencies_load_in_the_shape_that_the_file_gives_them():
    module = onnx2fx.load(with_tables())
    [(key, table)] = module.state_dict().items()
    wanted = 2 * table
    module.load_state_dict({key: wanted.reshape(1, 12, 1)})
    assert torch.equal(module.state_dict()[key], wanted)


def test_frequencies_load_under_the_name_that_the_first_release_made_up():
    model = with_tables()
    model.graph.initializer[0].name = "onnx::Expand_1"
    next(n for n in model.graph.node if n.op_type == "Expand").input[0] = (
        "onnx::Expand_1"
    )
    module, wanted = onnx2fx.load(model), torch.rand(12)
    module.load_state_dict({"table": wanted.reshape(1, 12, 1)})
    assert torch.equal(module.inv_freq, wanted)


def repeated(x, axis):
    batch, heads, length, size = x.shape
    sizes = [batch, heads, length, size]
    sizes.insert(axis, 2)
    return x.unsqueeze(axis).expand(*sizes).reshape(batch, 2 * heads, length, size)


@pytest.mark.parametrize(("axis", "shared"), [(2, True), (1, False)])
def test_repeated_heads_are_left_to_attention(axis, shared):
    """Along axis 1, the heads take turns instead of forming groups."""

    def function(x):
        k, v = repeated(x[:, :2], axis), repeated(-x[:, 2:], axis)
        return F.scaled_dot_product_attention(x, k, v)

    model = exported(function, X, free_axes=(0, 2))
    calls(model, {"x": X})
    [attention] = find(model, "scaled_dot_product_attention")
    assert attention.kwargs.get("enable_gqa", False) == shared


def test_layers_share_the_rows_of_a_fixed_table():
    def layer(n, x):
        return f"""P{n} = Shape<start=1>(past{n}) K{n} = Add(P{n}, L)
        ca{n} = Slice(cos, first, K{n}, first) sa{n} = Slice(sin, first, K{n}, first)
        cb{n} = Gather(ca{n}, ids) sb{n} = Gather(sa{n}, ids)
        c{n} = Unsqueeze(cb{n}, second) s{n} = Unsqueeze(sb{n}, second)
        a{n}, b{n} = Split<axis=-1, num_outputs=2>({x}) m{n} = Neg(b{n})
        t{n} = Concat<axis=-1>(m{n}, a{n}) u{n} = Mul({x}, c{n}) v{n} = Mul(t{n}, s{n})
        y{n} = Add(u{n}, v{n}) """

    inputs = (
        "float[B, 2, L, 24] x, int64[B, L] ids, float[B, P] past0, float[B, P] past1"
    )
    body = "L = Shape<start=1>(ids) " + layer(0, "x") + layer(1, "y0")
    angles = np.outer(np.arange(16), np.tile(0.5 ** np.arange(12), 2))
    tables = {"cos": np.cos(angles).tolist(), "sin": np.sin(angles).tolist()}
    model = build(inputs, body, "y1", first=[0], second=[1], **tables)
    feed = FEED | {"ids": np.array([[4, 5, 6], [0, 1, -1]])}
    found = calls(model, feed | {"past0": randn(2, 4), "past1": randn(2, 4)})
    assert found["unsqueeze"] == found["rotary.apply_rope"] == 2
