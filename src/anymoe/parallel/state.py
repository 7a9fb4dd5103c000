"""What a sharded module puts into a state dict, and what it takes from one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from anymoe.nn.stacks import SHARDING
from anymoe.parallel.agreement import meet
from anymoe.parallel.sharded import Sharding, sharded_modules, shares_of
from anymoe.parallel.shares import as_share


def guard_state(module: nn.Module) -> None:
    """Before `Halves`, whose hooks take what these leave."""
    module.register_state_dict_pre_hook(_before_saving)
    module.register_state_dict_post_hook(_after_saving)
    module.register_load_state_dict_pre_hook(_take_shares)


def raise_faults(sharding: Sharding) -> None:
    """Those that have happened and not been raised yet. A rank may call it alone."""
    if sharding.link is not None:
        sharding.link.check()
    if sharding.watch is not None:
        sharding.watch.check()
    sharding.halves.check()


def _is_packed(module: nn.Module) -> bool:
    return not isinstance(module.down_proj, DTensor) and getattr(module, SHARDING).watch is not None


def _refuse_uneven(module: nn.Module) -> None:
    if _is_packed(module) and getattr(module, SHARDING).split == "intermediate":
        raise RuntimeError(
            "each rank holds only its share of the packed experts, which a state dict would give as all: "
            "use split='experts', or save the parameters that train, from named_parameters()"
        )


def _before_saving(module: nn.Module, *_: Any) -> None:
    sharding = getattr(module, SHARDING)
    raise_faults(sharding)
    if sharding.hidden:
        return
    _refuse_uneven(module)
    if sharding.halves.dims and sharding.watch is not None:
        meet(sharding.link.group, sharding.watch.timeout, "state_dict() under split='intermediate'")


def _after_saving(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in shares_of(module):
        if getattr(module, SHARDING).hidden:
            del state[prefix + name]
        elif _is_packed(module):  # they are held as plain tensors, which would pass for all of the experts
            state[prefix + name] = _as_spread(module, state[prefix + name])


@contextlib.contextmanager
def without_shares(model: nn.Module) -> Iterator[None]:
    """For whatever wants only adapters. Within it, state dicts leave the shares out, and a rank may take one alone."""
    with contextlib.ExitStack() as undo:
        for _, sharding in sharded_modules(model).values():
            undo.callback(setattr, sharding, "hidden", sharding.hidden)
            sharding.hidden = True
        yield


def _as_spread(module: nn.Module, held: Tensor) -> DTensor:
    sharding = getattr(module, SHARDING)
    return held if isinstance(held, DTensor) else as_share(held, sharding.mesh, sharding.experts)


@torch.no_grad()
def _take_shares(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    halves = getattr(module, SHARDING).halves.dims
    for name, held in shares_of(module).items():
        given = state.get(prefix + name)
        if not isinstance(given, Tensor) or not (isinstance(held, DTensor) or _is_packed(module)):
            continue
        _refuse_uneven(module)
        like = _as_spread(module, held)
        shape = list(like.shape)
        if name in halves:
            shape[halves[name] : halves[name] + 2] = [2 * shape[halves[name] + 1]]
        if isinstance(given, DTensor):
            check_own(prefix + name, given, like)
        elif list(given.shape) == shape:
            given = cut_like(given, like)
        else:
            raise ValueError(f"{prefix}{name} has shape {list(given.shape)}, but must be {shape}, all of the experts")
        state[prefix + name] = given if like is held else given.to_local()


def cut_like(whole: Tensor, like: DTensor) -> DTensor:
    """This rank's share of a tensor that every rank has."""
    return distribute_tensor(whole.detach().reshape(like.shape), like.device_mesh, like.placements, src_data_rank=None)


def check_own(name: str, given: DTensor, like: DTensor) -> None:
    """A pickled DTensor keeps the share and the coordinate of the rank that saved it, and PyTorch compares neither."""
    theirs, ours = given.device_mesh.get_coordinate(), like.device_mesh.get_coordinate()
    if theirs != ours and not all(placement.is_replicate() for placement in given.placements):
        raise ValueError(
            f"{name} is the share of the rank at {list(theirs or ())} in the mesh, but this rank is at "
            f"{list(ours or ())}: torch.save writes only one rank's, so save with torch.distributed.checkpoint"
        )


def gather_whole(state: dict[str, Any], keep: bool) -> dict[str, Any]:
    """All ranks call it. Those that `keep` it get the state without DTensors, which come to the CPU one by one."""
    whole = {}
    for key, value in state.items():
        if isinstance(value, DTensor):
            value = value.full_tensor()
            value = value.cpu() if keep else None
        if keep:
            whole[key] = value
    return whole
