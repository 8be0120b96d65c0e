"""Stage 4: one flat graph becomes the classes that a person would have written."""

from collections import defaultdict
from collections.abc import Mapping

from torch import fx

from onnx2fx.graph.layer import Layer
from onnx2fx.graph.nodes import all_nodes, bodies, results
from onnx2fx.graph.program import Program
from onnx2fx.passes.numerics.model_dtype import model_dtype
from onnx2fx.structure import arguments, hints, loops, naming, paths, signature
from onnx2fx.structure.calls import call_tree
from onnx2fx.structure.classes import make_classes
from onnx2fx.structure.flow import Flow, members
from onnx2fx.structure.layout import Layout, Path
from onnx2fx.structure.outline import Block, Outliner, merge_values
from onnx2fx.structure.owners import Owners, make_layers, place_layers, place_tensors
from onnx2fx.structure.paths import Scope, is_below
from onnx2fx.structure.repeats import find_repeats
from onnx2fx.structure.scopes import Origin, find_scopes
from onnx2fx.structure.sizes import localise
from onnx2fx.structure.ties import settle_ties
from onnx2fx.structure.tree import Tree


def design(program: Program, flat: bool) -> Layout:
    """Uses up `program.graph`: the layout's classes have graphs of their own."""
    graph = program.graph
    scopes = find_scopes(graph)
    settle_ties(graph, scopes)
    known = make_layers(graph, scopes)
    float_dtype = model_dtype(graph)
    for node, port in zip(results(graph), program.model.graph.outputs, strict=True):
        hints.suggest(node, port.name)
    flow = Flow(graph)
    if flat:
        scopes.of = dict.fromkeys(flow.steps, ())
        known = {
            m: (paths.atom("_".join(("item", *p)[not p[0].isdigit() :])),)
            for m, p in known.items()
        }
    elif scopes.origin is Origin.NONE:
        scopes.of = find_repeats(flow)
        enclosed = {m for n, scope in scopes.of.items() if scope for m in members(n)}
        known = {
            member: path for member, path in known.items() if member not in enclosed
        }
    owners = place_layers(graph, _with_bodies(scopes.of, flow, keep=True), known)
    reachable = {node: _reaching(node, scopes.of[node], owners) for node in flow.steps}
    root, owners = _outline(graph, flow, reachable, owners)
    tree = Tree.of(owners.members, root)
    for path, module in reversed(list(tree.walk())):
        if module.calls and not flat:
            merge_values([block.graph for block in module.calls])
            loops.roll(module, is_root=not path)
    kinds = make_classes(tree)
    naming.name_classes(kinds, scopes.class_names)
    arguments.name_shared_values(root)
    for kind in kinds[:-1]:
        arguments.name_arguments(kind, owners.paths)
    classes = [kind.definition for kind in kinds]
    return Layout(program, classes, owners.members, float_dtype)


def _with_bodies(
    scopes: Mapping[fx.Node, Scope], flow: Flow, keep: bool
) -> dict[fx.Node, Scope]:
    """Nodes in a body lie in its step's scope, unless they `keep` one of their own."""
    result = dict(scopes)
    for step in flow.steps:
        for node in (node for body in bodies(step) for node in all_nodes(body)):
            result[node] = (keep and scopes.get(node)) or scopes[step]
    return result


def _reaching(node: fx.Node, scope: Scope, owners: Owners) -> Scope:
    """A module can only call its own layers. Others' tensors can be passed to it."""
    needed = [
        owners.paths[member]
        for member in members(node)
        if member in owners.paths and (isinstance(member, Layer) or bodies(node))
    ]
    return tuple(
        level
        for level in scope
        if all(is_below(path, level) for path in needed)
        and (level in owners.containers or owners.is_free(level))
    )


def _outline(
    graph: fx.Graph, flow: Flow, scopes: Mapping[fx.Node, Scope], placed: Owners
) -> tuple[Block, Owners]:
    """A module has one `forward`, so one whose calls differ is dissolved."""
    banned: set[Path] = set()
    while True:
        root = call_tree(flow, scopes, banned)
        final = {
            item: scope
            for call, scope in root.walk()
            for item in call.items
            if isinstance(item, fx.Node)
        }
        owners = placed.copy()
        owners.containers.update(
            call.path[:end]
            for call, _ in root.walk()
            for end in range(len(call.path) + 1)
        )
        place_tensors(graph, _with_bodies(final, flow, keep=False), owners)
        # Nothing is passed to a body, and a tensor that it shares has only now a home.
        if cut_off := {
            level
            for node, scope in final.items()
            if bodies(node)
            for level in set(scope) - set(_reaching(node, scope, owners))
        }:
            banned |= cut_off
            continue
        homes = localise(root, flow, graph.output_node())
        block = Outliner(graph, flow, homes, owners.paths).outline(root)
        calls: defaultdict[Path, list[Block]] = defaultdict(list)
        for each in block.walk():
            calls[each.path].append(each)
        unequal = {
            path
            for path, blocks in calls.items()
            if len(blocks) > 1
            and len({signature.of_graph(b.graph) for b in blocks}) > 1
        }
        if not unequal:
            return block, owners
        banned |= unequal
