"""Ranks that fall out of step get the same error, which says where each one is. Frozen ranks keep in step."""

import contextlib
import copy
import datetime
import logging
import os
import re
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import anymoe
import ranks
from anymoe.parallel import AllToAllV, shard_experts
from anymoe.parallel.transport import collective

WORLDS = [2, *(pytest.param(world, marks=pytest.mark.exhaustive) for world in (3, 4))]


def build(device, transport, separately=False, mesh=None, **options):
    layers = torch.nn.ModuleList(anymoe.nn.Experts(16, 12, 12, device=device) for _ in range(2))
    whole, mesh = copy.deepcopy(layers), mesh or init_device_mesh(device.type, (dist.get_world_size(),))
    for module in layers if separately else [layers]:
        shard_experts(module, mesh, transport=transport, capacity=32, **{"timeout": 60} | options)
    return layers, whole


def batch(device, seed):
    generator = torch.Generator().manual_seed(seed)
    weights, ids = torch.rand(4, 12, generator=generator).topk(2)
    return torch.randn(4, 16, generator=generator).to(device), ids.to(device), weights.to(device)


def error_of(layers, call):
    """`peer` leaves a fault on the device until it is asked."""
    with pytest.raises(ValueError, match="different") as caught:
        call(), anymoe.parallel.check(layers)
    return str(caught.value)


def abandon_a_batch(device, transport, options, passes=1):
    layers, _ = build(device, transport, **options)
    inputs = batch(device, 0)
    with torch.no_grad():
        for layer in [*layers] * passes + [layers[0]]:
            layer(*inputs)
        return error_of(layers, lambda: layers[dist.get_rank() != 1](*inputs))


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("passes", [1, pytest.param(5, marks=pytest.mark.exhaustive)])  # the first are compared more
@pytest.mark.parametrize(("options", "stage"), [({}, "dispatch"), ({"replicated": True}, "(sum|comparison)")])
def test_ranks_in_different_layers(device, transport, world, options, stage, passes):
    (error,) = set(ranks.run(world, abandon_a_batch, device, transport, options, passes))
    assert re.search(f"rank 0 is in the {stage} of 1 and rank 1 is in the {stage} of 0, but all must", error)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("world", "options"), [(2, {"replicated": True}), (3, {})])
def test_ranks_in_layers_that_were_sharded_separately(device, transport, world, options):
    (error,) = set(ranks.run(world, abandon_a_batch, device, transport, options | {"separately": True}))
    assert re.search(r"ranks (0 and 1|1 and 2) are in different exchanges: .* of a lone Experts", error)


@torch.no_grad()
def in_either_transport(device, odd):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))  # on a GPU over gloo, each would have its own group
    (first, _), (_, second) = (build(device, transport, mesh=mesh)[0] for transport in ("peer", "collective"))
    for layer in (first, second):
        layer(*batch(device, 0))
    mine = second if dist.get_rank() in odd else first
    return error_of(mine, lambda: mine(*batch(device, 0)))


@pytest.mark.exhaustive
@pytest.mark.kernels
def test_ranks_in_exchanges_of_different_transports(device):
    (error,) = set(ranks.run(3, in_either_transport, device, [0, 2], fresh=True))
    assert "rank 1 is in the dispatch of 0 and rank 2 is in the dispatch of 1" in error


def late_in_turn(device):
    """Each rank keeps the other waiting for longer than it takes to look for ranks that wait apart."""
    layers, whole = build(device, "peer", separately=True)
    others, more = build(device, "collective")
    layers, whole = layers.append(others[0]), whole.append(more[0])
    for turn, rank in enumerate([None, None, None, 0, 1, 0, 0]):
        time.sleep(2.5 * (rank == dist.get_rank()))
        with torch.no_grad():
            torch.testing.assert_close(layers[turn % 3](*batch(device, 0)), whole[turn % 3](*batch(device, 0)))
    anymoe.parallel.check(layers)


@pytest.mark.exhaustive
@pytest.mark.kernels
def test_a_rank_that_is_only_late_is_no_mismatch(device):
    ranks.run(2, late_in_turn, device)


@torch.no_grad()
def leave_the_first_pass(device, transport):
    """The hosts meet in a layer's first call, but rank 1 is in a second one."""
    layers, _ = build(device, transport)
    layers[0](*batch(device, 0))
    return error_of(layers, lambda: layers[dist.get_rank() != 1](*batch(device, 0)))


@torch.no_grad()
def too_long(device, transport):
    """Only rank 0's call needs an all-reduce, and its host is waiting for the others' before the devices disagree."""
    layers, _ = build(device, transport, replicated=True)
    with mock.patch("anymoe.parallel.watch.EARLY", 0), contextlib.ExitStack() as patches:
        layers[0](*batch(device, 0))
        if transport == "peer":
            peer, start = layers[0]._anymoe_sharding.link.transport, time.monotonic()
            poll = peer.poll
            patches.enter_context(
                mock.patch.object(peer, "poll", side_effect=lambda: time.monotonic() > start + 1 and poll())
            )
        inputs = [torch.cat([part] * (1 if dist.get_rank() else 5)) for part in batch(device, 0)]
        return error_of(layers, lambda: layers[0](*inputs))


