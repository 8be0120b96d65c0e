"""A new `Model()` can train from scratch."""

import runpy

import pytest
import torch
from torch import nn

import onnx2fx
from tests.recover.exports import export
from tests.support import code_of


class Loose(nn.Module):
    """No tensor of it belongs to a torch layer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(3, 8, 8))
        self.second = nn.Parameter(torch.randn(3, 8, 8))
        self.gain, self.shift = (nn.Parameter(torch.randn(8)) for _ in "ab")
        self.inv_freq = nn.Buffer(500 ** -(torch.arange(8) / 8))
        self.strides = nn.Buffer(torch.tensor([1.0, 1, 1, 1, 0.5, 0.5, 0.5, 0.5]))
        self.grid = nn.Buffer(torch.arange(24.0).reshape(3, 8))

    def forward(self, x):
        x = x * self.strides + (x * self.inv_freq + self.grid).cos()
        x = (x.transpose(0, 1) @ self.first).tanh() + self.shift
        return (x.tanh() * self.gain @ self.second).transpose(0, 1)


@pytest.fixture(scope="module")
def source():
    return export(Loose(), torch.randn(2, 3, 8), do_constant_folding=False)


def test_scales_start_at_one_and_the_loss_falls(source, tmp_path):
    torch.manual_seed(0)
    path = onnx2fx.convert(source, tmp_path).module_path
    model, x = runpy.run_path(str(path))["Model"](), torch.randn(2, 3, 8) / 4
    assert model.gain.eq(1).all() and not model.shift.any()
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(40):
        optimizer.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        assert all(parameter.grad.any() for parameter in model.parameters())
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


def test_fixed_tables_have_their_numbers(source, tmp_path):
    result = onnx2fx.convert(source, tmp_path)
    build, wanted = runpy.run_path(str(result.module_path))["Model"], Loose()
    assert 'tables = ["grid"]' in code_of(source)
    torch.testing.assert_close(*(dict(m.named_buffers()) for m in (build(), wanted)))
    result.weights_path.unlink()  # the short ones are in the code
    torch.testing.assert_close(build().inv_freq, wanted.inv_freq)
    assert build().strides.equal(wanted.strides) and not build().grid.any()
