"""The norms of `--batch-norm` are folded back."""

import numpy as np
import onnx
import pytest
import torch

from tests.recover.exports import without_names
from tests.support import randn
from tests.training.test_batch_norm import (
    IMAGES,
    Net,
    exported,
    saved,
    scale_and_shift,
    upsampler,
)
from tests.updating.trip import Trip, outline, tensors

MODELS = {
    "named": lambda: (exported(Net(), axes={0: "batch"}), {"input0": IMAGES}),
    "nameless": lambda: (
        without_names(exported(Net(), axes={0: "batch"})),
        {"input0": IMAGES},
    ),
    "scale and shift": lambda: (scale_and_shift(), {"input0": IMAGES}),
    "transposed": lambda: (upsampler(), {"x": randn(10, 4, 9)}),
}


def trained(trip, feeds):
    """A few real steps, which move the statistics too."""
    optimizer = torch.optim.Adam(trip.module.train().parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        y = trip.module(*(torch.from_numpy(x) * 1.5 for x in feeds.values()))
        y.float().square().mean().backward()
        optimizer.step()
    trip.module.eval()


@pytest.mark.parametrize("name", MODELS)
def test_the_file_keeps_its_graph_and_needs_no_inputs_again(name, tmp_path):
    model, feeds = MODELS[name]()
    file = saved(tmp_path, **feeds)
    trip = Trip(model, tmp_path, batch_norm=file)
    file.unlink()
    assert not trip.update().changed
    assert trip.out.read_bytes() == trip.source.read_bytes()
    trained(trip, feeds)
    assert trip.update().check.ok
    trip.compare(feeds)
    assert outline(trip.new()) == outline(model)


def test_a_half_precision_file(tmp_path):
    model = upsampler()
    for tensor, array in zip(
        model.graph.initializer, tensors(model).values(), strict=True
    ):
        tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype("e"), tensor.name))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    feeds = {"x": randn(10, 4, 9)}
    trip = Trip(model, tmp_path, batch_norm=saved(tmp_path, **feeds))
    assert not trip.update().changed
    trip.module.float()
    trained(trip, feeds)
    assert trip.update().check.ok
    assert not np.array_equal(tensors(trip.new())["w1"], tensors(model)["w1"])


def test_a_norm_of_another_size_is_refused(tmp_path):
    model, feeds = MODELS["named"]()
    trip = Trip(model, tmp_path, batch_norm=saved(tmp_path, **feeds))
    state = trip.module.state_dict() | {"stem.1.weight": torch.ones(5)}
    assert "'stem.1.weight'" in trip.refusal(state)
