"""Finds the module that each node came from, in whatever record the file has of it."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby

from torch import fx

from onnx2fx.ir.identifiers import identifier, snake_case, unique
from onnx2fx.ir.nodes import all_nodes, info, stored
from onnx2fx.ir.notes import Path, Scope, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program, Record
from onnx2fx.reader.model import Node
from onnx2fx.reader.stored import Stored
from onnx2fx.recover import paths, roles
from onnx2fx.recover.blocks.steps import kernel_of
from onnx2fx.recover.dataflow import Dataflow, members
from onnx2fx.recover.fusions import mend_scopes, name_before_fusion
from onnx2fx.recover.paths import common_prefix, innermost, is_below

_REPEAT = re.compile(r"(?:item_)?(.+)_\d+")
_MAX_GAP = 3
_NESTED_SHARE = 0.75  # of the kernels, which must share a scope with another


Reader = Callable[[Node], Scope | None]


def read_scopes(program: Program) -> None:
    graph, class_names = program.graph, program.class_names
    flow = Dataflow(graph)
    steps = [
        node
        for node in all_nodes(graph)
        if node in flow.position
        or (node.graph is not graph and node.op.startswith("call"))
    ]
    readers: list[tuple[Record, Reader]] = [
        (Record.TORCH, lambda source: _from_metadata(source, class_names)),
        (Record.FUNCTIONS, _FromFunctions(class_names)),
        (Record.TORCH, _from_module_calls),
        (Record.NAMESPACES, _from_namespaces),
    ]
    sources = {node: source for node in steps if (source := notes(node).origin)}
    for record, read in readers:
        found = {
            n: s for n, source in sources.items() if (s := read(source)) is not None
        }
        if record is Record.NAMESPACES:
            found = _if_nested(found)
        if any(found.values()) and 2 * len(found) >= len(steps):
            _correct_paths(found, class_names)
            mend_scopes(found, flow)
            break
    else:
        class_names.clear()
        found = _from_weights(steps)
        record = Record.WEIGHTS if found else Record.NONE
        if _longest_gap(steps, found) > _MAX_GAP:
            found = {}  # the data flow finds the modules, and the names place them
    program.record = record
    _inherit(found, flow, record)
    for node, scope in found.items():
        notes(node).scope = scope


def _nested(levels: list[Path]) -> Scope:
    """The levels that each lie below the one before."""
    scope: list[Path] = []
    for path in levels[: paths.MAX_DEPTH]:
        if is_below(path, innermost(tuple(scope))):
            scope.append(path)
    return tuple(scope)


def _from_metadata(source: Node, class_names: dict[Path, str]) -> Scope | None:
    """The dynamo exporter lists the modules, and last the operator."""
    names = _strings(source.metadata.get("pkg.torch.onnx.name_scopes", ""))
    classes = _strings(source.metadata.get("pkg.torch.onnx.class_hierarchy", ""))
    if not names:
        return None
    levels = [paths.parse(name.partition("@")[0]) for name in names[:-1]]
    for path, name in zip(levels, classes, strict=False):
        class_names[path] = identifier(name.rpartition(".")[2], "Block")
    return _nested(levels)


@lru_cache(maxsize=1024)
def _strings(text: str) -> tuple[str, ...]:
    if not re.fullmatch(r"\[('[^'\\\n\r\0]*'(, )?){0,64}\]", text):
        return ()
    return tuple(ast.literal_eval(text))


class _FromFunctions:
    """Each call of a local function is a module of its own."""

    def __init__(self, class_names: dict[Path, str]) -> None:
        self.class_names = class_names
        self.known: dict[int, Path] = {}
        self.taken: defaultdict[Path, set[str]] = defaultdict(set)

    def __call__(self, source: Node) -> Scope:
        levels: list[Path] = []
        for call in source.calls[: paths.MAX_DEPTH]:
            if call.number not in self.known:
                parent = innermost(tuple(levels))
                kind = identifier(call.function.rpartition(".")[2], "Block")
                named = _module_calls(call.node_name)
                if named and is_below(named[-1], parent):
                    path = named[-1]
                else:
                    name = unique(paths.atom(snake_case(kind)), self.taken[parent])
                    self.taken[parent].add(name)
                    path = (*parent, name)
                self.known[call.number], self.class_names[path] = path, kind
            levels.append(self.known[call.number])
        return _nested(levels)


def _from_module_calls(source: Node) -> Scope | None:
    name = name_before_fusion(source)
    return _module_calls(name) if name.startswith("/") else None


def _module_calls(name: str) -> Scope:
    """`/layer1/layer1.0/conv/Conv`: an item repeats its container's name."""
    levels: list[Path] = []
    path, before = paths.parse(""), ""
    for part in filter(None, name.split("/")[: paths.MAX_DEPTH][:-1]):
        inside = before and re.fullmatch(re.escape(before) + r"\.([\d._]+)", part)
        path += paths.parse(inside[1] if inside else part)
        levels.append(path)
        before = part
    return tuple(levels)


