import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import onnx2fx
from tests.passes.support import build, calls, exported, randn
from tests.support import check, code_of

ASSIGNED = "assignment.assigned"
X = {"x": randn(2, 4, 6)}


def grid(*picks):
    return np.stack(np.meshgrid(*picks, indexing="ij"), axis=-1)


def lines(model, **options):
    code = code_of(model, **options)
    body = code[code.index("def forward") : code.index("def load")]
    return [line.strip() for line in body.strip().splitlines()[1:]]


@pytest.mark.parametrize(
    ("picks", "key"),
    [
        (([0, 1], range(4), [0, 1]), "[..., :2]"),
        (([0, 1], [1, 3]), "[:, 1::2]"),
        (([0, 1], [-2, -1]), "[:, -2:]"),
        (([1], [1, 2]), "[1, 1:3]"),
        (([0, 1], [2]), "[:, 2:3]"),
        (([0, 1], [0, 1, 3]), None),
        (([0, 1], [2, 1]), None),
        (([0, 1], [-1, 0]), None),
    ],
)
def test_a_stored_grid_is_a_slice(picks, key):
    rows = grid(*picks)
    new = randn(*rows.shape[:-1], *(2, 4, 6)[len(picks) :])
    inputs = f"float[2, 4, 6] x, float{list(new.shape)} z"
    model = build(inputs, "y = ScatterND(x, rows, z)", rows=rows)
    assert ("index_put" in calls(model, X | {"z": new})) == (key is None)
    assert key is None or lines(model)[:2] == ["x = x.clone()", f"x{key} = z"]


@given(st.data())
def test_any_grid_in_any_shape(data):
    picks = [
        range(-size, size)[data.draw(st.slices(2 * size))][:size]
        for size in (2, 4, 6)[: data.draw(st.integers(1, 3))]
    ]
    rows = grid(*(np.array(each or [0]) for each in picks))
    rows = rows.transpose(*data.draw(st.permutations(range(len(picks)))), -1)
    if data.draw(st.booleans()):
        rows = rows.reshape(*(n for n in rows.shape[:-1] if n > 1), 1, len(picks))
    flat = rows.reshape(-1, len(picks)) % (2, 4, 6)[: len(picks)]
    if len(np.unique(flat, axis=0)) == len(flat):
        new = randn(*rows.shape[:-1], *(2, 4, 6)[len(picks) :])
        sizes = data.draw(st.sampled_from(["2, 4, 6", "A, B, C"]))
        inputs = f"float[{sizes}] x, float{list(new.shape)} z"
        check(build(inputs, "y = ScatterND(x, rows, z)", rows=rows), X | {"z": new})


def several_writes(x):
    y = x.clone()
    y[:, :, :2] = x[:, :, 1:3].sin()
    y[:, 1, 3:] = 0.5
    return y


@pytest.mark.parametrize("axes", [(), (0, 2)])
def test_a_run_of_assignments_has_one_copy(axes):
    model = exported(several_writes, X["x"], axes)
    check(model, X, *[{"x": randn(3, 4, 5)}] * bool(axes))
    assert lines(model) == [
        "h = x.clone()",
        "h[..., :2] = torch.sin(x[..., 1:3])",
        "h[:, 1, 3:] = 0.5",
        "return h",
    ]


def reads_its_writes(x):
    y = x.exp()
    y[:, 2:] = y[:, :2] ** 2
    y[:, 1:3] = y[:, 2:].sin()
    return y


def test_a_tensor_that_is_read_is_copied_again_and_so_has_a_gradient():
    module = check(exported(reads_its_writes, X["x"]), X)
    x = torch.from_numpy(X["x"]).double().requires_grad_()
    assert torch.autograd.gradcheck(module, x)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    gradients = [torch.autograd.grad(f(x).sum(), x) for f in (compiled, module)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("start", "copies"), [(2, 1), (1, 2)])
def test_a_read_passes_writes_that_lie_elsewhere(start, copies):
    def decode(x):
        y = x.exp()
        y[..., :2] = y[..., :2] * 2
        y[..., start:4] = y[..., start:4] ** 2
        return y

    check(model := exported(decode, X["x"]), X)
    assert code_of(model).count(".clone()\n") == copies


