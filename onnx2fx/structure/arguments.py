"""Names each class's arguments after what they are, in all its calls alike."""

import re
from collections import Counter
from collections.abc import Mapping

from torch import fx

from onnx2fx.graph.nodes import info, op_name, placeholders, stored
from onnx2fx.graph.notes import notes
from onnx2fx.structure import hints
from onnx2fx.structure.classes import Kind
from onnx2fx.structure.layout import Member, Path
from onnx2fx.structure.outline import Block

_LAYER_NUMBER = re.compile(r"[._]\d+(?=[._]|$)")


def name_shared_values(root: Block) -> None:
    """A value that many layers take is called after the module that made it."""
    # Of the modules that return a value, the outermost names it best.
    blocks = sorted(root.walk(), key=lambda block: -len(block.path))[:-1]
    makers = {node: block.path for block in blocks for node in block.outputs}
    takers = Counter(node for block in blocks for node in block.inputs)
    for block in [*blocks, root]:
        for node in block.graph.nodes:
            outer = node.meta.get("outer")
            if takers[outer] > 3 and hints.is_shared(outer) and not hints.noun(outer):
                origin = outer
                while origin not in makers and origin.all_input_nodes:
                    origin = origin.all_input_nodes[0]
                path = makers.get(origin, ())
                if (
                    path
                    and not path[-1].isdigit()
                    and (name := hints.after_module(path))
                ):
                    notes(node).role = notes(outer).role = name


def name_arguments(kind: Kind, paths: Mapping[Member, Path]) -> None:
    blocks = [block for tree in kind.instances for block in tree.calls]
    inputs = placeholders(kind.definition.graph)
    stream = next(filter(_is_float, inputs), None)
    names = []
    for index, node in enumerate(inputs):
        outer = [block.inputs[index] for block in blocks]
        found = {_known_name(each, paths) for each in outer}
        if len(found) > 1:  # each layer has its own `past.0.key`, `past.1.key`, ...
            found = {name and _LAYER_NUMBER.sub("", name) for name in found}
        name = found.pop() if len(found) == 1 else None
        if info(node).host or not info(node).is_tensor:
            name = name or hints.describe(outer[0])
        names.append(name or ("x" if node is stream else _by_use(node)))
    counts, seen = Counter(names), Counter[str]()
    for node, name in zip(inputs, names, strict=True):
        seen[name] += 1
        numbered = counts[name] > 1 and (name != "x" or counts[name] > 2)
        notes(node).name = f"{name}{seen[name]}" if numbered else name
        if name == "x" and not numbered and seen[name] == 2:
            notes(node).name = "y"


def _is_float(node: fx.Node) -> bool:
    known = info(node)
    return known.is_tensor and bool(known.dtype and known.dtype.is_floating_point)


def _known_name(outer: fx.Node, paths: Mapping[Member, Path]) -> str | None:
    if data := stored(outer):
        return hints.after_module(paths[data])
    if info(outer).host:
        return hints.describe(outer)
    is_output = any(user.op == "output" for user in outer.users)
    return notes(outer).name or (None if is_output else hints.noun(outer))


def _by_use(node: fx.Node) -> str:
    uses = {op_name(user) for user in node.users}
    if uses == {"add"}:
        return "residual"
    return hints.noun(node) or ("skip" if uses == {"cat"} else "x")
