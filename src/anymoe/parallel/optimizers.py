"""Optimizers that hold shares: their steps, through PyTorch's hooks for all optimizers, and their saved state."""

import contextlib
import functools
import shutil
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from anymoe.parallel.agreement import gather
from anymoe.parallel.gradients import as_gradients
from anymoe.parallel.overwriting import follow_checkpoints
from anymoe.parallel.state import check_own, cut_like
from anymoe.parallel.watch import WATCHES
from anymoe.private import wraps
from anymoe.private.torch import in_backward

_FOLDER = "expert_state"  # begins the name of the folder that holds an optimizer's state for the shares
_REPLACED = "_anymoe_replaced"

Group = dict[str, Any]


@dataclass
class _Record:
    steps: int = 0
    state: object = None  # as last checked. Loading a state dict replaces it
    groups: list[Group] | None = None  # the user's, during a step that has others
    parts: Sequence[list[Group]] = ()  # those others, by group


_records: weakref.WeakKeyDictionary[Optimizer, _Record] = weakref.WeakKeyDictionary()
_outermost: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # ZeRO steps an inner one, which leaves the ranks unequal


@functools.cache
def follow_optimizers() -> None:
    follow_checkpoints()
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    for method in ("unscale_", "step"):
        wraps(f"torch.amp:GradScaler.{method}")(_scale)


