"""What can't go back is refused, with the tensor's name, and nothing is written."""

import sys

import pytest
import torch

from tests.files import FEEDS, linear, load_written, save
from tests.support import parse, randn
from tests.updating.test_places import X, copies
from tests.updating.trip import Trip


@pytest.fixture
def trip(tmp_path):
    return Trip(copies(), tmp_path).train()


def edit(trip, old, new):
    code = trip.path.read_text()
    assert old in code
    trip.path.write_text(code.replace(old, new, 1))


def test_keys_that_are_missing_extra_or_wrapped(trip):
    state = trip.module.state_dict()
    lacking = {key: value for key, value in state.items() if key != "b.bias"}
    assert "lack tensor 'b.bias'" in trip.refusal(lacking)
    assert "no place for tensor 'gain'" in trip.refusal(
        {**state, "gain": torch.ones(1)}
    )
    wrapped = {f"_orig_mod.{key}": value for key, value in state.items()}
    assert "'_orig_mod.a.weight' in place of 'a.weight'" in trip.refusal(wrapped)


def test_an_adapter_goes_back_once_it_is_merged(trip):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["c"], init_lora_weights=False)
    adapted = get_peft_model(trip.module, config).eval()
    message = trip.refusal(adapted.state_dict())
    assert "c.base_layer.weight" in message and "merge_and_unload" in message
    trip.module = adapted.merge_and_unload()
    trip.update()
    trip.compare(X)


def test_values_that_diverged_or_have_another_type(trip):
    state = trip.module.state_dict()
    assert "'c.bias'" in trip.refusal({**state, "c.bias": torch.full([4], torch.nan)})
    assert "int64, not float32" in trip.refusal({**state, "c.bias": torch.arange(4)})


def test_an_edited_forward(trip):
    edit(trip, "tanh", "sigmoid")
    assert "Model.forward in" in trip.refusal()


def test_an_edited_number(tmp_path):
    model = parse(
        "g (float[N, 4] x) => (y) { h = MatMul(x, w) y = Softmax(h) }", w=randn(4, 4)
    )
    trip = Trip(model, tmp_path).train()
    edit(trip, "softmax(dim=-1)", "softmax(dim=-3)")
    assert "Model.forward in" in trip.refusal()


def test_custom_operators_need_their_plugin(tmp_path, monkeypatch):
    monkeypatch.setattr("onnx2fx.updating.CUSTOM", {})
    trip = Trip(linear(), tmp_path)
    edit(trip, "# options: none", "# options: plugin")
    assert "importing the plugin" in trip.refusal()


def test_comments_are_no_edit(trip):
    edit(
        trip,
        "class Model(nn.Module):\n",
        'class Model(nn.Module):\n    """Mine."""  # too\n',
    )
    trip.update()
    trip.compare(X)


def test_an_edited_constructor_is_found_by_running_it(tmp_path):
    model = parse(
        "g (float[1, 2, 8] x) => (y) { y = Conv<pads = [1, 1]>(x, w) }",
        w=randn(2, 2, 3),
    )
    trip = Trip(model, tmp_path).train()
    edit(trip, "padding=1", 'padding=1, padding_mode="reflect"')
    assert "has been edited, and onnxruntime's results differ" in trip.refusal()


def test_the_module_of_another_model(tmp_path):
    trip = Trip(linear(), tmp_path).train()
    other = linear()
    other.graph.node[-1].op_type = "Tanh"
    trip.source = save(other, tmp_path / "other.onnx")
    assert "another model" in trip.refusal()


def test_a_source_with_other_sizes_and_weights(tmp_path):
    trip = Trip(linear(), tmp_path).train()
    other = parse("g (float[N, 2] x) => (y) { y = MatMul(x, w) }", w=randn(2, 9))
    trip.source = save(other, tmp_path / "other.onnx")
    assert f"pass the ONNX file that {trip.path} was generated from" in trip.refusal()


def test_an_updated_file_can_be_updated_again(tmp_path):
    trip = Trip(linear(), tmp_path).train()
    trip.source = trip.update().path.rename(tmp_path / "first.onnx")
    trip.module = load_written(trip.path)
    trip.update()
    assert trip.out.read_bytes() == (tmp_path / "model.onnx").read_bytes()


def test_without_onnxruntime_only_what_is_certain_is_written(tmp_path, monkeypatch):
    plain = Trip(linear(), tmp_path / "plain").train()
    apart = Trip(copies(), tmp_path / "apart").train()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        result = plain.update()
        assert "pip install onnxruntime" in apart.refusal()
    assert result.check is None and "wasn't checked" in result.warnings[0]
    plain.compare(FEEDS)
