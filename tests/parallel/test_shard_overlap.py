"""Chunks, two hops, FP8 tokens and uneven shares give one process's results, and move the bytes that they promise."""

import contextlib
import copy
import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharding import ANY, CLOSE, INTERPRETED, H, Recomputed, choices, compare, everyone, rounded_to_fp8, transports
from torch import nn
from torch._inductor import config as inductor_config
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import anymoe
import ranks
from anymoe.formats import pack
from anymoe.nn import Experts, MoE
from anymoe.nn.beside import routed_plus_shared
from anymoe.nn.experts import SharedExpert
from anymoe.ops import plain
from anymoe.parallel import pipeline, shard_experts
from anymoe.parallel.transfers import Lane, Transfer
from anymoe.parallel.transport.collective import Collective

CPU, exhaustive = torch.device("cpu"), pytest.mark.exhaustive
BOTH = {"overlap": 3, "ranks_per_machine": 2}


def matches(device, experts, top_k, options, kind=None):
    counts = [7, 0, 12, 2][: dist.get_world_size()]
    module, tokens = (
        Experts(H, 24, experts, bias=True, device=device, **kind or {}),
        choices(sum(counts), top_k, experts, device),
    )
    results = []
    for _ in range(1 if INTERPRETED else 2):
        torch.manual_seed(1)
        results.append(compare(module, *tokens, counts, **options))
    assert_close(results[0], results[-1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("experts", "top_k", "options", "kind"),
    [
        (7, 3, BOTH, None),
        pytest.param(8, 1, {"overlap": 2}, {"activation": "relu2"}, marks=exhaustive),
        pytest.param(5, 2, BOTH, {"activation": torch.tanh, "gated": False}, marks=exhaustive),
        pytest.param(1, 1, BOTH, {"weight_input": True}, marks=exhaustive),
    ],
)
def test_results_and_gradients_are_one_processs_with_the_same_bits_every_time(experts, top_k, options, kind):
    ranks.run(4, matches, ANY, experts, top_k, options, kind)


@exhaustive
def test_the_kernels_take_chunks_and_two_hops(device):
    ranks.run(4, matches, device, 7, 3, BOTH | {"overlap": 2})


def in_blocks():
    """Results of 64 columns return as 24, 24 and 16."""
    return mock.patch.multiple(pipeline, BLOCK_WORK=1, MOST_BLOCKS=3, COLUMNS=8)


def matches_in_blocks(device, options):
    module, tokens = Experts(H, 24, 3, bias=True, device=device), choices(21, 2, 3, device)
    with in_blocks():
        compare(module, *tokens, [7, 0, 12, 2], **options)
        anymoe.nn.add_adapters(module, rank=4)
        for parameter in module.adapter.parameters():
            nn.init.normal_(parameter, std=0.1)
        compare(module, *tokens, [7, 0, 12, 2], gradients="sum", **options)


def test_results_that_return_in_blocks_of_columns_are_one_processs():
    for options in ({}, BOTH):
        ranks.run(4, matches_in_blocks, ANY, options)


def same_bits_in_blocks(device, precision):
    hidden, tokens = (1024, 700) if device.type == "cuda" else (512, 5)
    module = Experts(hidden, 128, 2, bias=True, precision=precision, device=device, dtype=torch.bfloat16)
    x, (_, ids, weights) = torch.randn(tokens, hidden).to(module.down_proj), choices(tokens, 2, 2, device)
    shard_experts(module, everyone(device), transport="collective")
    with mock.patch.object(pipeline, "BLOCK_WORK", 1):
        got = module(x, ids, weights)
    assert torch.equal(got, module(x, ids, weights))


@exhaustive
@pytest.mark.parametrize("precision", [None, "fp8_rowwise", "mxfp8"])
def test_blocks_of_columns_change_no_bit(device, precision):
    ranks.run(2, same_bits_in_blocks, device, precision)


def uneven(device):
    for experts in (1, 3):
        module, tokens = Experts(H, 24, experts, bias=True, device=device), choices(9, 2, experts, device)
        for options in transports(device):
            compare(module, *tokens, [4, 5], **options)
            compare(module, *tokens, replicated=True, **options)


@exhaustive
def test_ranks_that_hold_fewer_experts_or_none():
    ranks.run(2, uneven, ANY)


def adapted_and_packed():
    module, tokens = Experts(H, 32, 7), choices(21, 3, 7, CPU)
    for experts in (module, Experts(H, 32, 2)):
        if experts is module:
            for name in ("gate_up_proj", "down_proj"):
                stack = getattr(experts, name).detach()
                delattr(experts, name)
                setattr(experts, name, pack(stack, "mxfp4"))
        anymoe.nn.add_adapters(experts, rank=4)
        for parameter in experts.adapter.parameters():
            nn.init.normal_(parameter, std=0.1)
        compare(experts, *tokens, [7, 0, 12, 2], gradients="sum", **BOTH)


@exhaustive
def test_adapters_on_packed_experts_and_on_fewer_than_the_ranks():
    ranks.run(4, adapted_and_packed)


@contextlib.contextmanager
def bytes_sent():
    """To each rank, as rows."""
    sent, real = [0] * dist.get_world_size(), Collective.all_to_all

    def counting(self, target, source, received, splits, *args, **kwargs):
        for rank, rows in enumerate(splits):
            sent[rank] += rows * source.shape[1] * source.itemsize
        return real(self, target, source, received, splits, *args, **kwargs)

    with mock.patch.object(Collective, "all_to_all", counting):
        yield sent


def crossing(nodes, options):
    """Every token chooses an expert on each rank."""
    with mock.patch.dict(os.environ, GROUP_RANK=nodes[dist.get_rank()]):
        module = shard_experts(Experts(H, 8, 4, dtype=torch.bfloat16), everyone(CPU), **options)
    module.precision = "fp8_rowwise" if "overlap" in options else None
    x = torch.randn(10, H, dtype=torch.bfloat16, requires_grad=True)
    with bytes_sent() as sent:
        module(x, torch.arange(4).expand(10, 4), torch.rand(10, 4)).sum().backward()
    return sum(sent[2:] if dist.get_rank() < 2 else sent[:2]) / 10


@pytest.mark.parametrize(
    ("nodes", "options", "visits"),
    [
        ("0011", {}, 1),
        *(pytest.param(nodes, {}, 2, marks=exhaustive) for nodes in ("0000", "0101", "0001")),
        pytest.param("0000", {"ranks_per_machine": 2}, 1, marks=exhaustive),
    ],
)
def test_a_token_crosses_once_to_each_of_torchruns_machines(nodes, options, visits):
    assert ranks.run(4, crossing, nodes, options) == [visits * (4 * 2 * H + 4 * 12)] * 4


def test_fp8_tokens_take_a_byte_a_value_and_a_scale():
    assert ranks.run(4, crossing, "0011", {"overlap": 2}) == [H + 4 + 3 * 2 * H + 4 * 12] * 4


def in_fp8(device, options):
    module = Experts(H, 32, 4, precision="fp8_rowwise", device=device, dtype=torch.bfloat16)
    (x, ids, weights), close = choices(24, 1, 4, device, torch.bfloat16), {"rtol": 0.02, "atol": 0.02}
    sharded = shard_experts(copy.deepcopy(module), everyone(device), **options)
    y, expected = sharded(x, ids, weights), module(x, ids, weights)
    assert torch.equal(y, expected)
    ours, theirs = (torch.autograd.grad(out, m.gate_up_proj, x)[0] for out, m in ((y, sharded), (expected, module)))
    theirs = theirs.chunk(2)[dist.get_rank()].float()
    assert (ours.to_local() - theirs).norm() < 0.05 * theirs.norm()  # a second rounding to FP8
    if not INTERPRETED:
        compare(module, rounded_to_fp8(x), ids, weights, [9, 15], close, **options)


@exhaustive
def test_fp8_tokens_give_one_processs_result_to_the_bit(device):
    for options in ({"overlap": 2}, transports(device)[-1]):
        ranks.run(2, in_fp8, device, options)


def in_mxfp8(device):
    """No expert gets over 32 rows, so the weights' gradients have the same scales in any order of the rows."""
    module = Experts(H, 32, 3, bias=True, precision="mxfp8", device=device)
    compare(module, *choices(16, 2, 3, device), [5, 11], {"rtol": 0.02, "atol": 0.02}, overlap=2)


@exhaustive
def test_mxfp8_rounds_as_in_one_process(device):
    ranks.run(2, in_mxfp8, device)


def order_of_events(overlap, blocks=False):
    """A step's transfers and products."""
    layer, events = shard_experts(Experts(H, 8, 4), everyone(CPU), overlap=overlap), []
    shared = nn.Linear(H, H)
    shared.register_forward_hook(lambda *_: events.append("shared"))
    shared.weight.register_hook(lambda _: events.append("shared"))

    def noting(owner, name, event):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (events.append(event(*a)), real(*a, **k))[1])

    with (
        in_blocks() if blocks else contextlib.nullcontext(),
        noting(Lane, "start", lambda _, __, beside: "start" if beside else "send"),
        noting(Transfer, "wait", lambda _: "wait"),
        noting(Collective, "tell", lambda _, __, *line: None if line else "counts"),
        noting(plain, "ragged_rows", lambda *_: "rows"),
        noting(plain, "ragged_reduction", lambda *_: "weights"),
    ):
        routed_plus_shared(layer, shared, *choices(8, 2, 4, CPU)).sum().backward()
    return " ".join(filter(None, events))


