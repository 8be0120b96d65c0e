import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import onnx2fx
from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.notes import notes
from tests.ops.geometry import at_two_sizes, declared_shapes, numbers, windows
from tests.support import check, code_of, parse, randn, run_onnxruntime, single

opsets = st.sampled_from([7, 11, 22])


@given(windows(most_axes=4), st.integers(1, 2), opsets, declared_shapes, st.data())
def test_conv(window, group, opset, shapes, data):
    attrs, sizes = dict(window[0], group=group), window[1]
    kernel = attrs["kernel_shape"]
    if data.draw(st.booleans()):
        del attrs["kernel_shape"]
    x, w = randn(1, 2 * group, *sizes), randn(3 * group, 2, *kernel)
    b = randn(3 * group) if data.draw(st.booleans()) else None
    fixed = data.draw(st.sampled_from([(), (1, 2)]))
    model, feeds = single(
        "Conv", x, w, b, opset=opset, fixed=fixed, shapes=shapes, **attrs
    )
    check(model, *at_two_sizes(feeds, shapes), atol=1e-4)


@given(windows(most_axes=4), st.integers(1, 2), opsets, declared_shapes, st.data())
def test_conv_transpose(window, group, opset, shapes, data):
    attrs = dict(window[0], group=group)
    kernel, strides = attrs["kernel_shape"], attrs["strides"]
    count = len(kernel)
    sizes = data.draw(numbers(count, 1, 4))
    gaps, pads = attrs.get("dilations", [1] * count), attrs.get("pads", [0] * 2 * count)
    extras = [0] * count
    if data.draw(st.booleans()):
        extras = [data.draw(st.integers(0, step - 1)) for step in strides]
        attrs["output_padding"] = extras
    full = [
        (sizes[i] - 1) * strides[i] + (kernel[i] - 1) * gaps[i] + 1 + extras[i]
        for i in range(count)
    ]
    assume(all(full[i] > pads[i] + pads[count + i] for i in range(count)))
    sized = data.draw(st.booleans())
    if sized:
        attrs["output_shape"] = [data.draw(st.integers(max(n - 3, 1), n)) for n in full]
    if data.draw(st.booleans()):
        del attrs["kernel_shape"]
    x, w = randn(1, 2 * group, *sizes), randn(2 * group, 3, *kernel)
    b = randn(3 * group) if data.draw(st.booleans()) else None
    fixed = data.draw(st.sampled_from([(), (1, 2)]))
    model, feeds = single(
        "ConvTranspose", x, w, b, opset=opset, fixed=fixed, shapes=shapes, **attrs
    )
    check(model, *at_two_sizes(feeds, "static" if sized else shapes), atol=1e-4)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_nothing_tells_the_rank(op):
    model, feeds = single(op, randn(1, 2, 5, 4), randn(2, 2, 3, 2), shapes="unranked")
    check(model, feeds, {"x0": randn(1, 2, 5), "x1": randn(2, 2, 3)})


@pytest.mark.parametrize("shapes", ["static", "symbolic"])
def test_same_padding_allows_for_dilation(shapes):
    x, w = randn(1, 2, 8, 7), randn(3, 2, 3, 2)
    attrs = {"dilations": [2, 3], "strides": [2, 1], "fixed": [1], "shapes": shapes}
    model, feeds = single("Conv", x, w, auto_pad="SAME_LOWER", **attrs)
    explicit, _ = single("Conv", x, w, pads=[2, 2, 1, 1], **attrs)
    check(model, feeds, expected=[run_onnxruntime(explicit, feeds)])


@pytest.mark.parametrize("shapes", ["static", "symbolic"])
def test_output_shape_longer_than_the_result(shapes):
    operands = randn(1, 1, 3, 3), randn(1, 2, 3, 3), randn(2)
    attrs = {"strides": [3, 2], "output_shape": [10, 8]}
    check(*single("ConvTranspose", *operands, fixed=[1, 2], shapes=shapes, **attrs))


@pytest.mark.parametrize(
    ("op", "attrs", "printed"),
    [
        ("Conv", {"pads": [1] * 4, "strides": [2, 2]}, "stride=2, padding=1"),
        ("Conv", {"auto_pad": "SAME_UPPER"}, "padding=1"),
        ("Conv", {"pads": [0, 0, 1, 1]}, "F.pad(x0, (0, 1, 0, 1))"),
        (
            "ConvTranspose",
            {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
            "stride=2, padding=1, output_padding=1",
        ),
    ],
)
def test_prints_plainly(op, attrs, printed):
    x, w = randn(1, 2, 8, 8), randn(2, 2, 3, 3)
    code = code_of(single(op, x, w, fixed=[1], shapes="symbolic", **attrs)[0])
    assert f"nn.{op}2d(" in code
    assert printed in code


def test_same_padding_keeps_a_symbolic_size():
    text = """g (float[N,2,H,W] x) => (y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        y = MaxPool <kernel_shape = [2, 2], auto_pad = "SAME_UPPER"> (a)
    }"""
    nodes = list(onnx2fx.to_fx(parse(text, w=randn(2, 2, 3, 3))).graph.nodes)
    assert notes(nodes[0]).type.shape == notes(nodes[-2]).type.shape


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"strides": [0, 1]}, "strides must be 2 numbers of at least 1"),
        ({"pads": [1, 1]}, "pads must be 4 numbers"),
        ({"auto_pad": "SAME"}, "auto_pad can't be 'SAME'"),
        ({"kernel_shape": [2, 2]}, "the weight's is"),
        ({"group": 2}, "has 2 channels, but the weight takes 4"),
    ],
)
def test_bad_attributes(attrs, message):
    model, _ = single("Conv", randn(1, 2, 5, 5), randn(2, 2, 3, 3), **attrs)
    with pytest.raises(InvalidModelError, match=message):
        code_of(model)


@pytest.mark.parametrize("dilation", [1, 2])
def test_causal_conv_in_chunks_equals_one_pass(dilation):
    x, w, b = randn(2, 3, 7), randn(3, 1, 3), randn(3)
    history = 2 * dilation
    whole, feeds = single(
        "Conv", x, w, b, group=3, pads=[history, 0], dilations=[dilation]
    )
    [y] = run_onnxruntime(whole, feeds)
    padded = np.pad(x, [(0, 0), (0, 0), (history, 0)])
    attrs = {"opset": 29, "outputs": 2, "fixed": [1, 2], "dilation": dilation}
    model, _ = single("CausalConvWithState", x, w, b, x, shapes="symbolic", **attrs)
    chunks = [(0, 1), (1, 1), (1, 7)]
    check(
        model,
        *({"x0": x[..., i:j], "x3": padded[..., i : i + history]} for i, j in chunks),
        expected=[[y[..., i:j], padded[..., j : j + history]] for i, j in chunks],
    )
