"""onnx's node tests on other devices: fake CUDA always, and real ones where present.

By default a seeded sample of the cases runs; `--long` or `-k` runs them all.
"""

import copy
import zlib

import onnx
import pytest
import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import onnx2fx
from model_checks.fitness import devices
from tests.conformance import suite
from tests.conformance.expected_failures import REFUSED, WRONG_VALUES
from tests.conformance.test_onnx_suite import all_cases
from tests.support import assert_same, run_on, to_torch

SAMPLE_ONE_IN = 12

# A size or a branch depends on their data, even when all their settings are fixed.
READ_THEIR_DATA = set(
    "If Loop NonMaxSuppression ConstantOfShape Range MelWeightMatrix BlackmanWindow "
    "HammingWindow HannWindow".split()
)
NEEDS_DATA = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


def pytest_generate_tests(metafunc):
    config = metafunc.config
    complete = config.getoption("--long") or config.getoption("keyword")
    runs = [
        pytest.param(case, variant, id=name)
        for case in all_cases(config)
        for variant in (suite.as_given, suite.initializers)
        if case.name not in REFUSED and suite.applies(variant, case)
        for name in [f"{case.name}-{variant.__name__}"]
        if complete or zlib.crc32(name.encode()) % SAMPLE_ONE_IN == 0
    ]
    metafunc.parametrize(("case", "variant"), runs)


def test_runs_on_any_device(case, variant):
    given, expected = case.data_sets[0]
    model, inputs = variant(case.model(), given)
    module, inputs = onnx2fx.load(model), to_torch(inputs)
    found = devices.watch(module, inputs)
    assert not found.unplaced
    assert not found.cpu_only
    has_float64 = asks_for_float64(model, given, expected)
    assert has_float64 or not found.float64
    if len(inputs) == 1 and not READ_THEIR_DATA & {n.op_type for n in model.graph.node}:
        assert not found.host_reads
    try:
        devices.run_on_fake_cuda(with_lstm_biases(module), inputs)
    except NEEDS_DATA:
        assert found.host_reads
    comparable = not case.random and case.name not in WRONG_VALUES
    for device in devices.real_devices():
        if comparable and not (device == "mps" and has_float64):
            # onnx's runner allows bfloat16 two units in the last place.
            coarse = any(t.dtype == torch.bfloat16 for t in devices.tensors_in(inputs))
            rtol = max(case.rtol, 2**-6 * coarse)
            assert_same(run_on(device, module, inputs), expected, rtol, case.atol)


def with_lstm_biases(module):
    """torch's fake LSTM cell crashes where there is no bias."""
    for name, old in module.named_modules():
        if isinstance(old, torch.nn.LSTM) and not old.bias:
            keys = "input_size", "hidden_size", "batch_first", "bidirectional"
            new = torch.nn.LSTM(**{key: getattr(old, key) for key in keys})
            module = copy.deepcopy(module)
            module.set_submodule(name, new)
    return module


def asks_for_float64(model, given, expected):
    wide = torch.float64, torch.complex128
    attributes = (a for node in model.graph.node for a in node.attribute)
    casts = (a.i for a in attributes if a.name in ("to", "softmax_precision"))
    tensors = devices.tensors_in(to_torch([*given, *expected]))
    if model.graph.node[0].op_type == "Pow":
        # A float power of a wide integer needs more digits than float32 has.
        base, exponent = tensors[:2]
        if exponent.is_floating_point() and base.dtype in (torch.int32, torch.int64):
            return True
    return onnx.TensorProto.DOUBLE in casts or any(t.dtype in wide for t in tensors)
