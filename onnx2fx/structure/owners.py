"""Makes the model's layers, and gives each layer and tensor its attribute path."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import fx, nn

from onnx2fx.graph.coerce import is_literal
from onnx2fx.graph.layer import Layer
from onnx2fx.graph.nodes import (
    all_nodes,
    info,
    layer,
    op_name,
    remove_dead_code,
    stored,
)
from onnx2fx.graph.notes import notes
from onnx2fx.reader.stored import Stored
from onnx2fx.structure import constants, hints
from onnx2fx.structure.flow import weights
from onnx2fx.structure.identifiers import unique
from onnx2fx.structure.layers import as_layer, as_stateless_layer, become_layer
from onnx2fx.structure.layout import Member, Path
from onnx2fx.structure.paths import Scope, common_prefix, innermost, original_path
from onnx2fx.structure.scopes import Origin, Scopes

_MAX_STEPS_OF_A_LAYER = 5  # a module may pad or reshape around its one layer


class Owners:
    """Where each member lives. No member's path lies inside another's."""

    def __init__(self) -> None:
        self.members: dict[Path, Member] = {}
        self.paths: dict[Member, Path] = {}  # also has the tensors inside layers
        self.containers: set[Path] = {()}

    def copy(self) -> "Owners":
        other = Owners()
        for path, member in self.members.items():
            other.claim(member, path)
        return other

    def is_free(self, path: Path) -> bool:
        inside = any(path[:end] in self.members for end in range(len(path) + 1))
        return not inside and path not in self.containers

    def claim(self, member: Member, path: Path) -> None:
        self.members[path], self.paths[member] = member, path
        self.containers.update(path[:end] for end in range(len(path)))
        if isinstance(member, Layer):
            for slot, data in member.tensors.items():
                self.paths[data] = (*path, slot)

    def name_in(self, wanted: Mapping[Member, tuple[Path, str]]) -> None:
        """Place members in the given modules, numbering those that want one name."""
        counts, numbers = Counter(wanted.values()), Counter[tuple[Path, str]]()
        for member, (module, name) in wanted.items():
            numbers[module, name] += 1
            if counts[module, name] > 1:
                name += f"{'_' * name[-1].isdigit()}{numbers[module, name]}"
            while module in self.members or not self._may_hold(module):
                module = module[:-1]
            self.claim(member, (*module, unique(name, _Taken(self, module))))

    def _may_hold(self, module: Path) -> bool:
        return module in self.containers or self.is_free(module)


class _Taken:
    def __init__(self, owners: Owners, module: Path) -> None:
        self.owners, self.module = owners, module

    def __contains__(self, name: object) -> bool:
        return not self.owners.is_free((*self.module, str(name)))


def make_layers(graph: fx.Graph, scopes: Scopes) -> dict[Member, Path]:
    """Turn calls into layers, and return the original paths that can be told."""
    census = _Census(graph, scopes)
    known: dict[Member, Path] = {}
    instances: dict[object, Layer] = {}
    claimed: set[Stored] = set()
    for node in list(all_nodes(graph)):
        found = layer(node) or as_layer(node) or census.stateless_item(node)
        if found is None:
            continue
        own = [data for slot, data in found.tensors.items() if "tracked" not in slot]
        path = census.path_of(node, found, own)
        key = found.cls, repr(found.arguments), tuple(own) or path or found
        if key not in instances:
            if not layer(node) and (
                claimed & {*own} or census.keeps_names(found, own, path)
            ):
                continue
            instances[key] = found
            claimed.update(own)
            if path:
                known[found] = path
        if layer(node):
            notes(node).member = instances[key]
        else:
            scopes.of[become_layer(node, instances[key])] = scopes.of.pop(node)
    remove_dead_code(graph)
    for node in list(all_nodes(graph)):
        if (data := stored(node)) and data not in claimed:
            path = original_path(data)
            user = next(iter(node.users))
            # Each layer has its own scales, and would differ from the rest in code.
            calibrated = op_name(user).startswith("quantization.")
            if is_literal(data) and len(path or ()) < 2 and not calibrated:
                scopes.of[constants.write_out(node)] = scopes.of.get(user, ())
            elif path:
                known[data] = path
    return known


class _Census:
    """What each module holds, to tell whether it is just one layer."""

    def __init__(self, graph: fx.Graph, scopes: Scopes) -> None:
        self.scopes = scopes
        self.steps = Counter[Path]()
        self.uses = Counter[tuple[Path, Member]]()
        self.weights: defaultdict[Path, set[Member]] = defaultdict(set)
        self.holders: set[Path] = set()  # modules with a named tensor further down
        self.projections: set[Path] = set()
        for node, scope in scopes.of.items():
            used = weights(node)
            if op_name(node) == "linear":
                self.projections.add(innermost(scope))
            self.uses.update((innermost(scope), member) for member in used)
            for level in scope:
                self.steps[level] += not info(node).host
                self.weights[level].update(used)
        for node in all_nodes(graph):
            if (data := stored(node)) and (path := original_path(data)):
                self.holders.update(path[:end] for end in range(len(path) - 1))

    def stateless_item(self, node: fx.Node) -> Layer | None:
        """An activation that had its own place in a Sequential gets it back."""
        module = innermost(self.scopes.of.get(node, ()))
        if module and module[-1].isdigit() and self.steps[module] == 1:
            return as_stateless_layer(node)
        return None

    def path_of(self, node: fx.Node, found: Layer, own: list[Stored]) -> Path | None:
        for slot, data in found.tensors.items():
            path = None if self.is_borrowed(found, data) else original_path(data)
            if path and len(path) > 1 and path[-1] == slot:
                return None if path[:-1] in self.holders else path[:-1]
        module = innermost(self.scopes.of.get(node, ()))
        if not module or not self.weights[module] <= {found, *own}:
            return None
        parts: list[Member] = [found, *own]
        calls = max(self.uses[module, part] for part in parts) or 1
        loose = own and self.scopes.origin is not Origin.FUNCTIONS
        limit = calls * (_MAX_STEPS_OF_A_LAYER if loose else 1)
        return module if self.steps[module] <= limit else None

    def is_borrowed(self, found: Layer, data: Stored) -> bool:
        """Whether an embedding's table has the name of the head that is tied to it."""
        named = (original_path(data) or ())[:-1]
        is_head = bool(named) and named in self.projections
        return is_head and found.cls is nn.Embedding

    def keeps_names(self, found: Layer, own: list[Stored], path: Path | None) -> bool:
        """Whether a layer would rename weights that a checkpoint knows by name."""
        own = [data for data in own if not (path and self.is_borrowed(found, data))]
        names = [name for data in own if len(name := original_path(data) or ()) > 1]
        fits = any(
            name[:-1] == path and name[-1] in ("weight", "bias") for name in names
        )
        named = self.scopes.origin in (Origin.TORCH, Origin.WEIGHTS)
        return named and bool(names) and not fits