def _from_namespaces(source: Node) -> Scope | None:
    # TensorFlow gives a loop a namespace, though it is no module.
    name = source.label.partition(";")[0].replace("/while/", "/")
    return _module_calls(name) if "/" in name else None


def _if_nested(found: dict[fx.Node, Scope]) -> dict[fx.Node, Scope]:
    """The scopes less their shared prefix; none if they mostly name single layers."""
    shared = common_prefix(found.values()) if found else ()
    cut, depth = len(innermost(shared)), len(shared)
    found = {n: tuple(path[cut:] for path in s[depth:]) for n, s in found.items()}
    kernels = [scope for node, scope in found.items() if kernel_of(node)]
    counts = Counter(level for scope in kernels for level in scope)
    nested = sum(counts[scope[0]] > 1 for scope in kernels if scope)
    if nested <= _NESTED_SHARE * len(kernels):
        return {}
    # The first level with a single kernel names that layer. Deeper ones are its ops.
    return {n: s[: sum(counts[level] > 1 for level in s) + 1] for n, s in found.items()}


def _own_weights(node: fx.Node) -> list[Stored]:
    return [data for operand in node.all_input_nodes if (data := stored(operand))]


def _from_weights(steps: list[fx.Node]) -> dict[fx.Node, Scope]:
    found, weighted = {}, 0
    for node in steps:
        learned = [data for data in _own_weights(node) if data.learned]
        weighted += bool(learned)
        for path in filter(None, map(paths.original_path, learned)):
            if len(path) > 1 and path[-1] in ("weight", "bias"):
                found[node] = tuple(path[:end] for end in range(1, len(path)))
    # A list of blocks has no `forward`; a list of layers may be a Sequential.
    lists = {
        level[:-1] for s in found.values() for level in s[:-1] if level[-1].isdigit()
    }
    lists = {path for path in lists if path and not path[-1].isdigit()}
    found = {
        n: tuple(level for level in s if level not in lists) for n, s in found.items()
    }
    return found if 2 * len(found) > weighted else {}


def _longest_gap(steps: list[fx.Node], scopes: dict[fx.Node, Scope]) -> int:
    """The most kernels in a row whose modules are unknown."""
    runs = groupby(filter(kernel_of, steps), key=scopes.__contains__)
    return max((len(list(run)) for is_known, run in runs if not is_known), default=0)


