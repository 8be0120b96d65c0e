from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def gate_activation(name: str, *settings: float) -> Callable[[Tensor], Tensor]:
    """A recurrent layer's activation function, by name."""
    alpha, beta = (*settings, 0.0, 0.0)[:2]
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "relu": F.relu,
        "softsign": F.softsign,
        "softplus": F.softplus,
        "affine": lambda x: alpha * x + beta,
        "leakyrelu": lambda x: F.leaky_relu(x, alpha),
        "thresholdedrelu": lambda x: F.threshold(x, alpha, 0.0),
        "scaledtanh": lambda x: alpha * torch.tanh(beta * x),
        "hardsigmoid": lambda x: (alpha * x + beta).clamp(0, 1),
        "elu": lambda x: F.elu(x, alpha),
    }
    return functions[name]


def clip_gate(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)


def run_recurrence(
    step: Callable[..., tuple[Tensor, ...]],
    inputs: Sequence[Tensor],
    initial: Sequence[Tensor | None],
    size: int,
    lengths: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """Apply `step(direction, input, *state)` along time, for each direction's inputs.

    Returns the outputs as [time, direction, batch, size], and then the last states as
    [direction, batch, size]. Past the end of its sequence, an output is zero.
    """
    results = []
    for direction, x in enumerate(inputs):
        zeros = x.new_zeros(x.shape[1], size)
        state = [zeros if each is None else each[direction] for each in initial]
        frames, outputs = x.unbind(), [zeros] * len(x)
        for t in range(len(x))[:: -1 if reverse or direction else 1]:
            new = step(direction, frames[t], *state)
            if lengths is None:
                state, outputs[t] = list(new), new[0]
            else:
                running = lengths[:, None] > t
                state = [a.where(running, b) for a, b in zip(new, state, strict=True)]
                outputs[t] = new[0].where(running, 0)
        if lengths is not None:
            state = [each.where(lengths[:, None] > 0, 0) for each in state]
        y = torch.stack(outputs) if outputs else x.new_zeros(0, *zeros.shape)
        results.append((y, *state))
    ys, *states = zip(*results, strict=True)
    return torch.stack(ys, dim=1), *map(torch.stack, states)


def lstm(
    x: Tensor,
    weight_ih: Any,
    weight_hh: Any,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    reverse: bool = False,
    activations: Sequence[Any] = (("sigmoid",), ("tanh",), ("tanh",)) * 2,
    clip: float | None = None,
    input_forget: bool = False,
    linear: Callable[[Tensor, Any], Tensor] = F.linear,
) -> tuple[Tensor, ...]:
    """An LSTM over [time, batch, features], which gives the outputs, last h and last c.

    Weights have one entry per direction, with gates in the order input, output, forget,
    cell. `linear(x, entry)` applies one.
    """
    functions = [gate_activation(*each) for each in activations]
    clipped = partial(clip_gate, limit=clip)

    def step(d: int, gates: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        gate, candidate, squash = functions[3 * d : 3 * d + 3]
        i, o, f, g = (gates + linear(h, weight_hh[d])).chunk(4, dim=-1)
        if peepholes is not None:
            peep_i, peep_o, peep_f = peepholes[d].chunk(3)
            i, f = i + peep_i * c, f + peep_f * c
        i = gate(clipped(i))
        f = 1 - i if input_forget else gate(clipped(f))
        c = f * c + i * candidate(clipped(g))
        if peepholes is not None:
            o = o + peep_o * c
        return gate(clipped(o)) * squash(c), c

    inputs = [linear(x, weight) for weight in weight_ih]
    if bias is not None:
        inputs = [y + b.view(2, -1).sum(0) for y, b in zip(inputs, bias, strict=True)]
    size = inputs[0].shape[-1] // 4
    return run_recurrence(step, inputs, (h0, c0), size, lengths, reverse)


def gru(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    reverse: bool = False,
    activations: Sequence[Any] = (("sigmoid",), ("tanh",)) * 2,
    clip: float | None = None,
    linear_before_reset: bool = False,
) -> tuple[Tensor, ...]:
    """A GRU over [time, batch, features], which gives the outputs and the last h.

    Weights have one entry per direction, with gates in the order update, reset, new.
    Unlike `nn.GRU`, it resets the state before multiplying it, unless told otherwise.
    """
    functions = [gate_activation(*each) for each in activations]
    size = weight_hh.shape[-1]
    if bias is None:
        bias = x.new_zeros(len(weight_hh), 6 * size)
    bias_ih, bias_hh = bias.chunk(2, dim=1)

    def step(d: int, gates: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        gate, candidate = functions[2 * d : 2 * d + 2]
        x_gates, x_new = gates.split(2 * size, dim=-1)
        w_gates, w_new = weight_hh[d].split(2 * size)
        b_gates, b_new = bias_hh[d].split(2 * size)
        gates = gate(clip_gate(x_gates + F.linear(h, w_gates, b_gates), clip))
        update, reset = gates.chunk(2, dim=-1)
        if linear_before_reset:
            new = x_new + reset * F.linear(h, w_new, b_new)
        else:
            new = x_new + F.linear(reset * h, w_new, b_new)
        return ((1 - update) * candidate(clip_gate(new, clip)) + update * h,)

    inputs = [F.linear(x, w, b) for w, b in zip(weight_ih, bias_ih, strict=True)]
    return run_recurrence(step, inputs, (h0,), size, lengths, reverse)


def rnn(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    reverse: bool = False,
    activations: Sequence[Any] = (("tanh",),) * 2,
    clip: float | None = None,
) -> tuple[Tensor, ...]:
    """A plain RNN over [time, batch, features]: the outputs and the last h."""
    functions = [gate_activation(*each) for each in activations]

    def step(d: int, y: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        return (functions[d](clip_gate(y + F.linear(h, weight_hh[d]), clip)),)

    inputs = [F.linear(x, weight) for weight in weight_ih]
    if bias is not None:
        inputs = [y + b.view(2, -1).sum(0) for y, b in zip(inputs, bias, strict=True)]
    return run_recurrence(step, inputs, (h0,), weight_hh.shape[-1], lengths, reverse)
