"""Turns calls into instances of `torch.nn` layers, and finds their original paths."""

from collections import Counter, defaultdict

from torch import fx, nn

from onnx2fx.ir.coerce import is_literal
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import (
    all_nodes,
    info,
    layer,
    op_name,
    remove_dead_code,
    stored,
)
from onnx2fx.ir.notes import Path, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program, Record
from onnx2fx.reader.stored import Stored
from onnx2fx.recover import constants
from onnx2fx.recover.dataflow import weights
from onnx2fx.recover.layers import as_layer, as_stateless_layer, become_layer
from onnx2fx.recover.member_names import tensor_role
from onnx2fx.recover.paths import QUANTISED, innermost, original_path

_MAX_STEPS_OF_A_LAYER = 5  # a module may pad or reshape around its one layer


def make_layers(program: Program) -> None:
    graph, uses = program.graph, _Uses(program)
    instances: dict[object, Layer] = {}
    claimed: set[Stored] = set()
    for node in list(all_nodes(graph)):
        found = layer(node) or as_layer(node) or uses.stateless_item(node)
        if found is None:
            continue
        own = [data for slot, data in found.tensors.items() if "tracked" not in slot]
        path = uses.path_of(node, found, own)
        key = found.cls, repr(found.arguments), tuple(own) or path or found
        if key not in instances:
            taken = not claimed.isdisjoint(own)
            if not layer(node) and (taken or uses.keeps_names(found, own, path)):
                continue
            instances[key], found.original_path = found, path or ()
            claimed.update(own)
        if layer(node):
            notes(node).member = instances[key]
        else:
            become_layer(node, instances[key])
    remove_dead_code(graph)
    for node in list(all_nodes(graph)):
        if (data := stored(node)) and data not in claimed and is_literal(data):
            user = next(iter(node.users))
            # Each layer has its own scales, and would differ from the rest in code.
            calibrated = op_name(user).startswith("quantization.")
            # An empty constant that stands in for an output has that output's name.
            named = (original_path(data) or ())[1:] and (data.numel or data.initializer)
            if not named and not calibrated:
                role = tensor_role(data, user) if has(user, Trait.ARITHMETIC) else None
                noted = notes(constants.write_out(node))
                noted.scope = notes(user).scope
                if role in ("mean", "std", "offset", "scale"):
                    noted.role = role


class _Uses:
    """What each module holds, to tell whether it is just one layer."""

    def __init__(self, program: Program) -> None:
        self.record = program.record
        self.steps = Counter[Path]()
        self.uses = Counter[tuple[Path, Layer | Stored]]()
        self.weights: defaultdict[Path, set[Layer | Stored]] = defaultdict(set)
        self.holders: set[Path] = set()  # modules with a named tensor further down
        self.projections: set[Path] = set()
        for node in all_nodes(program.graph):
            scope, used = notes(node).scope, weights(node)
            if (called := layer(node)) and called.tensors and called not in used:
                used.append(called)
            if op_name(node) == "linear" or (
                called and issubclass(called.cls, nn.Linear)
            ):
                self.projections.add(innermost(scope))
            self.uses.update((innermost(scope), member) for member in used)
            for level in scope:
                self.steps[level] += not info(node).host
                self.weights[level].update(used)
            if (data := stored(node)) and (path := original_path(data)):
                self.holders.update(path[:end] for end in range(len(path) - 1))

    def stateless_item(self, node: fx.Node) -> Layer | None:
        """An activation that had its own place in a Sequential gets it back."""
        module = innermost(notes(node).scope)
        if module and module[-1].isdigit() and self.steps[module] == 1:
            return as_stateless_layer(node)
        return None

    def path_of(self, node: fx.Node, found: Layer, own: list[Stored]) -> Path | None:
        for slot, data in found.tensors.items():
            path = None if self.is_borrowed(found, data) else original_path(data)
            if path and len(path) > 1 and QUANTISED.sub("", path[-1]) == slot:
                return None if path[:-1] in self.holders else path[:-1]
        module = innermost(notes(node).scope)
        if not module or not self.weights[module] <= {found, *own}:
            return None
        parts: list[Layer | Stored] = [found, *own]
        calls = max(self.uses[module, part] for part in parts) or 1
        loose = found.has_weights and self.record is not Record.FUNCTIONS
        limit = calls * (_MAX_STEPS_OF_A_LAYER if loose else 1)
        return module if self.steps[module] <= limit else None

    def is_borrowed(self, found: Layer, data: Stored) -> bool:
        """Whether an embedding's table has the name of the head that is tied to it."""
        named = (original_path(data) or ())[:-1]
        is_head = bool(named) and named in self.projections
        return is_head and issubclass(found.cls, nn.Embedding)

    def keeps_names(self, found: Layer, own: list[Stored], path: Path | None) -> bool:
        """Whether a layer would rename weights that a checkpoint knows by name."""
        own = [data for data in own if not (path and self.is_borrowed(found, data))]
        names = [name for data in own if len(name := original_path(data) or ()) > 1]
        fits = any(
            name[:-1] == path and name[-1] in ("weight", "bias") for name in names
        )
        named = self.record in (Record.TORCH, Record.WEIGHTS)
        return named and bool(names) and not fits
