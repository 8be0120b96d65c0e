import torch
from torch import Tensor


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Linear attention over (batch, tokens, heads, size), and its last state.

    At each token the state fades by `exp(decay)`, and what it recalls for the key moves
    towards the value by `beta`. One triangular system gives 64 such steps at once.
    """
    dtype, heads = value.dtype if state is None else state.dtype, value.shape[2]
    tensors = [
        x.repeat_interleave(heads // x.shape[2], 2) for x in (query * scale, key)
    ]
    tensors += [value, decay.unsqueeze(-1), beta.unsqueeze(-1)]
    chunks = [x.float().transpose(1, 2).split(64, dim=2) for x in tensors]
    shape = value.shape[0], heads, key.shape[3], value.shape[3]
    state = (value.new_zeros(shape) if state is None else state).float()
    outputs = []
    for q, k, v, g, b in zip(*chunks, strict=True):
        since_start = g.cumsum(dim=2).exp()
        between = g.expand(-1, -1, -1, g.shape[2]).tril(-1).cumsum(dim=2).exp().tril()
        system, errors = b * between * (k @ k.mT), b * (v - since_start * (k @ state))
        updates = torch.linalg.solve_triangular(
            system, errors, upper=False, unitriangular=True
        )
        outputs.append(since_start * (q @ state) + (between * (q @ k.mT)) @ updates)
        state = since_start[:, :, -1:] * state + (k.mT * between[:, :, -1:]) @ updates
    return torch.cat(outputs, dim=2).transpose(1, 2).to(value.dtype), state.to(dtype)
