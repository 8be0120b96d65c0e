"""Fourier transforms, windows and mel filters."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2fx.errors import InvalidModelError
from tests.support import check, code_of, randn, single

SHAPES = st.sampled_from(["static", "symbolic", "unranked"])


def pairs(numbers):
    return np.stack([numbers.real, numbers.imag], axis=-1).astype(np.float32)


def numbers(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


@given(st.data())
def test_dft(data):
    inverse, onesided = data.draw(st.booleans()), data.draw(st.booleans())
    parts = 1 + (inverse if onesided else data.draw(st.booleans()))
    x = randn(*data.draw(st.lists(st.integers(2, 7), min_size=2, max_size=3)), parts)
    axis = data.draw(st.integers(0, x.ndim - 2))
    length = data.draw(st.none() | st.integers(1, 9))
    function = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    y = function(numbers(x), length, axis)
    expected = y[..., None].astype(np.float32) if inverse and onesided else pairs(y)

    axis -= x.ndim * data.draw(st.booleans())
    options = {"inverse": int(inverse), "onesided": int(onesided)}
    options |= {"shapes": data.draw(SHAPES)}
    options |= {"fixed": data.draw(st.sampled_from([(), (1,), (1, 2)]))}
    length = None if length is None else np.int64(length)
    if data.draw(st.booleans()):
        model, feeds = single("DFT", x, length, np.int64(axis), opset=20, **options)
    else:
        model, feeds = single("DFT", x, length, axis=axis, opset=17, **options)
    check(model, feeds, expected=[[expected]])


@given(st.data())
def test_stft(data):
    length, step = data.draw(st.integers(1, 8)), data.draw(st.integers(1, 5))
    x = randn(2, 16, data.draw(st.integers(1, 2)))
    window = randn(length) if data.draw(st.booleans()) else None
    stated = np.int64(length) if window is None or data.draw(st.booleans()) else None
    onesided = data.draw(st.integers(0, 1))
    frames = np.lib.stride_tricks.sliding_window_view(numbers(x), length, 1)[:, ::step]
    y = np.fft.fft(frames * (1 if window is None else window))
    options = {"shapes": data.draw(SHAPES), "onesided": onesided}
    options |= {"fixed": data.draw(st.sampled_from([(), (1, 3), (1, 2, 3)]))}
    model, feeds = single("STFT", x, np.int64(step), window, stated, **options)
    check(
        model, feeds, expected=[[pairs(y[..., : length // 2 + 1] if onesided else y)]]
    )


@pytest.mark.parametrize("shapes", ["symbolic", "unranked"])
def test_stft_of_a_signal_with_no_axis_of_parts(shapes):
    inputs = randn(2, 32), np.int64(4), randn(8), np.int64(8)
    model, feeds = single("STFT", *inputs, fixed=(1, 2, 3), shapes=shapes)
    check(model, feeds)
    assert "torch.stft(" in code_of(model)


def test_half_precision():
    x = randn(1, 6, 1).astype(np.float16)
    expected = pairs(np.fft.fft(x[..., 0].astype(np.float64))).astype(np.float16)
    check(*single("DFT", x), expected=[[expected]], atol=2e-3)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize(("size", "periodic"), [(1, 1), (2, 0), (99, 0), (100, 1)])
@pytest.mark.parametrize("fixed", [(), (0,)])
def test_windows(op, size, periodic, fixed):
    check(*single(op, np.int64(size), periodic=periodic, fixed=fixed))


@pytest.mark.parametrize("settings", [{}, {"alpha": 0.75, "beta": 0.25}, {"beta": 0.5}])
@pytest.mark.parametrize("fixed", [(), (0,)])
def test_hamming_coefficients(settings, fixed):
    cosine = np.cos(np.arange(80) * 2 * np.pi / 80)
    expected = settings.get("alpha", 0.54) - settings.get("beta", 0.46) * cosine
    options = {"opset": 29, "output_datatype": onnx.TensorProto.DOUBLE, **settings}
    model, feeds = single("HammingWindow", np.int32(80), fixed=fixed, **options)
    check(model, feeds, expected=[[expected]], rtol=1e-7, atol=1e-7)


@given(
    st.integers(1, 80),
    st.sampled_from([16, 63, 400, 1024]),
    st.sampled_from([0, 20, 133.3]),
    st.sampled_from([3000, 7600, 8000]),
    st.sampled_from([(), (0, 1, 2, 3, 4)]),
)
def test_mel_filters(bands, length, low, high, fixed):
    inputs = [*map(np.int64, (bands, length, 16001)), np.float32(low), np.float32(high)]
    check(*single("MelWeightMatrix", *inputs, fixed=fixed))


@pytest.mark.parametrize(
    ("parts", "attributes", "message"),
    [
        (3, {}, "1 or 2 parts"),
        (2, {"onesided": 1}, "needs a real input"),
        (1, {"axis": 2}, "last axis"),
    ],
)
def test_bad_transforms_are_refused(parts, attributes, message):
    with pytest.raises(InvalidModelError, match=message):
        code_of(single("DFT", randn(1, 4, parts), **attributes)[0])
