"""What a `Reshape` does to the labels of its operand's axes."""

from onnx2fx.ir import dims
from onnx2fx.ir.dims import Shape
from onnx2fx.reliance.history import setting
from onnx2fx.reliance.ledger import NOTHING, Label, Trace, blurred, merged
from onnx2fx.reliance.sites import Labels, Site


def reshape(site: Site) -> Labels:
    """The sizes that are written out hold only if a -1 doesn't make up for them."""
    target, groups = setting(site.step, 1, "shape"), _groups(site.before, site.after)
    if target is None or not site.after:
        return ()
    free = target.index(-1) if -1 in target else None
    parts = [merged(site.x[axis] for axis in old) for old, _ in groups]
    labels = [NOTHING] * len(site.after)
    for part, (_, new) in zip(parts, groups, strict=True):
        longest = next((axis for axis in new if site.after[axis] != 1), new[0])
        labels[longest] = blurred([part]) if new[1:] else part
    if not site.history.call(site.step, "reshape", "view"):
        return labels
    if free is None:
        site.enforce(merged(parts))
        site.ledger.note_layout(merged(_one_axis(part) for part in parts if part))
        return labels
    labels = [NOTHING] * len(site.after)
    for part, (old, new) in zip(parts, groups, strict=True):
        if free not in new and old[1:] and (given := _as_given(site, old)):
            site.ledger.rely_on_product(given)
        elif free not in new:
            site.ledger.rely(part)
        elif site.is_batch(old[0]) and free != new[0]:
            site.ledger.rely(site.x[old[0]])
    labels[free] = blurred(site.x)
    return labels


def _as_given(site: Site, axes: list[int]) -> list[Trace]:
    """The traces of these axes, if they are those of one input, untouched."""
    input = next((trace.axis[0] for trace in site.x[axes[0]]), 0)
    traces = [Trace((input, axis)) for axis in axes]
    untouched = all(site.x[trace.axis[1]] == {trace} for trace in traces)
    return traces if untouched else []


def _one_axis(label: Label) -> Label:
    """Stands for a product whose own factors may be regrouped freely."""
    last = max(trace.axis for trace in label)
    return frozenset(trace for trace in label if trace.axis == last)


def _groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same elements."""
    groups: list[tuple[list[int], list[int]]] = []
    i = j = 0
    while i < len(before) and j < len(after):
        old, new = [i], [j]
        while (had := dims.product(before[i : old[-1] + 1])) != (
            has := dims.product(after[j : new[-1] + 1])
        ):
            short = dims.exact_quotient(has, had) is not None
            if isinstance(had, int) and isinstance(has, int):
                short = had < has
            side, shape = (old, before) if short else (new, after)
            if side[-1] + 1 == len(shape):
                old, new = list(range(i, len(before))), list(range(j, len(after)))
                break
            side.append(side[-1] + 1)
        groups.append((old, new))
        i, j = old[-1] + 1, new[-1] + 1
    if groups:
        groups[-1][0].extend(range(i, len(before)))
        groups[-1][1].extend(range(j, len(after)))
    return groups
