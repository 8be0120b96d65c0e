"""Mends the scopes of a file whose operators were fused.

A fused node has one name or none, though its steps came from several modules.
"""

import re

from torch import fx

from onnx2fx.ir.notes import Path, Scope, notes
from onnx2fx.reader.model import Node
from onnx2fx.reader.stored import Stored
from onnx2fx.recover import paths, roles
from onnx2fx.recover.dataflow import Dataflow, members

_STANDARD_FUSIONS = ("LayerNormalization", "SimplifiedLayerNormalization", "Gelu")

Scopes = dict[fx.Node, Scope]


def name_before_fusion(source: Node) -> str:
    """A fused node has a new name, but the result of the last node that it replaced."""
    spans_modules = source.op.endswith("EmbedLayerNormalization")
    if source.name.startswith("/") or not _is_fused(source) or spans_modules:
        return source.name
    if source.op.endswith("GroupNorm") and source.attributes.get("activation"):
        # That result is named after the activation's module, which is not the norm's.
        return re.sub(r"/[^/]+(?=/[^/]+$)", "", source.outputs[0])
    return source.outputs[0]


def mend_scopes(scopes: Scopes, flow: Dataflow) -> None:
    """A step that is left without a scope later joins the steps around it."""
    sources = {n: source for n in flow.steps if (source := notes(n).origin)}
    fused = {node: source for node, source in sources.items() if _is_fused(source)}
    for node, source in fused.items():
        if source.op.startswith("Skip") and roles.is_norm(node) and node in scopes:
            _release_sum(node, scopes, flow)
    _follow_weights(fused, scopes)
    _follow_readers(fused, scopes, flow)


def _is_fused(source: Node) -> bool:
    return source.domain == "com.microsoft" or source.op in _STANDARD_FUSIONS


def _release_sum(norm: fx.Node, scopes: Scopes, flow: Dataflow) -> None:
    """The sum that is fused into a norm, with its casts, ends the block before it."""
    scope, pending = scopes[norm], flow.producers(norm)
    while scope and pending:
        node = pending.pop()
        if scope[-1] in scopes.get(node, ()) and not any(members(node)):
            source = notes(node).origin
            if source and (source is notes(norm).origin or source.op == "Cast"):
                del scopes[node]
                pending += flow.producers(node)
                # A shortcut counts even if it starts at a table that is quantised.
                flow.learned.update(pending)


def _follow_weights(fused: dict[fx.Node, Node], scopes: Scopes) -> None:
    """A step with a named weight lies in the module that holds the weight."""
    levels = {level for scope in scopes.values() for level in scope}
    moved: dict[Path, Scope] = {}
    for node in fused:
        for data in (each for each in members(node) if isinstance(each, Stored)):
            if module := (paths.attribute_path(data) or ())[:-1]:
                around = [module[:end] for end in range(1, len(module))]
                parent = () if module[-1].isdigit() else module[:-1]
                scope = (*(p for p in around if p in levels or p == parent), module)
                scopes.setdefault(node, scope)
                moved[paths.parse(data.former)[:-1]] = scope
    for node, scope in scopes.items():
        scopes[node] = next((moved[level] for level in scope if level in moved), scope)


def _follow_readers(fused: dict[fx.Node, Node], scopes: Scopes, flow: Dataflow) -> None:
    """Attention with no name at all lies beside the layer that takes its result."""
    homes: dict[Node, Scope] = {}
    for node, source in reversed(fused.items()):
        if source.op.endswith("Attention") and node not in scopes:
            later = (scopes[user][:-1] for user in flow.users(node) if user in scopes)
            if home := homes.get(source) or next(later, ()):
                scopes[node] = homes[source] = home
