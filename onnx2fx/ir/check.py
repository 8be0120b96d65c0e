"""What must be true of the intermediate form after every pass."""

from collections.abc import Iterator

from torch import fx

from onnx2fx.errors import InternalError
from onnx2fx.ir import control
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import bodies, info, placeholders, results, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program


def check(program: Program) -> None:
    for path, module in program.root.modules():
        for node, fault in _faults(module.forward, module) if module.forward else ():
            place = ".".join(("self", *path))
            raise InternalError(f"in {place}, `{node.format_node()}` {fault}")


def _faults(graph: fx.Graph, module: Module) -> Iterator[tuple[fx.Node, str]]:
    seen: set[fx.Node] = set()
    for node in graph.nodes:
        if node.meta.keys() - {"notes"}:
            yield node, "has facts outside its notes"
        if not seen.issuperset(node.all_input_nodes):
            yield node, "uses a value that comes later, is gone, or is another graph's"
        seen.add(node)
        if node.op in ("get_attr", "call_module") and (fault := _member(node, module)):
            yield node, fault
        if bodies(node) and (fault := _control(node)):
            yield node, fault
        for body in bodies(node):
            yield from _faults(body, module)


def _member(node: fx.Node, module: Module) -> str | None:
    data, known, path = stored(node), info(node), notes(node).path
    if data and (data.dtype, data.shape) != (known.dtype, known.shape):
        return "has another type than its tensor"
    if not path:
        return None if notes(node).member or known.is_module else "names no member"
    if known.host:
        return None if path[0] in module.constants else "reads a size that isn't kept"
    found = module.find(path)
    if found is None:
        return f"names the missing member {'.'.join(path)}"
    called = found.forward if isinstance(found, Module) else None
    fits = not called or len(placeholders(called)) == len(node.args)
    return None if fits or node.op == "get_attr" else "has too many or few arguments"


def _control(node: fx.Node) -> str | None:
    own = 0
    if node.target is control.loop:
        loop = control.For.of(node)
        own = 1 + len(loop.initial) + len(loop.zipped)
    for body in bodies(node):
        if len(placeholders(body)) != own + len(control.captured(node, body)):
            return "doesn't give a body all its parameters"
        if len(results(body)) != len(info(node).parts or ()):
            return "has a body with another number of results"
    return None
