"""Holds a compiled or exported module against the same module run eagerly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config

from model_checks.fitness.devices import tensors_in

Inputs = Sequence[Any]


def outputs_of(model: Callable, inputs: Inputs) -> list[torch.Tensor]:
    torch.manual_seed(0)  # some models draw noise
    return tensors_in(model(*inputs))


def gradients(model: nn.Module, outputs: list[torch.Tensor]) -> dict[str, Any]:
    """Of a fixed random mix of the outputs; None for a parameter that it misses."""
    random = torch.Generator().manual_seed(0)
    terms = [
        (y * torch.randn(y.shape, generator=random).to(y)).sum()
        for y in outputs
        if y.requires_grad
    ]
    named = dict(model.named_parameters())
    if not terms or not named:
        return dict.fromkeys(named)
    found = torch.autograd.grad(sum(terms), list(named.values()), allow_unused=True)
    return dict(zip(named, found, strict=True))


def error(got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> float:
    """The largest difference in any tensor, as a share of that tensor's scale."""
    if [y.shape for y in got] != [y.shape for y in wanted]:
        return torch.inf
    pairs = [
        (a.detach().cpu(), b.detach().cpu()) for a, b in zip(got, wanted, strict=True)
    ]
    errors = [
        (a.double() - b.double()).abs().max() / (b.double().abs().max() or 1)
        for a, b in pairs
        if b.numel()
    ]
    return float(torch.tensor([0, *errors]).nan_to_num(torch.inf).max())


def gradient_error(got: dict[str, Any], wanted: dict[str, Any]) -> float:
    """The relative distance of all gradients together: some are zero but for noise."""
    pairs = [(got[name], b) for name, b in wanted.items() if b is not None]
    if any(a is None for a, _ in pairs):
        return torch.inf
    distance = torch.tensor([0.0, *(torch.dist(a, b) for a, b in pairs)]).norm()
    size = torch.tensor([1e-30, *(b.norm() for _, b in pairs)]).norm()
    return float((distance / size).nan_to_num(torch.inf))


def compiled_results(
    model: nn.Module, all_inputs: Sequence[Inputs], backend: str, fullgraph: bool
) -> tuple[list[list[torch.Tensor]], dict[str, Any]]:
    """The outputs for each of the inputs, and the gradients for the first.

    With `fullgraph`, it is an error if any inputs but the first cause a compilation.
    """
    torch.compiler.reset()
    first, *others = all_inputs
    dynamic = fullgraph and bool(others)
    compiled = torch.compile(
        model, backend=backend, fullgraph=fullgraph, dynamic=dynamic or None
    )
    # Otherwise torch takes sizes that happen to be equal to be equal always.
    with shape_config.patch(use_duck_shape=False):
        outputs = [outputs_of(compiled, first)]
        found = gradients(model, outputs[0])
        with torch.compiler.set_stance("fail_on_recompile" if dynamic else "default"):
            for inputs in others:
                outputs.append([y.detach() for y in outputs_of(compiled, inputs)])
    return outputs, found


def exported(model: nn.Module, inputs: Inputs) -> nn.Module:
    return torch.export.export(model, tuple(inputs)).module()
