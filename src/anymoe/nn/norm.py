"""RMSNorm, with or without the residual add before it."""

import torch
from torch import Tensor, nn

from anymoe.nn.arguments import check_sizes, check_tokens
from anymoe.ops.norm import WIDEST, add_rms_norm, check_eps, rms_norm


class RMSNorm(nn.Module):
    """The weight of `anymoe.rms_norm` and `anymoe.add_rms_norm`.

    Attributes:
        weight: [H], at first all ones.
    """

    def __init__(
        self,
        hidden: int,
        eps: float = 1e-6,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden=hidden)
        if hidden > WIDEST:
            raise ValueError(f"hidden is {hidden}, but must be at most {WIDEST}")
        check_eps(eps)
        self.hidden, self.eps = hidden, eps
        self.weight = nn.Parameter(torch.empty(hidden, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """The norm of x [..., H]; with a `residual`, the norm of their sum and the sum."""
        check_tokens(x, self.hidden)
        if residual is None:
            return rms_norm(x, self.weight, self.eps)
        return add_rms_norm(x, residual, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}, eps={self.eps}"
