"""`torchtitan.train` for a machine without a GPU, with the same arguments.

It stands in for what only GPUs have: memory statistics, torchtitan's attention kernel, products with `out_dtype`, and
NCCL's scaled sum and uneven all-to-all.
"""

import types
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


def attention(self: Any, q: Tensor, k: Tensor, v: Tensor, *, attention_metadata: Any, scale: float, **_: Any) -> Tensor:
    """Causal within each of the packed documents."""
    places = torch.arange(len(q))
    documents = torch.bucketize(places, attention_metadata.cu_seq_q, right=True)
    allowed = (documents[:, None] == documents) & (places[:, None] >= places)
    heads = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads, allowed, scale=scale).transpose(0, 1)


def product(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    return (a.float() @ b.float()).to(out_dtype)


def added_product(
    base: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype, *, beta: float = 1, alpha: float = 1, out: Tensor
) -> Tensor:
    return out.copy_(torch.addmm(base.float(), a.float(), b.float(), beta=beta, alpha=alpha))


def divide_after_summing(self: FSDPModule, factor: float, usual: Any = FSDPModule.set_gradient_divide_factor) -> None:
    usual(self, factor)
    self.set_force_sum_reduction_for_comms(True)


def all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: dist.ProcessGroup) -> None:
    """For torchtitan's own dispatcher. gloo takes uneven parts only as one tensor."""
    sizes, received = [[len(part) for part in parts] for parts in (outputs, inputs)], torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), *sizes, group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


def stand_in() -> None:
    """Before the rest of torchtitan is imported, which copies these names."""
    torch.library.impl("aten::mm.dtype", "cpu", product)
    torch.library.impl("aten::addmm.dtype_out", "cpu", added_product)
    FSDPModule.set_gradient_divide_factor, dist.all_to_all = divide_after_summing, all_to_all
    utils.device_type = "cpu"
    utils.device_module = types.SimpleNamespace(
        **vars(torch.cpu)
        | {
            "current_device": lambda: 0,
            "get_device_name": lambda _: "CPU",
            "get_device_properties": lambda _: types.SimpleNamespace(total_memory=1),
            "memory_stats": lambda _: {"active_bytes.all.peak": 0, "reserved_bytes.all.peak": 0},
            "reset_peak_memory_stats": lambda: None,
            "empty_cache": lambda: None,
        }
    )
    from torchtitan.models.common.attention import VarlenInnerAttention

    VarlenInnerAttention.forward = attention


if __name__ == "__main__":
    stand_in()
    from torchtitan.train import main

    main()
