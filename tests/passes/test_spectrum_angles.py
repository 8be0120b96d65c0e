"""The phase of a spectrum."""

import numpy as np
import pytest
import torch

import onnx2fx
from tests.support import check, code_of, parse, randn, run_onnxruntime


def phase(length=20):
    return parse(
        """g (float[1, n, 1] signal) => (y, above) {
            spectrum = STFT(signal, step, window)
            real = Gather <axis = 3> (spectrum, zero)
            imag = Gather <axis = 3> (spectrum, one)
            ratio = Div(imag, real)
            y = Atan(ratio)
            nought = Constant <value_float = 0.0> ()
            above = Greater(imag, nought)
        }""",
        step=np.array(5),
        window=np.ones(length, np.float32),
        zero=np.array(0),
        one=np.array(1),
    )


@pytest.mark.parametrize("length", [16, 20])
def test_empty_bins_have_a_finite_phase_and_gradient(length):
    signal = torch.ones(1, 40, 1, requires_grad=True)
    angles, _ = onnx2fx.load(phase(length))(signal)
    angles.sum().backward()
    assert angles.isfinite().all() and signal.grad.isfinite().all()


@pytest.mark.parametrize("length", [16, 20])
def test_phases_are_as_in_onnxruntime(length):
    """With a negative mean, the first bin's phase hangs on the sign of a zero."""
    signal = randn(1, 40, 1) - 5
    angles, above = onnx2fx.load(phase(length))(torch.from_numpy(signal))
    wanted = run_onnxruntime(phase(length), {"signal": signal})
    np.testing.assert_allclose(angles, wanted[0], atol=1e-3)
    np.testing.assert_array_equal(above[..., :-1], wanted[1][..., :-1])


def test_other_ratios_keep_their_nan():
    model = parse("g (float[2] a, float[2] b) => (y) { r = Div(a, b)  y = Atan(r) }")
    check(model, dict.fromkeys("ab", np.array([0, 1], np.float32)))
    assert "nan_to_num" not in code_of(model)
