"""Modules that release 0.1.0 printed, which have no record of their recipes."""

import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import onnx2fx
from onnx2fx.updating import older
from tests.files import load_written, save
from tests.project.test_checkpoints import INPUTS, old_pair
from tests.support import randn
from tests.updating.trip import Trip

SHAPES = {**INPUTS, "unnamed": (3, 1, 2)}


class OldTrip(Trip):
    def __init__(self, name, folder):
        text = old_pair(name, folder).read_text()
        self.source = save(onnx.parser.parse_model(text), folder / "model.onnx")
        self.folder, self.out = folder, folder / "new.onnx"
        self.path = folder / "out" / f"{name}.py"
        self.module, self.feeds = load_written(self.path), {"x": randn(*SHAPES[name])}


@pytest.mark.parametrize("name", SHAPES)
def test_tuned_weights_move_to_this_release(name, tmp_path):
    trip = OldTrip(name, tmp_path)
    trip.check(trip.feeds)
    x = torch.from_numpy(trip.feeds["x"])
    torch.testing.assert_close(onnx2fx.load(trip.out)(x), trip.module(x))


def test_a_new_head(tmp_path):
    trip = OldTrip("unnamed", tmp_path)
    *_, (name, _) = trip.module.named_children()
    setattr(trip.module, name, nn.Linear(2, 5))
    trip.update()
    trip.compare(trip.feeds)


def test_the_original_weights_must_still_be_there(tmp_path):
    trip = OldTrip("named", tmp_path).train()
    beside = trip.path.with_suffix(".safetensors")
    save_file(trip.module.state_dict(), beside)
    message = trip.refusal(load_file(beside))
    assert "onnx2fx 0.1.0" in message and "original weights" in message


def test_a_tensor_that_the_file_lacks_is_not_guessed(tmp_path):
    trip = OldTrip("named", tmp_path).train()
    model = onnx.load(trip.source)
    model.graph.initializer[0].float_data[0] += 1
    save(model, trip.source)
    assert "'stem.conv.weight' can't go back" in trip.refusal()


def test_nor_is_one_of_several_equal_ones(tmp_path, monkeypatch):
    """With no layer or name to tell two zero biases apart by."""
    trip, choose = OldTrip("unnamed", tmp_path).train(), older._choose

    def without_names(found):
        chosen = choose({f"k{i}": each for i, each in enumerate(found.values())})
        return {
            key: chosen[f"k{i}"] for i, key in enumerate(found) if f"k{i}" in chosen
        }

    monkeypatch.setattr(older, "_choose", without_names)
    assert "several tensors had its values" in trip.refusal()


def test_an_edit_is_found_by_running_it(tmp_path):
    trip = OldTrip("named", tmp_path).train()
    trip.path.write_text(trip.path.read_text().replace("F.relu", "F.silu"))
    assert "has been edited" in trip.refusal()
