"""Makes the length of a transformer's list of layers a keyword."""

from collections.abc import Iterator

from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.cache import CACHES
from onnx2fx.ir.containers import is_vacant
from onnx2fx.ir.formulas import Formula, Named
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import all_nodes, info, op_name
from onnx2fx.ir.notes import Path, notes
from onnx2fx.ir.program import Program
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.sizing.flow import LAYER_RULES


def count_layers(program: Program) -> None:
    """An encoder and a decoder share the keyword, so they must be equally deep."""
    if not program.is_transformer:
        return
    reads = [
        ((*path, *notes(node).path), node)
        for path, module in program.root.modules()
        if module.forward and not module.sequential
        for node in all_nodes(module.forward)
        if notes(node).path and node.op in ("get_attr", "call_module")
    ]
    stacks = dict(_stacks(program.root, ()))
    if len({len(stack.members) for stack in stacks.values()}) != 1:
        return
    for path, stack in stacks.items():
        picks = any(p[: len(path)] == path and _is_item(p, n, path) for p, n in reads)
        uses = (node for p, node in reads if p == path and node.op == "get_attr")
        if picks or not all(map(_runs_all, uses)) or not _can_start_anew(stack):
            return
    if program.cache and not _follows_layers(program, len(stacks)):
        return
    for stack in stacks.values():
        program.sizes["num_layers"] = len(stack.members)
        stack.length = Named.of(Formula.keyword("num_layers", len(stack.members)))


def _stacks(module: Module, path: Path) -> Iterator[tuple[Path, Module]]:
    """The outermost lists of blocks that each normalise their stream."""
    items = [module.members[name] for name in module.item_names if name.isdigit()]
    if items and all(isinstance(item, Module) and _is_block(item) for item in items):
        yield path, module
        return
    for name, member in module.members.items():
        if isinstance(member, Module):
            yield from _stacks(member, (*path, name))


def _is_block(module: Module) -> bool:
    graphs = (m.forward for _, m in module.modules() if m.forward)
    names = {op_name(node) for graph in graphs for node in all_nodes(graph)}
    names |= {m.cls.__name__ for _, m in module.walk() if isinstance(m, Layer)}
    norms = {"layer_norm", "rms_norm", "LayerNorm", "RMSNorm"}
    return "add" in names and not norms.isdisjoint(names)


def _is_item(read: Path, node: fx.Node, stack: Path) -> bool:
    """Whether a module outside the list's items names one of them."""
    return len(read) > len(stack) >= len(read) - len(notes(node).path)


def _runs_all(items: fx.Node) -> bool:
    """Whether loops only pass a tensor through the layers, however many there are."""
    for user in (user for user in items.users if user.target is not len):
        if user.target is not control.loop:
            return False
        loop = control.For.of(user)
        streams = [x for x in loop.initial if info(x) != CACHES or not is_vacant(x)]
        lists = [
            x for x in loop.zipped if info(x) != CACHES or "strict" not in user.kwargs
        ]
        if not streams or not all(info(x).is_tensor for x in streams):
            return False
        if loop.collected or lists != [items] or loop.trips:
            return False
    return True


def _follows_layers(program: Program, stacks: int) -> bool:
    """Whether the model takes and gives as many caches as its one list has layers."""
    assert program.cache
    layouts = filter(None, [program.cache.inputs, program.cache.outputs])
    graphs = (module.forward for _, module in program.root.modules() if module.forward)
    nodes = [node for graph in graphs for node in all_nodes(graph)]
    loops = [n for n in nodes if n.target is control.loop and CACHES in info(n).parts]  # type: ignore[operator]
    picks = (
        n.args[1] for n in nodes if op_name(n) == "getitem" and _is_list(n.args[0])
    )
    joins = any(op_name(n) == "concat" and _is_list(n) for n in nodes)
    alike = all(layout.is_uniform for layout in layouts)
    return alike and len(loops) == stacks == 1 and not joins and not any(picks)


def _is_list(value: object) -> bool:
    return isinstance(value, fx.Node) and info(value) == CACHES


def _can_start_anew(stack: Module) -> bool:
    """A layer that is added has no fixed table, nor any calibration."""
    return not any(
        (isinstance(member, Stored) and not member.learned)
        or (isinstance(member, Layer) and member.cls not in LAYER_RULES)
        for _, member in stack.walk()
    )