@pytest.mark.parametrize(
    ("overlap", "forward", "backward"),
    [
        (1, "start shared wait rows rows send wait", "start shared wait rows rows start weights weights wait"),
        (
            2,
            "start start shared wait rows rows start wait rows rows start wait wait",
            "start start shared wait rows rows start wait rows rows start weights weights wait wait",
        ),
    ],
)
def test_products_run_between_a_transfers_start_and_its_wait(overlap, forward, backward):
    assert ranks.run(2, order_of_events, overlap) == [f"counts {forward} {backward}"] * 2


def test_the_last_results_leave_while_their_other_columns_are_computed():
    forward = "start start shared wait rows rows start wait rows rows start rows start rows start wait wait wait wait"
    assert ranks.run(2, order_of_events, 2, True)[0].startswith(f"counts {forward} start start shared")


def in_the_layer():
    layer, seen = shard_experts(MoE(H, 8, 4, 2, shared_intermediate=8), everyone(CPU)), []
    for name in ("experts", "shared_expert"):
        getattr(layer, name).register_forward_hook(lambda *_, name=name: seen.append(name))
    layer(torch.randn(3, H))
    return seen


def test_the_layers_shared_expert_ends_before_its_routed_ones():
    assert ranks.run(2, in_the_layer) == [["shared_expert", "experts"]] * 2


