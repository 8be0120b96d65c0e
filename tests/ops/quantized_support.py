"""Inputs and checks that the tests of quantised and fused operators share."""

import numpy as np
from hypothesis import strategies as st

import onnx2fx
from tests.support import arguments, check, run_onnxruntime, single

SHAPES = st.sampled_from(["static", "symbolic", "unranked"])
BYTE_TYPES = st.sampled_from([np.uint8, np.int8])


def codes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    random = np.random.default_rng([seed, *shape])
    return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(*shape, seed=0, around=0.02):
    random = np.random.default_rng([seed, *shape])
    return (random.uniform(0.5, 1.5, shape) * around).astype(np.float32)


def microsoft(op, *inputs, **settings):
    return single(op, *inputs, domain="com.microsoft", **settings)


def check_microsoft(op, *inputs, **settings):
    return check(*microsoft(op, *inputs, **settings))


def check_codes(model, feeds):
    """A float that lies on a tie may round to either side; all others must agree."""
    [wanted] = run_onnxruntime(model, feeds)
    got = onnx2fx.load(model)(*arguments(model, feeds)).numpy()
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert len(np.unique(wanted)) > 1
    error = np.abs(got.astype(int) - wanted)
    assert error.max() <= 1
    assert error.sum() <= error.size // 200
    check(model, feeds, expected=[[got]])


def parameters(module):
    return sorted(tuple(parameter.shape) for parameter in module.parameters())
