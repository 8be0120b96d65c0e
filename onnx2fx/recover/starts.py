"""What a tensor outside any layer holds in a new `Model()`, so that it can train.

Only calls that are cheap on the meta device will do, since `load` builds there: one
`torch.arange` or `torch.randn` makes torch import its compiler, which takes a second.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir.formulas import symbolic
from onnx2fx.ir.module import New, Written
from onnx2fx.ir.nodes import all_nodes, op_name, stored
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.reader.stored import Stored

_MAX_READ = 1 << 16  # numbers of a table that is looked at
_MAX_LISTED = 40  # characters of one that is written out
_SCALING = ("mul", "truediv", "div", "pow", "sqrt", "rsqrt", "reciprocal", "log")
_NORM_SCALES = {"layer_norm": 2, "rms_norm": 2, "group_norm": 2, "batch_norm": 3}


def choose_starts(program: Program) -> None:
    """Before outlining, while a tensor's uses are at hand."""
    uses = defaultdict[Stored, list[tuple[fx.Node, fx.Node]]](list)
    for node in all_nodes(program.graph):
        if data := stored(node):
            uses[data] += _uses(node)
    for data, found in uses.items():
        if data.learned and data.numel:
            program.starts[data] = _learned(data, found, _shape(program, data))


def settle_tables(program: Program) -> None:
    """A fixed tensor is written out if that is short, or else read from the weights.

    Those of one name must agree, or modules that are otherwise alike would differ.
    """
    by_name = defaultdict[str, list[Stored]](list)
    for path, data in program.root.walk():
        if isinstance(data, Stored) and data not in program.starts:
            by_name[path[-1]].append(data)
    for name, tensors in by_name.items():
        made = [_table(data, _shape(program, data)) for data in tensors]
        forms = {new and new.target if _is_filled(new) else new for new in made}
        if None in made or len(forms) > 1:
            program.tables.append(name)
        else:
            program.starts.update(zip(tensors, filter(None, made), strict=True))
    # Once the file is read, a matrix in the code would only cost lines.
    for name, tensors in by_name.items() if program.tables else ():
        if (new := program.starts.get(tensors[0])) and new.target == "view":
            program.tables.append(name)
            for data in tensors:
                del program.starts[data]


def _is_filled(new: New | None) -> bool:
    return bool(new and new.target in (torch.zeros, torch.ones))


def _shape(program: Program, data: Stored) -> tuple[Any, ...]:
    return tuple(map(symbolic, program.shapes.get(data, data.shape)))


def _call(function: Any, data: Stored, args: tuple[Any, ...]) -> New:
    dtype = () if data.dtype == torch.float32 else (("dtype", data.dtype),)
    return New(function, args or ((),), dtype)


def _uses(node: fx.Node, depth: int = 4) -> Iterator[tuple[fx.Node, fx.Node]]:
    """The calls that take a tensor, or a view of it."""
    for user in node.users:
        is_view = has(user, Trait.SELECTS | Trait.CAST | Trait.SPLIT)
        if is_view and depth and user.all_input_nodes == [node]:
            yield from _uses(user, depth - 1)
        else:
            yield node, user


def _learned(
    data: Stored, uses: list[tuple[fx.Node, fx.Node]], shape: tuple[Any, ...]
) -> New:
    """A scale starts at one and a shift at zero. A matrix must be random."""
    users = [user for _, user in uses]
    mixes = any(
        (has(user, Trait.KERNEL) and node is user.args[1])
        or op_name(user) in ("matmul", "einsum")
        for node, user in uses
    )
    if not mixes and any(_scales(*use) for use in uses):
        return _call(torch.ones, data, shape)
    shifts = all(op_name(user) in ("add", "sub") for user in users)
    is_matrix = sum(size > 1 for size in data.shape) > 1
    if len(shape) > 1 and (mixes or is_matrix or not shifts):
        return New(nn.init.xavier_uniform_, (_call(torch.empty, data, shape),))
    if mixes:
        return New(nn.init.uniform_, (_call(torch.empty, data, shape), -0.1, 0.1))
    return _call(torch.zeros, data, shape)


def _scales(node: fx.Node, user: fx.Node) -> bool:
    name = op_name(user)
    bounds = name == "minimum" or (name == "clamp" and node in user.args[2:])
    place = _NORM_SCALES.get(name, len(user.args))
    named = node in (user.kwargs.get("weight"), user.kwargs.get("max"))
    return name in _SCALING or bounds or named or node in user.args[place : place + 1]


def _table(data: Stored, shape: tuple[Any, ...]) -> New | None:
    if shape != data.shape:  # a classifier's labels
        return _call(torch.tensor, data, (New(range, shape),))
    if not data.numel:
        return _call(torch.zeros, data, shape)
    plain = (torch.bool, torch.int32, torch.int64, torch.float16, torch.float32)
    if data.numel > _MAX_READ or data.dtype not in (*plain, torch.bfloat16):
        return None
    values = data.read()
    for function, number in ((torch.zeros, 0), (torch.ones, 1)):
        if (values == number).all():
            return _call(function, data, shape)
    text = _listed(values) or _frequencies(values.flatten().tolist())
    if not text:
        return None
    made = _call(torch.tensor, data, (Written(text),))
    if data.dtype in (torch.int64, torch.bool):
        made = New(made.target, made.args)
    if len(shape) == 1:
        return made
    return New("view", (made, *(Written(str(size)) for size in shape or [()])))


def _listed(values: torch.Tensor) -> str | None:
    if values.numel() > _MAX_LISTED // 3 or not values.isfinite().all():
        return None
    numbers = values.flatten().tolist()
    if values.is_floating_point():
        numbers = [float(f"{number:.6g}") for number in numbers]
    exact = torch.tensor(numbers, dtype=values.dtype).equal(values.flatten())
    return str(numbers) if exact and len(str(numbers)) <= _MAX_LISTED else None


def _frequencies(numbers: list[Any]) -> str | None:
    """Those of a rotary or sinusoidal embedding."""
    count = len(numbers)
    if count < 4 or numbers[0] != 1 or not 1e-9 < numbers[-1] < 1:
        return None
    base = round(float(f"{numbers[-1] ** (-count / (count - 1)):.4g}"))
    wanted = (max(base, 1) ** (-index / count) for index in range(count))
    pairs = zip(numbers, wanted, strict=True)
    fits = all(math.isclose(a, b, rel_tol=1e-6) for a, b in pairs)
    return f"[{base} ** (-i / {count}) for i in range({count})]" if fits else None
