"""Stage 5: the layout becomes one self-contained, black-formatted Python file."""

import ast
import builtins
import keyword
from dataclasses import dataclass
from functools import lru_cache

import black
from black.mode import TargetVersion

from onnx2fx.codegen import preamble
from onnx2fx.codegen.checks import check_lines
from onnx2fx.codegen.constructor import constructor
from onnx2fx.codegen.custom import CustomSources
from onnx2fx.codegen.forward import INDENT, Line, forward
from onnx2fx.codegen.helpers import Helpers, is_helper
from onnx2fx.graph.nodes import all_nodes
from onnx2fx.ops.custom import CustomOp
from onnx2fx.structure.identifiers import unique
from onnx2fx.structure.layout import ClassDef, Layout

# The builtins that the printed statements may call.
_BUILTINS = (
    "abs bool enumerate float int len list max min range round tuple self _".split()
)

_LOAD = '''\
def load(
    weights: str | Path | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Model:
    """Build the model, with the weights beside this file by default, in eval mode."""
    with torch.device("meta"):
        model = Model()
    state = load_file(weights or Path(__file__).with_suffix(".safetensors"))
    if weights:  # The file is mapped, and a checkpoint may be overwritten while in use.
        state = {name: tensor.clone() for name, tensor in state.items()}
    model.load_state_dict(state, assign=True)
    return model.to(device=device, dtype=dtype).eval()
'''


@dataclass(frozen=True)
class Printed:
    code: str
    forwards: dict[str, list[Line]]  # by class, before formatting

    def locations(self) -> dict[str, str]:
        """Where each ONNX value is computed: the class, line number and text."""
        found, lines = {}, self.code.splitlines()
        for top in ast.parse(self.code).body:
            if isinstance(top, ast.ClassDef) and top.name in self.forwards:
                nodes = ast.walk(top.body[-1])
                numbers = sorted(n.lineno for n in nodes if isinstance(n, ast.stmt))
                printed = [x for x in self.forwards[top.name] if x.text != "else:"]
                for line, number in zip(printed, numbers, strict=True):
                    text = lines[number - 1].strip()
                    place = f"{top.name}.forward, line {number}: {text}"
                    found.update(dict.fromkeys(line.values, place))
        return found


def print_file(layout: Layout, title: str) -> Printed:
    helpers = Helpers()
    for owner in layout.classes:
        for node in all_nodes(owner.graph):
            if is_helper(node.target):
                helpers.add(node.target)
    custom = CustomSources(helpers)
    for node in (n for owner in layout.classes for n in all_nodes(owner.graph)):
        if isinstance(node.target, CustomOp):
            node.meta["callee"] = custom.add(node.target)
    names = {*helpers.names, *(entry.bound for entry in preamble.IMPORTS), "load"}
    taken = {*names, *dir(builtins), *keyword.kwlist, "Model", "METADATA"}
    for owner in layout.classes[:-1]:
        owner.name = unique(owner.name, taken)
        taken.add(owner.name)
    reserved = frozenset([*names, *_BUILTINS])
    forwards, classes = {}, []
    for owner in layout.classes:
        if not owner.sequential:
            inputs, forwards[owner.name] = forward(owner, layout.float_dtype, reserved)
        if owner is layout.classes[-1]:
            checks = check_lines(layout.program.required, inputs)
            forwards[owner.name][1:1] = [Line(2 * INDENT, text) for text in checks]
        classes.append(_class(owner, forwards.get(owner.name, [])))
    used = {
        node.id
        for node in ast.walk(ast.parse("\n".join([*classes, _LOAD])))
        if isinstance(node, ast.Name)
    }
    imports = helpers.imports | {e for e in preamble.IMPORTS if e.bound in used}
    docstring = preamble.docstring(layout.program, title, inputs)
    head = f"{docstring}\n\n{preamble.import_lines(imports)}"
    constants = [
        s for s in helpers.sources.values() if not s.startswith(("def ", "@", "class "))
    ]
    functions = [s for s in helpers.sources.values() if s not in constants]
    constants[:0] = preamble.metadata(layout.program)
    parts = ["\n\n".join([head, *constants]), *functions, *classes, _LOAD]
    return Printed("\n\n".join(map(_formatted, parts)), forwards)


def _class(owner: ClassDef, lines: list[Line]) -> str:
    listed = "nn.Sequential" if owner.sequential else "nn.ModuleList"
    base = listed if owner.items else "nn.Module"
    method = [" " * line.indent + line.text for line in lines]
    return "\n".join([f"class {owner.name}({base}):", *constructor(owner), *method])


@lru_cache(maxsize=512)
def _formatted(source: str) -> str:
    """One definition at a time, so that the helpers and `load` are formatted once."""
    # Black guesses the version from the syntax, which would differ from part to part.
    mode = black.Mode(target_versions={TargetVersion.PY311})
    return black.format_str(source, mode=mode)
