"""`verify` catches planted faults, in small models shaped like real ones."""

import numpy as np
import onnx
import pytest

from model_checks import faults
from tests.support import parse, randn


def detector():
    """Pixels of 0 to 255 in, and large boxes beside small scores out."""
    model = parse(
        """g (float[batch, 3, height, width] image) => (y) <float low = {0},
              float high = {6}, float mean = {0.45}, float k = {255},
              float side = {640}> {
            unit = Div(image, k)  centred = Sub(unit, mean)
            a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (centred, stem)
            b = Clip(a, low, high)
            c = Conv <pads = [1, 1, 1, 1]> (b, inner)  d = Relu(c)  e = Add(b, d)
            f = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (e)
            p = Conv(f, box)  s = Sigmoid(p)  boxes = Mul(s, side)
            q = Conv(f, kind, prior)  scores = Sigmoid(q)
            y = Concat <axis = 1> (boxes, scores)
        }""",
        stem=randn(8, 3, 3, 3) * 2,
        inner=randn(8, 8, 3, 3) / 8,
        box=randn(4, 8, 1, 1) / 8,
        kind=randn(3, 8, 1, 1) / 8,
        prior=np.float32([-7, -7, -7]),
    )
    return model, {"image": np.abs(randn(1, 3, 21, 30) * 90).clip(0, 255)}


def encoder():
    """Masked attention, at a fixed batch of 1."""
    model = parse(
        """g (int64[1, n] ids, int64[1, n] attention_mask) => (y) <float one = {1},
              float fill = {-10000}, float scale = {0.35}, int64[1] rows = {1}> {
            x = Gather(words, ids)
            kept = Cast <to = 1> (attention_mask)
            hidden = Sub(one, kept)  bias = Mul(hidden, fill)
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            t = Transpose <perm = [0, 2, 1]> (k)
            s = MatMul(q, t)  scaled = Mul(s, scale)  masked = Add(scaled, bias)
            p = Softmax(masked)  o = MatMul(p, v)  r = Add(x, o)
            h = LayerNormalization <epsilon = 0.001> (r, gain)
            m = ReduceMean(h, rows)  y = Tanh(m)
        }""",
        words=randn(50, 8),
        gain=randn(8),
        **{name: randn(8, 8, seed=i) / 3 for i, name in enumerate(["wq", "wk", "wv"])},
    )
    ids, mask = np.int64([[1, 7, 31, 2, 0, 0]]), np.int64([[1, 1, 1, 1, 0, 0]])
    return model, {"ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("build", [detector, encoder])
def test_planted_faults_are_caught(tmp_path, build):
    model, real = build()
    onnx.save(model, tmp_path / "model.onnx")
    tally = faults.plant(tmp_path / "model.onnx", [real], count=20)
    assert tally.false_alarm is None
    assert len(tally.caught) >= 15
    assert faults.share([tally]) >= faults.GOAL, tally.missed
