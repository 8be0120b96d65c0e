"""Strategies for the tests of sliding windows and images."""

from hypothesis import strategies as st

from tests.support import randn

declared_shapes = st.sampled_from(["static", "symbolic", "unranked"])
auto_pads = st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])


def numbers(count, low, high):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@st.composite
def windows(draw, dilated=True, pool=False, most_axes=3):
    """A window's attributes, and spatial sizes into which it fits."""
    count = draw(st.integers(1, most_axes))
    kernel = draw(numbers(count, 1, 4 if count < 3 else 3))
    attributes = {"kernel_shape": kernel, "strides": draw(numbers(count, 1, 3))}
    auto_pad = draw(auto_pads)
    gaps = [1] * count
    # onnxruntime refuses or mishandles dilation with SAME.
    if dilated and not auto_pad.startswith("SAME") and draw(st.booleans()):
        gaps = attributes["dilations"] = draw(numbers(count, 1, 2))
    if auto_pad != "NOTSET":
        attributes["auto_pad"] = auto_pad
    elif draw(st.booleans()):
        begins = [draw(st.integers(0, k - 1 if pool else 3)) for k in kernel]
        ends = [draw(st.integers(0, k - 1 if pool else 3)) for k in kernel]
        attributes["pads"] = begins + (begins if draw(st.booleans()) else ends)
    room = draw(numbers(count, 0, 5 if count < 3 else 2))
    sizes = [(k - 1) * d + 1 + r for k, d, r in zip(kernel, gaps, room, strict=True)]
    return attributes, sizes


def at_two_sizes(feeds, shapes):
    """The feeds and, unless the model is static, the same with a larger image."""
    if shapes == "static":
        return [feeds]
    batch, channels, *space = feeds["x0"].shape
    larger = randn(batch + 1, channels, *(size + 1 for size in space))
    return [feeds, {**feeds, "x0": larger.astype(feeds["x0"].dtype)}]