def only_the_routed_experts_checkpointed():
    experts, (x, ids, weights) = Experts(H, 8, 4), choices(8, 2, 4, CPU)
    shared = SharedExpert(H, 8, activation="swiglu", gated=None, bias=False, device=None, dtype=None)
    expected = torch.autograd.grad((experts(x, ids, weights) + shared(x)).square().sum(), shared.down_proj.weight)
    shard_experts(experts, everyone(CPU))
    for kind in CheckpointImpl:
        shared.zero_grad()
        wrapped = checkpoint_wrapper(experts, kind)
        routed_plus_shared(wrapped, shared, x.requires_grad_(), ids, weights).square().sum().backward()
        assert_close(shared.down_proj.weight.grad, expected[0], **CLOSE)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_shared_expert_stays_outside_the_routed_experts_checkpoint():
    ranks.run(2, only_the_routed_experts_checkpointed)


def twice():
    experts, (x, ids, weights) = Experts(H, 8, 4), choices(8, 2, 4, CPU)
    y = shard_experts(experts, everyone(CPU), overlap=2)(x.requires_grad_(), ids, weights).sum()
    (first,), (second,) = (torch.autograd.grad(y, x, retain_graph=True, create_graph=again) for again in (False, True))
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        second.sum().backward()


def test_a_retained_graph_runs_again_and_a_second_derivative_is_an_error():
    ranks.run(2, twice)


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def training(wrapper, dp, experts, folder):
    """Five steps, in which one rank has no tokens; then a checkpoint."""
    world, rank = dist.get_world_size(), dist.get_rank()
    mesh = init_device_mesh("cpu", (dp, world // dp), mesh_dim_names=("dp", "ep"))
    whole = nn.Sequential(nn.Linear(16, 16), MoE(16, 8, experts, min(2, experts), bias=True, shared_intermediate=8))
    model = shard_experts(copy.deepcopy(whole), mesh["ep"], **BOTH)
    moe, model[1] = model[1], checkpoint_wrapper(model[1])
    if wrapper == "fsdp":
        fully_shard(moe.experts, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh)
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else model
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, whole)]
    for _ in range(5):
        x = torch.randn(15, 16)
        (whole(x).square().sum() / 15).backward()
        (wrapped(x.split([7, 0, 6, 2])[rank]).square().sum() * world / 15).backward()
        assert_close(*(full(nn.utils.clip_grad_norm_(each.parameters(), 0.5)) for each in (model, whole)), **CLOSE)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    expected, state = whole.state_dict(), {key: value * 0 for key, value in whole.state_dict().items()}
    dcp.save(model.state_dict(), checkpoint_id=folder)
    dcp.load(state, checkpoint_id=folder)
    assert_close(state, expected, **CLOSE)
    assert_close({key: full(value) for key, value in model.state_dict().items()}, expected, **CLOSE)


