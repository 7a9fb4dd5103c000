"""The routed experts as one would write them on PyTorch's own `grouped_mm`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.activation import Activation, find_activation
from anymoe.ops import plain
from anymoe.ops.arguments import as_epilogue


def pytorch_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str | Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    weight_input: bool = False,
) -> Tensor:
    """`anymoe.experts`, for valid ids."""
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))

    def project(rows: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
        rows = F.grouped_mm(rows, stack.mT, offs=ends)
        return rows if bias is None else rows + bias.float()[experts].to(rows.dtype)  # sums its gradient in fp32

    rows = x[order // ids.shape[1]]
    if weight_input:
        rows = (rows * weights.flatten()[order, None]).to(x.dtype)
    epilogue = as_epilogue(find_activation(activation), interleaved)
    rows = plain.activate(project(rows, gate_up, gate_up_bias), epilogue)
    rows = project(rows, down, down_bias)[inverse].unflatten(0, ids.shape)
    return (rows if weight_input else rows * weights[:, :, None]).sum(1).to(x.dtype)
