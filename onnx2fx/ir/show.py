"""The intermediate form as text, for a maintainer's eyes."""

from collections.abc import Iterator
from textwrap import shorten
from typing import Any

from torch import fx

from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import all_nodes, info, layer, stored, target_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program
from onnx2fx.reader.stored import Stored

_RECIPE_WIDTH = 120


def show(program: Program) -> str:
    """Each `forward` once, with types, weights, scopes and the ONNX nodes."""
    lines, shown = [], dict[fx.Graph, str]()
    for path, module in program.root.modules():
        if graph := module.forward:
            title = ".".join(("self", *path))
            kind = f" = {module.cls.name}({module.sizes or ''})" if module.cls else ""
            first = shown.setdefault(graph, title)
            lines.append(f"{title}{kind}: {'' if first == title else f'as {first}'}")
            if first == title:
                names = {node: f"%{n}" for n, node in enumerate(all_nodes(graph))}
                lines += _graph(graph, names, "  ")
    return "\n".join(lines)


def show_type(known: Info) -> str:
    if known.parts is not None:
        return f"({', '.join(map(show_type, known.parts))})"
    if known.is_module:
        return " of ".join([*known.containers, "module"])
    sizes = "..." if known.shape is None else ", ".join(map(_size, known.shape))
    dtype = str(known.dtype or "?").removeprefix("torch.")
    text = f"{'host ' * known.host}{'pinned ' * known.pinned}{dtype}[{sizes}]"
    return " of ".join([*known.containers, text])


def _graph(graph: fx.Graph, names: dict[fx.Node, str], indent: str) -> Iterator[str]:
    for node in graph.nodes:
        noted = notes(node)
        items = [_value(arg, names) for arg in node.args]
        items += [f"{key}={_value(arg, names)}" for key, arg in node.kwargs.items()]
        text = f"{_callee(node)}({', '.join(items)})"
        if node.op != "output":
            text = f"{names[node]}: {show_type(info(node))} = {text}"
        remarks = [
            noted.name or noted.role,
            noted.scope and f"in {'.'.join(noted.scope[-1])}",
            noted.origin and f"from {noted.origin}",
        ]
        remark = "; ".join(str(each) for each in remarks if each)
        yield f"{indent}{text}  # {remark}" if remark else indent + text
        for body in noted.bodies:
            yield f"{indent}  body:"
            yield from _graph(body, names, f"{indent}    ")


def _callee(node: fx.Node) -> str:
    if node.op not in ("get_attr", "call_module"):
        return target_name(node.target) if node.op.startswith("call") else node.op
    path = ".".join(("self", *notes(node).path)) if notes(node).path else ""
    if data := stored(node):
        role = "parameter" if data.learned else "buffer"
        return f"{path or role}<{_recipe(data)}>"
    if called := layer(node):
        return f"{path}<{called.cls.__name__}>"
    return path or "self"


def _recipe(data: Stored) -> str:
    text = shorten(str(data.recipe), _RECIPE_WIDTH, placeholder=" ...")
    name = repr(data.name)
    return text if text.startswith(name) or not data.name else f"{name} = {text}"


def _value(value: Any, names: dict[fx.Node, str]) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(_value(item, names) for item in value)}]"
    if isinstance(value, slice):
        bounds = value.start, value.stop, value.step
        return ":".join("" if b is None else _value(b, names) for b in bounds)
    return names[value] if isinstance(value, fx.Node) else repr(value)


def _size(dim: Dim) -> str:
    if not isinstance(dim, Sym):
        return str(dim)
    return " + ".join(
        "*".join(
            [str(factor)] * (factor != 1 or not atoms)
            + [atom.name or f"s{atom.age}" for atom in atoms]
        )
        for atoms, factor in dim.terms
    )
