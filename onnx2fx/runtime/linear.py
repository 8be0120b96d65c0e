import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TransposedLinear(nn.Linear):
    """Its weight is (in_features, out_features), as the checkpoint has it."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, dtype=dtype)
        self.weight = nn.Parameter(self.weight.detach().T.contiguous())

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.T, self.bias)
