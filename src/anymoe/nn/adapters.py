"""Low-rank adapters on stacked experts, packed or not."""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anymoe.limits import open_safetensors
from anymoe.nn.arguments import check_factor, check_sizes
from anymoe.nn.saving import write_whole
from anymoe.nn.stacks import ADAPTER, SHARDING, find_stacks, layout_of, rebound, shapes_of, stacks_of

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # how `torch.compile` and checkpointing hold a module
USE_PEFT = 'train peft.get_peft_model(model, peft.LoraConfig(target_parameters=["gate_up_proj", "down_proj"], ...))'
MIXED = f"PEFT would freeze the adapters of anymoe.nn, or leave them out of its files: in their place, {USE_PEFT}"


class Adapter(nn.Module):
    """Adds `scale * b @ a` to each expert's two weights, without forming it. a is [E,r,in] and b is [E,out,r]."""

    scale: Tensor

    def __init__(
        self, gate_up: torch.Size, down: torch.Size, rank: int, scale: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()

        def pair(experts: int, outputs: int, inputs: int) -> tuple[nn.Parameter, nn.Parameter]:
            a = torch.empty(experts, rank, inputs, device=device, dtype=dtype).uniform_(-(inputs**-0.5), inputs**-0.5)
            return nn.Parameter(a), nn.Parameter(a.new_zeros(experts, outputs, rank))

        self.gate_up_a, self.gate_up_b = pair(*gate_up)
        self.down_a, self.down_b = pair(*down)
        self.register_buffer("scale", torch.tensor(scale, device=device, dtype=torch.float32))

    def forward(self, x: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """The keywords of `anymoe.experts`."""
        freed = hasattr(type(self), "reshard")  # given to `fully_shard` itself, it loses its weights as it returns
        return {
            "gate_up_adapter": ((self.gate_up_a * self.scale).to(x.dtype), self.gate_up_b.to(x.dtype, copy=freed)),
            "down_adapter": ((self.down_a * self.scale).to(x.dtype), self.down_b.to(x.dtype, copy=freed)),
        }

    def extra_repr(self) -> str:
        return f"rank={self.down_a.shape[1]}"


def has_adapters(model: nn.Module) -> bool:
    return any(isinstance(module, Adapter) for module in model.modules())


def _peft_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(type(module), "adapter_layer_names")]


def _key(module: nn.Module, name: str) -> str:
    """Where the adapter of the experts with this name is. Wrappers that serve training are no part of a saved name."""
    parts = []
    for part in filter(None, name.split(".")):
        if part not in _WRAPPED and not isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            parts.append(part)
        module = module.get_submodule(part)
    return ".".join([*parts, ADAPTER])


def _attach(module: nn.Module, adapter: nn.Module) -> None:
    if not hasattr(module, ADAPTER):
        module.add_module(ADAPTER, adapter)
        module.register_forward_pre_hook(_check_in_use)


def _check_in_use(module: nn.Module, _: Any) -> None:
    """transformers' own implementations would run the experts as if they had no adapter."""
    if hasattr(module, ADAPTER) and layout_of(module) is None:
        raise ValueError(f"{type(module).__name__} has an adapter, which only anymoe runs; call anymoe.patch again")
    if hasattr(module, ADAPTER) and rebound(module):
        raise ValueError(
            f"{type(module).__name__} has an adapter, which only anymoe runs, but its forward has been replaced: "
            "leave out use_liger_kernel, or whatever else did that"
        )


class _Host(NamedTuple):
    """A module of experts, with its weights' shapes and device."""

    module: nn.Module
    gate_up: torch.Size
    down: torch.Size
    device: torch.device

    @property
    def adapter(self) -> Any:
        return getattr(self.module, ADAPTER, None)

    def shapes(self, rank: int) -> dict[str, list[int]]:
        """Of the tensors of an adapter of this rank."""
        shapes: dict[str, list[int]] = {}
        for name, (experts, outputs, inputs) in (("gate_up", self.gate_up), ("down", self.down)):
            shapes |= {f"{name}_a": [experts, rank, inputs], f"{name}_b": [experts, outputs, rank]}
        return shapes | {"scale": []}

    def new_adapter(self, rank: int, scale: float, dtype: torch.dtype) -> Adapter:
        return Adapter(self.gate_up, self.down, rank, scale, self.device, dtype)


def _hosts(model: nn.Module) -> dict[str, _Host]:
    """Each module of experts, under its adapter's name."""
    hosts = {}
    for name, (module, layout) in find_stacks(model).items():
        down = stacks_of(module, layout).down
        if down.device.type == "meta":
            raise ValueError(
                f"{name or 'the module'} is offloaded or on the meta device, but adapters need its weights"
            )
        hosts[_key(model, name)] = _Host(module, *shapes_of(module, layout), down.device)
    return hosts


def _check_unwrapped(model: nn.Module, hosts: dict[str, _Host], *wrappers: str) -> None:
    """These average only the gradients of parameters that they have found, so each rank would train its own adapter."""
    around = [module for module in model.modules() if {kind.__name__ for kind in type(module).__mro__} & {*wrappers}]
    wrapped = {inner for module in around for inner in module.modules()}
    for name, host in hosts.items():
        ours = getattr(getattr(host.module, SHARDING, None), "mesh", None)
        if host.module in wrapped or any(getattr(w, "device_mesh", ours) != ours for w in host.module.parameters()):
            raise ValueError(f"{name} would not be kept equal on the ranks: add or load it before fully_shard or DDP")


def add_adapters(
    model: nn.Module, rank: int, *, alpha: float | None = None, dtype: torch.dtype = torch.float32, freeze: bool = True
) -> None:
    """Give all routed experts of a model an adapter, in place. The model computes what it did until they are trained.

    Args:
        alpha: the update is scaled by `alpha / rank`; by default it is not scaled.
        dtype: of the adapters' parameters. They are multiplied in the input's.
        freeze: stop the gradients of every other parameter.
    """
    check_sizes(rank=rank)
    check_factor("alpha", alpha)
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        raise TypeError(f"dtype is {dtype!r}, but must be a floating-point torch.dtype of 16 bits or more")
    hosts = _hosts(model)
    if _peft_layers(model):
        raise ValueError(MIXED)
    _check_unwrapped(model, hosts, "FSDPModule", "DistributedDataParallel")
    for name, host in hosts.items():
        if host.adapter is not None:
            raise ValueError(f"{name} exists already; load_adapters replaces its values")
    scale = 1.0 if alpha is None else alpha / rank
    adapters = [(host.module, host.new_adapter(rank, scale, dtype)) for host in hosts.values()]
    if freeze:
        model.requires_grad_(False)
    for module, adapter in adapters:
        _attach(module, adapter)


def save_adapters(model: nn.Module, file: str | os.PathLike[str]) -> None:
    """Write the adapters, and nothing else of the model, as one safetensors file. Under FSDP2 all ranks call it.

    An older file is replaced only by a complete one that `load_adapters` would take.
    """
    hosts = _hosts(model)
    held = {
        f"{name}.{part}": tensor
        for name, host in hosts.items()
        if host.adapter is not None
        for part, tensor in host.adapter.state_dict().items()
    }
    if not held:
        raise ValueError(f"{type(model).__name__} has no adapters to save; add_adapters gives it some")
    tensors = {key: (t.full_tensor() if hasattr(t, "full_tensor") else t).contiguous() for key, t in held.items()}
    where = f"of the model, which is not saved to {file},"
    _check_shapes(hosts, {key: list(tensor.shape) for key, tensor in tensors.items()}, where)
    for key, tensor in tensors.items():
        _check_values(key, tensor, where)
    meshes = [tensor.device_mesh for tensor in held.values() if hasattr(tensor, "device_mesh")]
    write_whole(tensors, file, meshes[0] if meshes else None)


def open_adapters(file: str | os.PathLike[str]) -> Any:
    """Reads only the header, so a command can try the file before it loads a model."""
    if not os.path.isfile(path := os.path.expanduser(file)):
        raise FileNotFoundError(f"{file} is not a file, but must be one that save_adapters wrote")
    opened = open_safetensors(path)
    if not (keys := opened.keys()):
        raise ValueError(f"{file} is empty, but must be a file that save_adapters wrote")
    for key in keys:
        if key.split(".")[-2:-1] != [ADAPTER]:
            raise ValueError(f"{file} holds {key}, but must be a file that save_adapters wrote")
        if (dtype := opened.get_slice(key).get_dtype()) not in ("BF16", "F16", "F32", "F64"):
            raise ValueError(f"{key} in {file} is {dtype}, but must hold floats of 16 bits or more")
    return opened


def _check_shapes(hosts: dict[str, _Host], shapes: dict[str, list[int]], where: str) -> None:
    """Refuse tensors that are not whole adapters for these experts, or that leave out one of theirs."""
    given: dict[str, dict[str, list[int]]] = {name: {} for name, host in hosts.items() if host.adapter is not None}
    for key, shape in shapes.items():
        name, _, part = key.rpartition(".")
        if name not in hosts:
            raise ValueError(f"{key} {where} has no place: this model's adapters have names like {min(hosts)}.down_a")
        given.setdefault(name, {})[part] = shape
    for name, parts in given.items():
        host = hosts[name]
        like = parts.get("down_a", []) if host.adapter is None else host.adapter.down_a.shape
        needed = host.shapes(max(like[1], 1) if len(like) == 3 else 1)
        for part in ("down_a", *needed, *parts):
            if (got := parts.get(part, "missing")) != needed.get(part):
                raise ValueError(f"{name}.{part} {where} is {got}, but must be {needed.get(part, 'absent')}")


def _check_values(key: str, tensor: Tensor, where: str) -> None:
    if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
        raise ValueError(f"{key} {where} is {tensor.dtype}, but must hold floats of 16 bits or more")
    if not tensor.float().isfinite().all():
        raise ValueError(f"{key} {where} holds NaN or infinity as {tensor.dtype}, but must hold finite floats")


def load_adapters(model: nn.Module, file: str | os.PathLike[str], *, freeze: bool = True) -> None:
    """Read what `save_adapters` wrote, into the model's adapters or into new ones. After an error it is unchanged.

    `freeze` is as for `add_adapters`, and counts only where the model had no adapters.
    """
    with open_adapters(file) as opened:
        read_adapters(model, {key: (opened, key) for key in opened.keys()}, file, freeze)  # noqa: SIM118


def read_adapters(model: nn.Module, places: dict[str, tuple[Any, str]], file: object, freeze: bool) -> None:
    """`places` has, for each of the model's keys, an open safetensors file and the key in it."""

    def read(key: str) -> Tensor:
        opened, stored = places[key]
        return opened.get_tensor(stored)

    if any(weight.requires_grad for layer in _peft_layers(model) for weight in layer.parameters()):
        raise ValueError(MIXED)
    hosts, loaded = _hosts(model), []
    shapes = {key: opened.get_slice(stored).get_shape() for key, (opened, stored) in places.items()}
    _check_shapes(hosts, shapes, f"in {file}")
    _check_unwrapped(model, hosts, "FSDPModule")
    new = {name: host for name, host in hosts.items() if host.adapter is None and f"{name}.scale" in shapes}
    _check_unwrapped(model, new, "DistributedDataParallel")
    for name, host in hosts.items():
        if f"{name}.down_a" not in shapes:  # only some layers were adapted
            continue
        state = {part: read(f"{name}.{part}") for part in host.shapes(1)}
        adapter = host.adapter or host.new_adapter(state["down_a"].shape[1], 1.0, state["down_a"].dtype)
        for part, tensor in adapter.state_dict().items():  # in the adapter's dtype, which may be narrower
            _check_values(f"{name}.{part}", state[part].to(tensor.dtype), f"in {file}")
        loaded.append((host.module, adapter, state))

    if freeze and all(host.adapter is None for host in hosts.values()):
        model.requires_grad_(False)
    for module, adapter, state in loaded:
        adapter.load_state_dict(state)
        _attach(module, adapter)
