"""onnx's node and `simple` model tests, run through the printed source.

Each runs as given, with initializers and with symbolic sizes. The last two are a seeded
sample, unless `--long` or `-k` is given: `pytest tests/conformance -k softmax`.
"""

import zlib

import numpy as np
import pytest

from onnx2fx import backend
from onnx2fx.errors import UnsupportedError
from tests.conformance import suite
from tests.conformance.expected_failures import REFUSED, WRONG_VALUES

SAMPLE_ONE_IN = 8
# onnx's 1e-7 is below float32's rounding near 1, so it would test the CPU's kernels.
LEAST_ATOL = 1e-6


def all_cases(config):
    if not hasattr(config, "onnx_cases"):
        cache = getattr(config, "cache", None)
        config.onnx_cases = suite.load_cases(cache and cache.mkdir("onnx_suite"))
    return config.onnx_cases


def pytest_generate_tests(metafunc):
    if "variant" not in metafunc.fixturenames:
        return
    config = metafunc.config
    complete = config.getoption("--long") or config.getoption("keyword")
    runs = []
    for case in all_cases(config):
        if case.name in REFUSED:
            continue
        evidence = WRONG_VALUES.get(case.name)
        marks = [pytest.mark.xfail(reason=evidence, raises=WrongValues)] * bool(
            evidence
        )
        for variant in (suite.as_given, suite.initializers, suite.symbolic):
            name = f"{case.name}-{variant.__name__}"
            sampled = zlib.crc32(name.encode()) % SAMPLE_ONE_IN == 0
            wanted = variant is suite.as_given or complete or sampled
            if wanted and suite.applies(variant, case):
                runs.append(pytest.param(case, variant, id=name, marks=marks))
    metafunc.parametrize(("case", "variant"), runs)


class WrongValues(AssertionError):
    """The model ran, but its results aren't the expected ones."""


def test_case(case, variant):
    for given, expected in case.data_sets:
        model, inputs = variant(case.model(), given)
        results = backend.run_model(model, inputs)
        try:
            assert_matches(list(results), expected, case)
        except AssertionError as error:
            raise WrongValues(str(error)) from None


def assert_matches(got, expected, case):
    if expected is None:
        assert got is None
    elif isinstance(expected, list):
        assert isinstance(got, list)
        assert len(got) == len(expected)
        for item, wanted in zip(got, expected, strict=True):
            assert_matches(item, wanted, case)
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if case.random:
            return  # tests/ops/test_random.py checks the distributions
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(got, expected)
            return
        # onnx's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
        wide = np.complex128 if got.dtype.kind == "c" else np.float64
        atol = max(case.atol, LEAST_ATOL)
        np.testing.assert_allclose(got.astype(wide), expected.astype(wide), rtol, atol)


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name, pytestconfig):
    [case] = [case for case in all_cases(pytestconfig) if case.name == name]
    with pytest.raises(UnsupportedError, match=REFUSED[name]):
        backend.prepare(case.model())


def test_listed_failures_exist(pytestconfig):
    assert WRONG_VALUES.keys() <= {case.name for case in all_cases(pytestconfig)}
