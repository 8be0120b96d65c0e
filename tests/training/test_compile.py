"""torch.compile, torch.export and other devices, on the stand-ins."""

import pytest
import torch
from torch import nn

from model_checks.fitness import compiling, devices
from model_checks.fitness.compiling import error, gradient_error, gradients
from tests.support import run_onnxruntime
from tests.training.standins import (
    ConvNet,
    Transformer,
    assert_near,
    converted,
    exported,
    original,
    written,
)

both = pytest.mark.parametrize("cls", [Transformer, ConvNet])


@both
def test_one_graph_serves_two_sizes(cls, pytestconfig):
    backend = "inductor" if pytestconfig.getoption("--long") else "aot_eager"
    model, net, sizes = converted(cls), original(cls), [cls.inputs(), cls.inputs(5, 33)]
    outputs, found = compiling.compiled_results(model, sizes, backend, fullgraph=True)
    for got, inputs in zip(outputs, sizes, strict=True):
        assert error(got, [net(*inputs)]) < 1e-4
    assert gradient_error(found, gradients(net, [net(*sizes[0])])) < 1e-4


def test_a_recompilation_is_noticed():
    class Listing(nn.Module):
        def forward(self, x):
            return sum(x.unbind())

    sizes = [[torch.ones(4, 2)], [torch.ones(5, 2)]]
    with pytest.raises(RuntimeError, match="recompile"):
        compiling.compiled_results(Listing(), sizes, "eager", fullgraph=True)


@both
def test_export_keeps_sizes_dynamic(cls):
    free = torch.export.Dim.DYNAMIC
    axes = [{0: free, 1: free}] * 2 if cls is Transformer else [{0: free, 2: free}]
    program = torch.export.export(converted(cls), cls.inputs(), dynamic_shapes=axes)
    inputs = cls.inputs(5, 9) if cls is Transformer else [torch.rand(5, 3, 40, 30)]
    assert_near(program.module()(*inputs), original(cls)(*inputs))


@pytest.mark.filterwarnings("ignore")
def test_back_to_onnx():
    ids, keep = Transformer.inputs()
    feeds = {"ids": ids.numpy(), "keep": keep.numpy()}
    again = torch.onnx.export(converted(Transformer), (ids, keep), verbose=False)
    models = again.model_proto, exported(Transformer)
    assert_near(*(torch.from_numpy(run_onnxruntime(m, feeds)[0]) for m in models))


@both
def test_nothing_is_tied_to_the_cpu(cls):
    assert devices.watch(converted(cls), cls.inputs()) == devices.Findings()
    devices.run_on_fake_cuda(converted(cls), cls.inputs())


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda x: x + torch.ones(2), "unplaced"),
        (lambda x: x.double().float(), "float64"),
        (lambda x: x.int() @ x.int(), "cpu_only"),
        (lambda x: x * x.sum().item(), "host_reads"),
    ],
)
def test_faults_are_noticed(fault, kind):
    assert getattr(devices.watch(fault, [torch.ones(2, 2)]), kind)


def test_a_read_counts_on_the_path_that_a_gpu_takes():
    x = [torch.ones(2)]
    assert not devices.watch(lambda x: x.is_cpu and bool(x.any()), x).host_reads
    assert devices.watch(lambda x: x.is_cpu or bool(x.any()), x).host_reads


def test_fake_cuda_notices_a_tensor_on_the_cpu():
    with pytest.raises(RuntimeError, match="device"):
        devices.run_on_fake_cuda(original(Transformer), Transformer.inputs())


@both
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_on_a_real_device(cls, device, tmp_path):
    if device not in devices.real_devices():
        pytest.skip(f"this machine has no {device}")
    net, inputs = original(cls), cls.inputs()
    loaded = written(exported(cls), tmp_path)[0]["load"](device=device)
    for model in (loaded, converted(cls).to(device)):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            got = model(*(x.to(device) for x in inputs))
            found = {name: g.cpu() for name, g in gradients(model, [got]).items()}
        assert got.device.type == device
        assert_near(got.cpu(), net(*inputs))
        assert gradient_error(found, gradients(net, [net(*inputs)])) < 1e-3
