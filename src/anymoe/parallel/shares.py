"""Cuts one rank's share out of a module's experts.

A DTensor's share is one block, but along the intermediate width a rank needs a block of the gate and the same block of
the up half. Such a parameter therefore has the halves as a dimension, [E,2,I,H], and state dicts get them joined again.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from anymoe.formats import Packed
from anymoe.nn.stacks import Layout, stacks_of
from anymoe.private.torch import writes

Read = Callable[[nn.Module, str, slice], Tensor | Packed]  # (module, attribute, which experts): a copy of those, whole


class Cut(NamedTuple):
    """What a rank keeps of one weight or bias."""

    dim: int | None  # None for all of it
    part: slice
    halves: bool = False  # the part is of each half of `dim`


def bounds(size: int, block: int, mesh: DeviceMesh) -> slice:
    """This rank's whole blocks of `size`, as evenly as they go."""
    blocks, rank, ranks = -(-size // block), mesh.get_local_rank(), mesh.size()
    return slice(*(min(size, block * (blocks * edge // ranks)) for edge in (rank, rank + 1)))


def plan_cuts(name: str, module: nn.Module, layout: Layout, mesh: DeviceMesh, split: str) -> dict[str, Cut]:
    """By attribute. Raises if the module cannot be cut so."""
    stacks, ranks = stacks_of(module, layout), mesh.size()
    (experts, _, width), attributes = stacks.down.shape, attributes_of(layout)
    if split == "experts":
        most, rank = -(-experts // ranks), mesh.get_local_rank()  # as a DTensor is cut
        if most * (ranks - 1) >= experts and any(isinstance(stack, Packed) for stack in stacks):
            raise ValueError(
                f"{name} has {experts} packed experts, which at {most} a rank leaves the last of the {ranks} ranks "
                "none, but each must hold some: use split='intermediate'"
            )
        return dict.fromkeys(attributes, Cut(0, slice(min(rank * most, experts), min(rank * most + most, experts))))

    block = stacks.down.block if isinstance(stacks.down, Packed) else 1
    if block == 1 and width % ranks:
        raise ValueError(f"{name} has an intermediate width of {width}, but needs a multiple of the {ranks} ranks")
    if -(-width // block) < ranks:
        raise ValueError(
            f"{name} has an intermediate width of {width} in scale blocks of {block}, but needs a block for each of "
            f"the {ranks} ranks: use split='experts'"
        )
    part = bounds(width, block, mesh)
    first = first_cut(layout, part)
    if callable(layout.activation):
        _check_gate(name, layout.activation, stacks.gate_up.shape[1], first, part)
    flipped = [layout.transposed and isinstance(stack, Tensor) for stack in stacks[:2]]
    cuts = first._replace(dim=1 + flipped[0]), Cut(2 - flipped[1], part), first, Cut(None, slice(None))
    return dict(zip(attributes, cuts, strict=False))


def first_cut(layout: Layout, part: slice) -> Cut:
    """The rows of the first projection that feed this part of the intermediate width."""
    if layout.gated and layout.interleaved:
        return Cut(1, slice(2 * part.start, 2 * part.stop))
    return Cut(1, part, halves=layout.gated)


def attributes_of(layout: Layout) -> list[str]:
    """In the order of `Stacks`."""
    names = [layout.first, "down_proj"]
    return names + [f"{name}_bias" for name in names if layout.biased]


def _check_gate(name: str, gate: Callable[[Tensor], Tensor], width: int, cut: Cut, part: slice) -> None:
    """A function's code cannot be read, so it is tried: on a rank's columns it must give that rank's columns."""
    probe = torch.randn(4, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    problem = f"{name}'s activation does not treat each column alone, as split='intermediate' needs: use 'experts'"
    try:
        torch.testing.assert_close(gate(take(probe, cut).flatten(1)), gate(probe)[:, part])
    except (AssertionError, RuntimeError) as error:
        raise ValueError(problem) from error


def take(whole: Tensor, cut: Cut) -> Tensor:
    if cut.dim is None:
        return whole
    if cut.halves:
        whole = whole.unflatten(cut.dim, (2, -1))
    return whole.narrow(cut.dim + cut.halves, cut.part.start, cut.part.stop - cut.part.start)


def make_share(
    module: nn.Module, attribute: str, cut: Cut, mesh: DeviceMesh, frozen: bool, read: Read | None
) -> Tensor | Packed:
    """A DTensor; or, where the experts are `frozen` because they are packed, this rank's share alone."""
    held = source = getattr(module, attribute)
    kept = cut
    if read is not None and not attribute.endswith("_bias"):
        if cut.dim == 0 and cut.part.start == cut.part.stop:
            source = held.new_empty(0, *held.shape[1:], device=mesh.device_type)
        else:
            source = read(module, attribute, cut.part if cut.dim == 0 else slice(None))
        kept = Cut(None, slice(None)) if cut.dim == 0 else cut
    device = source.device if source.device.type == "meta" else torch.device(mesh.device_type)
    if isinstance(source, Packed):
        return _select(source, kept).to(device)

    local = take(source.detach(), kept)
    local = local.to(device, copy=local.numel() < source.numel()).contiguous()  # a view would keep the whole alive
    if frozen:
        return local.flatten(cut.dim, cut.dim + 1) if cut.halves and cut.dim else local
    placement = Replicate() if cut.dim is None else Shard(cut.dim + cut.halves)
    share = as_share(local, mesh, held.shape[0]) if cut.dim == 0 else DTensor.from_local(local, mesh, [placement])
    return nn.Parameter(share, held.requires_grad)


def as_share(local: Tensor, mesh: DeviceMesh, experts: int) -> DTensor:
    """Of so many in all, which the ranks need not divide."""
    whole = torch.empty(experts, *local.shape[1:], device="meta")
    return DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def _select(packed: Packed, cut: Cut) -> Packed:
    match cut.dim:
        case 0:
            return packed.select(experts=cut.part)
        case 1:
            rows = torch.arange(packed.shape[1], device=packed.device)
            return packed.select(rows=take(rows[None], cut).flatten())
        case 2:
            return packed.select(columns=cut.part)
    return packed


class _Loan(NamedTuple):
    """A copy that a state dict was given."""

    attribute: str
    witness: Tensor
    version: int
    memory: Callable[[], object]  # None once nothing can write to it

    def renewed(self) -> "_Loan":
        return self._replace(version=writes(self.witness))


class Halves:
    """Joins gate and up in a module's state dicts, and parts them in those that it loads.

    `dims` gives the dimension that holds the halves, by attribute.
    """

    def __init__(self, module: nn.Module, dims: dict[str, int]) -> None:
        self.dims = dims
        self.lent: list[_Loan] = []
        if dims:
            module.register_state_dict_post_hook(functools.partial(self._join))  # it sets an attribute on the hook
            module.register_load_state_dict_pre_hook(self._part)

    def check(self) -> None:
        """Writing to a state dict changes every other weight in place, so this one must not be missed in silence."""
        if not self.lent:
            return
        for loan in self.lent:
            if writes(loan.witness) != loan.version:
                raise RuntimeError(
                    f"{loan.attribute} was written to in a state dict, but under split='intermediate' that is a copy: "
                    "call load_state_dict after dcp.load"
                )
        self.lent = [loan for loan in self.lent if loan.memory() is not None]

    @torch.no_grad()
    def _join(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for attribute, dim in self.dims.items():
            if (held := state.get(prefix + attribute)) is None:  # within `without_shares`
                continue
            state[prefix + attribute] = _joinable(held, attribute, dim).flatten(dim, dim + 1)
            local = state[prefix + attribute].to_local()
            if local.data_ptr() != held.to_local().data_ptr() and not local.is_inference():  # one rank needs no copy
                witness = local.detach()  # it shares the count of writes, and need not keep the memory
                witness.data = local.new_empty(0)
                self.lent = [
                    *self.lent,
                    _Loan(attribute, witness, writes(witness), weakref.ref(local.untyped_storage())),
                ]

    @torch.no_grad()
    def _part(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for attribute, dim in self.dims.items():
            tensor, shape = state.get(prefix + attribute), getattr(module, attribute).shape
            if isinstance(tensor, DTensor) and tensor.shape == (*shape[:dim], 2 * shape[dim + 1], *shape[dim + 2 :]):
                state[prefix + attribute] = _placed(_joinable(tensor, attribute, dim).view(shape), Shard(dim + 1))
            if tensor is not None:  # the copies so far are done with, but may be written to again
                self.lent = [loan.renewed() if loan.attribute == attribute else loan for loan in self.lent]


def _placed(tensor: Any, placement: Placement) -> DTensor:
    """Ours is the mesh's last dimension: FSDP2 puts its own in front."""
    return tensor.redistribute(placements=[*tensor.placements[:-1], placement])


def _joinable(tensor: DTensor, attribute: str, dim: int) -> DTensor:
    """With `dim` whole, and cut along the hidden width instead. A bias has none, and is small."""
    return _placed(tensor, Replicate() if attribute.endswith("_bias") else Shard(tensor.ndim - 1 if dim == 1 else 1))
