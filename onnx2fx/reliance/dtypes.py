"""Finds the calls that would take an input of another dtype, and misread it."""

from collections.abc import Iterator

import torch
from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.nodes import bodies, info, op_name
from onnx2fx.ir.requirements import Dtype

_MOVES = frozenset(
    "reshape view flatten unflatten squeeze unsqueeze expand repeat permute transpose"
    " flip roll contiguous clone cat stack pad split chunk".split()
)
_LOGIC = _MOVES | {"and_", "or_", "xor", "invert"}
_WRAPPING = frozenset(["add", "sub", "mul", "pow"])


def dtypes(inputs: dict[int, fx.Node]) -> Iterator[Dtype]:
    for index, node in inputs.items():
        dtype = info(node).dtype
        if dtype == torch.bool and _must_be_boolean(node):
            yield Dtype(index, torch.bool)
        elif dtype and dtype.is_floating_point and _would_wrap(node):
            yield Dtype(index, torch.uint8, wanted=False)


def _uses(start: fx.Node, through: frozenset[str]) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each value that has `start`'s dtype by way of such calls, with each user."""
    pending, seen = [start], {start}
    while pending:
        for user in (value := pending.pop()).users:
            yield value, user
            name = op_name(user)
            indexed = name == "getitem" and user.args[0] is value
            later = [user] * (indexed or name in through)
            for body in bodies(user):
                captured = control.captures(user, body).items()
                later += [inner for inner, outer in captured if outer is value]
            pending += set(later) - seen
            seen.update(later)


def _must_be_boolean(mask: fx.Node) -> bool:
    """`~1` is -2, integers pick rows, and attention adds floats to its scores."""
    silent = False
    for value, user in _uses(mask, _LOGIC):
        name, first = op_name(user), user.args[0] is value
        refuses = first if name == "where" else name == "masked_fill" and not first
        if refuses and user.graph is mask.graph:
            return False
        silent |= name in ("invert", "scaled_dot_product_attention")
        silent |= name == "getitem" and not first
    return silent


def _would_wrap(image: fx.Node) -> bool:
    """Pixels often come as bytes, and `x - 128` is printed with a whole number."""
    shape = info(image).shape or ()
    if len(shape) != 4 or 3 not in (shape[1], shape[3]):
        return False
    for _, user in _uses(image, _MOVES):
        numbers = [arg for arg in user.args if isinstance(arg, int | float)]
        if op_name(user) in _WRAPPING and any(number % 1 == 0 for number in numbers):
            # A layer refuses bytes, but a division or a fraction makes them floats.
            later = (op_name(each) for _, each in _uses(user, _MOVES))
            if not _WRAPPING.union(["truediv"]).isdisjoint(later):
                return True
    return False
