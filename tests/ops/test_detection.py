import numpy as np
import pytest
import torch

from onnx2fx.runtime.detection import roi_align
from onnx2fx.runtime.suppression import non_max_suppression
from tests.support import check, randn, single


def boxes(count, reach, seed=0):
    """Corners in order, some of them outside an image of size `reach`."""
    first = randn(count, 2, seed=seed) * reach / 3 + reach / 4
    return np.concatenate([first, first + abs(randn(count, 2, seed=9)) * reach / 2], 1)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(mode, sampling_ratio, opset):
    rois = boxes(12, 20)
    rois[0, 2:] = rois[0, :2]
    attrs = {"mode": mode, "sampling_ratio": sampling_ratio, "spatial_scale": 0.5}
    attrs.update(output_height=3, output_width=2, opset=opset, shapes="symbolic")
    images = np.arange(12) % 2
    model, feeds = single("RoiAlign", randn(2, 3, 9, 11) - 1, rois, images, **attrs)
    check(model, feeds, {**feeds, "x1": rois[:0], "x2": images[:0]})


@pytest.mark.parametrize("spatial_scale", [1.0, 0.5])
def test_max_roi_pool(spatial_scale):
    rois = np.concatenate([np.arange(30)[:, None] % 2, boxes(30, 20).round()], axis=1)
    attrs = {"pooled_shape": [3, 7], "spatial_scale": spatial_scale}
    x = randn(2, 3, 14, 11)
    check(*single("MaxRoiPool", x, rois.astype(np.float32), shapes="symbolic", **attrs))


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize("fixed", [(), (2, 3, 4)])
@pytest.mark.parametrize(
    "settings", [(), (3,), (2**63 - 1, 0.3), (5, 0.5, 0.5), (5, 0.5, 99)]
)
def test_non_max_suppression(center_point_box, fixed, settings):
    corners = np.stack([boxes(40, 10), boxes(40, 10, seed=1)])
    corners[:, ::3] = corners[:, ::3, [2, 1, 0, 3]]
    corners[:, 1, 2:] = corners[:, 1, :2]
    scores = (randn(2, 3, 40) * 4).round() / 4  # with ties
    limits = [np.array(settings[:1]), *np.float32(settings[1:])[:, None]]
    attrs = {"center_point_box": center_point_box, "fixed": fixed, "shapes": "symbolic"}
    inputs = corners, scores, *limits[: len(settings)]
    model, feeds = single("NonMaxSuppression", *inputs, **attrs)
    check(model, feeds, {**feeds, "x0": corners[:, :0], "x1": scores[..., :0]})


@pytest.mark.parametrize(
    "settings", [(9999, 0.6), (9999, 0.1, 1.2), (70, 0.7), (1, 0.5)]
)
def test_non_max_suppression_of_classes_that_span_blocks(settings):
    corners = np.stack([boxes(700, 50), boxes(700, 50, seed=1)])
    scores = (randn(2, 3, 700) * 64).round() / 64
    scores[0, 1] -= 9
    limits = [np.array(settings[:1]), *np.float32(settings[1:])[:, None]]
    check(*single("NonMaxSuppression", corners, scores, *limits))


def test_a_suppressed_box_suppresses_no_other():
    left = torch.arange(400.0)
    chain = torch.stack([left * 0, left, left * 0 + 1, left + 2], dim=1)
    kept = non_max_suppression(chain[None], -left[None, None], 999, 0.3)
    assert kept[:, 2].tolist() == list(range(0, 400, 2))


@pytest.mark.parametrize("least", [-9, 0.5, 9])
def test_non_max_suppression_compiles_after_a_filter_that_may_leave_nothing(least):
    def detect(corners, scores):
        [good] = (scores[0, 0] > least).nonzero(as_tuple=True)
        return non_max_suppression(corners[:, good], scores[..., good], 12, 0.4)

    inputs = torch.from_numpy(boxes(40, 10))[None], torch.from_numpy(randn(1, 2, 40))
    for whole in (True, False):
        torch.compiler.reset()
        compiled = torch.compile(detect, fullgraph=whole, backend="eager")
        assert torch.equal(compiled(*inputs), detect(*inputs))


def test_non_max_suppression_compiles_whole_to_the_same_answer():
    corners = torch.from_numpy(np.stack([boxes(90, 10), boxes(90, 10, seed=1)]))
    inputs = corners, torch.from_numpy(randn(2, 3, 90)), 12, 0.4, -0.5
    compiled = torch.compile(non_max_suppression, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), non_max_suppression(*inputs))


@pytest.mark.parametrize("sampling_ratio", [0, 3])
def test_roi_align_passes_gradients_to_the_features(sampling_ratio):
    x = torch.from_numpy(randn(2, 2, 6, 5)).double().requires_grad_()
    rest = torch.from_numpy(boxes(3, 6)), torch.tensor([1, 0, 1]), (2, 2)
    assert torch.autograd.gradcheck(lambda x: roi_align(x, *rest, 1, sampling_ratio), x)
