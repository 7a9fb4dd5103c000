"""Ranks that differ where they must not, and state that belongs to another rank, are errors."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import ranks
from anymoe.formats import pack
from anymoe.nn import MoE
from anymoe.parallel import check, shard_experts, watch

H, CPU = 64, torch.device("cpu")
exhaustive = pytest.mark.exhaustive


def everyone(device=CPU):
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def build(**options):
    return MoE(H, 48, 12, 2, **options)


def compile_whole(module):

    return torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=False)


def first_error(action, most):
    """The number of the call that raises, and what it says."""
    for number in range(1, most + 1):
        try:
            action(number)
        except ValueError as error:
            return number, str(error)
    return None


def alike(world, function, *arguments, **keywords):
    first, *others = ranks.run(world, function, *arguments, **keywords)
    assert all(other == first for other in others)
    return first


def unaveraged(averaged_until, fsdp=False):
    mesh = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("dp", "ep")) if fsdp else None
    layer = shard_experts(build(), mesh["ep"] if fsdp else everyone())
    if fsdp:
        fully_shard(layer, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(layer.parameters(), 1e-5)
    torch.manual_seed(dist.get_rank())

    def step(number):
        layer(torch.randn(4, H)).square().mean().backward()
        if number <= averaged_until:
            dist.all_reduce(layer.router.weight.grad)
        optimizer.step()
        optimizer.zero_grad()

    return first_error(step, 2 * watch.STEPS + 1)


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=exhaustive)])
def test_gradients_that_nothing_averages(world):
    for fsdp in (False, True):
        step, message = alike(world, unaveraged, 0, fsdp)
        assert step == 1
        assert "router.weight differs between ranks 0 and 1" in message
        assert "DistributedDataParallel" in message
    assert alike(world, unaveraged, 10)[0] == 2 * watch.STEPS
    assert alike(world, unaveraged, 100) is None


def listed():
    torch.manual_seed(dist.get_rank())
    layer = build()
    shard_experts(torch.nn.ModuleList([layer]), everyone())
    with pytest.raises(ValueError, match=r"0\.router\.weight differs"):
        layer(torch.randn(4, H))


def test_layers_given_in_a_list_that_is_then_dropped():
    ranks.run(2, listed)


def seeds(compiled):
    torch.manual_seed(dist.get_rank())
    layer, x = shard_experts(build(), everyone()), torch.randn(4, H)
    call = compile_whole(layer) if compiled else layer
    with pytest.raises(ValueError, match=r"router\.weight differs between ranks 0 and 1.*one seed"):
        call(x)
    DistributedDataParallel(layer)  # which gives all ranks the first's
    call(x)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=exhaustive)])
def test_ranks_built_from_different_seeds(compiled):
    ranks.run(2, seeds, compiled)


@torch.no_grad()
def tokens(fault, at, most, device=CPU, compiled=False, **options):
    """Only call number `at` has the fault, and only on the last rank."""
    layer = shard_experts(build(device=device), everyone(device), **options or {"replicated": True})
    x, call = torch.randn(8, H).to(device), compile_whole(layer.experts) if compiled else layer.experts
    faults = {
        "own": torch.randn_like(x),
        "dropout": F.dropout(x.cpu(), 0.01).to(device),
        "order": x.flip(0),
        "fewer": x[:5],
        "rounding": x.bfloat16().float(),
    }

    def run(number):
        given = faults[fault] if number == at and dist.get_rank() == dist.get_world_size() - 1 else x
        call(given, torch.full((len(given), 1), -1, device=device), torch.ones(len(given), 1, device=device))

    return first_error(run, most)


@pytest.mark.parametrize("fault", ["own", "dropout", "order", "fewer"])
@pytest.mark.parametrize("world", [2, pytest.param(4, marks=exhaustive)])
def test_tokens_that_come_to_differ(world, fault):
    for at, options in [(2, {}), (7, {"split": "intermediate"})]:
        call, message = alike(world, tokens, fault, at, 8, **options)
        assert call == at
        assert f"ranks 0 and {world - 1} hold different tokens" in message


def test_rounding_is_no_difference():
    assert alike(2, tokens, "rounding", 2, 3) is None


@exhaustive
def test_tokens_are_compared_in_a_compiled_call():
    assert alike(2, tokens, "own", 5, 8, compiled=True)[0] == 5


def late(device):
    with mock.patch.object(watch, "CALLS", 2):
        return tokens("dropout", watch.EARLY + 1, 8, device, replicated=True, transport="peer", capacity=16)[0]


@pytest.mark.kernels
def test_under_peer_a_comparison_of_tokens_is_read_when_the_next_is_due(device):
    assert alike(2, late, device) == watch.EARLY + 2 * 2


def one_ranks_file(folder):
    whole, rank, x = build(), dist.get_rank(), torch.randn(4, H)
    layer = shard_experts(copy.deepcopy(whole), everyone())
    optimizer = torch.optim.AdamW(layer.parameters(), 0.0)
    layer(x).sum().backward()
    optimizer.step()
    for saver in (0, rank):
        if rank == saver:
            torch.save([layer.state_dict(), optimizer.state_dict()], folder / f"{saver}.pt")
        dist.barrier()
        weights, moments = torch.load(folder / f"{saver}.pt")
        foreign = pytest.raises(ValueError, match=r"share of the rank at \[0\].*torch.distributed.checkpoint")
        with foreign if rank != saver else contextlib.nullcontext():
            layer.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        if rank != saver:
            with pytest.raises(ValueError, match="the optimizer's exp_avg is the share of"):
                optimizer.step()
        assert_close(layer(x), whole(x))

    halved = shard_experts(build(), everyone(), split="intermediate", timeout=0.2)
    if rank == 0:
        with pytest.raises(TimeoutError, match=r"rank 1 did not come to state_dict\(\)"):
            halved.state_dict()
    dist.barrier()


def test_another_ranks_share_is_refused(tmp_path):
    ranks.run(2, one_ranks_file, tmp_path)


def packed():
    layer = build(bias=True)
    for name in ("gate_up_proj", "down_proj"):
        stack = getattr(layer.experts, name)
        delattr(layer.experts, name)
        setattr(layer.experts, name, pack(stack, "nvfp4"))
    return layer


def whole_weights(folder):
    x = torch.randn(4, H)
    for make, split in [(build, "experts"), (build, "intermediate"), (packed, "experts")]:
        whole, layer = make(), shard_experts(make(), everyone(), split=split)
        layer.load_state_dict(whole.state_dict())
        assert_close(layer(x), whole(x))
    dcp.save(layer.state_dict(), checkpoint_id=folder)
    for other in (packed(), shard_experts(packed(), everyone())):
        dcp.load(state := other.state_dict(), checkpoint_id=folder)
        other.load_state_dict(state)
        assert_close(other(x), whole(x))
    with pytest.raises(ValueError, match=r"has shape \[6, 64\], but must be \[12, 64\]"):
        layer.load_state_dict({"experts.down_proj_bias": layer.experts.down_proj_bias}, strict=False)


def test_whole_weights_load_into_shares_and_packed_shares_are_saved(tmp_path):
    ranks.run(2, whole_weights, tmp_path)


def loaded_into_a_copy(folder, compiled):
    whole, x = build(), torch.randn(4, H)
    dcp.save(whole.state_dict(), checkpoint_id=folder)
    layer = shard_experts(build(), everyone(), split="intermediate")
    call = compile_whole(layer) if compiled else layer
    call(x)
    state, _ = layer.state_dict(), layer.state_dict()
    call(x)
    for _ in range(2):
        dcp.load(state, checkpoint_id=folder)
        for use in (lambda: call(x), layer.state_dict, lambda: check(layer)):
            with pytest.raises(RuntimeError, match="call load_state_dict"):
                use()
        layer.load_state_dict(state)
        assert_close(call(x), whole(x))
    dcp.load(state := get_model_state_dict(layer), checkpoint_id=folder)
    set_model_state_dict(layer, state)
    assert_close(call(x), whole(x))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=exhaustive)])
def test_a_load_into_the_joined_halves_is_not_lost(tmp_path, compiled):
    ranks.run(2, loaded_into_a_copy, tmp_path, compiled)


def lost_rank(device):
    layer = shard_experts(build(device=device), everyone(device), transport="peer", capacity=8, timeout=8)
    x = torch.randn(2, H, device=device)
    y = layer(x)
    with (
        mock.patch("anymoe.parallel.dispatch._bring_back", side_effect=lambda *_: os._exit(0))
        if dist.get_rank()
        else contextlib.nullcontext()
    ):
        y.sum().backward()
    with pytest.raises(TimeoutError, match="rank 1 did not answer"):
        layer.state_dict()
    with pytest.raises(TimeoutError, match="rank 1 did not answer"):
        torch.optim.AdamW(layer.parameters()).step()


@exhaustive
@pytest.mark.kernels
def test_a_lost_rank_is_raised_before_weights_are_handed_out(device):
    ranks.run(2, lost_rank, device, dies=[1])


def drawn(split):
    with torch.device("meta"):
        layer = build(bias=True, shared_intermediate=8)
    shard_experts(layer, everyone(), split=split).to_empty(device="cpu").reset_parameters()
    layer(torch.ones(1, H))  # which compares the router and the shared expert
    return [weight.to_local().flatten()[:8].tolist() for weight in layer.experts.parameters(recurse=False)]


@pytest.mark.parametrize("split", ["experts", "intermediate"])
def test_each_share_draws_its_own_weights_from_one_seed(split):
    first, second = ranks.run(2, drawn, split)
    assert [a != b for a, b in zip(first, second, strict=True)] == [True, True, True, split == "experts"]
