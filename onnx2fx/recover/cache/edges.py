"""Steps between a port and its layer, such as a converter's casts, join that layer."""

from torch import fx

from onnx2fx.ir.nodes import info, placeholders, results
from onnx2fx.ir.notes import Scope, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.recover.cache.ports import find_cache
from onnx2fx.recover.paths import common_prefix


def place_cache_edges(program: Program) -> None:
    if not (ports := find_cache(program)):
        return
    for node in results(program.graph)[ports.outputs.start : ports.outputs.stop]:
        steps = []
        while _is_plain(node) and len(node.users) == 1:
            steps.append(node)
            node = node.all_input_nodes[0]
        _move(steps, notes(node).scope)
    taken = ports.inputs
    for node in placeholders(program.graph)[taken.start : taken.stop] if taken else ():
        steps = []
        while len(users := _users(node)) == 1 and _is_plain(users[0]):
            steps.append(node := users[0])
        if users:
            _move(steps, common_prefix(notes(user).scope for user in users))


def _is_plain(node: fx.Node) -> bool:
    sources = node.all_input_nodes
    alone = len(sources) == 1 and info(sources[0]).is_tensor
    return alone and has(node, Trait.VIEW | Trait.CAST | Trait.COPY)


def _users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not info(user).host]


def _move(steps: list[fx.Node], scope: Scope) -> None:
    """Only inwards: a step that the file puts in another module stays there."""
    for node in steps:
        if scope[: len(notes(node).scope)] == notes(node).scope:
            notes(node).scope = scope
