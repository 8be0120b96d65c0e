"""Orders each module's arguments, and names them for what they are in all its calls."""

from collections import Counter
from collections.abc import Mapping

from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.identifiers import in_series
from onnx2fx.ir.module import Module, ModuleClass
from onnx2fx.ir.nodes import bodies, info, op_name, placeholders, stored
from onnx2fx.ir.notes import Path, notes
from onnx2fx.ir.program import Program
from onnx2fx.reader.stored import Stored
from onnx2fx.recover import roles
from onnx2fx.recover.dataflow import depth_first, weights
from onnx2fx.recover.groups import Group


def order_arguments(
    inputs: list[fx.Node], group: Group, inside: set[fx.Node]
) -> list[fx.Node]:
    """First the main stream, which the first layer takes; last what layers share."""
    if not group.path[-1].isdigit() and all(n.op == "placeholder" for n in inputs):
        return sorted(inputs)  # as the model takes them
    # An embedding may come first and yet be a side branch, as a position bias is.
    first = sorted(
        filter(weights, group.steps),
        key=lambda node: not any(map(roles.is_activation, node.all_input_nodes)),
    )[:1]
    stream = set(depth_first(first, lambda n: n.all_input_nodes if n in inside else ()))
    return sorted(
        inputs,
        key=lambda n: (
            info(n).host,
            n not in stream,
            n not in stream and roles.is_shared(n),
        ),
    )


def name_shared_values(root: Module, originals: Mapping[fx.Node, fx.Node]) -> None:
    """A value that many layers take is called after the module that made it."""
    # Of the modules that return a value, the outermost names it best.
    modules = sorted((m for _, m in root.modules()), key=lambda m: -len(m.path))
    calls = [(m.path, call) for m in modules[:-1] for call in m.calls]
    makers = {node: path for path, call in calls for node in call.outputs}
    takers = Counter(node for _, call in calls for node in call.inputs)
    for node in (node for m in modules if m.forward for node in m.forward.nodes):
        origin = flat = originals.get(node, node)
        if takers[flat] > 3 and roles.is_shared(flat) and not roles.noun(flat):
            while origin not in makers and origin.all_input_nodes:
                origin = origin.all_input_nodes[0]
            path = makers.get(origin, ())
            if path and not path[-1].isdigit() and (name := roles.after_module(path)):
                notes(node).role = notes(flat).role = name


def name_arguments(program: Program) -> None:
    paths = {data: path for path, data in program.root.tensors()}
    for step in program.root.calls[0].steps:
        _name_captures(step)
    for cls in program.classes[:-1]:
        _name_arguments(cls, paths)


def _name_captures(step: fx.Node) -> None:
    """A module in a body knows an input of the model by its name, too."""
    for body in bodies(step):
        for inner, outer in control.captures(step, body).items():
            if isinstance(outer, fx.Node) and outer.op == "placeholder":
                notes(inner).name = notes(outer).name
        for node in body.nodes:
            _name_captures(node)


def _name_arguments(cls: ModuleClass, paths: Mapping[Stored, Path]) -> None:
    calls = [call for module in cls.instances for call in module.calls]
    inputs = placeholders(cls.forward)
    stream = next(filter(roles.is_float, inputs), None)
    names = []
    for index, node in enumerate(inputs):
        given = dict.fromkeys(call.inputs[index] for call in calls)
        name = roles.shared_name(_known_name(each, paths) for each in given)
        name = name or notes(node).role
        if not info(node).is_tensor:
            name = name or roles.describe(next(iter(given)))
        name = notes(node).name or name
        name = name or ("x" if node is stream else _by_use(node))
        names.append(name or roles.shared_name(map(roles.provenance, given)) or "x")
    counts, seen = Counter(names), Counter[str]()
    for node, name in zip(inputs, names, strict=True):
        seen[name] += 1
        numbered = counts[name] > 1 and (name != "x" or counts[name] > 2)
        notes(node).name = in_series(name, seen[name]) if numbered else name
        if name == "x" and not numbered and seen[name] == 2:
            notes(node).name = "y"


def _known_name(given: fx.Node, paths: Mapping[Stored, Path]) -> str | None:
    if data := stored(given):
        return roles.after_module(paths[data])
    if info(given).host:
        return roles.describe(given)
    return notes(given).name or roles.noun(given)


def _by_use(node: fx.Node) -> str | None:
    uses = {op_name(user) for user in node.users}
    if uses == {"add"}:
        return "residual"
    return roles.noun(node) or ("skip" if uses == {"cat"} else None)
