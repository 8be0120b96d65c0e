"""Generated code calls only what torch has MPS kernels for, unless it warns."""

import numpy as np
import pytest
import torch

from model_checks.fitness.mps import has_kernel, lacking_on_mps
from onnx2fx.options import Options
from onnx2fx.output.importing import instantiate
from onnx2fx.pipeline import translate
from onnx2fx.reader import read
from tests.conformance import suite
from tests.conformance.expected_failures import REFUSED
from tests.conformance.test_onnx_suite import all_cases
from tests.support import check, randn, single, to_torch


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        config = metafunc.config
        # An expanded case spells an operator out in others, which have their own.
        cases = [
            pytest.param(case, id=case.name)
            for case in all_cases(config)
            if case.name not in REFUSED
            and (config.getoption("--long") or "expanded" not in case.name)
        ]
        metafunc.parametrize("case", cases)


def test_forward_and_backward(case):
    model, inputs = suite.initializers(case.model(), case.data_sets[0][0])
    made = translate(read(model), "model.onnx", Options())
    lacking = lacking_on_mps(instantiate(made.code, made.tensors), to_torch(inputs))
    assert bool(lacking) == any("MPS" in warning for warning in made.warnings), lacking


def test_the_table_tells_kernels_apart():
    assert has_kernel("add.Tensor") and has_kernel("view")
    assert not has_kernel("cudnn_convolution")
    assert not has_kernel("quantized::embedding_bag_4bit_rowwise_offsets")


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("sizes", [(4, 3), (5, 12), (1, 4), (4, 1)])
def test_an_antialiased_resize_trains_without_torch_s_gradient(mode, sizes):
    x, sizes = randn(2, 3, 10, 9), np.array([2, 3, *sizes])
    settings = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    model, feeds = single(
        "Resize", x, None, None, sizes, fixed=[3], mode=mode, **settings
    )
    module, x = check(model, feeds), torch.from_numpy(x)
    assert not lacking_on_mps(module, [x])
    torch.testing.assert_close(module(x.clone().requires_grad_()), module(x))
    torch.autograd.gradcheck(module, x.double().requires_grad_(), fast_mode=True)
