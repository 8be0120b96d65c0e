"""Follows each declared size through the model, as a label on the axes it decides.

An operator passes a label on, has torch enforce it, or relies on it silently. One that
has no rule here passes on what it can, and neither enforces nor relies.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnx2fx.ir import dims
from onnx2fx.ir.dims import Shape
from onnx2fx.reliance.history import (
    BROADCASTING,
    setting,
    shape_of,
)
from onnx2fx.reliance.ledger import NOTHING, Label, blurred, merged
from onnx2fx.reliance.reshapes import reshape
from onnx2fx.reliance.sites import Labels, Site

_TO_THE_END = 2**20  # a slice's end of at least this is no particular size
_LAST_AXIS_OPS = ("MatMul", "Gemm", "Softmax", "LogSoftmax")
_NATIVE_POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)]


Rule = Callable[[Site], Labels]
_RULES: dict[str, Rule] = {"Reshape": reshape}


def follow(site: Site) -> Iterator[Labels]:
    """The labels of each of the step's results."""
    op = site.step.node.op
    rule = _RULES.get("Reduce" if op.startswith("Reduce") else op)
    for index, output in enumerate(site.step.outputs):
        if (
            rule
            and (site.before or op in BROADCASTING)
            and (not index or op == "Split")
        ):
            yield rule(site)
        else:
            yield _alike(site, shape_of(output))


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _alike(site: Site, after: Shape) -> list[Label]:
    """The labels of the axes that stay as they are."""
    labels = [NOTHING] * len(after)
    for axis, (old, new) in enumerate(zip(site.before, after, strict=False)):
        if old == new:
            labels[axis] = site.x[axis]
        elif len(after) != len(site.before):
            break
    return labels


def _windowed(label: Label, slack: int, stride: int = 1) -> Label:
    return frozenset(trace.through_window(slack, stride) for trace in label)


@_rule(*BROADCASTING)
def _broadcasting(site: Site) -> Labels:
    return site.broadcast(list(map(site.axes, site.step.inputs)))


@_rule("Expand")
def _expand(site: Site) -> Labels:
    pairs = zip(site.axes(site.step.inputs[0])[::-1], site.after[::-1], strict=False)
    kept = [label if old == new else NOTHING for (old, label), new in pairs]
    return [NOTHING] * (len(site.after) - len(kept)) + kept[::-1]


@_rule("MatMul", "MatMulInteger", "Gemm", "FusedGemm")
def _product(site: Site) -> Labels:
    a, b = map(site.axes, site.step.inputs[:2])
    a = a[::-1] if site.attributes.get("transA") else a
    b = b[::-1] if site.attributes.get("transB") else b
    if not b:
        return ()
    site.equate([a[-1], b[-2:][0]])
    kept = [*a[-2:-1], *b[1:][-1:]]
    return [*site.broadcast([a[:-2], b[:-2]]), *(label for _, label in kept)]


@_rule("LSTM", "GRU", "RNN")
def _recurrent(site: Site) -> Labels:
    site.enforce(site.x[-1])
    if site.attributes.get("layout"):
        return [*site.x[:2], NOTHING, NOTHING]
    return [site.x[0], NOTHING, *site.x[1:2], NOTHING]


@_rule("BatchNormalization", "InstanceNormalization", "GroupNormalization")
def _channel_norm(site: Site) -> Labels:
    site.enforce(NOTHING.union(*site.x[1:2]))
    return site.x


@_rule("LayerNormalization", "RMSNormalization", "MatMulNBits", "MatMulBnb4")
def _over_features(site: Site) -> Labels:
    site.enforce(site.x[-1])
    return [*site.x[:-1], NOTHING]


