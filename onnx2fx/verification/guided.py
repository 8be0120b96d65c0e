"""Watches, or steers, every torch call that a module makes.

This works on the module as it is, edited or not. A result is recognised as an ONNX
value by its contents alone, and is only ever replaced by one that is within the
tolerance. So a wrong result stays wrong.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnx2fx.reader.model import Graph
from onnx2fx.verification.compare import (
    Tolerance,
    describe,
    is_inexact,
    relative_errors,
    scale_of,
    widened,
)

_SAMPLES = 64
_ROUNDING_SHARE = 0.01  # of quantised numbers may fall on the other side of a step
_STATE_STEP = 2 / 255  # of a quantised recurrent state, as a share of its scale


class _Hook(TorchFunctionMode):
    """Passes each tensor that a torch call returns through `visit`."""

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
        name = getattr(func, "__name__", "")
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


class Meter(_Hook):
    """Adds up the bytes of all results."""

    total = 0

    def visit(self, tensor: torch.Tensor) -> torch.Tensor:
        self.total += tensor.nbytes
        return tensor


class Jitter(_Hook):
    """Moves each computed number by a few units in its last place."""

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self.random, self.sign = torch.Generator().manual_seed(seed), sign

    def visit(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.itemsize == 1:
            return tensor
        noise = torch.rand(tensor.shape, generator=self.random).to(tensor.device)
        step = self.sign * 8 * torch.finfo(tensor.dtype).eps
        moved = tensor + tensor * ((2 * noise - 1) * step).to(tensor.dtype)
        # Whole numbers and halves are sizes, indices or masks, which nothing rounded.
        exact = (tensor * 2 == (tensor * 2).round()) | ~moved.isfinite()
        return torch.where(exact, tensor, moved)


class Guide(_Hook):
    """Notes which of onnxruntime's values the module computes.

    With `steer`, it goes on from onnxruntime's value, so that errors can't add up.
    """

    def __init__(
        self,
        values: Mapping[str, torch.Tensor],
        graph: Graph,
        tolerance: Tolerance,
        steer: bool,
    ) -> None:
        super().__init__()
        self.values = values
        self.quantised = {
            node.outputs[0]
            for node in graph.nodes
            if node.op.endswith("QuantizeLinear")
            or node.op.startswith(("QLinear", "QGemm"))
        }
        # This quantises its state at each time step, where no steering reaches.
        lstms = (node for node in graph.nodes if node.op == "DynamicQuantizeLSTM")
        self.requantised = {name for node in lstms for name in node.outputs}
        self.tolerance, self.steer = tolerance, steer
        self.seen = {name for name, value in values.items() if not value.numel()}
        alike: defaultdict[Any, list[str]] = defaultdict(list)
        for name, value in values.items():
            if value.numel():
                alike[value.dtype, value.shape].append(name)
        self.groups = {
            kind: (
                names,
                torch.stack([_sample(values[name]) for name in names]),
                torch.tensor([scale_of(values[name]) for name in names]),
                torch.tensor([self._slack(name) for name in names]),
            )
            for kind, names in alike.items()
        }

    def visit(self, tensor: torch.Tensor) -> torch.Tensor:
        if (tensor.dtype, tensor.shape) not in self.groups:
            return tensor
        names, samples, scales, slack = self.groups[tensor.dtype, tensor.shape]
        got = tensor.detach().cpu()
        # A few items rule out nearly all values cheaply.
        rough = relative_errors(_sample(got), samples, scales[:, None]).amax(dim=1)
        limits = self.tolerance.limit(scales) if is_inexact(got) else 1.01 / scales
        errors = {}
        for index in (rough <= limits + slack).nonzero().flatten().tolist():
            error = self._error(got, names[index], float(scales[index]))
            if error is not None:
                errors[names[index]] = error
        self.seen.update(errors)
        if not self.steer or not errors or min(errors.values()) == 0:
            return tensor
        return self.values[min(errors, key=errors.__getitem__)]

    def agrees(self, got: Any, name: str) -> bool:
        wanted = self.values[name]
        if describe(got) != describe(wanted):
            return False
        return not got.numel() or self._error(got, name, scale_of(wanted)) is not None

    def _slack(self, name: str) -> float:
        return _STATE_STEP if name in self.requantised else 0.0

    def _error(self, got: torch.Tensor, name: str, scale: float) -> float | None:
        """How far `got` is from this value; None if it is another one."""
        wanted = self.values[name]
        if torch.equal(got, wanted):
            return 0.0
        if is_inexact(got):
            errors = relative_errors(got, wanted, scale)
            near = errors.max() <= self.tolerance.limit(scale) + self._slack(name)
            return float(errors.double().mean()) if near else None
        if name not in self.quantised:
            return None
        steps = (widened(got) - widened(wanted)).abs()
        near = steps.max() <= 1 and steps.sum() <= max(1, _ROUNDING_SHARE * got.numel())
        return float(steps.mean()) if near else None


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    where = torch.arange(_SAMPLES) * 2654435761 % tensor.numel()  # a large prime
    return widened(tensor.reshape(-1)[where])
