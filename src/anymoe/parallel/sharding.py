"""`shard_experts`: spreads a model's experts over the ranks of a mesh."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from anymoe.formats import Packed
from anymoe.nn.beside import Beside
from anymoe.nn.replicas import share_routers
from anymoe.nn.stacks import SHARDING, Layout, find_stacks, stacks_of
from anymoe.parallel.accelerator import FOLLOWERS, follow_accelerate
from anymoe.parallel.agreement import agree
from anymoe.parallel.link import check_capacity, count_machines, link_for_tokens
from anymoe.parallel.optimizers import follow_optimizers, mark_replaced
from anymoe.parallel.sharded import Sharding
from anymoe.parallel.shares import Cut, Halves, Read, attributes_of, make_share, plan_cuts
from anymoe.parallel.state import guard_state, raise_faults
from anymoe.parallel.transport.headers import DEFAULT_TIMEOUT
from anymoe.parallel.watch import Watch
from anymoe.parallel.wrappers import MESHES, allow_empty_shares, follow_wrappers

Model = TypeVar("Model", bound=nn.Module)
_MOST_CHUNKS = 64


def shard_experts(
    module: Model,
    mesh: DeviceMesh,
    *,
    split: str = "experts",
    replicated: bool = False,
    transport: str = "auto",
    capacity: int | None = None,
    gradients: str = "mean",
    timeout: float = DEFAULT_TIMEOUT,
    overlap: int = 1,
    ranks_per_machine: int | None = None,
    _read: Read | None = None,
) -> Model:
    """Leave each rank only its share of the routed experts in `module`, in place, and return it.

    Every rank of the mesh calls it, with the same weights or on the meta device, before FSDP2 and the optimizer.

    Args:
        module: anything that holds `anymoe.nn.Experts`, or a patched transformers model.
        mesh: of one dimension.
        split: "experts" gives a rank ceil(E/n) whole experts; "intermediate" gives it I/n of the width of each.
        replicated: all ranks hold the same tokens, as in generation. "intermediate" implies it. Otherwise each rank
            has tokens of its own, which travel to their experts.
        transport: as for `AllToAllV`. "auto" tries `peer` only if there is a capacity.
        capacity: the most tokens that one rank may receive in a call. `peer` sizes its buffers by it, and by default
            takes 32,768.
        gradients: with tokens of their own, whether the experts get the "mean" of the ranks' gradients, as DDP and
            FSDP2 give other weights, or their "sum".
        timeout: seconds to wait for another rank in an exchange.
        overlap: how many chunks a rank's own tokens are cut into, so that one travels while another is multiplied.
        ranks_per_machine: of the mesh, next to each other. A token then crosses the network once for each machine.
            By default it is as torchrun has placed them.

    Raises:
        ValueError: on every rank, and the module is left unchanged.
    """
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}, but must be a DeviceMesh: see init_device_mesh")
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions, but must have one: pass the experts' own, as mesh['ep']")
    group, device = mesh.get_group(), torch.empty(0, device=mesh.device_type).device
    found, options = find_stacks(module), {"split": split, "replicated": replicated, "gradients": gradients}
    options |= {
        "transport": transport,
        "capacity": capacity,
        "overlap": overlap,
        "ranks_per_machine": ranks_per_machine,
    }
    problem, cuts = None, {}
    try:
        _check_options(split, gradients, capacity)
        _check_overlap(overlap, ranks_per_machine, mesh.size(), transport)
        for name, (experts, layout) in found.items():
            _check_module(name or "the module", experts, layout)
            cuts[name] = plan_cuts(name or "the module", experts, layout, mesh, split)
    except ValueError as error:
        problem = str(error)
    downs = {name: stacks_of(*entry).down for name, entry in found.items()}
    agree(group, device, options | {"the experts' shape": [list(down.shape) for down in downs.values()]}, problem)

    link = watch = None
    if mesh.size() > 1 or transport != "auto":  # a rank that is alone has nothing to exchange, unless it is told to
        dtypes = [torch.float32 if isinstance(down, Packed) else down.dtype for down in downs.values()]
        width, dtype = max(down.shape[1] for down in downs.values()), max(dtypes, key=lambda dtype: dtype.itemsize)
        machines = count_machines(group, device) if ranks_per_machine is None else mesh.size() // ranks_per_machine
        link = link_for_tokens(group, device, width, dtype, transport, capacity, timeout, machines, overlap)
        Beside.wanted = True
        if mesh.size() > 1:
            watch = Watch(module, link, device, width, replicated or split == "intermediate", timeout)
    shares = {name: _make_shares(*found[name], cuts[name], mesh, _read) for name in found}

    for name, (experts, _) in found.items():
        for attribute, share in shares[name].items():
            mark_replaced(getattr(experts, attribute))
            if type(share) is Tensor:  # a packed projection's bias. As a parameter, FSDP2 would mix the ranks' shares
                delattr(experts, attribute)
                experts.register_buffer(attribute, share)
            else:
                setattr(experts, attribute, share)
        dims = {key: cut.dim or 0 for key, cut in cuts[name].items() if cut.halves and _is_dtensor(experts, key)}
        guard_state(experts)
        count, divisor = downs[name].shape[0], mesh.size() if gradients == "mean" else 1
        held = -(-count // mesh.size()) if split == "experts" else count
        sharding = Sharding(link, count, held, split, replicated, divisor, Halves(experts, dims), mesh, watch)
        sharding.part, sharding.width = cuts[name]["down_proj"].part, downs[name].shape[2]
        if sharding.part.start == sharding.part.stop:
            allow_empty_shares()
        sharding.attach(experts, name or f"a lone {type(experts).__name__}")
    share_routers(module, mesh)
    _follow_tools(mesh)
    return module


def _follow_tools(mesh: DeviceMesh) -> None:
    """Only a process that shards experts has any of these hooks."""
    MESHES[id(mesh)] = mesh
    follow_wrappers()
    follow_optimizers()
    follow_accelerate()
    for follow in FOLLOWERS:
        follow()


def _is_dtensor(module: nn.Module, attribute: str) -> bool:
    return isinstance(getattr(module, attribute), DTensor)


def _check_options(split: str, gradients: str, capacity: int | None) -> None:
    if split not in ("experts", "intermediate"):
        raise ValueError(f"split is {split!r}, but must be 'experts' or 'intermediate'")
    if gradients not in ("mean", "sum"):
        raise ValueError(f"gradients is {gradients!r}, but must be 'mean' or 'sum'")
    check_capacity(capacity)


def _check_overlap(overlap: int, per_machine: int | None, ranks: int, transport: str) -> None:
    if type(overlap) is not int or not 1 <= overlap <= _MOST_CHUNKS:
        raise ValueError(f"overlap is {overlap!r}, but must be an integer from 1 to {_MOST_CHUNKS}")
    if per_machine is not None and (type(per_machine) is not int or per_machine < 1 or ranks % per_machine):
        raise ValueError(f"ranks_per_machine is {per_machine!r}, but must be None or divide the mesh's {ranks} ranks")
    if transport == "peer" and overlap > 1:
        raise ValueError(f"overlap is {overlap}, but must be 1 under transport='peer', whose buffers hold one chunk")
    if transport == "peer" and per_machine not in (None, ranks):
        raise ValueError(f"ranks_per_machine is {per_machine}, but transport='peer' needs all {ranks} in one machine")


def _check_module(name: str, module: nn.Module, layout: Layout) -> None:
    if hasattr(module, SHARDING):
        raise ValueError(f"{name} is already sharded, but shard_experts may be called only once")
    if any(_is_dtensor(module, attribute) for attribute in attributes_of(layout)):
        raise ValueError(f"{name} already holds DTensors, but shard_experts must come before FSDP2 or other sharding")
    for part in (layout.activation, getattr(module, "act_fn", None)):
        if isinstance(part, nn.Module) and any(parameter.requires_grad for parameter in part.parameters()):
            raise ValueError(f"{name}'s activation has parameters to train, but that of sharded experts must have none")


def _make_shares(
    module: nn.Module, layout: Layout, cuts: dict[str, Cut], mesh: DeviceMesh, read: Read | None
) -> dict[str, Tensor | Packed]:
    frozen = any(isinstance(stack, Packed) for stack in stacks_of(module, layout))
    return {attribute: make_share(module, attribute, cut, mesh, frozen, read) for attribute, cut in cuts.items()}


def check(module: nn.Module) -> None:
    """Waits for the exchanges of the sharded experts in `module`, graph replays included, and raises any fault."""
    shardings = [getattr(experts, SHARDING, None) for experts, _ in find_stacks(module).values()]
    for sharding in filter(None, shardings):
        raise_faults(sharding)
