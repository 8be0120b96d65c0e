import numpy as np
import pytest

from onnx2fx.errors import InvalidModelError
from tests.support import check, code_of, randn, run_onnxruntime, single


@pytest.mark.parametrize("shapes", ["static", "symbolic", "unranked"])
@pytest.mark.parametrize("depth", [1, 2])
def test_depth_and_space(shapes, depth):
    deep, wide = randn(2, 9 * depth, 2, 3), randn(2, depth, 6, 9)
    for mode in ("DCR", "CRD"):
        check(*single("DepthToSpace", deep, blocksize=3, mode=mode, shapes=shapes))
    check(*single("SpaceToDepth", wide, blocksize=3, shapes=shapes))


@pytest.mark.parametrize(
    ("op", "printed"),
    [("DepthToSpace", "F.pixel_shuffle"), ("SpaceToDepth", "F.pixel_unshuffle")],
)
def test_prints_plainly(op, printed):
    model, _ = single(op, randn(1, 8, 2, 2), opset=28, blocksize=2, mode="CRD")
    assert f"return {printed}(x0, 2)" in code_of(model)


def test_channels_must_divide():
    with pytest.raises(InvalidModelError, match="6 is not a multiple of 4"):
        code_of(single("DepthToSpace", randn(1, 6, 2, 2), blocksize=2)[0])


@pytest.mark.parametrize(
    ("image", "block", "pads"),
    [
        ([6, 5], [2, 3], [1, 2, 1, 2]),
        ([6, 5], [2, 3], [1, 0, 2, 1]),
        ([4, 5, 3], [2, 2, 1], [0, 1, 0, 1, 0, 2]),
    ],
)
@pytest.mark.parametrize(("fixed", "shapes"), [((1, 2), "static"), ((), "symbolic")])
def test_col2im(image, block, pads, fixed, shapes):
    count = len(image)
    strides, dilations = [2, 1, 1][:count], [1, 2, 1][:count]
    room = (
        np.add(image, pads[:count]) + pads[count:] - (np.array(block) - 1) * dilations
    )
    volume, places = np.prod(block), (room - 1) // strides + 1
    x = randn(2, 3 * volume, np.prod(places))
    attrs = {"strides": strides, "dilations": dilations, "pads": pads}
    # onnxruntime's Col2Im is wrong for three axes. One-hot kernels do the same job.
    kernels = np.tile(np.eye(volume, dtype=np.float32), (3, 1)).reshape(-1, 1, *block)
    oracle = single(
        "ConvTranspose",
        x.reshape(2, -1, *places),
        kernels,
        group=3,
        output_padding=((room - 1) % strides).tolist(),
        **attrs,
    )
    model, feeds = single(
        "Col2Im", x, image, block, fixed=fixed, shapes=shapes, **attrs
    )
    check(model, feeds, expected=[run_onnxruntime(*oracle)])
