"""Which ranks hold the same router, so that they can sum their counts and agree on its noise.

Whatever joins the ranks knows: DDP, FSDP or `shard_experts`. The world is never assumed, since its other ranks may be
a pipeline's other stages, or have no model.
"""

import dataclasses
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from anymoe.private.torch import UncastBuffers, groups_of, ignored_by_ddp, watched

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

CHECKED_UPDATES = 6  # a sum that is missing is missing from the start; a warm-up may hold the weights still for a step


@dataclasses.dataclass
class Known:
    """What this process knows of one router. It is in no copy, pickle or state dict."""

    router: "Callable[[], Any]"  # a weak reference
    # The modules that hold it, by id. Its experts are in one of them.
    homes: weakref.WeakValueDictionary[int, nn.Module] = dataclasses.field(default_factory=weakref.WeakValueDictionary)
    wrapper: weakref.ref[nn.Module] | None = None  # DDP, or the first FSDP
    weight_mesh: "DeviceMesh | None" = None  # FSDP2's
    experts_mesh: "DeviceMesh | None" = None
    given: "list[ProcessGroup] | None" = None  # instead of all those
    updates: int = 0
    weight: int | None = None  # its hash at the last update
    posted: str | None = None  # where the last update left the hash of its load
    totals: Tensor | None = None  # int64 [E+2], for the global balance loss: each expert's choices, tokens and calls
    slopes: Any = None  # fp32 [E], once there are totals: that loss is their product with a call's summed scores


KNOWN: dict[int, Known] = {}  # by ticket, which is how operators in compiled code find their router
_tickets = itertools.count()


