"""Sharded experts give one process's results and gradients, or the same error on every rank."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from sharding import (
    ANY,
    CLOSE,
    INTERPRETED,
    H,
    Recomputed,
    choices,
    compare,
    everyone,
    rounded_to_fp8,
    step,
    transports,
)
from torch import nn
from torch._inductor import config as inductor_config

import anymoe
import ranks
import reference
from anymoe.formats import Packed, pack
from anymoe.nn import Experts, MoE
from anymoe.parallel import check, shard_experts


def own_tokens(device, top_k):
    world = dist.get_world_size()
    counts = [7, 0, 12, 3][:world] if world > 2 else [7, 12]
    module, results = Experts(H, 24, 2 * world, bias=True, device=device), []
    tokens = choices(sum(counts), top_k, 2 * world, device)
    for options in transports(device) * (1 if INTERPRETED else 2):
        torch.manual_seed(1)
        results.append(compare(module, *tokens, counts, **options))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(("world", "top_k"), [(2, 3), (3, 2), (4, 4)])
def test_own_tokens_match_one_process_with_the_same_bits_every_time(device, world, top_k):
    if INTERPRETED and world != 3:
        pytest.skip("the interpreter is slow")
    ranks.run(world, own_tokens, device, top_k)


def same_tokens(device, split):
    module, tokens = Experts(H, 24, 4, bias=True, device=device), choices(9, 2, 4, device)
    results = [compare(module, *tokens, split=split, replicated=True, **options) for options in transports(device)]
    return [[tensor.cpu() for tensor in result[:3]] for result in results]


@pytest.mark.parametrize(("world", "split"), [(2, "intermediate"), (4, "experts")])
def test_the_same_tokens_give_every_rank_the_same_bits(device, world, split):
    if INTERPRETED and world != 2:
        pytest.skip("the interpreter is slow")
    first, *others = ranks.run(world, same_tokens, device, split)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def idle_rank(device):
    for options in transports(device):
        for tokens in (0,) if INTERPRETED else (16, 0):
            module = shard_experts(Experts(H, 16, 4, device=device), everyone(device), **options)
            module.gate_up_proj.requires_grad_(tokens > 0)  # one weight that trains must be enough
            tokens = tokens if dist.get_rank() else 16
            x, _, weights = choices(tokens, 2, 4, device)
            x.requires_grad_(tokens > 0)  # an empty batch is often made by hand
            with reference.poisoned():
                module(x, torch.arange(2, device=device).expand(tokens, 2), weights).sum().backward()
            for parameter in (parameter for parameter in module.parameters() if parameter.requires_grad):
                grad = parameter.grad.to_local()
                assert grad.isfinite().all()
                assert grad.any() == (dist.get_rank() == 0)


def test_a_rank_with_no_tokens_or_idle_experts_completes_backward(device):
    ranks.run(2, idle_rank, device)


def overflow(device):
    module, (x, _, weights) = Experts(H, 16, 4, device=device), choices(32, 2, 4, device)
    ids = torch.arange(2, device=device).expand(32, 2)
    for options in transports(device):
        small = shard_experts(copy.deepcopy(module), everyone(device), **options | {"capacity": 24})

        def run(small=small):
            small(x[:16], ids[:16], weights[:16])
            check(small)

        with pytest.raises(ValueError, match="rank 0 would receive 32 tokens, but capacity is 24"):
            run()
        dist.barrier()
        compare(module, x, ids, weights, [16, 16], **options | {"capacity": 32})  # so each token went once


def test_too_small_a_capacity_is_an_error_on_every_rank(device):
    ranks.run(2, overflow, device)


def kept_for_backward(top_k):
    """Every token chooses one expert on each of `top_k` ranks, so most of the slots that arrive are skipped."""
    module, kept = shard_experts(Experts(H, 24, 16), everyone(torch.device("cpu"))), set()
    ids = (torch.arange(20)[:, None] + 4 * torch.arange(top_k)) % 16
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.add(tensor.shape) or tensor, lambda kept: kept):
        module(torch.randn(20, H), ids, torch.rand(20, top_k))
    return max(shape[0] for shape in kept)


def test_buffers_follow_the_choices_received():
    assert ranks.run(4, kept_for_backward, 4) == [20 * 4] * 4


@pytest.mark.parametrize("precision", [None, "fp8_rowwise"])
def test_experts_need_no_rows_for_skipped_slots(device, precision):
    module, (x, ids, weights) = Experts(H, 16, 3, device=device), choices(12, 4, 3, device)
    ids[:, 1] = 2

    def run(rows):
        call = functools.partial(
            anymoe.experts, gate_up=module.gate_up_proj, down=module.down_proj, precision=precision, _rows=rows
        )
        with reference.poisoned():
            return step(module, x, ids, weights, x, call)

    torch.testing.assert_close(run(int(((ids >= 0) & (ids < 3)).sum())), run(None), **CLOSE)


def squared_gate(projected):
    gate, up = projected.chunk(2, -1)
    return gate.square() * up


def kinds(device):
    for kind in ({"activation": "relu2"}, {"activation": squared_gate}, {"weight_input": True}):
        module, tokens = Experts(H, 24, 4, bias=True, device=device, **kind), choices(14, 2, 4, device)
        for options in transports(device):
            compare(module, *tokens, [5, 9], gradients="sum", **options)
        compare(module, *tokens, split="intermediate")


def test_other_activations_and_weighted_inputs():
    ranks.run(2, kinds, ANY)


def low_precision(device):
    module, tokens = Experts(H, 128, 4, device=device, dtype=torch.bfloat16), choices(40, 2, 4, device, torch.bfloat16)
    for options in transports(device):
        module.precision = None
        compare(module, *tokens, [17, 23], {"rtol": 0.03, "atol": 0.02}, **options)
        module.precision = "fp8_rowwise"  # rows and groups hold the same values as in one process, so round alike
        compare(module, rounded_to_fp8(tokens[0]), *tokens[1:], [17, 23], {"rtol": 0.03, "atol": 0.02}, **options)
    compare(module, *tokens, None, {"rtol": 0.1, "atol": 0.15}, split="intermediate")

    mixed = shard_experts(Experts(H, 16, 4, device=device), everyone(device), **transports(device)[-1])
    with torch.autocast(device.type, torch.bfloat16):
        y, grad_x, *_ = step(mixed, *choices(5, 2, 4, device), torch.ones(5, H, device=device).bfloat16())
    assert (y.dtype, grad_x.dtype) == (torch.bfloat16, torch.float32)


def test_bf16_fp8_and_autocast():
    ranks.run(2, low_precision, ANY)


def recomputed(device):
    module, tokens = Recomputed(Experts(H, 24, 4, bias=True, device=device), 2), choices(14, 2, 4, device)
    for options in transports(device):
        compare(module, *tokens, [14, 0], **options)
    compare(module, *tokens, split="intermediate")


def test_activation_checkpointing():
    ranks.run(2, recomputed, ANY)


def compiled(device, split, options):
    """Inductor's C++ takes minutes to build, so a CPU only traces. A rank without tokens gets another graph."""
    backend, depth, counts = ("inductor", 2, [12, 2]) if device.type == "cuda" else ("aot_eager", 1, [14, 0])
    module, tokens = Recomputed(Experts(H, 24, 4, bias=True, device=device), depth), choices(14, 2, 4, device)
    wrap = functools.partial(torch.compile, fullgraph=True, backend=backend, dynamic=False)
    with inductor_config.patch(compile_threads=1):
        compare(module, *tokens, counts if split == "experts" else None, wrap=wrap, split=split, **options)