@_rule("Conv", "FusedConv", "ConvInteger", "QLinearConv")
@_rule("MaxPool", "AveragePool", "LpPool")
def _window(site: Site) -> Labels:
    op, attributes, count = site.step.node.op, site.attributes, len(site.x) - 2
    labels, kernel = site.x[:2], attributes.get("kernel_shape")
    if "Conv" in op:
        weight = site.axes(site.step.inputs[3 if op == "QLinearConv" else 1])
        site.equate([(site.before[1], site.x[1]), *weight[1:2]])
        labels[1], kernel = NOTHING, dims.static(tuple(d for d, _ in weight[2:]))
    if not kernel or len(kernel) != count:
        return ()
    strides = attributes.get("strides") or [1] * count
    gaps = attributes.get("dilations") or [1] * count
    mode = attributes.get("auto_pad", "")
    pads = (mode != "VALID" and attributes.get("pads")) or [0] * 2 * count
    for axis, (label, stride) in enumerate(zip(site.x[2:], strides, strict=True)):
        span = (kernel[axis] - 1) * gaps[axis] + 1
        slack = stride - 1
        if not mode.startswith("SAME"):
            slack *= attributes.get("ceil_mode", 0)
            begin, end = pads[axis], pads[count + axis]
            strided = "Pool" in op and stride > 1 and dims.static(site.before[2:])
            if strided and not _pools_alike(site, end - begin + slack, stride):
                site.ledger.rely_on_remainder(label, stride)
            slack += begin + end - span + stride
        elif min(span, stride) > 1 and dims.static(site.before[2:]):
            site.ledger.rely_on_remainder(label, stride)
        labels.append(_windowed(label, slack, stride))
    return labels


def _pools_alike(site: Site, overhang: int, stride: int) -> bool:
    """Whether the call has the model's windows at any size. Torch pads both ends
    alike, and `overhang` is how much further the model's windows reach at the end."""
    call = site.history.call(site.step, *_NATIVE_POOLS)
    if call is None or site.history.call(site.step, "pad"):
        # The pads are spelled out, but an average leaves out an overhang it lacks.
        is_average = site.step.node.op == "AveragePool"
        return not (is_average and site.attributes.get("ceil_mode"))
    return overhang == (stride - 1 if call.kwargs.get("ceil_mode") else 0)


@_rule("ConvTranspose")
def _transposed_window(site: Site) -> Labels:
    site.enforce(site.x[1])
    if "output_shape" in site.attributes:
        site.ledger.rely(NOTHING.union(*site.x[2:]))
    return [site.x[0], NOTHING, *(blurred([label]) for label in site.x[2:])]


@_rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(site: Site) -> Labels:
    return [*site.x[:2], *[NOTHING] * len(site.x[2:])]


@_rule("Pad")
def _pad(site: Site) -> Labels:
    added = map(dims.sub, site.after, site.before)
    return [
        _windowed(label, more) if isinstance(more, int) else blurred([label])
        for label, more in zip(site.x, added, strict=False)
    ]


@_rule("Tile", "DepthToSpace", "SpaceToDepth")
def _scaled(site: Site) -> Labels:
    parts = zip(site.x, site.before, site.after, strict=False)
    return [label if old == new else blurred([label]) for label, old, new in parts]


@_rule("Resize", "Upsample")
def _resize(site: Site) -> Labels:
    """The call may have a size for the model's scale, or a scale for its size."""
    call = site.history.call(site.step, "interpolate")
    asks_size = bool(setting(site.step, 3))
    if call is None and site.before != site.after:
        return _alike(site, site.after) if asks_size else _scaled(site)
    # The call has the channels first, even where the model has them last.
    channels_first = site.before[:2] == site.after[:2]
    space = NOTHING.union(*site.x[2 if channels_first else 1 :])
    if call and "scale_factor" not in call.kwargs:
        if not asks_size:
            site.ledger.rely(space)
        return _global_pool(site) if channels_first else _alike(site, site.after)
    # Growing by a whole scale is what was meant at any size, as in a decoder.
    grows = dims.lowest(dims.sub(dims.product(site.after), dims.product(site.before)))
    if asks_size and not site.reads_sizes and (grows <= 0 or _hides_its_size(site)):
        site.ledger.rely(space)
    return _scaled(site)


def _hides_its_size(site: Site) -> bool:
    """Whether an image is pooled away, with no skip connection to agree with."""
    results = site.history.sole_results(site.step)
    return results is not None and all(
        len(shape) < len(site.after) or set(shape[2:]) == {1} for shape in results
    )


@_rule("Transpose")
def _transpose(site: Site) -> Labels:
    order = site.attributes.get("perm") or reversed(range(len(site.x)))
    return [site.x[axis] for axis in order]


@_rule("Concat")
def _concat(site: Site) -> Labels:
    along = site.attributes.get("axis", 1) % len(site.x)
    parts = [p for p in map(site.axes, site.step.inputs) if len(p) == len(site.x)]
    parts = [part for part in parts if part[along][0] != 0]
    return [
        blurred(label for _, label in axes) if axis == along else site.equate(axes)
        for axis, axes in enumerate(zip(*parts, strict=True))
    ]


