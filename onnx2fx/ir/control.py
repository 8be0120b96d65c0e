"""Control flow nodes.

Each keeps its nested graphs in `Notes.bodies`, and ends its arguments with one list
per body of the outer values that it captures. A body's placeholders are its own
parameters and then those captures. The node's value is always a tuple.

The functions here say what the nodes mean, and `to_fx` runs them. The generated file
has Python's own `if` and `for` in their place.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from onnx2fx.ir.nodes import bodies, info, placeholders
from onnx2fx.ir.notes import notes

Body = Callable[..., tuple[Any, ...]]


def branch(
    condition: Any,
    then_captures: Sequence[Any],
    else_captures: Sequence[Any],
    *,
    bodies: Sequence[Body],
) -> tuple[Any, ...]:
    return bodies[0](*then_captures) if condition else bodies[1](*else_captures)


def loop(
    trips: int | None,
    conditional: bool,
    initial: Sequence[Any],
    collected: int,
    zipped: Sequence[Sequence[Any]],
    captures: Sequence[Any],
    *,
    bodies: Sequence[Body],
    strict: bool = False,
) -> tuple[Any, ...]:
    """Run `body(trip, *carried, *items, *captures)`, for `(*carried, *results)`.

    Each trip takes one item of each of the `zipped` lists, such as a layer. Returns
    the last carried values, then a list of each of the `collected` results.
    If `conditional`, the first carried value must be true for a trip to start, and
    nothing else reads it. If `strict`, the lists must be equally long.
    """
    carried, lists = initial, [list[Any]() for _ in range(collected)]
    numbers = itertools.count() if trips is None else range(trips)
    rows = zip(*zipped, strict=strict) if zipped else itertools.repeat(())
    for trip, items in zip(numbers, rows, strict=False):
        if conditional and not carried[0]:
            break
        values = bodies[0](trip, *carried, *items, *captures)
        carried = values[: len(initial)]
        for each, value in zip(lists, values[len(initial) :], strict=True):
            each.append(value)
    return (*carried, *lists)


class For(NamedTuple):
    """The arguments of a `loop` node: ONNX's loops and recovered ones alike."""

    trips: Any
    conditional: bool
    initial: list[Any]
    collected: int
    zipped: list[fx.Node]
    captures: list[fx.Node]

    @classmethod
    def of(cls, node: fx.Node) -> "For":
        return cls._make(node.args)


def fail(message: str) -> Any:
    """The whole of a branch that can't run. Prints as `raise`."""
    raise RuntimeError(message)


def captured(node: fx.Node, body: fx.Graph) -> Any:
    """The outer values that `body` reads."""
    return node.args[_position(node, body)]


def captures(node: fx.Node, body: fx.Graph) -> dict[fx.Node, Any]:
    """The outer value behind each of `body`'s captured placeholders."""
    outer, inner = captured(node, body), placeholders(body)
    return dict(zip(inner[len(inner) - len(outer) :], outer, strict=True))


def capture(node: fx.Node, body: fx.Graph, outer: fx.Node) -> fx.Node:
    """A placeholder through which `body` can read `outer`."""
    known = captures(node, body)
    for placeholder, value in known.items():
        if value is outer:
            return placeholder
    node.update_arg(_position(node, body), [*known.values(), outer])
    return add_placeholder(body, outer)


def add_placeholder(
    graph: fx.Graph, like: fx.Node, last: fx.Node | None = None
) -> fx.Node:
    """A new parameter of `graph` after its `last`, for another graph's node."""
    last = last or next(reversed(placeholders(graph)), None)
    with graph.inserting_after(last) if last else graph.inserting_before(None):
        placeholder = graph.placeholder("value")
    placeholder.target = placeholder.name
    notes(placeholder).type = info(like)
    return placeholder


def _position(node: fx.Node, body: fx.Graph) -> int:
    return len(node.args) - len(bodies(node)) + bodies(node).index(body)