@pytest.mark.parametrize(("split", "transport"), [("intermediate", -1), ("experts", 0), ("experts", 1)])
def test_compiled_as_one_graph(split, transport):
    if transport >= len(transports(ANY)):
        pytest.skip("needs a GPU")
    ranks.run(2, compiled, ANY, split, transports(ANY)[transport], timeout=100)


def packed(format, width):
    module, tokens = Experts(H, width, 4, bias=True).requires_grad_(False), choices(14, 2, 4, "cpu")
    growth = 2 ** (torch.arange(width) // (width // 3))  # a scale applied to the wrong block shows
    stacks = {"gate_up_proj": module.gate_up_proj, "down_proj": module.down_proj * growth}
    for name, stack in stacks.items():
        delattr(module, name)
        setattr(module, name, pack(stack, format))
    compare(module, *tokens, [5, 9])
    compare(module, *tokens, split="intermediate")
    share = shard_experts(module.to("meta"), everyone(torch.device("cpu")), split="intermediate")
    assert isinstance(share.down_proj, Packed)
    with pytest.raises(RuntimeError, match="only its share"):
        share.state_dict()
    return share.down_proj.shape[2], share.gate_up_proj.shape[1]


@pytest.mark.parametrize(
    ("format", "width", "shares"), [("fp8_block", 384, [128, 256]), ("nvfp4", 96, [48, 48]), ("mxfp4", 96, [32, 64])]
)
def test_packed_experts_are_cut_at_whole_blocks(format, width, shares):
    assert ranks.run(2, packed, format, width) == [(share, 2 * share) for share in shares]


def alone(device):
    module, tokens = Experts(H, 24, 4, device=device), choices(14, 2, 4, device)
    for options in ({}, *transports(device)):
        compare(module, *tokens, [14], **options)


@pytest.mark.gpu
def test_one_rank_over_nccl(device):
    ranks.run(1, alone, device, backend="nccl", fresh=True)


def replayed(device):
    """Captured while every token stays with the first experts, and replayed with them anywhere."""
    world, rank = dist.get_world_size(), dist.get_rank()
    module = Experts(H, 24, 2 * world, device=device)
    for replicated in (False, True):
        options = {"replicated": replicated, "transport": "peer", "capacity": 8 * world}
        sharded = shard_experts(copy.deepcopy(module), everyone(device), **options)
        mine = slice(0, 8) if replicated else slice(8 * rank, 8 * rank + 8)
        static = [tensor[mine].clone() for tensor in choices(8 * world, 2, 1, device)]
        upstream, graph, stream = torch.randn(8, H, device=device), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(sharded, *static, upstream)
        check(sharded)
        dist.barrier()
        with torch.cuda.graph(graph, stream=stream):
            got = step(sharded, *static, upstream)
        for _ in range(3):
            tokens = [tensor[mine] for tensor in choices(8 * world, 2, 2 * world, device)]
            torch._foreach_copy_(static, tokens)
            graph.replay()
            check(sharded)
            torch.testing.assert_close(got[:3], step(module, *tokens, upstream)[:3], **CLOSE)
            for ours, eager in zip(got[3:], step(sharded, *tokens, upstream)[3:], strict=True):
                assert torch.equal(ours.to_local(), eager.to_local())
        check(sharded)
        dist.barrier()


@pytest.mark.gpu
@pytest.mark.parametrize("world", [2, 4])
def test_a_cuda_graph_replays_with_new_routing(device, world):
    ranks.run(world, replayed, device)


def normalised(projected):
    return nn.functional.normalize(squared_gate(projected), dim=-1)


def refusals():
    mesh, rank = everyone(torch.device("cpu")), dist.get_rank()
    narrow = Experts(H, 128, 4)
    del narrow.down_proj
    narrow.down_proj = pack(torch.ones(4, H, 128), "fp8_block")
    lone = Experts(H, 128, 1)
    del lone.down_proj
    lone.down_proj = narrow.down_proj.select(experts=slice(1))
    for bad, options, message in [
        (lone, {}, "1 has 1 packed experts, which at 1 a rank leaves the last of the 2 ranks none"),
        (Experts(H, 15, 4), {"split": "intermediate"}, "width of 15"),
        (narrow, {"split": "intermediate"}, "a block for each of the 2 ranks"),
        (Experts(H, 16, 4, activation=normalised), {"split": "intermediate"}, "each column alone"),
        (Experts(H, 16, 4, activation=nn.PReLU(), gated=False), {}, "parameters to train"),
        (shard_experts(Experts(H, 16, 4), mesh), {}, "already sharded"),
        (Experts(H, 16, 4 + 2 * rank), {}, "the experts' shape is .* on rank 1, but must be the same"),
        (Experts(H, 16, 4), {"split": ["experts", "rows"][rank]}, "on rank 1, split is 'rows'"),
        (Experts(H, 16, 4), {"gradients": "max"}, "gradients is 'max'"),
        (Experts(H, 16, 4), {"capacity": 0}, "capacity is 0"),
        (Experts(H, 16, 4), {"capacity": 8 + rank}, "capacity is 8 on rank 0 and 9 on rank 1"),
        (Experts(H, 16, 4), {"overlap": 0}, "overlap is 0"),
        (Experts(H, 16, 4), {"overlap": 1 + rank}, "overlap is 1 on rank 0 and 2 on rank 1"),
        (Experts(H, 16, 4), {"overlap": 2, "transport": "peer"}, "overlap is 2, but must be 1 under"),
        (Experts(H, 16, 4), {"ranks_per_machine": 3}, "ranks_per_machine is 3, but must be None or divide"),
        (Experts(H, 16, 4), {"ranks_per_machine": 1, "transport": "peer"}, "needs all 2 in one machine"),
        (Experts(H, 16, 4), {"timeout": 0}, "timeout is 0"),
        (Experts(H, 16, 4), {"transport": "pigeon"}, "transport is 'pigeon'"),
    ]:
        model = nn.Sequential(MoE(H, 16, 4, 2), bad)
        before = list(model.parameters())
        with pytest.raises(ValueError, match=message):
            shard_experts(model, mesh, **options)
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        model[0](torch.ones(1, H))
    with pytest.raises(ValueError, match="no experts"):
        shard_experts(nn.Linear(2, 2), mesh)
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        shard_experts(MoE(H, 16, 4, 2), dist.group.WORLD)

    torch.manual_seed(0)  # the ranks have drawn unequally many numbers
    x = torch.randn(2, 5, H)[rank]
    with pytest.raises(ValueError, match="ranks 0 and 1 hold different tokens"):
        shard_experts(MoE(H, 16, 4, 2), mesh, split="intermediate")(x)
    with pytest.raises(ValueError, match="different dtypes, widths or numbers of choices"):
        shard_experts(MoE(H, 16, 4, 1 + rank), mesh)(x)


def test_errors_reach_every_rank_and_leave_the_model_unchanged():
    ranks.run(2, refusals)
