"""Carries the weights' new sizes through the graph's constant and declared shapes.

The model is lowered before and after, and each node's operands are compared.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import onnx

from onnx2fx.errors import Error, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import as_host
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.steps import Step
from onnx2fx.ir.values import Host, info_of
from onnx2fx.lower import lower
from onnx2fx.lower.standard import Inputs
from onnx2fx.options import Options
from onnx2fx.reader.model import Graph, Node
from onnx2fx.reader.trim import names
from onnx2fx.updating import labels
from onnx2fx.updating.claims import tag
from onnx2fx.updating.document import Document
from onnx2fx.updating.files import Files
from onnx2fx.updating.readers import Operand, Readers
from onnx2fx.updating.resizing import Change, regrouped

Items = dict[int, int]  # new numbers, by their positions in a list

# The operand that holds sizes, and the attribute that does so in older opsets.
_LISTS = {"Reshape": (1, "shape"), "Split": (1, "split"), "Slice": (2, "ends")}
_CARRIERS = ("Identity", "Cast", "Unsqueeze", "Squeeze", "Reshape")


class Before:
    """The source, lowered: whole if that is possible, and else as it was converted."""

    def __init__(self, document: Document, options: Options) -> None:
        self.options = Options()
        try:
            steps = lower(document.read(self.options)).steps
        except Error:
            self.options = Options(fix=options.fix, cut=options.cut)
            steps = lower(document.read(self.options)).steps
        self.steps = {_identity(document, step.node): step for step in steps}


def follow(before: Before, change: Change, files: Files) -> list[str]:
    """Edit the document. Returns reasons to doubt the result."""
    document, claim = files.document, change.claims[0]
    if "in_channels" in change.sizes:
        _set_channels(document.proto.graph, change)
    model = document.read(before.options)
    follower = _Follower(before, change, files, Readers(model.graph))
    try:
        steps = lower(model, adapt=follower.adapt).steps
        changed = dict(follower.results(steps))
        if before.options.cut:
            _check_dropped(document, model.graph, changed)
    except Error as error:
        raise claim.refusal(
            f"its new shape, {list(claim.trained.shape)}, doesn't fit {error}",
            "keep its size, or export the module with torch.onnx.export",
        ) from error
    follower.write()
    _declare(document.proto.graph, changed)
    _forget_unknown(document.proto.graph, steps, changed)
    _declare(document.proto.graph, {t.name: (None, t.dims) for t in document.tensors()})
    is_plain = not (follower.has_edited or any(c.is_computed for c in change.claims))
    return [] if is_plain else [f"tensor {claim.key!r} has a new size"]


class _Follower:
    def __init__(
        self, before: Before, change: Change, files: Files, readers: Readers
    ) -> None:
        self.before, self.pairs, self.readers = before, change.pairs, readers
        self.files, self.document = files, files.document
        self.edits: defaultdict[Operand, Items] = defaultdict(dict)
        self.has_edited = False
        self._operands: dict[Node, Inputs] = {}

    def adapt(self, node: Node, inputs: Inputs) -> Inputs:
        """Called before each node is lowered."""
        self._operands[node] = inputs
        step = self.before.steps.get(_identity(self.document, node))
        if not step or not inputs:
            return inputs
        scores = len(node.attributes.get("intercepts", ()))
        if node.op == "LinearClassifier" and scores > 1:
            labels.relist(node, scores, self.files)
        if node.op == "MatMulNBits" and (proto := self.document.node(node)):
            rows = _differences(_shape(step.inputs[1]), _shape(inputs[1]))
            node.attributes["N"] = count = rows.get(0, node.attributes["N"])
            next(each for each in proto.attribute if each.name == "N").i = count
        old, new = _shape(step.inputs[0]), _shape(inputs[0])
        if len(old) != len(new) or not (sizes := _differences(old, new)):
            return inputs
        axis = node.attributes.get("axis", 0) % len(old)
        was = old[axis]
        if node.op == "ZipMap" and len(old) - 1 in sizes:
            labels.relist(node, sizes[len(old) - 1], self.files)
        elif node.op == "ArgMax" and axis in sizes and isinstance(was, int):
            labels.retable(node, was, sizes[axis], self.readers, self.files)
        if node.domain or node.op not in _LISTS:
            return inputs
        given = _numbers(node, inputs, *_LISTS[node.op])
        if node.op == "Reshape":
            literal = [i for i, n in enumerate(given) if isinstance(n, int) and n > 0]
            found = regrouped(old, new, _shape(step.outputs[0]), self.pairs, literal)
            items = {index: n for index, n in found.items() if index in literal}
        elif node.op == "Split":
            items = self._parts(given, sizes[axis]) if axis in sizes else {}
        else:
            axes = _numbers(node, inputs, 3, "axes") or range(len(given))
            items = _ends(given, [each % len(old) for each in axes], old, sizes)
        items = {index: n for index, n in items.items() if given[index] != n}
        return self._with_items(node, inputs, given, items) if items else inputs

    def _parts(self, given: list[Any], total: int) -> Items:
        """The part that changes is one whose size is known to, or else the last."""
        if not given or not all(isinstance(n, int) for n in given):
            return {}
        step = total - sum(given)
        known, index = max(
            ((n, n + step) in self.pairs, i) for i, n in enumerate(given)
        )
        if not known and len(set(given)) == 1 and total % len(given) == 0:
            return dict.fromkeys(range(len(given)), total // len(given))
        return {index: given[index] + step}

    def _with_items(
        self, node: Node, inputs: Inputs, given: list[Any], items: Items
    ) -> Inputs:
        self.has_edited, numbers = True, [items.get(i, n) for i, n in enumerate(given)]
        slot, name = _LISTS[node.op]
        if name in node.attributes and (proto := self.document.node(node)):
            node.attributes[name] = tuple(numbers)
            next(each for each in proto.attribute if each.name == name).ints[:] = (
                numbers
            )
            return inputs
        for index, number in items.items():
            self._edit((node, slot), index, number)
        return [*inputs[:slot], Host.of(numbers), *inputs[slot + 1 :]]

    def _edit(self, operand: Operand, index: int, number: int) -> None:
        """Change the constant that an item of this operand comes from."""
        while not self.readers.source(operand):
            maker = self.readers.makers.get(operand[0].inputs[operand[1]])
            if not maker or maker.op not in (*_CARRIERS, "Concat"):
                raise UnsupportedError(
                    f"it needs a size of {number}, which is computed"
                )
            slot = 0
            for value in self._operands[maker] if maker.op == "Concat" else ():
                count = dims.product(_shape(value))
                if not isinstance(count, int) or index < count:
                    break
                slot, index = slot + 1, index - count
            operand = maker, slot
        self.edits[operand][index] = number

    def results(self, steps: Sequence[Step]) -> Iterator[tuple[str, tuple[Any, Any]]]:
        """Each value whose shape has changed, with the old one and the new."""
        for step in steps:
            if old := self.before.steps.get(_identity(self.document, step.node)):
                values = zip(step.node.outputs, old.outputs, step.outputs, strict=False)
                for name, was, now in values:
                    if _differences(_shape(was), _shape(now)):
                        yield name, (_shape(was), _shape(now))

    def write(self) -> None:
        """A constant that other nodes need as it is gets a twin."""
        wanted: defaultdict[Any, list[Operand]] = defaultdict(list)
        for operand, items in self.edits.items():
            source = self.readers.source(operand)
            wanted[source, tuple(sorted(items.items()))].append(operand)
        sees_all = not self.before.options.chosen()
        for (source, items), operands in wanted.items():
            values, home = source.read().clone(), self.document.home(source)
            for index, number in items:
                values.view(-1)[index] = number
            is_own = len(operands) == len(self.readers.of_tag[tag(source)])
            if home and sees_all and is_own:
                self.files.put(home, values)
            else:
                twin = onnx.numpy_helper.from_array(values.numpy())
                self.document.add(twin, f"{source.name}_resized", operands)


def _ends(given: list[Any], axes: list[int], old: Sequence[Any], sizes: Items) -> Items:
    """A slice that ran to the end of an axis still does."""
    return {
        index: sizes[axis]
        for index, (axis, end) in enumerate(zip(axes, given, strict=False))
        if axis in sizes and isinstance(end, int) and old[axis] <= end
        if end == old[axis] or end < sizes[axis]
    }


def _identity(document: Document, node: Node) -> int | Node:
    """The same for a node in each reading of the document."""
    return id(proto) if (proto := document.node(node)) else node


def _shape(value: Any) -> Sequence[Dim]:
    return () if value is None else info_of(value).shape or ()


def _differences(old: Sequence[Dim], new: Sequence[Dim]) -> Items:
    return {
        axis: now
        for axis, (was, now) in enumerate(zip(old, new, strict=False))
        if isinstance(was, int) and isinstance(now, int) and was != now
    }


def _numbers(node: Node, inputs: Inputs, slot: int, name: str) -> list[Any]:
    """A list that older opsets have as an attribute."""
    value = inputs[slot] if slot < len(inputs) else None
    host = None if value is None else as_host(value)
    return list(host.items.flat if host else node.attributes.get(name, ()))


def _set_channels(graph: onnx.GraphProto, change: Change) -> None:
    new = change.sizes["in_channels"]
    stored = set(names.stored(graph))
    for value in [each for each in graph.input if each.name not in stored][:1]:
        for dim in value.type.tensor_type.shape.dim[1:]:
            if (dim.dim_value, new) in change.pairs:
                dim.dim_value = new
                break


def _declare(root: onnx.GraphProto, shapes: dict[str, tuple[Any, Any]]) -> None:
    """Only declared numbers change; names stay."""
    for graph in names.nested(root):
        for value in (*graph.input, *graph.output, *graph.value_info):
            old, new = shapes.get(value.name, (None, ()))
            declared = value.type.tensor_type.shape.dim
            sizes = dict(enumerate(new)) if old is None else _differences(old, new)
            for axis, size in sizes.items() if len(declared) == len(new) else ():
                if declared[axis].dim_value > 0:
                    declared[axis].dim_value = size


def _forget_unknown(
    root: onnx.GraphProto, steps: Sequence[Step], changed: Collection[str]
) -> None:
    """After a change, a declared number that can't be inferred may be stale.

    Such is the `-1` in `[batch, length, -1, 8]`, which the exporter knew.
    """
    after: dict[str, Sequence[Dim]] = {}
    for step in steps:
        if any(name in changed or name in after for name in step.node.reads):
            after.update(
                zip(step.node.outputs, map(_shape, step.outputs), strict=False)
            )
    for value in (each for graph in names.nested(root) for each in graph.value_info):
        declared = value.type.tensor_type.shape.dim
        for dim, size in zip(declared, after.get(value.name, ()), strict=False):
            if not isinstance(size, int):
                dim.ClearField("dim_value")


def _check_dropped(document: Document, graph: Graph, changed: Collection[str]) -> None:
    kept = {name for node in graph.all_nodes() for name in node.outputs}
    for node in document.proto.graph.node:
        if kept.isdisjoint(node.output) and not names.reads(node).isdisjoint(changed):
            raise UnsupportedError(
                f"node {node.name or node.output[0]!r}, which lies past the cut, in a "
                "part that can't be converted"
            )
