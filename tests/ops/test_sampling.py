import numpy as np
import pytest
import torch

from onnx2fx.errors import UnsupportedError
from onnx2fx.runtime.sampling import grid_sample
from tests.support import check, code_of, randn, run_onnxruntime, single


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    """With an unknown rank, the helper does what torch otherwise does."""
    attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    flat = randn(2, 3, 4, 5), randn(2, 6, 7, 2) * 1.5
    check(*single("GridSample", *flat, opset=20, **attrs), atol=1e-4)
    model, feeds = single("GridSample", *flat, opset=20, shapes="unranked", **attrs)
    solid = {"x0": randn(1, 2, 3, 1, 5), "x1": randn(1, 2, 3, 4, 3)}
    check(model, feeds, *[solid] * (mode != "cubic"), atol=1e-4)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_grid_sample_finds_the_pixel_centres(mode, count):
    x = torch.from_numpy(randn(1, 2, *[3, 4, 2, 3][:count]))
    axes = [torch.linspace(-1, 1, size) for size in x.shape[2:]]
    grid = torch.stack(torch.meshgrid(axes, indexing="ij")[::-1], dim=-1)[None]
    torch.testing.assert_close(grid_sample(x, grid, mode, align_corners=True), x)


def test_grid_sample_of_integers():
    x, grid = (randn(1, 2, 4, 5) * 50).astype(np.int32), randn(1, 3, 3, 2)
    [y] = run_onnxruntime(*single("GridSample", x.astype(np.float32), grid))
    check(*single("GridSample", x, grid), expected=[[y.astype(np.int32)]])


def test_grid_sample_prints_plainly():
    model, _ = single("GridSample", randn(1, 2, 4, 5), randn(1, 3, 3, 2))
    assert "F.grid_sample(x0, x1, align_corners=False)" in code_of(model)


@pytest.mark.parametrize("size", [[2, 1, 3, 4], [2, 1, 3, 4, 2]])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid(size, align_corners):
    theta = randn(2, len(size) - 2, len(size) - 1)
    attrs = {"opset": 20, "fixed": [1] * align_corners, "align_corners": align_corners}
    check(*single("AffineGrid", theta, size, **attrs))


@pytest.mark.parametrize("fixed", [(), (1, 3)])
def test_deform_conv(fixed):
    x, w, b = randn(2, 12, 6, 5), randn(4, 6, 3, 2), randn(4)
    offset, mask = randn(2, 3 * 6 * 2, 3, 5) * 2, randn(2, 3 * 6, 3, 5)
    attrs = {"strides": [2, 1], "pads": [1, 0, 0, 2], "dilations": [1, 2]}
    attrs.update(group=2, offset_group=3, opset=22, fixed=fixed, shapes="symbolic")
    check(*single("DeformConv", x, w, offset, b, mask, **attrs), atol=1e-4)


@pytest.mark.parametrize("count", [1, 3])
def test_deform_conv_with_whole_offsets_is_a_shifted_conv(count):
    x, w = randn(1, 2, *[4] * count), randn(3, 2, *[2] * count)
    offset = np.zeros((1, 2**count * count, *[3] * count), dtype=np.float32)
    offset[:, ::count] = -1  # along the first axis
    pads = [1] + [0] * (2 * count - 1)
    expected = run_onnxruntime(*single("Conv", x[:, :, :-1], w, pads=pads))
    check(*single("DeformConv", x, w, offset, opset=22), expected=[expected])


def test_affine_grid_refuses_the_corners_of_one_pixel():
    operands, attrs = (randn(1, 2, 3), [1, 1, 1, 3]), {"opset": 20, "fixed": [1]}
    check(*single("AffineGrid", *operands, **attrs))
    with pytest.raises(UnsupportedError, match="axis of size 1"):
        code_of(single("AffineGrid", *operands, align_corners=1, **attrs)[0])
