"""Canonical forms of graphs: equal forms print as the same code."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import fx

from onnx2fx.ir.formulas import Named, symbolic
from onnx2fx.ir.nodes import bodies, info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has


def map_sizes(
    node: fx.Node, function: Callable[[int, str], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The node's arguments, with `function(size, keyword)` in place of each size."""
    kwargs: dict[str, Any] = dict(node.kwargs)
    if has(node, Trait.CONVOLUTION) and type(kwargs.get("stride")) is int:
        kwargs["stride"] = function(kwargs["stride"], "stride")
    return _map_positional(node, lambda size: function(size, "")), kwargs


def _map_positional(node: fx.Node, function: Callable[[int], Any]) -> tuple[Any, ...]:
    def on_size(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple)(map(on_size, value))
        return function(value) if type(value) in (int, Named) and value > 0 else value

    def on_key(key: Any) -> Any:
        if isinstance(key, slice):
            return slice(on_size(key.start), on_size(key.stop), key.step)
        return tuple(map(on_key, key)) if isinstance(key, tuple) else key

    name, args = op_name(node), node.args
    if has(node, Trait.SIZED | Trait.SIZED_ONCE):
        sized = 2 if has(node, Trait.SIZED_ONCE) else len(args)
        return (*map(on_size, args[:sized]), *args[sized:])
    if name == "unflatten":
        return (*args[:2], *map(on_size, args[2:]))
    indexes = name == "getitem" and not info(node).is_module
    return (args[0], on_key(args[1])) if indexes else args


def of_graph(graph: fx.Graph, without_sizes: bool = False) -> Hashable:
    index = {node: number for number, node in enumerate(graph.nodes)}
    return tuple(
        of_node(node, index.__getitem__, without_sizes) for node in graph.nodes
    )


def of_node(
    node: fx.Node, operand: Callable[[fx.Node], Hashable], without_sizes: bool
) -> tuple[Hashable, ...]:
    def encode(value: Any) -> Hashable:
        if isinstance(value, fx.Node):
            return fx.Node, operand(value)
        if isinstance(value, slice):
            return slice, encode((value.start, value.stop, value.step))
        if isinstance(value, tuple | list):
            return isinstance(value, list), *map(encode, value)
        # As text, because 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        return repr(symbolic(value))

    known = info(node)
    args, kwargs = node.args, node.kwargs
    if without_sizes:
        args, kwargs = map_sizes(node, lambda *_: "size")
    shows_rank = has(node, Trait.PERMUTE) or any(
        op_name(user) == "size" for user in node.users
    )
    return (
        node.op,
        node.target if node.op in ("call_function", "call_method") else None,
        encode(args),
        encode(sorted(kwargs.items())),
        notes(node).path,
        (known.dtype, known.host, known.containers, len(known.parts or ())),
        known.pinned,
        tuple(map(of_graph, bodies(node))),
        known.rank if shows_rank else None,
    )