def place_layers(
    graph: fx.Graph, scopes: Mapping[fx.Node, Scope], known: Mapping[Member, Path]
) -> Owners:
    """Everything with a known path keeps it; other layers join their callers."""
    owners = Owners()
    modules = {(), *(level for scope in scopes.values() for level in scope)}
    for member, path in known.items():
        # Only a ParameterList can hold a tensor under an index.
        indexed = isinstance(member, Stored) and path[-1].isdigit()
        if indexed and (path[:-1] in modules or not getattr(member, "learned", False)):
            path = (*path[:-1], f"item_{path[-1]}")
        if owners.is_free(path) and not (
            isinstance(member, Stored) and path in modules
        ):
            owners.claim(member, path)
    calls = [(called, node) for node in all_nodes(graph) if (called := layer(node))]
    owners.name_in(_homes(owners, calls, scopes, hints.layer_attribute))
    return owners


def place_tensors(
    graph: fx.Graph, scopes: Mapping[fx.Node, Scope], owners: Owners
) -> None:
    """A tensor with no name joins the innermost module that has all its users."""
    uses = [
        (data, next(iter(node.users)))
        for node in all_nodes(graph)
        if (data := stored(node))
    ]
    owners.name_in(_homes(owners, uses, scopes, hints.tensor_attribute))
    has_tensor = any(isinstance(m, Stored) or m.tensors for m in owners.paths)
    inputs = graph.find_nodes(op="placeholder")
    if not has_tensor and not any(info(node).is_tensor for node in inputs):
        # With no tensor at all, nothing would say which device the model is on.
        anchor = Stored.of(torch.zeros(0, dtype=torch.uint8, device="cpu"))
        owners.name_in({anchor: ((), "device_anchor")})


def _homes(
    owners: Owners,
    uses: Iterable[tuple[Member, fx.Node]],
    scopes: Mapping[fx.Node, Scope],
    name: hints.Namer,
) -> dict[Member, tuple[Path, str]]:
    users: defaultdict[Member, list[fx.Node]] = defaultdict(list)
    for member, node in uses:
        if member not in owners.paths:
            users[member].append(node)
    return {
        member: (
            innermost(common_prefix(scopes.get(node, ()) for node in nodes)),
            name(member, nodes[0]),
        )
        for member, nodes in users.items()
    }
