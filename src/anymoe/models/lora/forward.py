"""Hands the factors of PEFT's `ParamWrapper` to `anymoe.experts`, where PEFT would add their product to the stack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from anymoe.formats import Packed
from anymoe.models.interface import on_anymoe, on_interface
from anymoe.models.llama4 import SparseLlama4Experts
from anymoe.nn.stacks import SHARDING, joined, rebound

Method = Callable[..., Any]
_KEYWORDS = {"gate_up_proj": "gate_up_adapter", "up_proj": "gate_up_adapter", "down_proj": "down_adapter"}


def transposed(experts: Any) -> bool:
    """Whether transformers' module stores its stacks as [E,in,out]."""
    return isinstance(experts, SparseLlama4Experts) or experts.is_transposed


def forward(swapped: str, original: Method, self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """There is one wrapper for each adapted stack, one within the other. Each adds a keyword for the experts."""
    keyword = _KEYWORDS.get(self.parameter_name)
    if keyword is None or self.disable_adapters or self.merged or "adapter_names" in kwargs:
        return original(self, x, *args, **kwargs)
    experts = self.get_base_layer()
    if not _takes_factors(experts, self.parameter_name):
        return original(self, x, *args, **kwargs)
    flip, held = getattr(self, swapped) == transposed(experts), self.lora_A
    if pairs := [_factors(self, name, x.dtype, flip) for name in self.active_adapters if name in held]:
        kwargs[keyword] = joined(pairs)
    return self.base_layer(x, *args, **kwargs)


def _takes_factors(experts: Any, name: str) -> bool:
    ours = isinstance(experts, SparseLlama4Experts) or (on_interface(experts) and on_anymoe(experts))
    weight = getattr(experts, name)
    sharded = SHARDING in experts.__dict__
    if ours and not rebound(experts):  # FSDP2 makes a DTensor whole again; transformers' own parallelism does not
        return sharded or not isinstance(weight, DTensor) or hasattr(type(experts), "unshard")
    if sharded or isinstance(weight, Packed):
        state = "sharded" if sharded else "packed"
        raise ValueError(
            f"{type(experts).__name__} is {state}, which only anymoe runs; call anymoe.patch again, and leave out "
            "whatever replaces its forward, such as use_liger_kernel"
        )
    return False


def _factors(wrapper: Any, name: str, dtype: torch.dtype, flip: bool) -> tuple[Tensor, Tensor]:
    """PEFT's A is [E*r,in], the expert first, and its B is [out,r*E], the expert last. The cast also reorders B."""
    a, b, scale = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.scaling[name]
    count = wrapper.num_experts
    a = (a if scale == 1 else a * scale).reshape(count, -1, a.shape[1])
    b = b.reshape(b.shape[0], -1, count).permute(2, 0, 1)
    if flip:  # PEFT takes Llama 4's inputs for its outputs
        a, b = b.mT, a.mT
    return a.to(dtype, memory_format=torch.contiguous_format), b.to(dtype, memory_format=torch.contiguous_format)
