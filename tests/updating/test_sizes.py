"""New sizes go back where only weights and constant shapes depend on them."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from onnx2fx.updating.resizing import regrouped
from tests.files import load_written
from tests.support import parse, randn, run_onnxruntime
from tests.updating.trip import Trip, tensors

QUICKSTART = Path(__file__).parents[2] / "examples" / "quickstart.py"
IMAGES = {"x": randn(2, 3, 6, 6)}


def resized(model, folder, options=(), **sizes):
    trip = Trip(model, folder, **dict(options))
    with pytest.warns(match="initialis"):
        trip.module = load_written(trip.path, **sizes)
    return trip.train(0.1)


def declared(value):
    return [d.dim_value or d.dim_param for d in value.type.tensor_type.shape.dim]


def classifier(end="y = Softmax(logits)", **more):
    model = parse(
        f"""g (float[N, 3, 6, 6] x) => (float[N, 7] y) {{
        c = Conv(x, k) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p)
        h = MatMul(f, w) logits = Add(h, b) {end} }}""",
        k=randn(5, 3, 3, 3),
        w=randn(5, 7),
        b=randn(1, 7),
        **more,
    )
    return onnx.shape_inference.infer_shapes(model)


def test_a_new_head_with_its_declared_shapes(tmp_path):
    model = classifier()
    onnx.helper.set_model_props(model, {"names": "seven of them"})
    trip = resized(model, tmp_path, num_classes=3)
    assert "'names'" in trip.update().warnings[0]
    trip.compare(IMAGES)
    onnx.checker.check_model(trip.new(), full_check=True)
    assert declared(trip.new().graph.output[0]) == ["N", 3]
    assert tensors(trip.new())["b"].shape == (1, 3)


def test_a_layer_that_a_script_has_swapped(tmp_path):
    trip = Trip(classifier(), tmp_path)
    [name] = (n for n, m in trip.module.named_children() if isinstance(m, nn.Linear))
    setattr(trip.module, name, nn.Linear(5, 11))
    trip.update()
    trip.compare(IMAGES)


def test_other_input_channels(tmp_path):
    model = runpy.run_path(str(QUICKSTART))["build_model"]()
    trip = resized(model, tmp_path, in_channels=1)
    trip.update()
    trip.compare({model.graph.input[0].name: randn(1, 1, 32, 32)})


def test_the_size_goes_on_past_a_cut(tmp_path):
    end = "s = Reshape(logits, shape) y = Softmax(s)"
    model = classifier(end, shape=np.int64([-1, 7]))
    trip = resized(model, tmp_path, {"cut": ["logits"]}, num_classes=3)
    trip.update()
    wanted = trip.module(torch.from_numpy(IMAGES["x"])).softmax(1).detach()
    np.testing.assert_allclose(
        run_onnxruntime(trip.new(), IMAGES)[0], wanted, atol=1e-6
    )


def test_what_else_depends_on_it_past_a_cut_is_named(tmp_path):
    model = classifier("[prior] y = Mul(logits, odds)", odds=randn(7))
    message = resized(model, tmp_path, {"cut": ["logits"]}, num_classes=3).refusal()
    assert "weight' can't go back" in message and "node 'prior'" in message


def detector(opset):
    """Boxes and scores side by side. Another node needs one of the constants too."""
    split = (
        "Split<axis = 1>(flat, parts)"
        if opset > 12
        else "Split<axis = 1, split = [4, 6]>(flat)"
    )
    return parse(
        f"""g (float[N, 3, 6, 6] x) => (float[N, 10, 36] y, z) {{
        b = Conv(x, box) s = Conv(x, cls) both = Concat<axis = 1>(b, s)
        sizes = Shape(x) batch = Slice(sizes, zero, one)
        shape = Concat<axis = 0>(batch, ten, rest) flat = Reshape(both, shape)
        boxes, scores = {split} odds = Sigmoid(scores) y = Concat<axis = 1>(boxes, odds)
        wide = Conv(x, other) like = Concat<axis = 0>(batch, ten, rest)
        z = Reshape(wide, like) }}""",
        opset=opset,
        box=randn(4, 3, 1, 1),
        cls=randn(6, 3, 1, 1),
        other=randn(5, 3, 1, 1),
        **{"parts": np.int64([4, 6])} if opset > 12 else {},
        **{
            k: np.int64([n])
            for k, n in {"zero": 0, "one": 1, "ten": 10, "rest": -1}.items()
        },
    )


@pytest.mark.parametrize("opset", [11, 18])
def test_reshapes_and_splits_follow_a_detector_s_head(opset, tmp_path):
    trip = Trip(detector(opset), tmp_path)
    code = trip.path.read_text().replace("[4, 6]", "[4, 2]")
    trip.path.write_text(code.replace(", 10, -1)", ", 6, -1)", 1))
    trip.module = load_written(trip.path)
    [name] = (
        n for n, m in trip.module.named_modules() if getattr(m, "out_channels", 0) == 6
    )
    trip.module.set_submodule(name, nn.Conv2d(3, 2, 1, bias=False))
    trip.update()
    trip.compare(IMAGES)
    assert declared(trip.new().graph.output[0]) == ["N", 6, 36]


def test_gates_keep_their_size(tmp_path):
    model = parse(
        """g (float[5, 2, 4] x) => (y)
        { y = GRU<hidden_size = 3, linear_before_reset = 1>(x, w, r) }""",
        w=randn(1, 9, 4),
        r=randn(1, 9, 3),
    )
    trip = Trip(model, tmp_path)
    [(name, _)] = trip.module.named_children()
    setattr(trip.module, name, nn.GRU(4, 5, bias=False))
    assert "weight_ih_l0' can't go back" in (message := trip.refusal())
    assert "[15, 4], not [9, 4]" in message


def labelled(labels):
    """As skl2onnx ends a classifier."""
    model = classifier(
        """odds = Softmax(logits) best = ArgMax<axis = 1, keepdims = 0>(odds)
        label = Gather(classes, best) y = Identity(odds)""",
        classes=np.int64(labels),
    )
    model.graph.output.add(name="label")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    zip_map = onnx.helper.make_node(
        "ZipMap", ["odds"], ["map"], domain="ai.onnx.ml", classlabels_int64s=labels
    )
    model.graph.node.append(zip_map)
    model.graph.output.add(name="map")
    return model


def test_labels_that_count_the_classes_follow_them(tmp_path):
    trip = resized(labelled(range(7)), tmp_path, {"cut": ["logits"]}, num_classes=9)
    trip.module.state_dict()[list(trip.module.state_dict())[-1]][8] = 1000
    trip.update()
    _, label, [scores, _] = run_onnxruntime(trip.new(), IMAGES)
    assert label.tolist() == [8, 8] and list(scores) == list(range(9))


def test_other_labels_are_not_made_up(tmp_path):
    trip = resized(labelled(range(1, 8)), tmp_path, {"cut": ["logits"]}, num_classes=9)
    assert "a label for each class" in trip.refusal()


def test_sizes_that_do_not_fit_each_other(tmp_path):
    trip = Trip(classifier(), tmp_path)
    state = trip.module.state_dict()
    key = next(key for key in state if key.endswith("bias"))
    assert repr(key) in trip.refusal({**state, key: torch.ones(3)})


@pytest.mark.parametrize(
    ("old", "new", "result", "changed"),
    [
        (["N", 32, 16], ["N", 48, 16], ["?", 16], {}),
        (["N", 32, 16], ["N", 48, 16], ["?", 4, 4], {}),
        (["N", 32, 16], ["N", 32, 24], ["?", 16], {1: 24}),
        ([16, 32, "N"], [16, 48, "N"], [16, "?"], {}),
        (["N", "T", 128], ["N", "T", 192], ["N", "T", "?", 8], {}),
        (["N", 32, 16], ["N", 48, 16], ["N", 512], {1: 768}),
        (["N", 2, 32, 16], ["N", 2, 48, 16], ["?", 512], {1: 768}),
    ],
)
def test_a_size_that_a_dynamic_one_takes_up_changes_no_other(old, new, result, changed):
    assert regrouped(old, new, result, {(32, 48), (16, 24)}) == changed


def test_a_declared_size_that_cannot_be_inferred_is_left_open(tmp_path):
    model = parse(
        """g (float[N, T, 4] x, float[A, B] other) => (float[N, T, 4] y)
        <float[N, T, 6] flat> {
        h = MatMul(x, w) sizes = Shape<end = 2>(other)
        shape = Concat<axis = 0>(sizes, rest)
        flat = Reshape(h, shape) y = MatMul(flat, v) }""",
        w=randn(4, 6),
        v=randn(6, 4),
        rest=np.int64([-1]),
    )
    trip = Trip(model, tmp_path)
    state = {
        key: torch.randn([9 if size == 6 else size for size in value.shape])
        for key, value in trip.module.state_dict().items()
    }
    trip.update(state)
    assert declared(trip.new().graph.value_info[0]) == ["N", "T", ""]
    feeds = {"x": randn(2, 3, 4), "other": randn(2, 3)}
    first, second = (value.numpy().T for value in state.values())
    [got] = run_onnxruntime(trip.new(), feeds)
    np.testing.assert_allclose(got, feeds["x"] @ first @ second, atol=1e-4)
