"""A dense layer whose weight stays packed."""

import torch
from torch import Tensor, nn

from anymoe.formats import Packed
from anymoe.ops.linear import packed_linear


class PackedLinear(nn.Module):
    """`nn.Linear` over a frozen `Packed` of one expert, [1,N,K]."""

    stand_in: Tensor

    def __init__(self, packed: Packed, bias: nn.Parameter | None = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        if packed.shape[0] != 1:
            raise ValueError(f"packed has shape {list(packed.shape)}, but must be [1,N,K]")
        self.packed, self.bias = packed, bias
        self.out_features, self.in_features = packed.shape[1:]
        self.register_buffer("stand_in", torch.empty(0, dtype=dtype, device=packed.device), persistent=False)

    @property
    def weight(self) -> Tensor:
        """Decoded anew, for the models that read it. `stand_in` follows the module's casts, and so gives the dtype."""
        return self.packed.unpack(self.stand_in.dtype)[0]

    def forward(self, x: Tensor) -> Tensor:
        return packed_linear(x, self.packed, self.bias)