@exhaustive
@pytest.mark.parametrize(("wrapper", "dp", "experts"), [("ddp", 1, 7), ("fsdp", 1, 5), ("fsdp", 2, 5)])
def test_training_under_the_wrappers(tmp_path, wrapper, dp, experts):
    ranks.run(4, training, wrapper, dp, experts, tmp_path)


def compiled(device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    module, tokens = Recomputed(Experts(H, 24, 5, bias=True, device=device), 1), choices(14, 2, 5, device)
    wrap = functools.partial(torch.compile, fullgraph=True, backend=backend, dynamic=False)
    with inductor_config.patch(compile_threads=1):
        compare(module, *tokens, [7, 0, 5, 2], wrap=wrap, **BOTH)


@exhaustive
def test_compiled_with_a_checkpoint():
    ranks.run(4, compiled, ANY, timeout=300)


def out_of_step():
    """Rank 1's first chunk fails between the exchanges, and it goes on to the next layer."""
    layers = shard_experts(nn.ModuleList(Experts(H, 8, 4) for _ in range(2)), everyone(CPU), **BOTH)
    tokens, failing = choices(6, 2, 4, CPU), mock.patch.object(plain, "ragged_rows", side_effect=MemoryError)
    if dist.get_rank() == 1:
        with failing, pytest.raises(MemoryError):
            layers[0](*tokens)
    with pytest.raises(ValueError, match="rank 0 is in the combine of 0 and rank 1 is in the dispatch of 1"):
        layers[dist.get_rank() == 1](*tokens)
    small = shard_experts(Experts(H, 8, 4), everyone(CPU), capacity=23, **BOTH)
    with pytest.raises(ValueError, match="rank 3 would receive 24 tokens, but capacity is 23"):
        small(tokens[0], torch.full((6, 2), 3), tokens[2])


def test_faults_between_the_chunks_are_named_on_every_rank():
    ranks.run(4, out_of_step)
