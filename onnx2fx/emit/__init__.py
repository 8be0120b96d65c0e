"""Stage 5: the classes become one self-contained, black-formatted Python file."""

import ast
import builtins
import keyword
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import black
from black.mode import TargetVersion

from onnx2fx.emit import preamble, syntax, writer
from onnx2fx.emit.cache import CacheInterface
from onnx2fx.emit.checks import input_checks
from onnx2fx.emit.constructor import constructor
from onnx2fx.emit.custom import CustomSources
from onnx2fx.emit.forward import default_unused, forward
from onnx2fx.emit.helpers import Helpers, is_helper
from onnx2fx.emit.loading import load_source, table_reading
from onnx2fx.ir.identifiers import unique
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes
from onnx2fx.ir.program import Program
from onnx2fx.ops.custom import CustomOp
from onnx2fx.runtime import cache as runtime_cache

# The builtins that the printed statements may call.
_BUILTINS = (
    "abs bool enumerate float int len list max min range round tuple zip self _".split()
)


@dataclass(frozen=True)
class Printed:
    code: str
    # For each class, the ONNX values that each statement of `forward` computes.
    values: dict[str, list[tuple[str, ...]]]
    names: dict[Any, str]  # what the file calls each class and custom operator


def print_file(program: Program, title: str) -> Printed:
    targets = [n.target for cls in program.classes for n in all_nodes(cls.forward)]
    targets += [m.cls for _, m in program.root.walk() if isinstance(m, Layer)]
    helpers, cached = Helpers(), program.cache and CacheInterface(program)
    if cached:
        helpers.add_constant(runtime_cache, "Cache")
        helpers.sources |= cached.constants
        targets += cached.helpers
    for target in filter(is_helper, targets):
        helpers.add(target)
    custom = CustomSources(helpers)
    names: dict[Any, str] = {
        t: custom.add(t) for t in targets if isinstance(t, CustomOp)
    }
    globals_ = {*helpers.names, *(entry.bound for entry in preamble.IMPORTS), "load"}
    taken = {*globals_, *dir(builtins), *keyword.kwlist, "Model", "METADATA"}
    for cls in program.classes:
        names[cls] = "Model" if cls is program.root.cls else unique(cls.name, taken)
        taken.add(names[cls])
    reserved = frozenset([*globals_, *_BUILTINS])
    values, trees, unused = {}, [], set[str]()
    for cls in program.classes:
        body = constructor(cls, names)
        if cls is program.root.cls and program.tables:
            body[0].body += table_reading(program.tables)  # type: ignore[attr-defined]
        if not cls.sequential:
            is_root = cls is program.root.cls
            graph = cached.graph if cached and is_root else cls.forward
            method, computes = forward(cls, graph, names, program.dtype, reserved)
            if cached and is_root:
                inputs = cached.complete(method)
            elif is_root:
                inputs = syntax.parameter_names(method)
                method.body[:0] = input_checks(program.required, inputs)
                unused = default_unused(method)
            values[names[cls]] = [computes.get(s, ()) for s in statements_of(method)]
            body.append(method)
        listed = "nn.Sequential" if cls.sequential else "nn.ModuleList"
        base = syntax.dotted(listed if cls.items else "nn.Module")
        trees.append(ast.ClassDef(names[cls], [base], [], body, []))
    load = load_source(bool(program.sizes))
    used = syntax.names_in(*trees, ast.parse(load))
    classes = ["\n".join(writer.lines([tree])) for tree in trees]
    imports = helpers.imports | {e for e in preamble.IMPORTS if e.bound in used}
    docstring = preamble.docstring(program, title, inputs, unused)
    head = f"{docstring}\n\n{preamble.import_lines(imports)}"
    constants = [
        s for s in helpers.sources.values() if not s.startswith(("def ", "@", "class "))
    ]
    functions = [s for s in helpers.sources.values() if s not in constants]
    constants[:0] = preamble.metadata(program)
    parts = ["\n\n".join([head, *constants]), *functions, *classes, load]
    return Printed("\n\n".join(map(_formatted, parts)), values, names)


def statements_of(outer: ast.stmt) -> Iterator[ast.stmt]:
    """`outer` and the statements inside it, in the order of their lines."""
    yield outer
    for inner in (*getattr(outer, "body", ()), *getattr(outer, "orelse", ())):
        yield from statements_of(inner)


@lru_cache(maxsize=512)
def _formatted(source: str) -> str:
    """One definition at a time, so that the helpers and `load` are formatted once."""
    # Black guesses the version from the syntax, which would differ from part to part.
    mode = black.Mode(target_versions={TargetVersion.PY311})
    return black.format_str(source, mode=mode)
