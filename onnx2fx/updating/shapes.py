"""Carries the weights' new sizes through the graph's constant and declared shapes.

The model is lowered before and after, and each node's operands are compared.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from onnx2fx.errors import Error
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import as_host
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.steps import Step
from onnx2fx.ir.values import Host, info_of
from onnx2fx.lower import lower
from onnx2fx.lower.standard import Inputs
from onnx2fx.options import Options
from onnx2fx.reader.model import Node
from onnx2fx.reader.trim import names
from onnx2fx.updating.claims import tag
from onnx2fx.updating.document import Document
from onnx2fx.updating.files import Files
from onnx2fx.updating.readers import Operand, Readers
from onnx2fx.updating.resizing import Change, regrouped

Items = dict[int, int]  # new numbers, by their positions in a list

_CARRIERS = ("Identity", "Cast", "Unsqueeze", "Squeeze", "Reshape")


class Before:
    """The source, lowered: whole if that is possible, and else as it was converted."""

    def __init__(self, document: Document, options: Options) -> None:
        self.options = Options(fix={}, cut=())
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
    _declare(document.proto.graph, {t.name: (None, t.dims) for t in document.tensors()})
    model = document.read(before.options)
    follower = _Follower(before, change, document, Readers(model.graph))
    advice = "keep its size, or export the module with torch.onnx.export"
    try:
        steps = lower(model, adapt=follower.adapt).steps
    except Error as error:
        reason = f"more than weights and shapes depend on its size ({error})"
        raise claim.refusal(reason, advice) from error
    changed = dict(follower.results(steps))
    if before.options.cut and (later := _beyond_cut(document, model.graph, changed)):
        reason = f"its size reaches {later!r}, past the cut, where it can't be followed"
        raise claim.refusal(reason, advice)
    _declare(document.proto.graph, changed)
    follower.write(files)
    return [f"tensor {claim.key!r} has a new size"] * follower.has_edited


class _Follower:
    def __init__(
        self, before: Before, change: Change, document: Document, readers: Readers
    ) -> None:
        self.before, self.pairs = before, set(change.pairs)
        self.document, self.readers = document, readers
        self.edits: defaultdict[Operand, Items] = defaultdict(dict)
        self.has_edited = False
        self._operands: dict[Node, Inputs] = {}

    def adapt(self, node: Node, inputs: Inputs) -> Inputs:
        self._operands[node] = inputs
        step = self.before.steps.get(_identity(self.document, node))
        if not step or node.domain or node.op not in ("Reshape", "Split", "Slice"):
            return inputs
        old, new = _shape(step.inputs[0]), _shape(inputs[0])
        if len(old) != len(new) or not _differences(old, new):
            return inputs
        slot, name = (
            (2, "ends")
            if node.op == "Slice"
            else (1, node.op.replace("Re", "").lower())
        )
        given = _numbers(node, inputs, slot, name)
        if node.op == "Reshape":
            literal = [i for i, n in enumerate(given) if isinstance(n, int) and n > 0]
            sizes = regrouped(old, new, _shape(step.outputs[0]), self.pairs, literal)
            items = {axis: n for axis, n in sizes.items() if axis in literal}
        elif node.op == "Split":
            axis = node.attributes.get("axis", 0)
            items = self._parts(given, old[axis], new[axis])
        else:
            axes = _numbers(node, inputs, 3, "axes") or range(len(given))
            items = {
                index: size
                for index, (axis, end) in enumerate(zip(axes, given, strict=False))
                if isinstance(end, int)
                and isinstance(size := new[axis], int)
                and isinstance(was := old[axis], int)
                and was != size
                and was <= end < 10**9
            }
        items = {index: n for index, n in items.items() if given[index] != n}
        if not items:
            return inputs
        self.has_edited, numbers = True, [items.get(i, n) for i, n in enumerate(given)]
        if name in node.attributes:
            node.attributes[name] = tuple(numbers)
            proto = self.document.node(node)
            assert proto
            next(a for a in proto.attribute if a.name == name).ints[:] = numbers
            return inputs
        for index, number in items.items():
            self._edit((node, slot), index, number)
        return [*inputs[:slot], Host.of(numbers), *inputs[slot + 1 :]]

    def _parts(self, given: list[Any], was: Dim, now: Dim) -> Items:
        """The part that changes is one whose size is known to, or else the last."""
        if not all(isinstance(n, int) for n in (was, now, *given)):
            return {}
        assert isinstance(now, int)
        if not given or not (step := now - sum(given)):
            return {}
        options = [((n, n + step) in self.pairs, i) for i, n in enumerate(given)]
        known, index = max(options)
        if not known and len(set(given)) == 1 and now % len(given) == 0:
            return dict.fromkeys(range(len(given)), now // len(given))
        return {index: given[index] + step}

    def _edit(self, operand: Operand, index: int, number: int) -> None:
        """Change the constant that an item of this operand comes from."""
        while not self.readers.source(operand):
            maker = self.readers.makers.get(operand[0].inputs[operand[1]])
            if not maker or maker.op not in (*_CARRIERS, "Concat"):
                return  # it is computed from another tensor's shape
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

    def write(self, files: Files) -> None:
        """A constant that other nodes need as it is gets a twin."""
        wanted: defaultdict[Any, list[Operand]] = defaultdict(list)
        for operand, items in self.edits.items():
            source = self.readers.source(operand)
            wanted[source, tuple(sorted(items.items()))].append(operand)
        for (source, items), operands in wanted.items():
            values, home = source.read().clone(), self.document.home(source)
            assert home
            for index, number in items:
                values.view(-1)[index] = number
            is_own = not (self.before.options.fix or self.before.options.cut)
            if is_own and len(operands) == len(self.readers.of_tag[tag(source)]):
                files.put(home, values)
            else:
                twin = onnx.numpy_helper.from_array(values.numpy())
                self.document.add(twin, f"{source.name}_resized", operands)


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
    for value in graph.input[:1]:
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


def _beyond_cut(document: Document, graph: Any, changed: dict[str, Any]) -> str | None:
    kept = {name for node in graph.all_nodes() for name in node.outputs}
    for node in document.proto.graph.node:
        if kept.isdisjoint(node.output) and not names.reads(node).isdisjoint(changed):
            return str(node.name or node.output[0])
    return None
