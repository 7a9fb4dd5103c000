"""Has PyTorch's wrappers, DistributedDataParallel and FSDP2, treat shares as shares."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from anymoe.parallel.agreement import gather
from anymoe.parallel.sharded import Sharding, sharded_modules, shares_of
from anymoe.private import wraps
from anymoe.private.torch import JOIN_MESHES, PACK_GRADIENTS, keep_from_ddp, syncs

MESHES: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()  # of sharded experts, by id


@functools.cache
def follow_wrappers() -> None:
    register_module_module_registration_hook(_on_registration)

    @wraps(JOIN_MESHES)
    def explain(concatenate: Callable[..., Any], *args: Any) -> Any:
        """FSDP2 has no hook, and this is where it fails. Nothing changes but the error."""
        try:
            return concatenate(args[-1])
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            if len(args[-1]) != 2 or args[-1][1] not in MESHES.values():
                raise
            raise ValueError(
                "fully_shard was given sharded experts, with a mesh that does not lie across theirs. Make one as "
                "init_device_mesh(device, (1, ranks), mesh_dim_names=('dp', 'ep')), call shard_experts(model, "
                "mesh['ep']), then fully_shard(experts, mesh=mesh['dp']) for each module of experts, and then "
                "fully_shard(model, mesh=mesh)"
            ) from error


@functools.cache
def allow_empty_shares() -> None:
    """For a rank that holds no expert. FSDP2 gives an empty gradient no room in its buffer, but refuses to copy it."""

    @wraps(PACK_GRADIENTS)
    def leave_out(pack: Callable[..., None], grads: list[Tensor], *args: Any, **kwargs: Any) -> None:
        if grads := [grad for grad in grads if grad.numel()]:
            pack(grads, *args, **kwargs)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP reads names to ignore only from the module that it wraps, which may be made after `shard_experts`.

    But it adopts that module before it broadcasts anything, and PyTorch has a hook for that.
    """
    if not isinstance(parent, DistributedDataParallel) or name != "module":
        return
    groups: dict[Any, dist.ProcessGroup | None] = {}
    for prefix, (module, sharding) in sharded_modules(child).items():
        if sharding.mesh is None or type(module.down_proj) is nn.Parameter:
            continue  # given a part of a mesh, DDP has made plain tensors of the shares, and averages them rightly
        if sharding.mesh not in groups:
            groups[sharding.mesh] = _same_shares(parent, sharding)
        for key, share in shares_of(module).items():
            keep_from_ddp(parent, f"{prefix}.{key}", share)
            if (group := groups[sharding.mesh]) is not None:
                _replicate(parent, share, group)


def _same_shares(ddp: DistributedDataParallel, sharding: Sharding) -> dist.ProcessGroup | None:
    """The ranks of DDP's group that hold this rank's share, if there are others."""
    assert sharding.mesh is not None
    ranks, place = dist.get_process_group_ranks(ddp.process_group), sharding.mesh.get_local_rank()
    places = gather(ddp.process_group, torch.empty(0, device=sharding.mesh.device_type).device, place)
    alike = [rank for rank, theirs in zip(ranks, places, strict=True) if theirs == place]
    if len(alike) == 1:
        return None
    return ddp.process_group if alike == ranks else dist.new_group(alike, use_local_synchronization=True)


@torch.no_grad()
def _replicate(ddp: DistributedDataParallel, share: Tensor, group: dist.ProcessGroup) -> None:
    """Does for a share what DDP does for other weights, among the ranks that hold it."""
    dist.broadcast(share.to_local() if isinstance(share, DTensor) else share, group=group, group_src=0)
    if share.requires_grad:
        share.register_post_accumulate_grad_hook(functools.partial(_average, weakref.ref(ddp), group))


@torch.no_grad()
def _average(wrapper: Callable[[], Any], group: dist.ProcessGroup, share: Any) -> None:
    ddp = wrapper()
    if ddp is not None and syncs(ddp):
        dist.all_reduce(share.grad.to_local().div_(group.size()), group=group)
