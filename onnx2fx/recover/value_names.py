"""Gives the values in each class the roles that only the whole model shows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

import onnx
from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.assignment import assigned
from onnx2fx.ir.identifiers import identifier, singular, snake_case
from onnx2fx.ir.module import Invocation, Module, ModuleClass
from onnx2fx.ir.nodes import all_nodes, bodies, info, op_name, results
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.recover import roles
from onnx2fx.recover.feature_maps import FeatureMaps
from onnx2fx.recover.size_names import name_sizes_in

_NO_MEANING = re.compile(
    r"identity|out(put)?_?\d.*|.*(tmp|partitioned_call|keras_tensor).*"
    r"|(val|var|tensor|node|onnx[a-z_]*|input)_?\d.*"
)
_RANGES = {
    "batch": "samples",
    "batch_size": "samples",
    "height": "rows",
    "width": "columns",
    "key_length": "key_positions",
}


def name_values(program: Program) -> None:
    ports, whole = program.model.graph.outputs, program.root.calls[0]
    outputs = {
        each: name
        for node, port in zip(whole.outputs, ports, strict=True)
        if (name := _output_name(port.name, alone=len(ports) == 1))
        for source in _sources(node)
        for each in _views_of(source)
    }
    maps = FeatureMaps(program.root)
    for cls in program.classes:
        name_sizes_in(cls.forward, program.size_names)
        for node, values in _results(cls):
            if name := roles.shared_name(map(outputs.get, values)):
                for each in _versions(node):
                    notes(each).role = name
        for node in all_nodes(cls.forward):
            if roles.is_recurrent(node):
                _name_states(node)
            elif node.target is control.loop:
                _name_lists(node)
            elif op_name(node) == "arange" and isinstance(node.args[0], fx.Node):
                extent = notes(node.args[0]).role if len(node.args) == 1 else None
                notes(node).role = notes(node).role or _RANGES.get(extent or "")
        if len(cls.instances) == len(cls.instances[0].calls) == 1:
            maps.name(cls.instances[0], cls.forward)


def _sources(node: fx.Node) -> Iterator[fx.Node]:
    """`node`, and what each branch of an `if` gives for it."""
    yield node
    if op_name(node) == "getitem" and node.all_input_nodes[0].target is control.branch:
        for body in bodies(node.all_input_nodes[0]):
            for index, given in enumerate(results(body)):
                if index == node.args[1] and isinstance(given, fx.Node):
                    yield given


def _versions(node: fx.Node) -> Iterator[fx.Node]:
    """`node`, and the slice assignments before it, which fill the same variable."""
    yield node
    while node.target is assigned and node.all_input_nodes[0].target is assigned:
        yield (node := node.all_input_nodes[0])


def _views_of(node: fx.Node) -> Iterator[fx.Node]:
    """`node`, and what it is only a view or a copy of."""
    yield node
    while has(node, Trait.RESHAPE | Trait.PERMUTE | Trait.COPY | Trait.CAST):
        node = node.all_input_nodes[0]
        if sum(not info(user).host for user in node.users) > 1:
            return
        yield node


def _output_name(text: str, alone: bool) -> str | None:
    """The name of a model's output, if a person chose it."""
    name = identifier(snake_case(text))
    if not re.fullmatch(r"[a-z][a-z\d_]{2,29}", name) or _NO_MEANING.fullmatch(name):
        return None
    numbered = re.fullmatch(r"([a-z_]+?)(_out(put)?)?_?\d[\d_]*", name)
    if numbered and numbered[1].replace("_", "") in _operators():
        return None
    return None if not text[0].isalpha() or (alone and name[:3] == "out") else name


@cache
def _operators() -> set[str]:
    return {schema.name.lower() for schema in onnx.defs.get_all_schemas()}


def _results(cls: ModuleClass) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """What the class returns or gets from a submodule, with its value in each call."""
    if len(returned := results(cls.forward)) > 1:  # one alone needs no name
        yield from _in_calls(dict(enumerate(returned)), _calls(cls.instances))
    for node in cls.forward.find_nodes(op="call_module"):
        inner = (module.find(notes(node).path) for module in cls.instances)
        parts = range(len(info(node).parts or ()))
        picks = {index: pick for index in parts for pick in _picks(node, index)}
        yield from _in_calls(picks or {0: node}, _calls(inner))


def _calls(members: Iterable[object]) -> list[Invocation]:
    return [call for m in members if isinstance(m, Module) for call in m.calls]


def _in_calls(
    nodes: Mapping[int, fx.Node], calls: list[Invocation]
) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    columns = zip(*(call.outputs for call in calls), strict=False)
    return ((nodes[i], [*column]) for i, column in enumerate(columns) if i in nodes)


def _name_states(node: fx.Node) -> None:
    """`h`, and an LSTM's `c`, on their way into a recurrent layer and out of it."""
    given = node.args[1] if node.args[1:] else ()
    states = [given] if isinstance(given, fx.Node) else given
    named = [
        *zip(states if isinstance(states, tuple | list) else (), "hc", strict=False)
    ]
    is_cell = roles.kind(node).endswith("cell")
    for made in [node] if is_cell else _picks(node, 1):
        if info(made).parts:
            named += [(n, name) for i, name in enumerate("hc") for n in _picks(made, i)]
        else:
            named.append((made, "h"))
    splits = [(u, n) for s, n in named if isinstance(s, fx.Node) for u in s.users]
    named += [(n, name) for u, name in splits if has(u, Trait.SPLIT) for n in u.users]
    for state, name in named:
        for each in _views_of(state) if isinstance(state, fx.Node) else ():
            notes(each).role = notes(each).role or name


def _name_lists(node: fx.Node) -> None:
    """What a loop collects is its states, or is called after the list that it runs."""
    loop, [body] = control.For.of(node), bodies(node)
    carried = len(loop.initial)
    for index, item in enumerate(results(body)[carried:], carried):
        container = "".join(notes(loop.zipped[0]).path[-1:]) if loop.zipped else ""
        word = singular(snake_case(container).partition("_")[0])
        name = f"{word}_outputs" if re.fullmatch(r"[a-z]{4,}", word) else None
        if item in results(body)[:carried]:
            name = "states"
        for pick in _picks(node, index):
            notes(pick).role = notes(pick).role or name


def _picks(node: fx.Node, index: int) -> list[fx.Node]:
    return [u for u in node.users if op_name(u) == "getitem" and u.args[1] == index]
