"""Building, copying, saving and loading a generated model."""

import copy
import shutil

import numpy as np
import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tests.support import parse, randn
from tests.training.standins import (
    VOCABULARY,
    WIDTH,
    ConvNet,
    Transformer,
    assert_near,
    exported,
    original,
    written,
)

both = pytest.mark.parametrize("cls", [Transformer, ConvNet])


def step(net, inputs):
    net.train()(*inputs).square().mean().backward()
    torch.optim.SGD(net.parameters(), lr=0.01).step()
    return net.eval()


@both
def test_model_with_load_state_dict_equals_load(cls, tmp_path):
    file, weights = written(exported(cls), tmp_path)
    built, loaded = file["Model"]().eval(), file["load"]()
    built.load_state_dict(load_file(weights))
    torch.testing.assert_close(built.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    assert torch.equal(built(*cls.inputs()), loaded(*cls.inputs()))
    assert all(parameter.requires_grad for parameter in loaded.parameters())


@pytest.mark.parametrize(("name", "dtype"), [("float16", "f2"), ("double", "f8")])
def test_model_is_built_in_the_dtype_of_the_file(name, dtype, tmp_path):
    text = f"g ({name}[N, 6] x) => (y) {{ h = MatMul (x, w)  y = Mul (h, gamma) }}"
    arrays = {"w": randn(6, 5).astype(dtype), "gamma": randn(5).astype(dtype)}
    file, weights = written(parse(text, **arrays), tmp_path)
    built = file["Model"]()
    built.load_state_dict(load_file(weights))
    torch.testing.assert_close(built.state_dict(), file["load"]().state_dict())


@both
def test_a_copy_trains_on_its_own(cls, tmp_path):
    model = written(exported(cls), tmp_path)[0]["load"]()
    twin = step(copy.deepcopy(model), cls.inputs())
    assert_near(twin(*cls.inputs()), step(original(cls), cls.inputs())(*cls.inputs()))
    assert_near(model(*cls.inputs()), original(cls)(*cls.inputs()))


@both
def test_tuned_weights_load_again(cls, tmp_path):
    file, weights = written(exported(cls), tmp_path)
    before = weights.read_bytes()
    model = step(file["load"](), cls.inputs())
    save_file(model.state_dict(), tmp_path / "tuned.safetensors")
    again = file["load"](weights=tmp_path / "tuned.safetensors")
    assert torch.equal(again(*cls.inputs()), model(*cls.inputs()))
    assert weights.read_bytes() == before


def test_a_tie_survives_loading_casting_and_saving(tmp_path):
    file, _ = written(exported(Transformer), tmp_path)
    inputs = Transformer.inputs()
    save_file(file["load"]().double().state_dict(), tmp_path / "wide.safetensors")
    model = file["load"](tmp_path / "wide.safetensors").to(torch.float32)
    assert sum(p.numel() == VOCABULARY * WIDTH for p in model.parameters()) == 1
    wanted = step(original(Transformer), inputs)(*inputs)
    assert_near(step(model, inputs)(*inputs), wanted)


def test_overwriting_the_weights_leaves_a_loaded_model_alone(tmp_path):
    file, weights = written(exported(ConvNet), tmp_path)
    checkpoint = shutil.copyfile(weights, tmp_path / "best.safetensors")
    models = file["load"](), file["load"](checkpoint)
    zeros = {name: torch.zeros_like(x) for name, x in load_file(weights).items()}
    save_file(zeros, weights)
    shutil.copyfile(weights, checkpoint)
    for model in models:
        assert_near(model(*ConvNet.inputs()), original(ConvNet)(*ConvNet.inputs()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fc.bias": None}, r"Missing key.*fc\.bias"),
        ({"head.bias": torch.ones(5)}, r"Unexpected key.*head\.bias"),
        ({"fc.bias": torch.ones(6)}, r"size mismatch for fc\.bias"),
        ({"fc.bias": torch.ones(5, dtype=torch.int8)}, r"fc\.bias.*floating point"),
    ],
)
def test_weights_that_do_not_fit_are_named(changes, message, tmp_path):
    file, weights = written(exported(ConvNet), tmp_path)
    state = {k: v for k, v in (load_file(weights) | changes).items() if v is not None}
    save_file(state, tmp_path / "other.safetensors")
    with pytest.raises(RuntimeError, match=message):
        file["load"](tmp_path / "other.safetensors")


def test_a_file_that_holds_no_weights_is_refused(tmp_path):
    file, weights = written(exported(ConvNet), tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        file["load"](tmp_path / "absent.safetensors")
    (tmp_path / "short").write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(SafetensorError):
        file["load"](tmp_path / "short")


def test_load_takes_a_device_and_a_dtype_and_keeps_integers(tmp_path):
    text = """g (float[N, 6] x) => (y) {
        w = DequantizeLinear (steps, scale)  h = MatMul (x, w)  y = Add (h, bias) }"""
    steps = np.arange(30, dtype=np.int8).reshape(6, 5)
    model = parse(text, steps=steps, scale=np.float32(0.1), bias=randn(5))
    load, x = written(model, tmp_path)[0]["load"], torch.from_numpy(randn(2, 6))
    small = load(dtype=torch.bfloat16)
    assert {t.dtype for t in small.state_dict().values()} == {
        torch.int8,
        torch.bfloat16,
    }
    assert small(x.bfloat16()).dtype == torch.bfloat16
    assert_near(small(x.bfloat16()), load()(x), 0.02)
    assert load(device="meta")(x.to("meta")).is_meta
