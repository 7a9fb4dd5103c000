"""A sharded layer against the same layer whole, which every rank runs on all ranks' tokens."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import reference
from anymoe.fp8 import quantize_rows
from anymoe.parallel import check, shard_experts

H = 64
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ANY = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # for tests that the interpreter adds nothing to
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def everyone(device):
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def transports(device):
    """The keywords of each transport that runs here. The interpreter adds nothing to the collective one."""
    peer, collective = {"transport": "peer", "capacity": 48}, {"transport": "collective"}
    return [peer] if INTERPRETED else [collective, peer] if device.type == "cuda" else [collective]


def whole(tensor, like):
    """Over gloo, which gathers only on the CPU. The gate and up halves are joined."""
    if isinstance(tensor, DTensor):
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, tensor.to_local().detach().cpu())
        (placement,) = tensor.placements
        tensor = torch.cat(parts, placement.dim) if placement.is_shard() else parts[dist.get_rank()]
    return tensor.to(like.device).view(like.shape)


def choices(tokens, top_k, experts, device, dtype=torch.float32):
    """With repeated ids, and some that are skipped."""
    x, ids = torch.randn(tokens, H).to(dtype), torch.randint(-1, experts + 1, (tokens, top_k))
    return x.to(device), ids.to(device), torch.rand(tokens, top_k).to(device)


def rounded_to_fp8(x):
    """Tokens that lose nothing by travelling in FP8."""
    values, scales = quantize_rows(x)  # a scale that was off by one bit would break ties the other way
    return (values.float() * scales[:, None]).to(x.dtype)


def step(module, x, ids, weights, upstream, call=None):
    """The result, then the gradients of x, the weights and the parameters that train."""
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = (module if call is None else call)(x, ids, weights)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, [x, weights, *parameters], upstream)]


def compare(module, x, ids, weights, counts=None, close=CLOSE, wrap=lambda module: module, **options):
    """`counts` deals the tokens out; without it every rank has all. Returns this rank's results."""
    sharded = shard_experts(copy.deepcopy(module), everyone(x.device), **options)
    upstream, rank = torch.randn(x.shape).to(x), dist.get_rank()
    mine = slice(None) if counts is None else slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    expected = step(module, x, ids, weights, upstream)
    with reference.poisoned():
        got = step(sharded, x[mine], ids[mine], weights[mine], upstream[mine], wrap(sharded))
        with torch.no_grad():
            inferred = sharded(x[mine], ids[mine], weights[mine])
    check(sharded)
    torch.testing.assert_close([inferred, *got[:3]], [tensor[mine] for tensor in (expected[0], *expected[:3])], **close)
    scale = len(counts) if counts and options.get("gradients") != "sum" else 1
    for ours, theirs in zip(got[3:], expected[3:], strict=True):
        if ours.shape == theirs.shape and not isinstance(ours, DTensor) and counts:  # a weight that is not sharded
            dist.all_reduce(ours)
            ours = ours / scale
        torch.testing.assert_close(whole(ours, theirs) * scale, theirs, **close)
    return [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in got]


class Recomputed(nn.Module):
    """Runs its experts in one checkpoint after another. A compiler may repeat those in any order."""

    def __init__(self, experts, depth):
        super().__init__()
        self.experts, self.depth = experts, depth

    def forward(self, x, ids, weights):
        for _ in range(self.depth):
            x = checkpoint(lambda x: self.experts(x, ids, weights).sin(), x, use_reentrant=False)
        return x
