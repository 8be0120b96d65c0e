"""The phase of a spectrum."""

import numpy as np
import torch

import onnx2fx
from tests.support import check, code_of, parse, randn


def phase():
    return parse(
        """g (float[1, n, 1] signal) => (y) {
            spectrum = STFT(signal, step, window)
            real = Gather <axis = 3> (spectrum, zero)
            imag = Gather <axis = 3> (spectrum, one)
            ratio = Div(imag, real)
            y = Atan(ratio)
        }""",
        step=np.array(5),
        window=np.ones(20, np.float32),
        zero=np.array(0),
        one=np.array(1),
    )


def test_empty_bins_have_a_finite_phase():
    assert onnx2fx.load(phase())(torch.ones(1, 40, 1)).isfinite().all()


def test_other_bins_keep_their_phase():
    check(phase(), {"signal": randn(1, 40, 1)}, atol=1e-3)


def test_other_ratios_keep_their_nan():
    model = parse("g (float[2] a, float[2] b) => (y) { r = Div(a, b)  y = Atan(r) }")
    check(model, dict.fromkeys("ab", np.array([0, 1], np.float32)))
    assert "nan_to_num" not in code_of(model)
