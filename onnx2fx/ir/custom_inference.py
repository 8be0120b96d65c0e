"""Finds what a user's function returns, by calling it on stand-in tensors.

A rank or size is believed only if it holds for every input. So it comes from fake
tensors, which refuse any branch on their data or on a size that isn't known yet.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from onnx2fx.ir import dims
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import info, stored

_SAMPLE_SIZES = (8, 1)
_SAMPLE_RANKS = (4, 3, 2, 1)
_MAX_REAL_ITEMS = 2**24


def probe(function: Callable[..., Any], node: fx.Node, several: bool) -> Info | None:
    """What `function` gives for `node`'s arguments; None if it ran on no stand-in.

    With `several`, a list is that many results rather than one sequence.
    """
    operands = [info(each) for each in node.all_input_nodes]
    if any(each.dtype is None for each in operands):
        return None

    def run(size: int | None, rank: int = 0, fake: bool = True) -> Info | None:
        try:
            with _quietly():
                return _describe(_call(function, node, size, rank, fake), several)
        except Exception:  # the stand-ins may be no valid input at all
            return None

    if all(each.is_tensor and each.shape is not None for each in operands):
        general = run(None)
        # `squeeze()` takes an unknown size not to be 1, without saying so.
        if general and (ones := run(1)):
            return _agreed(general, ones)
    unranked = any(each.shape is None for each in operands)
    for fake in (True, False):
        for rank in _SAMPLE_RANKS if unranked else [0]:
            for size in _SAMPLE_SIZES:
                if sample := run(size, rank, fake):
                    return _without_shapes(sample)
    return None


def _call(
    function: Callable[..., Any], node: fx.Node, size: int | None, rank: int, fake: bool
) -> Any:
    """Unknown sizes are `size` (None for symbols), and unknown ranks are `rank`."""
    symbols = ShapeEnv()

    def stand_in(operand: fx.Node) -> Any:
        known = info(operand)
        outline = (None,) * rank if known.shape is None else known.shape
        shape: Any = [
            dim if isinstance(dim, int) else size or symbols.create_unbacked_symint()
            for dim in outline
        ]
        if not fake and torch.Size(shape).numel() > _MAX_REAL_ITEMS:
            raise MemoryError
        if not fake and (data := stored(operand)):
            return data.read().clone()
        value: Any = torch.ones(shape, dtype=known.dtype, device="cpu")
        for _ in range(known.containers.count("sequence")):
            value = [value, value]
        return value

    mode = FakeTensorMode(shape_env=symbols) if fake else contextlib.nullcontext()
    with mode, torch.no_grad(), torch.random.fork_rng(devices=[]):
        args, kwargs = fx.map_arg((node.args, node.kwargs), stand_in)
        return function(*args, **kwargs)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch logs each failure on fake tensors, though here they are expected."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _describe(value: Any, several: bool = False) -> Info:
    if isinstance(value, tuple) or (several and isinstance(value, list)):
        return Info(parts=tuple(map(_describe, value)))
    if isinstance(value, list):
        dtype = _describe(value[0]).dtype if value else None
        return Info(dtype, containers=("sequence",))
    if value is None:
        return Info(containers=("optional",))
    if not isinstance(value, torch.Tensor):
        return Info(host=True)
    sizes = (size if type(size) is int else dims.fresh() for size in value.shape)
    return Info(value.dtype, tuple(sizes))


def _agreed(a: Info, b: Info) -> Info:
    if a.parts is not None and b.parts is not None:
        return Info(parts=tuple(map(_agreed, a.parts, b.parts)))
    if a.shape is None or b.shape is None or a.rank != b.rank:
        return _without_shapes(a)
    sizes = zip(a.shape, b.shape, strict=True)
    return replace(a, shape=tuple(x if x == y else dims.fresh() for x, y in sizes))


def _without_shapes(known: Info) -> Info:
    if known.parts is not None:
        return Info(parts=tuple(map(_without_shapes, known.parts)))
    return replace(known, shape=None)