@pytest.mark.parametrize(("row", "count"), [(1, 1), (0, 2)])
def test_a_slice_that_is_changed_and_put_back(row, count):
    body = """part = Gather(x, one) changed = ScatterND(part, inner, z)
        new = Unsqueeze(changed, first) y = ScatterND(x, outer, new)"""
    places = {"inner": grid([1, 2]), "outer": grid([row]), "one": 1, "first": [0]}
    model = build("float[2, 4, 6] x, float[2, 6] z", body, **places)
    assert calls(model, X | {"z": randn(2, 6)})[ASSIGNED] == count


@pytest.mark.parametrize(("back", "moves"), [("1, 2, 0", False), ("2, 1, 0", True)])
def test_an_axis_that_is_brought_to_the_front(back, moves):
    body = f"""t = Transpose<perm=[2, 0, 1]>(x) u = Transpose<perm=[2, 0, 1]>(z)
        s = ScatterND(t, rows, u) y = Transpose<perm=[{back}]>(s)"""
    model = build("float[2, 4, 6] x, float[2, 4, 2] z", body, rows=grid([1, 2]))
    assert (calls(model, X | {"z": randn(2, 4, 2)}) != {ASSIGNED: 1}) == moves


@pytest.mark.parametrize(("other", "name"), [(2, ASSIGNED), (1, "scatter")])
def test_elements_that_all_go_to_one_index(other, name):
    at = np.full((2, 1, 6), 2)
    at[0, 0, 0] = other
    body = "y = ScatterElements<axis=1>(x, at, z)"
    model = build("float[2, 4, 6] x, float[2, 1, 6] z", body, at=at)
    assert calls(model, X | {"z": randn(2, 1, 6)}) == {name: 1}


@pytest.mark.parametrize(("fill", "copied"), [(0.0, False), (-0.0, True), (3.0, True)])
def test_stored_zeros_are_made_and_not_copied(fill, copied):
    start = np.full((3, 4, 6), fill, np.float32)
    body = "y = ScatterND(val_1, rows, x)"
    model = build("float[2, 4, 6] x", body, val_1=start, rows=grid([1, 2]))
    check(model, X)
    assert (".clone()\n" in code_of(model)) == copied


def test_a_number_that_half_precision_lacks_stays_a_tensor():
    low = np.full((1, 4, 6), -1e9, np.float32)
    model = build(
        "float[2, 4, 6] x", "y = ScatterND(x, i, mask)", i=grid([1]), mask=low
    )
    assert check(model, X).half()(torch.zeros(2, 4, 6).half()).dtype == torch.float16


def test_an_assignment_in_a_loop_leaves_the_input_alone():
    body = """y = Loop(three, "", x) <body = b (int64 i, bool c, float[2, 4, 6] s)
        => (bool d, float[2, 4, 6] t) { d = Identity(c) r = Gather(s, first)
        e = Exp(r) t = ScatterND(s, rows, e) }>"""
    model = build("float[2, 4, 6] x", body, three=3, first=[0], rows=grid([1]))
    assert ASSIGNED in calls(model, X)


def test_free_batch_follows_an_exported_assignment():
    module = onnx2fx.load(exported(several_writes, X["x"]), free_batch=True)
    x = torch.from_numpy(randn(5, 4, 6))
    torch.testing.assert_close(module(x), several_writes(x))


@pytest.mark.parametrize("count", [1, 2])
def test_free_batch_follows_a_stored_grid(count):
    inputs = f"float[{count}, 4, 6] x, float[{count}, 2, 6] z"
    model = build(inputs, "y = ScatterND(x, i, z)", i=grid(range(count), [1, 2]))
    x, z = torch.from_numpy(randn(5, 4, 6)), torch.from_numpy(randn(5, 2, 6))
    got = onnx2fx.load(model, free_batch=True)(x, z)
    torch.testing.assert_close(got, torch.cat([x[:, :1], z, x[:, 3:]], dim=1))


def test_free_batch_refuses_an_assignment_to_one_item():
    body = "s = Slice(x, first, second) e = Exp(s) y = ScatterND(x, i, e)"
    model = build("float[2, 4, 6] x", body, i=grid([1]), first=[0], second=[1])
    with pytest.raises(onnx2fx.Error, match="mixes the items"):
        onnx2fx.load(model, free_batch=True)
