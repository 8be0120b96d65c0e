"""A model that was exported in training mode follows `train()` and `eval()`."""

import copy
import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx import backend
from tests.support import parse, randn, run_onnxruntime

X = torch.from_numpy(randn(6, 3, 4, 4))


class Net(nn.Module):
    def __init__(self, ratio, fresh):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8, momentum=0.03)
        self.drop, self.twice = nn.Dropout(ratio), nn.BatchNorm2d(8)
        self.untracked = nn.BatchNorm2d(8, track_running_stats=False)
        for tensor in [] if fresh else self.state_dict().values():
            tensor += torch.rand(tensor.shape).to(tensor.dtype)

    def forward(self, x):
        x = self.drop(self.norm(self.conv(x).tanh()))
        return self.untracked(self.twice(self.twice(x).relu()).tanh())


def exported(net, opset):
    """By the dynamo exporter if `opset` is None."""
    net, file = copy.deepcopy(net).train(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        if opset is None:
            return torch.onnx.export(net, (X,), verbose=False).model_proto
        torch.onnx.export(
            net,
            (X,),
            file,
            dynamo=False,
            opset_version=opset,
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.TRAINING,
        )
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize(
    ("opset", "fresh"), [(13, False), (17, False), (17, True), (None, True)]
)
def test_an_export_trains_as_the_original_does(opset, fresh):
    net = Net(0.3, fresh)
    model = onnx2fx.load(exported(net, opset))
    assert not any(layer.training for layer in model.modules())
    if opset:  # tracing has updated the statistics of the copy that was exported
        model.load_state_dict(net.state_dict(), strict=False)
    for training in (False, True, True, False):
        results = []
        for each in (model, net):
            torch.manual_seed(1)
            results.append(each.train(training)(X))
            (results[-1] * X[:, :1]).sum().backward()
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    for name in ("norm", "twice"):
        states = (each.get_submodule(name).state_dict() for each in (model, net))
        torch.testing.assert_close(*states)
    gradients = (each.conv.weight.grad for each in (model, net))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("keep", [0.8, 1.5])
def test_a_spelled_out_dropout_follows_the_mode(keep, tmp_path):
    text = """g (float[N, 50, 3] x) => (y) {
        shape = Shape <end = 2> (x)
        sizes = Concat <axis = 0> (shape, one)
        empty = ConstantOfShape (sizes)
        draw = RandomUniformLike (empty)
        kept = Less (draw, keep)
        mask = Cast <to = 1> (kept)
        scaled = Div (mask, keep)
        y = Mul (x, scaled) }"""
    source = parse(text, keep=np.float32(keep), one=np.int64([1]))
    model, x = onnx2fx.load(source), torch.ones(80, 50, 3)
    if keep > 1:  # no probability, so no dropout
        return torch.testing.assert_close(model(x), x / keep)
    assert torch.equal(model(x), x)
    torch.manual_seed(0)
    y = model.train()(x)
    assert y.unique().tolist() == [0, 1.25]
    assert torch.equal(y[..., 0], y[..., 2])
    assert 0.17 < (y == 0).float().mean() < 0.23
    assert onnx2fx.verify(source).status == "random"
    [warning] = onnx2fx.convert(source, tmp_path).warnings
    assert "call train()" in warning


def partly_frozen():
    text = """g (float[6, 3, 4, 4] x) => (y) {
        h, m, v = BatchNormalization <training_mode = 1> (x, w1, b1, m1, v1)
        y = BatchNormalization (h, w2, b2, m2, v2) }"""
    names = "w1 b1 m1 v1 w2 b2 m2 v2".split()
    return parse(text, **{n: abs(randn(3, seed=i)) + 1 for i, n in enumerate(names)})


def test_the_backend_computes_what_the_file_does():
    model, feeds = partly_frozen(), {"x": X.numpy()}
    [got], [wanted] = backend.run_model(model, feeds), run_onnxruntime(model, feeds)
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_verify_compares_with_what_the_file_does(tmp_path):
    model = partly_frozen()
    result = onnx2fx.convert(model, tmp_path)
    assert "call train()" in result.warnings[0]
    assert onnx2fx.verify(model).ok
    assert onnx2fx.verify(model, module=result.module_path).ok
    code = result.module_path.read_text()
    result.module_path.write_text(code.replace("2d(3)", "2d(3, eps=0.5)", 1))
    assert onnx2fx.verify(model, module=result.module_path).ok is False
