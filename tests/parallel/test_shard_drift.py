"""Ranks that differ where they must not, and state that belongs to another rank, are errors."""

import contextlib
import copy
import gc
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
from anymoe.nn import Experts, MoE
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


def by_hand(averaged):
    layer = shard_experts(build(), everyone())
    torch.manual_seed(dist.get_rank())

    def step(_):
        (grad,) = torch.autograd.grad(layer(torch.randn(4, H)).square().sum(), layer.router.weight)
        if averaged:
            dist.all_reduce(grad)
        layer.router.weight.data -= 0.1 * grad

    return first_error(step, 3 * watch.STEPS)


def test_weights_that_no_optimizer_updates_are_compared_too():
    step, message = alike(2, by_hand, False)
    assert step == 2 * watch.STEPS + 1
    assert "router.weight differs between ranks 0 and 1" in message
    assert alike(2, by_hand, True) is None


def optimizer_first(compiled):
    layer = build()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    shard_experts(layer, everyone())(torch.randn(4, H)).sum().backward()
    with pytest.raises(ValueError, match="create the optimizer after shard_experts"):
        (torch.compile(optimizer.step, backend="eager") if compiled else optimizer.step)()
    if compiled:
        torch.compile(torch.optim.SGD([layer.router.weight], 0.1).step, backend="eager")()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=exhaustive)])
def test_an_optimizer_that_was_made_before_sharding_is_refused(compiled):
    ranks.run(2, optimizer_first, compiled)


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


def drifting(device, transport, how, count=2, closure=False):
    """Two layers. After the passes that are awaited, the last rank's tokens differ once, in the second layer alone."""
    layers = torch.nn.ModuleList(Experts(16, 8, 12, device=device) for _ in range(2))
    capacity = 2 * dist.get_world_size()  # more than two tokens are summed by an all-reduce
    shard_experts(layers, everyone(device), replicated=True, transport=transport, capacity=capacity, timeout=60)
    optimizer, odd = torch.optim.SGD(layers.parameters(), 1.0), dist.get_rank() == dist.get_world_size() - 1
    x, ids, results = torch.randn(4, 16).to(device), torch.tensor([[0], [11], [5], [6]]).to(device), []
    other = {"values": x[:count] * 1.14, "rounding": x[:count].bfloat16().float(), "fewer": x[: count - 1]}[how]
    before = layers[1].down_proj.to_local().clone()

    def forward(second):
        for layer, given in zip(layers, (x[:count], second), strict=True):
            results.append(layer(given, ids[: len(given)], given.new_ones(len(given), 1)))
        return results[-1].sum()

    def backward():
        forward(other if odd else x[:count]).backward()

    def step(_):
        optimizer.step(backward) if closure else (backward(), optimizer.step())

    with mock.patch.object(watch, "EARLY", 1):
        with torch.no_grad():
            forward(x[:count]), forward(x[:count])
        results.clear()
        error = first_error(step, 1)
    assert error is None or all(result.isnan().all() for result in results[1:])
    return error, torch.equal(before, layers[1].down_proj.to_local())


@pytest.mark.parametrize(
    ("world", "how", "count"),
    [
        (2, "values", 2),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [(3, "values", 4), (2, "fewer", 2), (3, "fewer", 3), (2, "fewer", 4)]
        ),
    ],
)
def test_no_step_is_taken_on_tokens_that_drifted(device, transport, world, how, count):
    (_, message), unchanged = alike(world, drifting, device, transport, how, count, closure=world == 3)
    assert f"ranks 0 and {world - 1} hold different tokens" in message
    assert unchanged


@exhaustive
def test_a_step_is_taken_on_tokens_that_differ_by_rounding(device, transport):
    assert alike(2, drifting, device, transport, "rounding") == (None, False)


def unseen_by_the_host(device, closure):
    """As on a GPU that lags behind its host, no call finds the fault of an earlier one."""
    with mock.patch("anymoe.parallel.transport.peer.Peer.poll"):
        return drifting(device, "peer", "values", closure=closure)


@exhaustive
@pytest.mark.kernels
@pytest.mark.parametrize("closure", [False, True])
def test_an_optimizer_waits_for_the_devices_verdict(device, closure):
    (_, message), unchanged = alike(2, unseen_by_the_host, device, closure)
    assert "hold different tokens" in message
    assert unchanged


def uneven_passes():
    """The pass that drifts ends before its usual last layer."""
    layers = shard_experts(torch.nn.ModuleList(build() for _ in range(2)), everyone(), replicated=True)
    x, optimizer = torch.randn(4, H), torch.optim.SGD(layers.parameters(), 1.0)
    for _ in range(watch.EARLY + 1):
        layers[1](layers[0](x))
    layers[0](x + dist.get_rank()).sum().backward()
    before = layers[0].router.weight.clone()
    with pytest.raises(ValueError, match="hold different tokens"):
        optimizer.step()
    assert torch.equal(before, layers[0].router.weight)


