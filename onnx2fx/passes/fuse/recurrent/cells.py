"""Gates that are spelled out become `nn.LSTMCell`, `nn.GRUCell` or `nn.RNNCell`."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from onnx2fx.ir import control
from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import (
    all_graphs,
    all_nodes,
    bodies,
    info,
    op_name,
    placeholders,
    results,
    stored,
)
from onnx2fx.ir.notes import notes
from onnx2fx.ir.recurrence import initial, is_zero
from onnx2fx.ir.values import Tensor, call_layer
from onnx2fx.passes.edit import Editor, before, substitute
from onnx2fx.passes.fuse.recurrent.gates import Rows, Sum, joined, sum_of
from onnx2fx.passes.fuse.selects import choices
from onnx2fx.passes.pattern import Call, Pattern, Variable, either, matches
from onnx2fx.reader.stored import Stored

_H, _C, _I, _F, _G, _O, _R, _Z, _N, _PRODUCT = map(Variable, "hcifgorznp")
_NEW_C = _F.sigmoid() * _C + _I.sigmoid() * _G.tanh()
_LSTM = _O.sigmoid() * _NEW_C.tanh()
_KEEP, _NEW = _Z.sigmoid(), _N.tanh()
_GRU = either(
    _KEEP * _H + (1 - _KEEP) * _NEW,
    _NEW + _KEEP * (_H - _NEW),
    _KEEP * _H + (_NEW - _KEEP * _NEW),
)
_RESET = _R.sigmoid() * _PRODUCT
# A name from a checkpoint. Paddle's `w_0` and `b_0` are only numbers.
_GIVEN_NAME = re.compile(r"(?:\w+\.)+(?![wb]_\d+$)(\w+)")
Carried = dict[fx.Node, Any]  # each value that a loop carries, and what it becomes


@dataclass
class _Match:
    cls: type[nn.Module]
    x: fx.Node
    states: list[fx.Node]
    results: list[fx.Node]  # the new states
    tensors: dict[str, Stored]
    matrices: list[Rows]
    steps: set[fx.Node]
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the calls of one cell."""
        recipes = (data.recipe for data in self.tensors.values())
        return self.cls, *self.settings.values(), *self.matrices, *recipes


def fuse_cells(root: fx.Graph) -> bool:
    loops = [node for node in all_nodes(root) if node.target is control.loop]
    carried = {state: new for node in loops for state, new in _carried(node)}
    found: list[_Match] = []
    for graph in all_graphs(root):
        with Editor(graph).activate():
            found += filter(None, (_match(node, carried) for node in graph.nodes))
    layers: dict[Hashable, Layer] = {}
    # From the end, since a cell's results are the operands of the next.
    for match in reversed(_self_contained(found, root) if found else []):
        _replace(match, layers.setdefault(match.key, _layer(match)))
    return bool(layers)


def _carried(loop: fx.Node) -> Iterator[tuple[fx.Node, Any]]:
    [body], count = bodies(loop), len(control.For.of(loop).initial)
    return zip(placeholders(body)[1 : 1 + count], results(body), strict=False)


def _match(node: fx.Node, carried: Carried) -> _Match | None:
    name = op_name(node)
    if name not in _RECOGNISERS or info(node).rank != 2:
        return None
    return next(filter(None, _RECOGNISERS[name](node, carried)), None)


def _lstm(node: fx.Node, carried: Carried) -> Iterator[_Match | None]:
    for bound in matches(_LSTM, node, {}):
        sums = [sum_of(bound[gate]) for gate in (_I, _F, _G, _O)]
        if gates := _plain(sums):
            c, products = bound[_C], gates[0].products
            h = max(
                reversed(products), key=lambda n: _state_like(n, c, gates[0], carried)
            )
            new = [node, bound[_NEW_C]]
            yield _cell(nn.LSTMCell, gates, [h, c], new, _calls(bound))


def _gru(node: fx.Node, carried: Carried) -> Iterator[_Match | None]:
    for bound in matches(_GRU, node, {}):
        new = sum_of(bound[_N])
        if not new or len(new.others) != 1:
            continue
        for reset in matches(_RESET, new.others[0], {}):
            gates = _plain([sum_of(reset[_R]), sum_of(bound[_Z])])
            h, inner = bound[_H], sum_of(reset[_PRODUCT])
            if not gates or not inner or list(inner.products) != [h]:
                continue
            # The reset gate scales one bias, so neither can stand for the other.
            if inner.others or inner.offset or h in new.products:
                continue
            if len(new.biases) != len(inner.biases) or len(new.biases) > 1:
                continue
            whole = Sum(new.products | inner.products, offset=new.offset)
            whole.biases = [(None, rows) for _, rows in new.biases]
            whole.biases += [(h, rows) for _, rows in inner.biases]
            steps = _calls(bound) | _calls(reset) | new.steps | inner.steps
            yield _cell(nn.GRUCell, [*gates, whole], [h], [node], steps)


def _rnn(node: fx.Node, carried: Carried) -> Iterator[_Match | None]:
    """Only in a loop: elsewhere, two products and an activation may be anything."""
    gates = _plain([sum_of(node.all_input_nodes[0])]) if carried else None
    for h in filter(carried.__contains__, gates[0].products if gates else ()):
        after = [carried[h], *(new for _, new, _ in choices(carried[h]))]
        if node in after and (
            found := _cell(nn.RNNCell, gates or [], [h], [node], {node})
        ):
            if op_name(node) == "relu":
                found.settings["nonlinearity"] = "relu"
            yield found


