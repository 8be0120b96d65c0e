"""A list whose items are each followed by the same steps becomes a loop.

`for conv in self.convs: x = F.relu(conv(x))`. An MLP's last layer may lack the steps.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from torch import fx

from onnx2fx.ir.builder import active
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import bodies, info
from onnx2fx.ir.notes import Path, notes
from onnx2fx.passes.edit import erase_unused
from onnx2fx.recover import signature
from onnx2fx.recover.loop_nodes import MODULES, add, add_for, item_name, read_items

_MIN_TRIPS = 3
_MAX_STEPS = 3

Trip = list[fx.Node]  # an item's call, and the steps after it


def roll_activated(graph: fx.Graph, module: Module) -> None:
    lists: defaultdict[Path, list[fx.Node]] = defaultdict(list)
    for call in graph.find_nodes(op="call_module"):
        if (path := notes(call).path)[-1].isdigit():
            lists[path[:-1]].append(call)
    for path, calls in lists.items():
        container = module.at(path)
        if [notes(call).path[-1] for call in calls] != container.item_names:
            continue
        trips = _trips(calls)
        is_whole = len(trips) == len(calls)
        # A slice of a list with a class of its own would need that class's arguments.
        if len(trips) >= _MIN_TRIPS and (is_whole or not container.forward):
            with graph.inserting_before(trips[-1][-1]):
                _roll(trips, path, is_whole)


def _trips(calls: list[fx.Node]) -> list[Trip]:
    """One for each call or for all but the last, or else none."""
    if len(calls) < _MIN_TRIPS or any(len(call.args) != 1 for call in calls):
        return []
    runs = [_run(call) for call in calls]
    if calls[1] not in runs[0][2:]:
        return []
    length = runs[0].index(calls[1])
    trips = [run[:length] for run in runs]
    for trip, following in zip(trips, calls[1:], strict=False):
        if [*trip[-1].users] != [following] or _form(trip) != _form(trips[0]):
            return []
    return trips if _form(trips[-1]) == _form(trips[0]) else trips[:-1]


def _run(call: fx.Node) -> list[fx.Node]:
    """The call, and the next steps that each take nothing but the one before."""
    run = [call]
    while len(run) <= _MAX_STEPS + 1 and len(run[-1].users) == 1:
        [user] = run[-1].users
        is_step = user.op != "output" and info(user).is_tensor and not bodies(user)
        if not is_step or user.all_input_nodes != run[-1:]:
            break
        run.append(user)
    return run


def _form(trip: Trip) -> Hashable:
    steps = (signature.of_node(node, trip.index, False) for node in trip[1:])
    return info(trip[0].all_input_nodes[0]).dtype, info(trip[0]).dtype, *steps


def _roll(trips: list[Trip], container: Path, is_whole: bool) -> None:
    (call, *steps), last = trips[0], trips[-1][-1]

    def trip(_: fx.Node, x: fx.Node, item: fx.Node) -> list[fx.Node]:
        x = add(operator.call, (item, x), _loose(call))
        for step in steps:
            swap = dict.fromkeys(step.all_input_nodes, x)
            args, kwargs = fx.map_arg((step.args, step.kwargs), swap.__getitem__)
            x = active().add(step.op, step.target, args, kwargs, _loose(step))
            notes(x).path = notes(step).path
        return [x]

    items = read_items(container)
    if not is_whole:
        items = add(operator.getitem, (items, slice(None, -1)), MODULES)
    zipped = items, Info(is_module=True), item_name(container)
    [result] = add_for(trip, [(call.all_input_nodes[0], _loose(last))], [zipped])
    noted = notes(result)
    noted.type, noted.role = info(last), notes(last).role
    noted.values = tuple(v for each in trips for n in each for v in notes(n).values)
    last.replace_all_uses_with(result)
    erase_unused([last])


def _loose(node: fx.Node) -> Info:
    """The sizes differ from trip to trip."""
    return replace(info(node), shape=None)
