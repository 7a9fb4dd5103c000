"""Small calls of the public functions, as `functools.partial` values."""

import copy
import functools

import torch
from torch.utils._pytree import tree_map_only

import anymoe
from anymoe.catalog.operators import OPERATORS
from anymoe.formats import Packed
from anymoe.shapes import Shape


def replace(call, **changes):
    """The call with some arguments changed, by name."""
    names = call.func.__code__.co_varnames[: len(call.args)]
    args = [changes.pop(name, value) for name, value in zip(names, call.args, strict=True)]
    return functools.partial(call.func, *args, **{**call.keywords, **changes})


def map_tensors(call, change, change_packed=lambda packed: packed):
    def each(value):
        return change_packed(value) if isinstance(value, Packed) else tree_map_only(torch.Tensor, change, value)

    return functools.partial(call.func, *map(each, call.args), **{k: each(v) for k, v in call.keywords.items()})


def moved(call, device):
    """Calls are built on the CPU, so that every device is tested on the same values."""
    return map_tensors(
        call,
        lambda tensor: tensor.detach().to(device).requires_grad_(tensor.requires_grad),
        lambda packed: copy.deepcopy(packed).to(device),
    )


def experts_call(device, dtype=torch.bfloat16, *, tokens=16, trains=True, ids=None, **shape):
    shape = {"hidden": 64, "intermediate": 64, "experts": 4, "top_k": 2, **shape}
    if ids is not None:
        ids = torch.as_tensor(ids)
        tokens, shape["top_k"] = ids.shape
    call = OPERATORS["experts" if trains else "experts_prefill"].build(Shape(**shape), tokens, dtype, "cpu")
    return moved(call if ids is None else replace(call, ids=ids), device)


def random_int4(like, group, scale_dtype):
    """With zero points, and scales of either sign."""
    E, N, K = like.shape
    codes, zeros = torch.randint(256, (E, N, K // 2)).byte(), torch.randint(6, 11, (E, N, K // group)).byte()
    return Packed("int4", codes, (torch.randn(zeros.shape) / 5 / K**0.5).to(scale_dtype), zeros=zeros).to(like.device)


def with_adapters(call, rank, dtype=None):
    """Frozen weights, and adapters that train if x does."""
    x, adapters = call.args[0], {}
    for name, stack in zip(("gate_up", "down"), call.args[3:], strict=True):
        E, outputs, inputs = stack.requires_grad_(False).shape
        pair = torch.randn(E, rank, inputs) / inputs**0.5, torch.randn(E, outputs, rank)
        pair = (factor.to(x.device, dtype or x.dtype).requires_grad_(x.requires_grad) for factor in pair)
        adapters[f"{name}_adapter"] = *pair, 1 / max(1, rank) ** 0.5
    return replace(call, **adapters)


def grouped_mm_call(device, sizes, dtype=torch.bfloat16, *, rows=None, depth=64, cols=64):
    a = torch.randn(sum(sizes) if rows is None else rows, depth, dtype=dtype, requires_grad=True)
    b = torch.randn(len(sizes), depth, cols, dtype=dtype, requires_grad=True)
    return moved(functools.partial(anymoe.grouped_mm, a, b, torch.tensor(sizes).cumsum(0).int()), device)


def laid_out(tensor, layout):
    """The same values in other memory. The gaps hold NaN, or a bad id."""
    if layout == "contiguous":
        return tensor
    if layout == "reversed":
        other = tensor.detach().permute(*reversed(range(tensor.dim()))).contiguous()
        return other.permute(*reversed(range(tensor.dim()))).requires_grad_(tensor.requires_grad)
    if layout == "transposed":
        other = tensor.detach().transpose(-1, max(0, tensor.dim() - 2)).contiguous()
        return other.transpose(-1, max(0, tensor.dim() - 2)).requires_grad_(tensor.requires_grad)
    start, step, extra = {"padded": (0, 1, 16), "shifted": (1, 1, 16), "stepped": (0, 2, 0)}[layout]
    width = tensor.shape[-1]
    room = tensor.new_full((*tensor.shape[:-1], width * step + extra), torch.nan if tensor.is_floating_point() else 99)
    return room[..., start : start + width * step : step].copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


LAYOUTS = ["contiguous", "reversed", "transposed", "padded", "shifted", "stepped"]


def with_layouts(call, choose):
    """The call with each tensor in the layout that `choose()` names."""
    return map_tensors(call, lambda tensor: laid_out(tensor, choose()))