_RECOGNISERS: dict[str, Callable[..., Iterator[_Match | None]]] = {
    "mul": _lstm,
    "add": _gru,
    "tanh": _rnn,
    "relu": _rnn,
}


def _plain(sums: Sequence[Sum | None]) -> list[Sum] | None:
    gates = [each for each in sums if each and len(each.products) == 2]
    plain = len(gates) == len(sums) and not any(gate.others for gate in gates)
    return gates if plain else None


def _calls(bound: dict[Pattern, Any]) -> set[fx.Node]:
    return {node for key, node in bound.items() if isinstance(key, Call)}


def _state_like(node: fx.Node, c: fx.Node, gate: Sum, carried: Carried) -> Any:
    """An LSTM treats its input and its `h` alike, so either choice would be right."""
    makers = node.all_input_nodes
    return (
        gate.products[node].data.shape[1] == len(gate.products[node].span),
        gate.products[node].data.name.endswith("weight_hh"),
        node in carried or node is c or is_zero(node),
        any(c in maker.all_input_nodes for maker in makers),  # the step before
        op_name(node) == op_name(c) and makers == c.all_input_nodes,
    )


def _cell(
    cls: type[nn.Module],
    gates: list[Sum],
    states: list[fx.Node],
    new: list[fx.Node],
    steps: set[fx.Node],
) -> _Match | None:
    """`gates` are in torch's order."""
    h, operands = states[0], gates[0].products.keys()
    if h not in operands or any(gate.products.keys() != operands for gate in gates):
        return None
    [x] = operands - {h}
    size = Tensor(new[0]).dim_at(-1)
    nonzero = [state for state in states if not is_zero(state)]
    shapes = [info(node).shape or () for node in (x, h, *nonzero)]
    if any(len(shape) != 2 for shape in shapes):
        return None
    # A cell doesn't broadcast.
    if len({shape[0] == 1 for shape in shapes}) > 1:
        return None
    inputs, hidden = ([gate.products[node] for gate in gates] for node in (x, h))
    if {*(s[1] for s in shapes[1:]), *(len(r.span) for r in inputs + hidden)} != {size}:
        return None
    biases = _biases(gates, h)
    if biases is None or not all(rows.data.learned for rows in inputs + hidden):
        return None
    tensors = {"weight_ih": joined(inputs), "weight_hh": joined(hidden), **biases}
    for slot, data in tensors.items():
        if (given := _GIVEN_NAME.fullmatch(data.name)) and given[1] != slot:
            return None  # the original's checkpoint must still load
    steps = steps.union(*(gate.steps for gate in gates))
    return _Match(cls, x, states, new, tensors, inputs + hidden, steps)


def _biases(gates: list[Sum], h: fx.Node) -> dict[str, Stored] | None:
    """Torch has two biases or none. Where a gate has one, the other adds to it."""
    if not any(gate.biases or gate.offset for gate in gates):
        return {}
    pairs = []
    for gate in gates:
        ordered = [rows for _, rows in sorted(gate.biases, key=lambda b: b[0] is h)]
        if len(ordered) == 1:
            addend = joined(ordered).addend(gate.offset)
            ordered.append(Rows(addend, range(addend.numel)))
        elif len(ordered) != 2 or gate.offset:
            return None
        pairs.append(ordered)
    inputs, hidden = map(joined, zip(*pairs, strict=True))
    return {"bias_ih": inputs, "bias_hh": hidden}


def _self_contained(found: list[_Match], root: fx.Graph) -> list[_Match]:
    """The cells whose gates and weights nothing else reads: it would train apart."""
    reads: defaultdict[Stored, list[fx.Node]] = defaultdict(list)
    for node in all_nodes(root):
        if (data := stored(node)) and data.learned:
            reads[data].append(node)
    while True:
        inside = set[fx.Node]().union(*(match.steps for match in found))
        read_outside = {d for d, nodes in reads.items() if not inside.issuperset(nodes)}
        escaping = {node for node in inside if not inside.issuperset(node.users)}
        owners: defaultdict[Rows, set[Hashable]] = defaultdict(set)
        for match in found:
            for rows in match.matrices:
                owners[rows].add(match.key)
        declined = {
            match.key
            for match in found
            if not escaping.isdisjoint(match.steps.difference(match.results))
            or not read_outside.isdisjoint(map(stored, match.steps))
            or any(len(owners[rows]) > 1 for rows in match.matrices)
            or len(set(match.matrices)) < len(match.matrices)
        }
        if not declined:
            return found
        found = [match for match in found if match.key not in declined]


def _layer(match: _Match) -> Layer:
    arguments = {
        "input_size": match.tensors["weight_ih"].shape[1],
        "hidden_size": match.tensors["weight_hh"].shape[1],
        "bias": "bias_ih" in match.tensors,
    }
    tensors = {
        slot: Stored(data.name, data.recipe, initializer=True, learned=True)
        for slot, data in match.tensors.items()
    }
    return Layer(match.cls, arguments | match.settings, tensors)


def _replace(match: _Match, cell: Layer) -> None:
    first = min(match.results)
    with Editor(first.graph).activate(), before(first, match.results[0]):
        states = [None if is_zero(node) else Tensor(node) for node in match.states]
        result = call_layer(cell, Tensor(match.x), *initial(states))
        batch = (info(match.x).shape or ())[0]
        state = Info(info(first).dtype, (batch, cell.arguments["hidden_size"]))
        if len(states) == 1:
            new = [result.typed(state.dtype, state.shape)]
        else:
            new = result.typed(parts=(state, state)).unpack(2)
    for old, value, role in zip(match.results, new, "hc", strict=False):
        notes(value.node).role = role
        substitute(old, value.node)
