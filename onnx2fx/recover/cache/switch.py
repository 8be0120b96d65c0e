"""A flag that says whether to read the cache gives way to the cache's presence.

The model drops the cache if the flag is false, and its layers ask `if past:`.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch import fx

from onnx2fx.ir import cache, control
from onnx2fx.ir.builder import Builder
from onnx2fx.ir.cache import CACHE, CACHES
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import bodies, info, placeholders, remove_dead_code
from onnx2fx.ir.notes import notes
from onnx2fx.recover.cache.bundles import Opened, add_call, called_once
from onnx2fx.recover.loop_nodes import add, add_branches, counter


def switch_by_presence(root: Module, opened: list[Opened]) -> bool:
    """Changes nothing, unless the cache is read only where a flag is true."""
    assert root.forward
    reads = [read for each in opened for read in each.reads.values()]
    for flag in root.forward.find_nodes(op="call_function", target=bool):
        branches = set(_branches(root, flag))
        if flag.all_input_nodes[0].op == "placeholder" and all(
            user in branches and read not in control.captured(user, bodies(user)[1])
            for read in reads
            for user in read.users
        ):
            for read in reads:
                _read_in_bodies(read)
            _ask_the_cache(root, flag, _drop_unless(flag))
            return True
    return False


def _passed(module: Module, flag: fx.Node) -> Iterator[tuple[fx.Node, Module, int]]:
    """The calls that `flag` is an argument of: what each calls, and the position."""
    for call in list(flag.users):
        if inner := called_once(call, module):
            yield call, inner, call.args.index(flag)


def _own_branches(flag: fx.Node) -> list[fx.Node]:
    return [n for n in flag.users if n.target is control.branch and n.args[0] is flag]


def _branches(module: Module, flag: fx.Node) -> Iterator[fx.Node]:
    yield from _own_branches(flag)
    for _, inner, index in _passed(module, flag):
        assert inner.forward
        yield from _branches(inner, placeholders(inner.forward)[index])


def _read_in_bodies(read: fx.Node) -> None:
    """`past[0]` moves to where there is a past."""
    keys, whole = list[tuple[Any, fx.Node]](), read
    while whole.target is operator.getitem:
        keys.insert(0, (whole.args[1], whole))
        whole = whole.all_input_nodes[0]
    for branch in list(read.users):
        body = bodies(branch)[0]
        [old] = (
            n for n, outer in control.captures(branch, body).items() if outer is read
        )
        value = control.capture(branch, body, whole)
        with body.inserting_before(min(old.users)):
            for key, like in keys:
                value = add_call(body, operator.getitem, (value, key), info(like))
        old.replace_all_uses_with(value)


def _drop_unless(flag: fx.Node) -> fx.Node:
    """Returns the caches that the layers get. `flag` then says if there are any."""
    graph = flag.graph
    [given] = graph.find_nodes(op="call_function", target=cache.grouped)
    users = list(given.users)

    def none() -> list[fx.Node]:
        return [add(operator.mul, ([()], add(len, (given,), counter())), CACHES)]

    given.append(flag)
    with Builder(graph).activate(), graph.inserting_before(flag):
        [past] = add_branches(flag.all_input_nodes[0], lambda: [given], none)
        flag.args = (add(operator.getitem, (past, 0), CACHE),)
    notes(past).name = "past"
    for user in users:
        user.replace_input_with(given, past)
    return past


def _ask_the_cache(module: Module, flag: fx.Node, past: fx.Node | None) -> None:
    """A module that has no `past` of its own still gets the flag."""
    graph = flag.graph
    for call, inner, index in _passed(module, flag):
        assert inner.forward
        given = placeholders(inner.forward)
        own = next((node for node in given if info(node) in (CACHE, CACHES)), None)
        _ask_the_cache(inner, given[index], own)
        if not given[index].users:
            inner.forward.erase_node(given[index])
            call.args = (*call.args[:index], *call.args[index + 1 :])
            del inner.calls[0].inputs[index]
    for branch in _own_branches(flag) if past else ():
        assert past
        with graph.inserting_before(branch):
            is_list = info(past) == CACHES
            test = (
                add_call(graph, operator.getitem, (past, 0), CACHE) if is_list else past
            )
        branch.update_arg(0, test)
    remove_dead_code(graph)