@pytest.mark.parametrize("world", WORLDS[:2])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        pytest.param(leave_the_first_pass, "in the dispatch of 1 and rank 1 is in the dispatch of 0", id="first"),
        pytest.param(too_long, "ranks 0 and 1 hold different tokens", id="long", marks=pytest.mark.exhaustive),
    ],
)
def test_a_meeting_of_hosts_that_some_do_not_come_to(device, transport, world, fault, message):
    (error,) = set(ranks.run(world, fault, device, transport))
    assert message in error


def skip_backward(device, transport, how, options):
    (layer, _), _ = layers, _ = build(device, transport, **options)
    (x, *routing), odd = batch(device, 0), dist.get_rank() == 1
    with torch.set_grad_enabled(not (odd and how == "no_grad")):
        y = layer(x.requires_grad_(), *routing)
    return error_of(layers, lambda: layer(x, *routing) if odd else y.sum().backward())


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize(
    ("how", "options", "stages"),
    [
        ("skips", {}, ("combine backward", "dispatch")),
        pytest.param("no_grad", {}, ("combine backward", "dispatch"), marks=pytest.mark.exhaustive),
        ("no_grad", {"split": "intermediate"}, ("sum backward", "comparison")),
    ],
)
def test_a_rank_that_leaves_out_backward(device, transport, world, how, options, stages):
    (error,) = set(ranks.run(world, skip_backward, device, transport, how, options))
    assert f"rank 0 is in the {stages[0]} of 0 and rank 1 is in the {stages[1]} of 0" in error


def freeze(device, transport):
    layers, whole = build(device, transport, gradients="sum")
    rank, world = dist.get_rank(), dist.get_world_size()
    layers[0].requires_grad_(rank != 1)
    layers[1].requires_grad_(False)
    assert not layers[1](*batch(device, rank)).requires_grad  # where all are frozen, nothing is kept for backward
    for _ in range(2):
        layers.zero_grad()
        layers[0](*batch(device, rank)).square().sum().backward()
    sum(whole[0](*batch(device, other)).square().sum() for other in range(world)).backward()
    if rank != 1:
        torch.testing.assert_close(layers[0].down_proj.grad.to_local(), whole[0].down_proj.grad.chunk(world)[rank])


@pytest.mark.parametrize("world", WORLDS)
def test_a_frozen_rank_takes_part_in_backward(device, transport, world):
    ranks.run(world, freeze, device, transport)


def other_counts(device):
    layers, _ = build(device, "collective", replicated=True)
    for layer in [*layers] * 4 + [layers[0]]:  # past the calls whose tokens are compared at once
        layer(*batch(device, 0))
    return error_of(layers, lambda: layers[1](*(part[: 4 - dist.get_rank()] for part in batch(device, 0))))


def test_an_all_reduce_of_unequal_sizes():
    (error,) = set(ranks.run(2, other_counts, torch.device("cpu")))
    assert "ranks 0 and 1 hold different tokens" in error


def without_gloo():
    refuse = mock.patch.object(dist, "ProcessGroupGloo", side_effect=RuntimeError("no such interface"))
    with refuse, mock.patch.object(logging.getLogger("anymoe"), "handle") as handle:
        error = skip_backward(torch.device("cpu"), "collective", "skips", {})
    return error, [call.args[0].getMessage() for call in handle.call_args_list]


def test_hosts_that_gloo_cannot_connect_meet_through_the_group():
    (error, (line,)), second = ranks.run(2, without_gloo, fresh=True)
    assert second == (error, [])
    assert "different exchanges" in error
    assert "no such interface" in line


def outwait_the_watchdog(device, transport):
    layers, _ = build(device, transport, timeout=600)
    layers[0](*batch(device, 0))
    anymoe.parallel.check(layers)
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(6)
        os.kill(os.getpid(), signal.SIGKILL)
    layers[0]._anymoe_sharding.link.hosts.nccl = True  # which cannot run here
    with mock.patch.object(collective, "watchdog_seconds", return_value=2.5), pytest.raises(TimeoutError) as caught:
        layers[0](*batch(device, 0)), anymoe.parallel.check(layers)
    return str(caught.value)


@pytest.mark.exhaustive
def test_a_lost_rank_is_named_before_the_groups_watchdog_ends_the_job(device, transport):
    error, _ = ranks.run(2, outwait_the_watchdog, device, transport, dies=[1])
    assert error.startswith("rank 1 did not answer in an exchange (timeout=2 s)")


def read_the_watchdog(device):
    group = dist.new_group(timeout=datetime.timedelta(seconds=100))
    exchange = AllToAllV(group, max_rows=None, width=1, dtype=torch.float32, device=device, transport="collective")
    return collective.watchdog_seconds(group, device), exchange._link.hosts.timeout()


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="it runs no kernel")
def test_the_groups_time_out_is_read(device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    assert ranks.run(1, read_the_watchdog, device, backend=backend) == [(100, 80 if backend == "nccl" else 300)]