class Replicated(UncastBuffers):
    """A module with a `weight` that other ranks may hold too, and a `load` that each counts for itself."""

    weight: nn.Parameter
    load: Tensor

    def __init__(self) -> None:
        super().__init__()
        self._register()

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle is not wrapped, whatever the original is."""
        return {name: value for name, value in super().__getstate__().items() if name not in ("_known", "_ticket")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _register(self) -> None:
        """The ticket is a tensor, so that all layers share their compiled code, and backward keeps it alive."""
        number = next(_tickets)
        self._known = KNOWN[number] = Known(weakref.ref(self))
        with torch.inference_mode(False):
            self._ticket = torch.tensor(number, device="cpu")
        weakref.finalize(self._ticket, KNOWN.pop, number)

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP2's weight names its mesh only while it is sharded, which after a forward pass it need not be.
        if name == "weight" and (mesh := getattr(value, "device_mesh", None)) is not None:
            self._known.weight_mesh = mesh
        # transformers' `from_pretrained` gives a buffer that is not saved new memory, and leaves that unset.
        if name == "load" and hasattr(self, "load") and self.load.is_meta:
            value = torch.zeros_like(value)
        super().__setattr__(name, value)

    def set_group(self, group: "ProcessGroup | DeviceMesh") -> None:
        """Names the ranks that hold this router, where no DDP, FSDP or `shard_experts` does. A copy lacks them."""
        self._known.given = _groups_in(group)


def share_routers(module: nn.Module, mesh: "DeviceMesh") -> None:
    """Tells the routers in `module` that every rank of the mesh holds them."""
    for home in module.modules():  # `module` itself may be a list that was made for the call
        for router in home.modules():
            if isinstance(router, Replicated):
                router._known.experts_mesh = mesh
                house_router(router, home)


def house_router(router: nn.Module | None, layer: nn.Module) -> None:
    """Tells a router where to look for its experts, which may be sharded without it."""
    if isinstance(router, Replicated):
        router._known.homes[id(layer)] = layer


def _notice_wrapper(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """Called whenever any module is given a child, which is the only way for a router to hear of its ancestors."""
    house_router(child, parent)
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())  # slow to import
    if child is None or not isinstance(parent, (DistributedDataParallel, fsdp)):
        return
    ignored = ignored_by_ddp(parent) if isinstance(parent, DistributedDataParallel) else set()
    for name, router in child.named_modules():
        if isinstance(router, Replicated):
            prefix = f"{name}." if name else ""
            ignored.add(f"{prefix}load")  # or DDP would overwrite it with rank 0's
            if f"{prefix}weight" not in ignored:
                router._known.wrapper = weakref.ref(parent)


nn.modules.module.register_module_module_registration_hook(_notice_wrapper)


def sum_load(router: Replicated, group: "ProcessGroup | DeviceMesh | None") -> None:
    """Leaves in `load` a multiple of its sum over the ranks that hold this router.

    A multiple will do, since a bias follows only the side of the mean that a load is on. So it does no harm that ranks
    hold the same tokens, that groups overlap, or that the caller has summed already.
    """
    if (given := router._known.given if group is None else _groups_in(group)) is not None:
        for one in given:
            dist.all_reduce(router.load, group=one)
    elif among_others():
        groups = _known_groups(router)
        for one in groups:
            dist.all_reduce(router.load, group=one)
        if all(one.size() < dist.get_world_size() for one in groups):
            _check_for_strangers(router)


def groups_holding(router: Any) -> "list[ProcessGroup]":
    """For the global balance loss, which unlike a bias would show no sign of a missing sum."""
    if router._known.given is not None or not among_others():
        return router._known.given or []
    if not _joins(router):
        raise RuntimeError(
            "balance is 'global', but no DDP, FSDP or shard_experts says which of this job's ranks hold the router: "
            "call its set_group(...) with them"
        )
    return _known_groups(router)


def among_others() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _groups_in(group: Any) -> "list[ProcessGroup]":
    if dist.is_available() and isinstance(group, dist.ProcessGroup):
        return [group]
    if dist.is_available() and isinstance(group, dist.DeviceMesh):
        return group.get_all_groups()
    raise TypeError(f"group is {group!r}, but must be a ProcessGroup or a DeviceMesh that this rank belongs to")


def _joins(router: Replicated) -> "list[ProcessGroup | DeviceMesh]":
    known = router._known
    found = groups_of(None if known.wrapper is None else known.wrapper())
    found += [getattr(getattr(router, "weight", None), "device_mesh", known.weight_mesh), known.experts_mesh]
    return [each for each in found if each is not None]


def _known_groups(router: Replicated) -> "list[ProcessGroup]":
    """Without those that add no rank to an earlier one."""
    groups, covered = [], [{dist.get_rank()}]
    for group in (group for each in _joins(router) for group in _groups_in(each)):
        ranks = set(dist.get_process_group_ranks(group))
        if not any(ranks <= earlier for earlier in covered):
            groups.append(group)
            covered.append(ranks)
    return groups


def _check_for_strangers(router: Replicated) -> None:
    """Raises if ranks that the sum left out turn out to hold this router, as when gradients are averaged by hand.

    Their weights take the same steps although their loads differ. No rank can wait for another, which may never call.
    So each posts its load in the store under the step that its weight took, and reads that place at its next update:
    replicas have exchanged gradients in between, so all have posted by then, and all raise.
    """
    known, weight = router._known, getattr(router, "weight", None)
    if known.updates >= CHECKED_UPDATES or watched() or not isinstance(weight, nn.Parameter) or weight.is_meta:
        return
    if dist.get_backend() == "fake" or (router.load.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    local = weight.to_local() if hasattr(weight, "to_local") else weight
    before, known.weight = known.weight, hash(tuple(torch.atleast_2d(local).sum(-1, dtype=torch.float32).tolist()))
    store: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    if known.posted and len(set(store.get(known.posted).split())) > 1:
        raise RuntimeError(
            "other ranks train this router too, but no DDP, FSDP or shard_experts says which, so their biases would "
            "drift apart: call update_bias(group=...) with the ranks that hold it"
        )
    known.updates, known.posted = known.updates + 1, None
    if before not in (None, known.weight):
        step = f"anymoe/load/{before}/{known.weight}"
        known.posted = f"{step}/{store.add(f'{step}/by/{dist.get_rank()}', 1)}"  # a run that is repeated starts afresh
        store.append(known.posted, f"{hash(tuple(router.load.tolist()))} ")
