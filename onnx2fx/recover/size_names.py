"""Names each size that is known only at run time, after what its axis is used for."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise

from torch import fx

from onnx2fx.ir.dims import Dim, Shape, Sym
from onnx2fx.ir.identifiers import identifier, snake_case
from onnx2fx.ir.nodes import all_nodes, info, layer, op_name, placeholders
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.recover import roles

_MADE_UP = re.compile(r"None|.*unk__.*|.*_dim_\d.*|.*Dynamic(Dim|_ax).*|[su]\d+")
_SPACE = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_WINDOWS = {"height": "rows", "width": "columns"}
_USUAL = {
    2: ("batch", "features"),
    3: ("batch", "length", "features"),
    4: ("batch", "channels", "height", "width"),
    5: ("batch", "channels", "depth", "height", "width"),
}


def is_made_up(label: str) -> bool:
    """Whether an exporter chose this name for a size."""
    return bool(_MADE_UP.fullmatch(label[:100]))


def name_sizes(program: Program) -> None:
    names, nodes = program.size_names, list(all_nodes(program.graph))
    shapes = [info(node).shape or () for node in placeholders(program.graph)]
    given = {dim for shape in shapes for dim in shape}
    for shape, axes in (use for node in nodes for use in _uses(node)):
        for dim, name in zip(shape, axes, strict=True):
            # Windows, heads and regions of interest also lie along the first axis.
            if isinstance(dim, Sym) and name and (name != "batch" or dim in given):
                names.setdefault(dim, name)
                atoms = {atom for term, _ in dim.terms for atom in term}
                if len(atoms) == 1 and name != "heads":  # as before it was padded
                    names.setdefault(Sym.of(*atoms), name)
    for shape in shapes:
        if shape[1:] and isinstance(shape[0], Sym):
            names.setdefault(shape[0], "batch")
    name_sizes_in(program.graph, names)


def name_sizes_in(graph: fx.Graph, names: Mapping[Dim, str]) -> None:
    for node in all_nodes(graph):
        known = info(node)
        if known.host and known.shape == () and not notes(node).role:
            by_use = names.get(known.value) if known.value else None
            notes(node).role = (
                (by_use if by_use == "past_length" else _declared_name(known.value))
                or by_use
                or (_read(node, names) if op_name(node) == "size" else _computed(node))
            )


def _uses(node: fx.Node) -> Iterator[tuple[Shape, tuple[str, ...]]]:
    """The shapes around a step that knows its axes, and the names of those."""
    shapes = [info(each).shape for each in (*node.all_input_nodes[:1], node)]
    first, called = shapes[0] or (), layer(node)
    if roles.is_spatial(node):
        for shape in (shape for shape in shapes if shape and len(shape) - 2 in _SPACE):
            # Exporters run a convolution over time as one over an image of one row.
            is_row = len(shape) == 4 and 1 in shape[2:]
            space = ("length",) * 2 if is_row else _SPACE[len(shape) - 2]
            yield shape, ("batch", "channels", *space)
    elif has(node, Trait.ATTENTION):
        for operand, length in zip(
            node.all_input_nodes, ("length", "key_length"), strict=False
        ):
            if len(shape := info(operand).shape or ()) == 4:
                yield shape, ("batch", "heads", length, "head_size")
    elif op_name(node) == "cat" and len(first) == 4 and _extends_cache(node):
        yield first, ("batch", "heads", "past_length", "head_size")
    elif called and roles.is_recurrent(node) and len(first) == 3:
        axes = ("batch", "length")[:: 1 if called.arguments.get("batch_first") else -1]
        yield first, (*axes, "features")
    elif op_name(node) == "nonzero" and len(shapes[-1] or ()) == 2:
        yield shapes[-1] or (), ("count", "")
    elif roles.kind(node) == "embedding" and len(first) == 2:
        yield first, ("batch", "length")


def _extends_cache(join: fx.Node) -> bool:
    attended = any(has(user, Trait.ATTENTION) for user in join.users)
    past = join.all_input_nodes[0]
    past = past.all_input_nodes[0] if has(past, Trait.CAST) else past
    return attended and past.op == "placeholder"


def _read(node: fx.Node, names: Mapping[Dim, str]) -> str | None:
    """For a size whose own uses tell nothing, go by the other axes of its tensor."""
    tensor, axis = node.all_input_nodes[0], node.args[1]
    shape = info(tensor).shape
    if not shape or not isinstance(axis, int):
        return None
    axis %= len(shape)
    if isinstance(shape[axis], int):
        uses = (use for each in (tensor, *tensor.users) for use in _uses(each))
        axes = next((a for s, a in uses if s == shape), _usual(shape, node.graph))
        return axes[axis] if axes else None
    if axis == 0:
        return "count"
    free = [
        index
        for index, dim in enumerate(shape)
        if index and isinstance(dim, Sym) and names.get(dim) != "batch"
    ]
    if len(free) == 2 and len(shape) < 4:
        return ("rows", "columns")[free.index(axis)]
    return _SPACE[len(free)][free.index(axis)] if len(free) in _SPACE else None


def _usual(shape: Shape, graph: fx.Graph) -> tuple[str, ...] | None:
    dense = (n for n in graph.nodes if roles.kind(n) == "linear")
    widths = ((info(n.all_input_nodes[0]).shape or ())[-1:] for n in dense)
    if len(shape) == 4 and shape[-1:] in widths:
        return "batch", "height", "width", "channels"
    return _USUAL.get(len(shape))


def _computed(node: fx.Node) -> str | None:
    name = op_name(node)
    words = [notes(n).role for n in node.all_input_nodes if info(n).host]
    if not words or not all(words) or has(node, Trait.COMPARISON):
        return None
    first, *others = map(str, words)
    if name in ("truediv", "floordiv") and others:
        return f"{first}_ratio" if others == [first] else "ratio"
    if name == "floordiv" and first in _WINDOWS and _cuts_windows(node):
        return _WINDOWS[first]
    if name == "mod":
        return "remainder"
    if name == "mul" and {first, *others} == {"height", "width"}:
        return "area"
    if name == "mul" and "batch" in words:
        return "rows"
    if name == "add" and others and all(str(w).endswith("length") for w in words):
        return "total_length"
    return first if set(others) <= {first} else None


def _cuts_windows(quotient: fx.Node) -> bool:
    """Whether it stands before its divisor, as in `reshape(batch, rows, 7, ...)`."""
    pairs = (pair for user in quotient.users for pair in pairwise(user.args))
    return (quotient, quotient.args[1]) in pairs


def _declared_name(dim: Dim | None) -> str | None:
    """What the model's inputs call a size, if that is a word."""
    if not isinstance(dim, Sym):
        return None
    members = dim.atom.broadcast_of if dim.atom else ()
    for candidate in (dim, *sorted(members, key=lambda member: member.ages)):
        name = candidate.name or ""
        if re.fullmatch(r"[A-Za-z][A-Za-z_ ]{1,23}", name) and not is_made_up(name):
            return identifier(snake_case(name))
    return None
