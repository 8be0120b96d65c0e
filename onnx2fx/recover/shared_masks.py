"""A mask that the first layer makes for all, with T5's position bias, moves out of it.

Its table stays where the checkpoint has it, as a member that only that layer holds.
"""

from collections import defaultdict
from collections.abc import Hashable

from torch import fx, nn

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import all_graphs, all_nodes, info, layer
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.recover import signature
from onnx2fx.recover.dataflow import depth_first
from onnx2fx.recover.paths import common_prefix


def lift_shared_masks(program: Program) -> None:
    for graph in all_graphs(program.graph):
        calls = [node for node in graph.nodes if has(node, Trait.ATTENTION)]
        for mask in dict.fromkeys(node.kwargs.get("attn_mask") for node in calls):
            if isinstance(mask, fx.Node) and len(mask.users) > 1:
                _lift(mask)


def _lift(mask: fx.Node) -> None:
    around = common_prefix(notes(user).scope for user in mask.users)
    first = notes(min(mask.users)).scope[: len(around) + 1]

    def is_inside(node: fx.Node) -> bool:
        return len(first) > len(around) and notes(node).scope[: len(first)] == first

    def operands(node: fx.Node) -> list[fx.Node]:
        return [n for n in node.all_input_nodes if is_inside(n) and not info(n).host]

    steps = depth_first([mask], operands) if is_inside(mask) else []
    layers = [called for node in steps if (called := layer(node))]
    own = all(user in steps or info(user).host for n in steps[:-1] for user in n.users)
    if own and layers and all(called.cls is nn.Embedding for called in layers):
        for node in steps:
            notes(node).scope = around


def add_optional_tables(modules: list[Module]) -> None:
    """Give one form to modules that differ only by a table that others call."""
    tables = {module: _lent_tables(module) for module in modules}
    if not any(tables.values()):
        return
    alike: defaultdict[Hashable, list[Module]] = defaultdict(list)
    for module in modules:
        assert module.forward
        names = frozenset(module.members.keys() - tables[module].keys())
        alike[names, signature.of_graph(module.forward, True)].append(module)
    for group in alike.values():
        examples = {name: table for m in group for name, table in tables[m].items()}
        for name, example in examples.items():
            if all(name in module.members for module in group):
                continue
            for module in group:
                module.constants[f"has_{name}"] = name in module.members
                module.optional[name] = f"has_{name}", module.members.get(name, example)
                module.members.setdefault(name, Layer(nn.Identity))


def _lent_tables(module: Module) -> dict[str, Layer]:
    assert module.forward
    called = {notes(node).path[:1] for node in all_nodes(module.forward)}
    return {
        name: member
        for name, member in module.members.items()
        if isinstance(member, Layer) and member.cls is nn.Embedding
        if (name,) not in called and not name.isdigit()
    }
