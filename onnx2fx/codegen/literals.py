"""Python source for constants, and for the names of torch's functions."""

import builtins
import math
import re
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from onnx2fx.codegen.helpers import is_helper
from onnx2fx.structure.layout import Path

# In order of preference, for what has several names.
_NAMESPACES = {
    "": builtins,
    "math.": math,
    "nn.": nn,
    "F.": F,
    "torch.": torch,
    "torch.linalg.": torch.linalg,
    "torch.fft.": torch.fft,
    "torch.special.": torch.special,
}


def qualified(target: Any) -> str:
    """How the generated file spells a function or class."""
    if is_helper(target):
        return str(target.__name__)
    if id(target) not in _public_names():
        raise ValueError(f"{target!r} has no name in the generated file")
    return _public_names()[id(target)]


def constant(value: Any) -> str:
    match value:
        case bool() | None | torch.dtype() | torch.memory_format() | complex():
            return repr(value)
        case int():
            return _INTEGER_LIMITS.get(value) or repr(int(value))
        case float():
            return _float(float(value))
        case str():
            return ascii(value)
        case _ if value is ...:
            return "..."
    return qualified(value)


def sequence(items: list[str], like: tuple[Any, ...] | list[Any]) -> str:
    if isinstance(like, list):
        return f"[{', '.join(items)}]"
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def attribute(path: Path) -> str:
    """`self.layers[0].norm`."""
    return "self" + "".join(f"[{a}]" if a.isdigit() else f".{a}" for a in path)


_INTEGER_LIMITS = {
    2**63 - 1: "torch.iinfo(torch.int64).max",
    -(2**63): "torch.iinfo(torch.int64).min",
}


def _float(value: float) -> str:
    if not math.isfinite(value):
        return repr(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
    return re.sub(r"e\+?(-?)0*", r"e\1", repr(value))


@cache
def _public_names() -> dict[int, str]:
    names: dict[int, str] = {}
    for prefix, namespace in _NAMESPACES.items():
        members = {n: v for n, v in vars(namespace).items() if callable(v)}
        # A function's own name wins over its aliases.
        for name in sorted(
            members, key=lambda n: getattr(members[n], "__name__", n) != n
        ):
            if not name.startswith("_"):
                names.setdefault(id(members[name]), prefix + name)
    return names
