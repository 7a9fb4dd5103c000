"""Low-rank adapters on stacked experts, packed or not."""

import os
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from anymoe.nn.arguments import check_factor, check_sizes
from anymoe.nn.stacks import ADAPTER, SHARDING, find_stacks, layout_of, stacks_of

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # how `torch.compile` and checkpointing hold a module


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
        return {
            "gate_up_adapter": ((self.gate_up_a * self.scale).to(x.dtype), self.gate_up_b.to(x.dtype)),
            "down_adapter": ((self.down_a * self.scale).to(x.dtype), self.down_b.to(x.dtype)),
        }

    def extra_repr(self) -> str:
        return f"rank={self.down_a.shape[1]}"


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


class _Host(NamedTuple):
    """A module of experts, with its weights' shapes and device."""

    module: nn.Module
    gate_up: torch.Size
    down: torch.Size
    device: torch.device

    @property
    def adapter(self) -> nn.Module | None:
        return getattr(self.module, ADAPTER, None)

    def new_adapter(self, rank: int, scale: float, dtype: torch.dtype) -> Adapter:
        return Adapter(self.gate_up, self.down, rank, scale, self.device, dtype)


def _hosts(model: nn.Module) -> dict[str, _Host]:
    """Each module of experts, under its adapter's name."""
    hosts = {}
    for name, (module, layout) in find_stacks(model).items():
        if hasattr(module, SHARDING):
            raise ValueError(f"{name or 'the module'} is sharded, but adapters need experts that are whole")
        gate_up, down, *_ = stacks_of(module, layout)
        if down.device.type == "meta":
            raise ValueError(
                f"{name or 'the module'} is offloaded or on the meta device, but adapters need its weights"
            )
        hosts[_key(model, name)] = _Host(module, gate_up.shape, down.shape, down.device)
    return hosts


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
    """Write the adapters, and nothing else of the model, as one safetensors file. Under FSDP2 all ranks call it."""
    tensors = {
        f"{name}.{part}": (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).contiguous()
        for name, host in _hosts(model).items()
        if host.adapter is not None
        for part, tensor in host.adapter.state_dict().items()
    }
    if not tensors:
        raise ValueError(f"{type(model).__name__} has no adapters to save; add_adapters gives it some")
    try:
        save_file(tensors, os.path.expanduser(file))
    except SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from error


def open_adapters(file: str | os.PathLike[str]) -> Any:
    """Reads only the header, so a command can try the file before it loads a model."""
    if not os.path.isfile(path := os.path.expanduser(file)):
        raise FileNotFoundError(f"{file} is not a file, but must be one that save_adapters wrote")
    try:
        opened = safe_open(path, "pt")
    except SafetensorError as error:
        raise OSError(f"{file} is damaged, or not a safetensors file: {error}") from error
    if not (keys := opened.keys()):
        raise ValueError(f"{file} is empty, but must be a file that save_adapters wrote")
    for key in keys:
        if key.split(".")[-2:-1] != [ADAPTER]:
            raise ValueError(f"{file} holds {key}, but must be a file that save_adapters wrote")
    return opened


def load_adapters(model: nn.Module, file: str | os.PathLike[str], *, freeze: bool = True) -> None:
    """Read what `save_adapters` wrote, into the model's adapters or into new ones. After an error it is unchanged.

    `freeze` is as for `add_adapters`, and counts only where the model had no adapters.
    """
    with open_adapters(file) as opened:
        saved = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
    for key, tensor in saved.items():
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            fault = "holds NaN or infinity" if tensor.is_floating_point() else f"is {tensor.dtype}"
            raise ValueError(f"{key} in {file} {fault}, but must hold finite floats")
    hosts, loaded = _hosts(model), []
    if stray := [key for key in saved if key.rpartition(".")[0] not in hosts]:
        raise ValueError(f"{file} holds {stray[0]}, but this model's adapters have names like {min(hosts)}.down_a")
    for name, host in hosts.items():
        state = {key.removeprefix(f"{name}."): saved[key] for key in saved if key.startswith(f"{name}.")}
        adapter = host.adapter
        if not state and adapter is None:  # only some layers were adapted
            continue
        if adapter is None:
            like = state.get("down_a", torch.empty(0))
            adapter = host.new_adapter(like.shape[1] if like.ndim == 3 else 1, 1.0, like.dtype)
        needed = {part: list(tensor.shape) for part, tensor in adapter.state_dict().items()}
        for part in needed | state:
            got = list(state[part].shape) if part in state else "missing"
            if got != needed.get(part):
                raise ValueError(f"{name}.{part} in {file} is {got}, but must be {needed.get(part, 'absent')}")
        loaded.append((host.module, adapter, state))

    if freeze and all(host.adapter is None for host in hosts.values()):
        model.requires_grad_(False)
    for module, adapter, state in loaded:
        adapter.load_state_dict(state)
        _attach(module, adapter)
