"""Nodes for sequences, which are Python lists, and optionals, which may be None.

In the `Info` of a sequence, a static size holds for every item. A symbolic one says
only that the axis exists: items may differ in it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import fx

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.info import Info
from onnx2fx.ir.notes import notes

Item = TypeVar("Item")


def written_items(node: fx.Node) -> list[Any] | None:
    """The items of `list([a, b])`, which prints as `[a, b]`."""
    if node.target is list and isinstance(items := node.args[0], list):
        return items
    return None


def absent() -> None:
    """Prints as `None`."""


def present(optional: Item) -> Item:
    """Prints as its argument, which is now known not to be None."""
    return optional


def or_default(optional: Item | None, default: Item) -> Item:
    """Prints as a conditional expression."""
    return default if optional is None else optional


def appended(items: list[Item], item: Item) -> list[Item]:
    """Prints as `append`, so it is only for a loop's own list."""
    return [*items, item]


def children(modules: Item) -> Item:
    """The submodules of a module that names them, as in `layer1`, `layer2`, ..."""
    return modules


def is_vacant(node: fx.Node) -> bool:
    """Whether `node` holds no tensor, so that any shape is true of its tensors."""
    empty = node.target is absent or written_items(node) == []
    return empty or bool(notes(node).vacant)


def item_of(sequence: Info) -> Info:
    """What is known of one item."""
    if "sequence" not in sequence.containers:
        raise InvalidModelError("expected a sequence, but got a tensor")
    inside = sequence.containers[sequence.containers.index("sequence") + 1 :]
    return replace(_renewed(sequence), containers=inside)


def sequence_of(item: Info) -> Info:
    return replace(_renewed(item), containers=("sequence", *item.containers))


def join(infos: Sequence[Info], shaped: Sequence[Info] | None = None) -> Info:
    """What is true of a value that any of `infos` may describe.

    Only those in `shaped`, if it is given, can hold a tensor.
    """
    kinds = {tuple(c for c in each.containers if c != "optional") for each in infos}
    dtypes = {each.dtype for each in infos} - {None}
    if len(kinds) > 1:
        raise InvalidModelError("a value is a sequence on one path, but not on another")
    if len(dtypes) > 1:
        names = " or ".join(sorted(str(d).removeprefix("torch.") for d in dtypes))
        raise InvalidModelError(f"a value is {names}, depending on the path")
    shapes = [each.shape for each in (infos if shaped is None else shaped)]
    known = [shape for shape in shapes if shape is not None]
    shape = None
    if len(known) == len(shapes) and len(set(map(len, known))) == 1:
        axes = zip(*known, strict=True)
        shape = tuple(s[0] if len(set(s)) == 1 else dims.fresh() for s in axes)
    return Info(
        next(iter(dtypes), None),
        shape,
        next((each.narrow for each in infos if each.narrow), None),
        max((each.containers for each in infos), key=len),
    )


def _renewed(known: Info) -> Info:
    if known.shape is None:
        return known
    sizes = (d if isinstance(d, int) else dims.fresh() for d in known.shape)
    return replace(known, shape=tuple(sizes))
