"""Steps that an exporter unrolled over the frames of a sequence."""

import numpy as np
import pytest
import torch

import onnx2fx
from tests.passes.support import build, calls, randn, x_of
from tests.support import check

FRAMES = 3
CONSTANTS = {
    "w": randn(4, 4),
    "b": randn(4, seed=1),
    "grid": randn(1, 3, 3, 2),
    "two": np.int64([2]),
    "slopes": randn(4, 1, 1),
    "kernel": randn(4, 4, 3, 3),
    "flat": np.int64([-1, 36]),
    "first": np.int64([0]),
}
DENSE = "m@ = MatMul(x@, w)  a@ = Add(m@, b)  y@ = Softmax(a@)"
CONV = "c@ = Conv(x@, kernel)  y@ = PRelu(c@, slopes)"
RESIDUAL = """c@ = Conv <pads = [1, 1, 1, 1]> (x@, kernel)  s@ = Sigmoid(c@)
    m@ = Mul(c@, s@)  y@ = Add(x@, m@)"""


def distributed(steps, source="x", axis=1, stack=1, order=range(FRAMES), copy=""):
    """`steps` make `y@` of `x@`, for each frame."""
    body = f"""x@ = Gather <axis = {axis}> ({source}, i#)  {steps}
        u@ = Unsqueeze(y@, axis{stack})"""
    frames = (
        body.replace("@", f"{copy}_{place}").replace("#", str(index))
        for place, index in enumerate(order)
    )
    parts = ", ".join(f"u{copy}_{place}" for place in range(len(order)))
    return f"{' '.join(frames)} y{copy} = Concat <axis = {stack}> ({parts})"


def model_of(body, *shape, inputs="", outputs="y"):
    numbers = {f"i{i}": np.int64(i) for i in range(FRAMES)}
    numbers |= {f"axis{i}": np.int64([i]) for i in range(3)}
    words = set(body.translate(str.maketrans("(),", "   ")).split())
    used = {k: v for k, v in (CONSTANTS | numbers).items() if k in words}
    return build(
        f"float{list(shape)} x{inputs}".replace("'", ""), body, outputs, **used
    )


@pytest.mark.parametrize("stack", [0, 1, 2])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("steps", "item", "kernel"),
    [
        (DENSE, (4,), "linear"),
        (DENSE, (5, 4), "linear"),
        (CONV, (4, 5, 5), "conv2d"),
        (RESIDUAL, (4, 3, 3), "conv2d"),
        ("c@ = Conv(x@, kernel)  y@ = Reshape(c@, flat)", (4, 5, 5), "conv2d"),
    ],
)
def test_frames_are_run_at_once(steps, item, kernel, axis, stack):
    def shape(batch):
        return (batch, FRAMES, *item) if axis else (FRAMES, batch, *item)

    model = model_of(distributed(steps, axis=axis, stack=stack), *shape("N"))
    found = calls(model, x_of(*shape(2)), x_of(*shape(1)))
    assert found[kernel] == 1 and "stack" not in found
    assert ("unflatten" in found) == (kernel == "conv2d")


def test_layers_in_a_row_keep_the_frames_in_the_batch():
    body = distributed(RESIDUAL, copy="a") + distributed(CONV, source="ya")
    found = calls(model_of(body, "N", FRAMES, 4, 4, 4), x_of(2, FRAMES, 4, 4, 4))
    assert (found["conv2d"], found["flatten"], found["unflatten"]) == (2, 1, 1)


def test_a_fixed_batch_is_not_written_in_and_fewer_frames_make_no_batch():
    model = model_of(distributed(CONV), 2, FRAMES, 4, 5, 5)
    module, x = check(model, x_of(2, FRAMES, 4, 5, 5)), torch.randn(3, FRAMES, 4, 5, 5)
    torch.testing.assert_close(module(x)[:2], module(x[:2]))
    with pytest.raises((RuntimeError, ValueError)):
        module(x[:, :2])


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "steps",
    [
        "m@ = MatMul(x@, w)  y@ = Softmax <axis = 0> (m@)",
        "m@ = MatMul(x@, w)  t@ = ReduceMean(m@, first)  y@ = Sub(m@, t@)",
        "m@ = MatMul(x@, w)  y@ = Add(m@, other)",
        "m@ = MatMul(x@, w)  y@ = Concat <axis = 1> (m@, other)",
        "m@ = MatMul(x@, w)  n@ = Cast <to = 1> (i#)  y@ = Add(m@, n@)",
        "m@ = MatMul(x@, w)  y@ = Add(m@, x_0)",
        "top@ = ReduceMax <keepdims = 0> (x@)  y@ = Div(x@, top@)",
    ],
)
def test_steps_that_mix_rows_or_differ_give_the_same_answer(steps, batch):
    inputs = f", float[{batch}, 4] other"
    model = model_of(distributed(steps), batch, FRAMES, 4, inputs=inputs)
    check(model, x_of(batch, FRAMES, 4) | {"other": randn(batch, 4, seed=3)})


@pytest.mark.parametrize(
    "step",
    [
        "y@ = Concat <axis = 2> (x@, grid)",
        "y@ = GridSample(x@, grid)",
        "r@ = ReverseSequence<batch_axis=0, time_axis=1>(x@, two) y@ = Add(r@, x@)",
    ],
)
def test_a_stored_row_that_serves_one_row_only_keeps_the_frames_apart(step):
    shape = 1, FRAMES, 3, 3, 2
    assert "stack" in calls(model_of(distributed(step), *shape), x_of(*shape))


def test_a_frame_times_itself():
    model = model_of(distributed("y@ = MatMul(x@, x@)"), "N", FRAMES, 4, 4)
    assert calls(model, x_of(2, FRAMES, 4, 4))["matmul"] == 1


@pytest.mark.parametrize(
    ("order", "length", "outputs"),
    [((0, 2, 1), 3, "y"), ((0, 1, 2), 4, "y"), ((0, 1, 2), 3, "y, m_1")],
)
def test_frames_that_are_shuffled_left_out_or_read_again_stay(order, length, outputs):
    model = model_of(distributed(DENSE, order=order), "N", length, 4, outputs=outputs)
    assert "stack" in calls(model, x_of(2, length, 4))


def test_trained_weights_go_back_into_every_frame(tmp_path):
    model = model_of(distributed(CONV), "N", FRAMES, 4, 5, 5)
    module, x = onnx2fx.load(model), torch.randn(2, FRAMES, 4, 5, 5)
    state = {name: tensor * 1.5 for name, tensor in module.state_dict().items()}
    module.load_state_dict(state)
    path = onnx2fx.convert(model, tmp_path).module_path
    onnx2fx.update(model, path, tmp_path / "tuned.onnx", state)
    torch.testing.assert_close(onnx2fx.load(tmp_path / "tuned.onnx")(x), module(x))