@_rule("Split")
def _split(site: Site) -> Labels:
    labels, axis = list(site.x), site.attributes.get("axis", 0)
    labels[axis] = blurred([labels[axis]])
    if site.history.call(site.step, "split"):
        site.enforce(site.x[axis])
        labels[axis] = NOTHING
    return labels


@_rule("Slice")
def _slice(site: Site) -> Labels:
    starts, ends = setting(site.step, 1, "starts"), setting(site.step, 2, "ends")
    axes, steps = setting(site.step, 3, "axes"), setting(site.step, 4)
    if starts is None or ends is None or not _are_fixed(axes) or not _are_fixed(steps):
        return _alike(site, site.after)
    labels, count = list(site.x), len(starts)
    for axis, start, end, step in zip(
        axes or range(count), starts, ends, steps or [1] * count, strict=False
    ):
        size, labels[axis] = site.before[axis], NOTHING
        if not _are_fixed([start, end, size]) or step < 0 or start < 0:
            continue
        assert isinstance(size, int)
        if end < 0 or end >= size:
            slack = min(end, 0) - start + step - 1
            labels[axis] = _windowed(site.x[axis], slack, step)
        # An end that reaches the declared size is printed as none.
        if 1 < size <= end < _TO_THE_END and step == 1 and not site.reads_sizes:
            site.ledger.rely(site.x[axis], or_less=True)
    return labels


@_rule("Gather")
def _gather(site: Site) -> Labels:
    axis, indices = site.attributes.get("axis", 0) % len(site.x), site.step.inputs[1]
    picks, size = setting(site.step, 1), site.before[axis]
    if not shape_of(indices):
        relies = site.is_batch(axis)  # the other items would be lost
    else:  # the last few indices are printed as a slice with no end
        tail = range(size) if isinstance(size, int) and size > 1 else range(0)
        relies = bool(picks) and picks == list(tail[-len(picks or ()) :])
    if relies:
        site.ledger.rely(site.x[axis])
    return [*site.x[:axis], *site.labels(indices), *site.x[axis + 1 :]]


@_rule("Reduce", "ArgMax", "ArgMin")
def _reduce(site: Site) -> Labels:
    axes, rank = setting(site.step, 1, "axes"), len(site.x)
    if site.step.node.op.startswith("Arg"):
        axes = [site.attributes.get("axis", 0)]
    if not _are_fixed(axes) or site.attributes.get("noop_with_empty_axes"):
        return _alike(site, site.after)
    gone = {axis % rank for axis in axes or range(rank)}
    for axis in filter(site.is_batch, gone):
        # One item's statistic would be the batch's, and go back into each item.
        if not site.goes_straight_out(alone=True):
            site.ledger.rely(site.x[axis])
    keeps = len(site.after) == rank
    kept = (axis for axis in range(rank) if keeps or axis not in gone)
    return [NOTHING if axis in gone else site.x[axis] for axis in kept]


@_rule("Squeeze")
def _squeeze(site: Site) -> Labels:
    """Torch's leaves an axis that isn't 1, so that the later axes are miscounted."""
    axes = setting(site.step, 1, "axes")
    if not _are_fixed(axes):
        return ()
    ones = [axis for axis, size in enumerate(site.before) if size == 1]
    gone = {axis % len(site.x) for axis in axes or ones}
    if site.history.call(site.step, "squeeze"):
        labels = NOTHING.union(*(site.x[axis] for axis in gone))
        if labels and not site.goes_straight_out(*_LAST_AXIS_OPS):
            site.ledger.rely(labels)
    return [label for axis, label in enumerate(site.x) if axis not in gone]


@_rule("Unsqueeze")
def _unsqueeze(site: Site) -> Labels:
    axes = setting(site.step, 1, "axes")
    if not axes or not _are_fixed(axes) or not site.after:
        return ()
    labels = list(site.x)
    for axis in sorted(axis % len(site.after) for axis in axes):
        labels.insert(axis, NOTHING)
    return labels


@_rule("Flatten")
def _flatten(site: Site) -> Labels:
    axis = site.attributes.get("axis", 1)
    return [merged(site.x[:axis]), merged(site.x[axis:])]


def _are_fixed(numbers: Sequence[Any] | None) -> bool:
    return numbers is not None and all(isinstance(n, int) for n in numbers)
