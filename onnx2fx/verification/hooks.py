"""Looks at, or changes, the result of every torch call that a module makes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Kernels compute these to a fixed number of places, not of significant digits.
_SQUASHING = {
    "sigmoid",
    "elu",
    "celu",
    "selu",
    "softplus",
    "log_sigmoid",
    "lstm",
    "gru",
    "lstm_cell",
    "gru_cell",
}
_SQUASHING |= {"log_softmax"}
_GATED = {"silu", "gelu", "mish"}  # one of those, times the input
_EPS = torch.finfo(torch.float32).eps


class Hook(TorchFunctionMode):
    """Passes each tensor that a torch call returns through `visit`."""

    function = ""  # the name of the call that is being visited

    def visit(self, tensor: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        self.function = name = getattr(func, "__name__", "")
        if name == "__setitem__":
            self._replace(args[0], in_place=True)
        elif isinstance(result, torch.Tensor):
            in_place = name.endswith("_") and bool(args) and result is args[0]
            return self._replace(result, in_place)
        elif isinstance(result, tuple | list) and any(map(torch.is_tensor, result)):
            return type(result)([self._replace(item, False) for item in result])
        return result

    def _replace(self, value: Any, in_place: bool) -> Any:
        if not isinstance(value, torch.Tensor) or not value.numel() or value.is_meta:
            return value
        new = self.visit(value)
        if new is value:
            return value
        # A copy keeps the layout, and keeps the module from changing `new`.
        return (value if in_place else torch.empty_like(value)).copy_(new)


class Meter(Hook):
    """Adds up the bytes of all results."""

    total = 0

    def visit(self, tensor: torch.Tensor) -> torch.Tensor:
        self.total += tensor.nbytes
        return tensor


class Overflow(Hook):
    """Notes whether a number outgrows half precision. Masks hold only -inf."""

    happened = False

    def visit(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == torch.float16:
            self.happened |= bool(tensor.isposinf().any())
        return tensor


class Jitter(Hook):
    """Moves each computed number about as far as another kernel's rounding could."""

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self.random, self.sign = torch.Generator().manual_seed(seed), sign

    def visit(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            return tensor
        noise = torch.rand(tensor.shape, generator=self.random).to(tensor.device)
        noise = noise.sub_(0.5).mul_(2 * self.sign)
        # Sums of halves are taken in float32, and so are rounded only once.
        units = 1 if tensor.itemsize == 2 else 8
        moved = tensor + tensor * noise * (units * torch.finfo(tensor.dtype).eps)
        # Whole numbers and halves are sizes, indices or masks, which nothing rounded.
        exact = ((tensor * 2).frac() == 0) | ~moved.to(tensor.dtype).isfinite()
        moved = torch.where(exact, tensor, moved)
        name = self.function.rstrip("_")
        if name in _SQUASHING | _GATED and tensor.dtype != torch.float64:
            moved = moved + noise.sign() * _EPS * (8 if name in _GATED else 1)
        return moved.clamp(0, 1) if name == "sigmoid" else moved
