"""The packed weights of a model as `save_pretrained` needs them: by key, and whole again if they are sharded."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anymoe.formats import Packed
from anymoe.nn.linear import PackedLinear
from anymoe.nn.stacks import SHARDING, layout_of
from anymoe.parallel.agreement import gather
from anymoe.parallel.shares import attributes_of, first_cut

Unit = dict[str, Tensor | Packed]


def packed_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Linear layers and modules of experts, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if any(isinstance(child, Packed) for child in module.children())
    }


def units(model: nn.Module) -> Iterator[Unit]:
    """One packed module after the other, with a sharded one's other shares. All ranks take them together."""
    for name, module in packed_modules(model).items():
        if isinstance(module, PackedLinear):
            yield {f"{name}.weight": module.packed}
        elif hasattr(module, SHARDING):
            yield {f"{name}.{attribute}": whole for attribute, whole in _joined(module)}
        else:
            yield {f"{name}.{key}": child for key, child in module.named_children() if isinstance(child, Packed)}


def _joined(module: nn.Module) -> Iterator[tuple[str, Tensor | Packed]]:
    sharding, layout = getattr(module, SHARDING), layout_of(module)
    if layout is None:
        raise ValueError(f"{type(module).__name__} is packed, which only anymoe runs; call anymoe.patch again")
    group, halves = sharding.mesh.get_group(), first_cut(layout, slice(0, 0)).halves
    for attribute, dim in zip(attributes_of(layout), (1, 2, 1, None), strict=False):
        share = getattr(module, attribute)
        if sharding.split == "experts":
            dim = 0
        parts = 2 if halves and dim == 1 else 1
        if not isinstance(share, Packed):
            turned = dim and layout.transposed and share.ndim == 3
            yield attribute, _join(share, 3 - dim if dim and turned else dim, parts, group)
            continue
        tensors: dict[str, Any] = {
            name: _join(tensor, None if dim == tensor.ndim else dim, parts, group)  # a row's scale has no columns
            for name, tensor in share.state_dict().items()
        }
        yield attribute, Packed(share.format, **tensors)


def _join(share: Tensor, dim: int | None, parts: int, group: dist.ProcessGroup) -> Tensor:
    """Shares may differ in size, since they end where scale blocks do. Each holds some of each of the `parts`."""
    if dim is None:
        return share
    shares = []
    for rank, shape in enumerate(gather(group, share.device, tuple(share.shape))):
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            theirs = share.detach().clone().contiguous() if rank == group.rank() else share.new_empty(shape)
        dist.broadcast(theirs.view(torch.uint8), group=group, group_src=rank)
        shares.append(theirs.unflatten(dim, (parts, -1)))
    return torch.cat(shares, dim + 1).flatten(dim, dim + 1)