def _scale(original: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 cuts experts along more dimensions than other weights, and an overflow in them must reach every rank."""
    with as_gradients([weight.grad for group in optimizer.param_groups for weight in group["params"]]):
        return original(scaler, optimizer, *args, **kwargs)


def mark_replaced(weight: object) -> None:
    """An optimizer that holds it was made too early, and would leave the experts untrained."""
    if isinstance(weight, Tensor) and weight.requires_grad:
        setattr(weight, _REPLACED, True)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if hasattr(weight, _REPLACED) and weight.grad is None:  # another module may share it
                raise ValueError(
                    "the optimizer holds experts that shard_experts has since replaced by their shards, which it would "
                    "never train: create the optimizer after shard_experts"
                )
    if torch.compiler.is_compiling():
        return None
    record = _records.get(optimizer) or _records.setdefault(optimizer, _Record())
    _restore_groups(optimizer, record)  # after a step that raised
    _check_tokens(optimizer)
    if record.state is not optimizer.state:
        for weight, entry in optimizer.state.items():
            for key, value in entry.items():
                if isinstance(weight, DTensor) and isinstance(value, DTensor):
                    check_own(f"the optimizer's {key}", value, weight)
        record.state = optimizer.state
    if not _outermost or type(next(iter(_outermost))) is type(optimizer):
        _outermost.clear()
        _outermost.add(optimizer)
    parts = [_by_kind(group) for group in optimizer.param_groups]
    if any(len(pair) > 1 for pair in parts):
        record.groups, record.parts = optimizer.param_groups, parts
        optimizer.param_groups = [part for pair in parts for part in pair]
    if not any(watch.same_tokens for watch in WATCHES.values()):
        return None
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_run_closure, optimizer, kwargs["closure"])}
    if len(args) == 2 and callable(args[1]):
        return (args[0], functools.partial(_run_closure, optimizer, args[1])), kwargs
    return None


def _run_closure(optimizer: Optimizer, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    loss = closure(*args, **kwargs)
    _check_tokens(optimizer)
    return loss


def _check_tokens(optimizer: Optimizer) -> None:
    """No weight moves by the gradients of tokens that had drifted apart."""
    if watches := [watch for watch in WATCHES.values() if watch.unseen or watch.in_graph]:
        held = _ids(optimizer)
        for watch in watches:
            watch.before_step(held)


def _ids(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


def _by_kind(group: Group) -> list[Group]:
    """PyTorch's optimizers, which have `foreach`, put a group's tensors in lists, which cannot mix with DTensors."""
    spread = [weight for weight in group["params"] if isinstance(weight, DTensor)] if "foreach" in group else []
    if len(spread) in (0, len(group["params"])):
        return [group]
    plain = [weight for weight in group["params"] if not isinstance(weight, DTensor)]
    return [group | {"params": plain}, group | {"params": spread}]


def _restore_groups(optimizer: Optimizer, record: _Record) -> None:
    if record.groups is not None:
        for group, (first, *_) in zip(record.groups, record.parts, strict=True):
            group.update(first, params=group["params"])  # some optimizers count their steps there
        optimizer.param_groups, record.groups, record.parts = record.groups, None, ()


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or (record := _records.get(optimizer)) is None:
        return
    _restore_groups(optimizer, record)
    if optimizer not in _outermost:
        return
    _outermost.clear()
    record.steps += 1
    if (due := [watch for watch in WATCHES.values() if watch.is_due(record.steps)]) and not in_backward():
        held = _ids(optimizer)
        for watch in due:
            watch.routers.confirm(held)
            if not held.isdisjoint(map(id, watch.replicas().values())):
                watch.see_step(record.steps)


@contextlib.contextmanager
def saving_shares(optimizers: Sequence[Optimizer], folder: str | Path, device: torch.device) -> Iterator[None]:
    """For tools that have one rank pickle the optimizers' state dicts. All ranks enter, and write their shares' state.

    Within it, a state dict only names the place of that. The name is new, so an older pickle keeps what it names.
    """
    import torch.distributed.checkpoint as dcp

    name = gather(dist.group.WORLD, device, f"{_FOLDER}-{uuid.uuid4().hex[:8]}")[0]  # type: ignore[arg-type]
    shares = {
        f"{number}.{index}.{key}": value
        for number, optimizer in enumerate(optimizers)
        for index, entry in optimizer.state_dict()["state"].items()
        for key, value in entry.items()
        if isinstance(value, DTensor)
    }
    if shares:
        dcp.save(shares, checkpoint_id=Path(folder, name))

    def replace(_: Optimizer, saved: dict[str, Any]) -> None:
        saved["state"] = {
            index: {key: name if isinstance(value, DTensor) else value for key, value in entry.items()}
            for index, entry in saved["state"].items()
        }

    with contextlib.ExitStack() as hooks:
        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_state_dict_post_hook(replace))
        yield
    if dist.get_rank() == 0:
        remove_other_shares(Path(folder), [name])


def remove_other_shares(folder: Path, kept: Collection[str]) -> None:
    """Those that earlier saves left with `saving_shares`."""
    for old in folder.glob(f"{_FOLDER}-{'[0-9a-f]' * 8}"):
        if old.name not in kept:
            shutil.rmtree(old)


@contextlib.contextmanager
def loading_shares(optimizers: Sequence[Optimizer], folder: str | Path) -> Iterator[None]:
    """Within it, `load_state_dict` takes what was pickled within `saving_shares`, or by one process."""
    with contextlib.ExitStack() as hooks:
        for number, optimizer in enumerate(optimizers):
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(functools.partial(_fill, number, folder)))
        yield


def _fill(number: int, folder: str | Path, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    import torch.distributed.checkpoint as dcp

    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    if [len(group["params"]) for group in optimizer.param_groups] != [len(g["params"]) for g in saved["param_groups"]]:
        return  # PyTorch refuses it
    shares, place = {}, None
    for index, weight in zip(indices, weights, strict=True):
        entry = saved["state"].get(index, {})
        for key, value in entry.items() if isinstance(weight, DTensor) else ():
            if isinstance(value, str) and value.startswith(f"{_FOLDER}-"):
                place = Path(folder, Path(value).name)
                entry[key] = shares[f"{number}.{index}.{key}"] = torch.empty_like(weight, requires_grad=False)
            elif type(value) is Tensor and value.numel() == weight.numel():
                entry[key] = cut_like(value, weight)
    if shares:
        dcp.load(shares, checkpoint_id=place)
