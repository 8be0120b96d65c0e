"""`--batch-norm`: the norms come back where they were, and change no output."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx.cli import main
from tests.recover.exports import EXPORTERS, export, without_names
from tests.support import check, parse, randn

IMAGES = randn(20, 3, 12, 12) * 2 + 1


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.squeeze = nn.Conv2d(outputs, 2, 1)
        self.excite = nn.Conv2d(2, outputs, 1)
        self.downsample = nn.Sequential(
            nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)
        )

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        gate = self.excite(self.squeeze(y.mean((2, 3), keepdim=True)).relu())
        return (y * gate.sigmoid() + self.downsample(x)).relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU()
        )
        self.blocks = nn.Sequential(Block(4, 6), Block(6, 8))
        self.head = nn.Conv2d(8, 5, 1)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def exported(net, exporter="torchscript", axes=None):
    image = torch.from_numpy(IMAGES[:2] if axes else IMAGES[:1])
    return export(net, image, exporter=exporter, axes=axes)


def saved(folder, **arrays):
    np.savez(folder / "inputs.npz", **arrays)
    return folder / "inputs.npz"


def norms(module):
    kinds = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
    return {name: m for name, m in module.named_modules() if isinstance(m, kinds)}


@pytest.fixture
def images(tmp_path):
    return saved(tmp_path, input0=IMAGES)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_original_s_norms_come_back_under_their_names(exporter, images):
    net = Net()
    model = exported(net, exporter)
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    module = check(model, {"input0": randn(1, 3, 12, 12)}, batch_norm=images)
    shapes = [{k: v.shape for k, v in m.state_dict().items()} for m in (module, net)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("flat", [False, True])
def test_a_nameless_file_gets_none_in_a_gate_or_after_the_head(flat, images):
    net = Net()
    model = without_names(exported(net))
    module = check(model, {"input0": IMAGES[:1]}, batch_norm=images, flat=flat)
    sizes = [sorted(n.num_features for n in norms(m).values()) for m in (module, net)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("axes", [None, {0: "batch"}])
def test_training_mode_starts_from_the_same_outputs(axes, images):
    model = exported(Net(), axes=axes)
    module = onnx2fx.load(model, batch_norm=images, free_batch=not axes)
    x = torch.from_numpy(IMAGES)
    wanted = module(x)
    torch.testing.assert_close(module.train()(x), wanted, rtol=1e-3, atol=1e-4)
    module(x).square().mean().backward()
    assert all(n.weight.grad.any() for n in norms(module).values())


def test_a_model_for_one_item_is_calibrated_on_all(images):
    module = onnx2fx.load(exported(Net()), batch_norm=images)
    maps = module.stem[0](torch.from_numpy(IMAGES))
    variance, mean = torch.var_mean(maps, (0, 2, 3), correction=0)
    torch.testing.assert_close(module.stem[1].running_mean, mean)
    torch.testing.assert_close(module.stem[1].running_var, variance)


def scale_and_shift():
    """As tf2onnx leaves a norm that comes before its convolution."""
    text = """g (float[N, 3, 12, 12] input0) => (y) {
        a = Mul (input0, s1)  b = Add (a, t1)  c = Relu (b)  d = Conv (c, w1)
        e = Mul (d, s2)  y = Add (e, t2) }"""
    sizes = {"s1": 3, "t1": 3, "s2": 4, "t2": 4}
    vectors = {k: randn(1, n, 1, 1, seed=ord(k[0])) for k, n in sizes.items()}
    return parse(text, w1=randn(4, 3, 3, 3), **vectors)


def test_a_scale_and_shift_becomes_a_norm_unless_it_ends_the_model(images):
    module = check(scale_and_shift(), {"input0": IMAGES[:3]}, batch_norm=images)
    assert [norm.num_features for norm in norms(module).values()] == [3]


def upsampler():
    text = """g (float[N, 4, 9] x) => (y) {
        a = ConvTranspose <group = 2, strides = [2]> (x, w1, b1)  b = Relu (a)
        y = Conv (b, w2, b2) }"""
    return parse(text, w1=randn(4, 3, 2), b1=randn(6), w2=randn(2, 6, 1), b2=randn(2))


def test_a_transposed_convolution_over_a_sequence(tmp_path):
    file = saved(tmp_path, x=randn(10, 4, 9))
    module = check(upsampler(), {"x": randn(2, 4, 9)}, batch_norm=file)
    assert [type(norm) for norm in norms(module).values()] == [nn.BatchNorm1d]


def test_a_dead_channel_changes_nothing(images):
    model = exported(Net())
    weight = next(t for t in model.graph.initializer if list(t.dims) == [4, 3, 3, 3])
    array = onnx.numpy_helper.to_array(weight).copy()
    array[1] = 0
    weight.CopyFrom(onnx.numpy_helper.from_array(array, weight.name))
    module = check(model, {"input0": IMAGES[:1]}, batch_norm=images)
    assert module.stem[1].running_var[1] == 0


def test_a_network_with_other_norms_is_left_alone_with_a_warning(images, tmp_path):
    net = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 4, 3),
        nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 2, 1),
    )  # fmt: skip
    result = onnx2fx.convert(exported(net), tmp_path, batch_norm=images)
    assert "found no norm" in result.warnings[0]
    assert "BatchNorm" not in result.module_path.read_text()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": IMAGES}, "no input 'image'"),
        ({}, "has no input 'input0'"),
        ({"input0": IMAGES[:, :2]}, "must have the shape"),
        ({"input0": IMAGES * 0}, "don't vary"),
        ({"input0": IMAGES * np.nan}, "NaN"),
    ],
)
def test_bad_inputs_are_refused(arrays, message, tmp_path):
    with pytest.raises(onnx2fx.Error, match=message):
        onnx2fx.load(exported(Net()), batch_norm=saved(tmp_path, **arrays))


def test_the_option_is_a_file(tmp_path):
    with pytest.raises(onnx2fx.Error, match="there is no file"):
        onnx2fx.load(upsampler(), batch_norm=tmp_path / "absent.npz")
    with pytest.raises(onnx2fx.Error, match=r"path of an \.npz file"):
        onnx2fx.load(upsampler(), batch_norm=True)


def test_the_stamp_knows_the_inputs_by_their_content(images, tmp_path):
    source, module = tmp_path / "net.onnx", tmp_path / "net.py"
    onnx.save(exported(Net()), source)
    command = ["convert", str(source), "-o", str(tmp_path), "--batch-norm", str(images)]
    assert main([*command, "--verify"]) == 0
    weights = module.with_suffix(".safetensors")
    before = weights.read_bytes()
    assert images.name not in module.read_text()
    saved(tmp_path, input0=IMAGES * 2)
    assert main(command) == 0
    assert weights.read_bytes() != before
    images.unlink()
    assert onnx2fx.verify(source, module=module).ok