def test_tokens_that_were_not_compared_yet_are_compared_before_a_step():
    ranks.run(2, uneven_passes)


@torch.no_grad()
def captured(device, transport):
    """Where there is no graph, the calls are made as in a capture, in which the host reads nothing."""
    layer = Experts(16, 8, 2, device=device)
    shard_experts(layer, everyone(device), replicated=True, transport=transport, capacity=8, timeout=60)
    x, routing = torch.randn(2, 16).to(device), (torch.arange(2, device=device)[:, None], torch.ones(2, 1).to(device))
    replay = mock.patch.object(watch, "capturing", return_value=True)(lambda _: layer(x, *routing))
    layer(x, *routing)
    if device.type == "cuda":
        gc.collect()  # freeing an earlier test's buffer would wait for the GPU
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            layer(x, *routing)
        replay = graph.replay
    replay()
    check(layer)
    for sign in (1, -1):  # the second replay is in step again
        x += sign * dist.get_rank()
        with (
            mock.patch("anymoe.parallel.transport.peer.Peer.poll") if transport == "peer" else contextlib.nullcontext()
        ):
            replay()
    with pytest.raises(ValueError, match="ranks 0 and 1 hold different tokens"):
        layer.state_dict()


def test_tokens_are_compared_in_the_replays_of_a_graph(device, transport):
    if device.type == "cuda" and transport == "collective":
        pytest.skip("a graph cannot hold gloo's all-reduce")
    ranks.run(2, captured, device, transport)


def stepped_in_a_graph(device, transport):
    """Past the steps that are compared anyway, the gradients come to differ."""
    layer = shard_experts(build(device=device), everyone(device), transport=transport, capacity=8, timeout=60)
    optimizer, weight = torch.optim.SGD([layer.router.weight], 1.0), layer.router.weight
    weight.grad = torch.ones_like(weight)
    for _ in range(watch.EARLY):
        optimizer.step()
    replay = mock.patch.object(watch, "capturing", return_value=True)(lambda _: optimizer.step())
    if device.type == "cuda":
        gc.collect()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        replay = graph.replay
    replay()
    check(layer)
    weight.grad += dist.get_rank()
    replay()
    with pytest.raises(ValueError, match=r"router\.weight differs between ranks 0 and 1"):
        layer.state_dict()


def test_weights_are_compared_in_the_replays_of_a_graph(device, transport):
    if device.type == "cuda" and transport == "collective":
        pytest.skip("a graph cannot hold gloo's all-reduce")
    ranks.run(2, stepped_in_a_graph, device, transport)


def only_the_experts(way):
    """The shared expert differs by design."""
    layer = build(shared_intermediate=12)
    shard_experts(layer.experts, everyone())
    shared = [weight for name, weight in layer.named_parameters() if name.startswith("shared")]
    torch.manual_seed(dist.get_rank())
    torch.nn.init.normal_(layer.router.weight if way == "seeds" else shared[0])
    call, optimizer = compile_whole(layer) if way == "compiled" else layer, torch.optim.AdamW(layer.parameters())

    def step(_):
        with torch.set_grad_enabled(way != "seeds"):
            loss = call(torch.randn(4, H)).square().mean()
        loss.backward()
        if way == "averaged":
            dist.all_reduce(layer.router.weight.grad)
        optimizer.step()

    return first_error(step, watch.EARLY)


@pytest.mark.parametrize("way", ["seeds", "eager", "averaged", pytest.param("compiled", marks=exhaustive)])
def test_the_router_beside_experts_that_were_given_alone(way):
    if (error := alike(2, only_the_experts, way)) is None:
        assert way == "averaged"
    else:
        assert error[0] == 1
        assert "router.weight differs between ranks 0 and 1" in error[1]
        assert {"seeds": "one seed", "eager": "DistributedDataParallel", "compiled": "Distributed"}[way] in error[1]


def hand_made_router(averaged):
    """No module holds both. The layer before them differs by design."""
    experts, router = shard_experts(Experts(H, 8, 4), everyone()), torch.nn.Linear(H, 4, bias=False)
    torch.manual_seed(dist.get_rank())
    before = torch.nn.Linear(H, H)
    optimizer = torch.optim.AdamW([*before.parameters(), *router.parameters(), *experts.parameters()])

    def step(_):
        weights, ids = router(x := before(torch.randn(4, H))).softmax(1).topk(2)
        experts(x.view(4, H), ids, weights).square().mean().backward()
        if averaged:
            dist.all_reduce(router.weight.grad)
        optimizer.step()

    return first_error(step, watch.EARLY)


def test_a_router_that_only_the_autograd_graph_leads_to():
    step, message = alike(2, hand_made_router, False)
    assert step == 1
    assert f"routing weight 1, of shape [4, {H}], differs between ranks 0 and 1" in message
    assert alike(2, hand_made_router, True) is None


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
        mock.patch("anymoe.parallel.route._bring_back", side_effect=lambda *_: os._exit(0))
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