def _correct_paths(scopes: dict[fx.Node, Scope], class_names: dict[Path, str]) -> None:
    """Scope names skip modules that were never called, and number repeated calls."""
    true: dict[Path, Path] = {}
    roots: defaultdict[Path, set[object]] = defaultdict(set)
    for node, scope in scopes.items():
        for member in members(node):
            if isinstance(member, Stored) and member.learned:
                for level in scope:
                    roots[level].add(member.root)
                for level, path in _align(scope, paths.original_path(member) or ()):
                    true.setdefault(level, path)
    levels = {level for scope in scopes.values() for level in scope}

    def first_call(level: Path) -> Path:
        if level in true or not (match := _REPEAT.fullmatch(level[-1])):
            return level
        first = (*level[:-1], match[1])
        repeats = match[1].isdigit() or (
            first in levels and roots[level] <= roots[first]
        )
        return first if repeats else level

    corrected: dict[Scope, Scope] = {}
    for node, scope in scopes.items():
        if scope not in corrected:
            result: list[Path] = []
            for before, level in zip(((), *scope), scope, strict=False):
                parent, first = innermost(tuple(result)), first_call(level)
                path = true.get(first, ())
                result.append(
                    path if is_below(path, parent) else parent + first[len(before) :]
                )
                if level in class_names:
                    class_names.setdefault(result[-1], class_names[level])
            corrected[scope] = tuple(result)
        scopes[node] = corrected[scope]


def _align(scope: Scope, weight: Path) -> list[tuple[Path, Path]]:
    """Each level's place in the path of a weight that the innermost one holds."""
    ends, position = [], 0
    for name in innermost(scope):
        names = {name, *(match.groups() if (match := _REPEAT.fullmatch(name)) else ())}
        while position < len(weight) - 1 and weight[position] not in names:
            position += 1
        if position >= len(weight) - 1:
            return []
        position += 1
        ends.append(position)
    return [(level, weight[: ends[len(level) - 1]]) for level in scope]


def _inherit(scopes: dict[fx.Node, Scope], flow: Dataflow, record: Record) -> None:
    """A step with no record joins the module of the steps around it."""
    following: dict[fx.Node, Scope] = {}
    for node in reversed(flow.steps):
        later = [following.get(user, ()) for user in flow.users(node)]
        following[node] = scopes.get(node) or (common_prefix(later) if later else ())
    recorded = set(scopes)
    entered: defaultdict[fx.Node, set[Path]] = defaultdict(set)
    for node in flow.steps:
        if node not in recorded:
            after = following[node]
            if record is Record.TORCH and _opens(node, after, scopes, flow):
                scopes[node] = after
            else:
                scopes[node] = _between(node, scopes, after, flow, recorded, entered)
        for operand in node.all_input_nodes:
            entered[operand].update(scopes[node])
    # What comes after the end of a module is its caller's.
    for node in reversed(flow.steps):
        if node not in recorded and not roles.ends_block(node):
            shared = [
                common_prefix([scopes[node], scopes.get(u, ())])
                for u in flow.users(node)
            ]
            scopes[node] = max(shared, key=len, default=())


def _opens(
    node: fx.Node, module: Scope, scopes: dict[fx.Node, Scope], flow: Dataflow
) -> bool:
    """Whether it splits an argument of `module`, which gets all the parts.

    The dynamo exporter fuses slices into a split that has no record.
    """
    is_inside = any(scopes[n][: len(module)] == module for n in flow.producers(node))
    return has(node, Trait.SPLIT) and len(flow.users(node)) > 1 and not is_inside


def _between(
    node: fx.Node,
    scopes: dict[fx.Node, Scope],
    following: Scope,
    flow: Dataflow,
    recorded: set[fx.Node],
    entered: dict[fx.Node, set[Path]],
) -> Scope:
    producers = [n for n in flow.producers(node) if n in flow.learned]
    if not producers:
        outside = 2 if kernel_of(node) else 1  # a layer, and the block that it opens
        return following[:-outside] if len(flow.users(node)) == 1 else ()
    latest = max(producers, key=flow.position.__getitem__)
    scope = scopes[latest][:-1] if latest in recorded else scopes[latest]
    tensors = [
        n for n in node.all_input_nodes if n.op != "get_attr" and not info(n).host
    ]
    others = [n for n in tensors if n in flow.learned or n.op == "placeholder"]
    # A residual's sum belongs to the block that its shortcut spans.
    while scope and not all(
        scope[-1] in scopes.get(n, ()) or scope[-1] in entered[n] for n in others
    ):
        scope = scope[:-1]
    return max(scope, common_prefix([scopes[latest], following]), key=len)
