"""Finds, with no GPU, what would go wrong on one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# For integers, these have kernels on the CPU alone.
_FLOAT_ONLY = set(
    "mm bmm addmm baddbmm mv dot matmul linear convolution conv1d conv2d conv3d "
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d".split()
)
_READS = set("item tolist numpy cpu __bool__ __int__ __float__ __index__".split())


@dataclass
class Findings:
    """The names of the torch calls that did each thing."""

    unplaced: set[str] = field(default_factory=set)  # ignored the model's device
    float64: set[str] = field(default_factory=set)
    cpu_only: set[str] = field(default_factory=set)
    host_reads: set[str] = field(default_factory=set)


def real_devices() -> list[str]:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available()}
    return [name for name, available in present.items() if available]


def full_precision() -> AbstractContextManager[None]:
    """cuDNN's default is TensorFloat-32, which keeps only three digits."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def watch(model: nn.Module, inputs: Sequence[Any]) -> Findings:
    """Run on real data, so that this also follows branches that depend on it."""
    found = Findings()
    # Whatever is made on the default device shows up as a meta tensor.
    with torch.no_grad(), _Kernels(found), torch.device("meta"), _Calls(found):
        try:
            model(*inputs)
        except Exception:
            if not found.unplaced:
                raise
    return found


def run_on_fake_cuda(model: nn.Module, inputs: Sequence[Any]) -> None:
    """Raises if devices are mixed, or if a result is left on the CPU."""
    # A build without CUDA can't index its fake tensors; any other device does as well.
    device = "cuda" if torch.backends.cuda.is_built() else "meta"

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    state = model.state_dict()
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    # To choose a cuDNN kernel, torch would ask the driver.
    with mode, torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        state, inputs = tree_map_only(torch.Tensor, fake, (state, tuple(inputs)))
        outputs = torch.func.functional_call(model, state, inputs)
    # With no tensor to take a device from, a model can't know of one.
    if tensors_in((state, inputs)) and any(y.is_cpu for y in tensors_in(outputs)):
        raise AssertionError("an output is on the CPU")


class _Calls(TorchFunctionMode):
    def __init__(self, found: Findings) -> None:
        super().__init__()
        self.found = found

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if func == torch.Tensor.is_cpu.__get__:
            return False  # so that the code takes the path that it takes on a GPU
        if name in _READS:
            self.found.host_reads.add(name)
        result = func(*args, **kwargs or {})
        if any(tensor.is_meta for tensor in tensors_in(result)):
            self.found.unplaced.add(name)
        return result


class _Kernels(TorchDispatchMode):
    def __init__(self, found: Findings) -> None:
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in _FLOAT_ONLY and not args[0].is_floating_point():
            self.found.cpu_only.add(name)
        result = func(*args, **kwargs or {})
        wide = torch.float64, torch.complex128
        if any(tensor.dtype in wide for tensor in tensors_in(result)):
            self.found.float64.add(name)
        return result
