"""Holds the aten operators that a model calls against torch's table of MPS kernels.

That finds a missing kernel without a Mac. It says nothing of a kernel's results.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import torch
import yaml
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from model_checks.fitness.devices import tensors_in

_DEVICE_KEYS = {"CPU", "CUDA", "MkldnnCPU"}
# torch chooses these by the device, and takes another way on MPS.
_CHOSEN_FOR_THE_CPU = ("mkldnn_", "_scaled_dot_product_flash_attention_for_cpu")


def lacking_on_mps(model: nn.Module, inputs: Sequence[Any]) -> set[str]:
    """The operators and dtypes of a forward and a backward pass that MPS hasn't."""
    inputs = tree_map_only(torch.Tensor, _with_gradient, list(inputs))
    with _Recorder() as recorder:
        outputs = [y for y in tensors_in(model(*inputs)) if y.requires_grad]
        if outputs:
            torch.autograd.backward(outputs, list(map(torch.ones_like, outputs)))
    return recorder.lacking


def _with_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone().requires_grad_(x.is_floating_point() and x.itemsize > 1)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.lacking: set[str] = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.name().removeprefix("aten::")
        if not name.startswith(_CHOSEN_FOR_THE_CPU) and not has_kernel(name):
            self.lacking.add(name)
        result = func(*args, **kwargs or {})
        for tensor in tensors_in((args, result)):
            if tensor.is_floating_point() and tensor.itemsize == 1:
                self.lacking.add("float8")
        return result


@cache
def has_kernel(name: str) -> bool:
    """A composite has one unless its `out` form lacks one; the rest of it is unseen."""
    if (entry := _table().get(name)) is None:
        return False
    if delegate := entry.get("structured_delegate"):
        keys = _keys(entry) | _keys(_table()[delegate])
    else:
        keys = _keys(entry)
        if keys == {"CompositeExplicitAutograd"}:
            keys = _keys(_table().get(name + "._"["." in name] + "out", entry)) or keys
    has_generic = any(key.startswith("Composite") for key in keys)
    return "MPS" in keys or has_generic or not keys & _DEVICE_KEYS


def _keys(entry: dict[str, Any]) -> set[str]:
    return {key for keys in entry.get("dispatch", ()) for key in keys.split(", ")}


@cache
def _table() -> dict[str, dict[str, Any]]:
    file = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(file.read_text("utf-8"), yaml.CSafeLoader)
    return {entry["func"].partition("(")[0]: entry for entry in entries}
