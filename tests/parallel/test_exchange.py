"""AllToAllV on real processes. Every rank makes every rank's input from a seed, and so knows what must arrive."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import ranks
from anymoe.parallel import AllToAllV
from reference import poisoned


def arriving(inputs, matrix, rank):
    """What `rank` receives when rank s sends `matrix[s, d]` rows of `inputs[s]` to rank d."""
    starts = matrix.cumsum(1) - matrix
    return torch.cat([x.narrow(0, starts[s, rank], matrix[s, rank]) for s, x in enumerate(inputs)])


def same_bits(a, b):
    as_bytes = [
        t.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for t in (a, b)
    ]
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(*as_bytes)


def there_and_back(device, transport):
    """Rank 1 sends nothing and the last rank receives nothing. Rank 0 sends more than max_rows."""
    rank, world = dist.get_rank(), dist.get_world_size()
    matrix = torch.randint(1, 3, (world, world))
    matrix[0], matrix[1] = 9, 0
    matrix[:, -1] = 0
    lengths, most = (matrix.sum(1) + 3 * (torch.arange(world) != 1)).tolist(), int(matrix.sum(0).max())
    xs, weights = ([torch.randn(n, *row, requires_grad=True) for n in lengths] for row in ((24,), ()))
    ids, upstream = [torch.randint(99, (n, 3), dtype=torch.int16) for n in lengths], [torch.randn_like(x) for x in xs]
    middle = [arriving(xs, matrix, r) * arriving(weights, matrix, r)[:, None] * (r + 2) for r in range(world)]
    returned = [arriving(middle, matrix.T, r) for r in range(world)]
    torch.autograd.backward(returned, [up[: len(y)] for up, y in zip(upstream, returned, strict=True)])

    exchange = AllToAllV(
        max_rows=most, width=24, dtype=torch.float32, device=device, transport=transport, extra_bytes=10
    )
    x, weight = (t[rank].detach().to(device).requires_grad_() for t in (xs, weights))
    with poisoned():
        out, splits, out_ids, out_weight = exchange(
            x, matrix[rank].to(device, torch.uint32), ids[rank].to(device), weight
        )
        back, back_splits = exchange.reverse(out * out_weight[:, None] * (rank + 2), splits, rows=len(x))
        back.backward(upstream[rank].to(device))
    exchange.check()
    received, sent = matrix[:, rank].sum(), matrix[rank].sum()
    assert exchange.transport == transport
    assert len(out) == (most if transport == "peer" else received)
    assert same_bits(splits, matrix[:, rank])
    assert same_bits(back_splits, matrix[rank])
    assert same_bits(out[:received], arriving(xs, matrix, rank))
    assert same_bits(out_ids[:received], arriving(ids, matrix, rank))
    assert same_bits(back[:sent], returned[rank])
    assert not any(tail.any() for tail in (back[sent:], out[received:], out_ids[received:], out_weight[received:]))
    torch.testing.assert_close(x.grad.cpu(), xs[rank].grad)
    torch.testing.assert_close(weight.grad.cpu(), weights[rank].grad)
    return [t.detach().cpu() for t in (out[:received], back, x.grad, weight.grad)]


@pytest.mark.parametrize("world", [2, 3, 4])
def test_rows_and_extras_go_there_and_back_with_gradients(device, transport, world):
    results = ranks.run(world, there_and_back, device, transport)
    if transport == "peer":
        for ours, theirs in zip(results, ranks.run(world, there_and_back, device, "collective"), strict=True):
            assert all(map(same_bits, ours, theirs))


def tagged(device, transport, steps):
    """No result is looked at before the end, so nothing but the exchange holds a fast rank back."""
    rank, world, results = dist.get_rank(), dist.get_world_size(), []
    exchange = AllToAllV(max_rows=12 * world, width=4, dtype=torch.int32, device=device, transport=transport)
    matrices = (torch.rand(200, world, world) * torch.rand(200, 1, world) ** 2 * 13).long()
    matrices[::7] = 12 * torch.eye(world).long()[torch.randint(world, (29, 1))]  # all to one rank, which fills it

    def rows(step, source):
        targets = torch.arange(world).repeat_interleave(matrices[step, source]).tolist()
        return torch.tensor([[step, source, *pair] for pair in enumerate(targets)], dtype=torch.int32).view(-1, 4)

    for step, (x, splits) in enumerate(
        [(rows(s, rank).to(device), matrices[s, rank].to(device)) for s in range(steps)]
    ):
        if rank == 1 and step % 5 == 0:
            time.sleep(0.02)
        results.append(exchange.reverse(x, splits, rows=12 * world) if step % 3 == 2 else exchange(x, splits))
    exchange.check()
    for step, (out, splits) in enumerate(results):
        expected = arriving([rows(step, source) for source in range(world)], matrices[step], rank)
        assert splits.tolist() == matrices[step, :, rank].tolist(), step
        assert torch.equal(out[: len(expected)].cpu(), expected), step


@pytest.mark.exhaustive
@pytest.mark.parametrize("world", [2, 3, 4])
def test_200_skewed_exchanges_with_a_slow_rank_deliver_each_row_once(device, transport, world):
    ranks.run(world, tagged, device, transport, 200, timeout=400)


def any_bytes(device, transport):
    rank, matrix = dist.get_rank(), torch.tensor([[2, 5], [3, 1]])
    for dtype, width in [(torch.float8_e4m3fn, 37), (torch.bfloat16, 1), (torch.int64, 5000), (torch.complex64, 3)]:
        exchange = AllToAllV(max_rows=6, width=width, dtype=dtype, device=device, transport=transport)
        size = 7 * width * dtype.itemsize
        pools = [torch.randint(256, (3 * size,), dtype=torch.uint8).to(device).view(dtype) for _ in range(2)]
        for lay_out in (
            lambda pool, n=width: pool[1 : 1 + 7 * n].view(7, n),  # off the 16-byte bounds
            lambda pool, n=width: pool.view(n, 21).T[::3],
        ):
            out, _ = exchange(lay_out(pools[rank]), matrix.T.contiguous().to(device)[:, rank])
            expected = arriving([lay_out(pool).cpu() for pool in pools], matrix, rank)
            assert same_bits(out[: len(expected)], expected), (dtype, width)


def test_any_dtype_width_and_strides(device, transport):
    ranks.run(2, any_bytes, device, transport)


def several_alive(device, transport):
    """Rank 1's inputs need no gradient, and the exchange itself is gone before backward."""
    rank, splits = dist.get_rank(), torch.tensor([1, 2], device=device)
    exchange = AllToAllV(max_rows=4, width=8, dtype=torch.float32, device=device, transport=transport)
    xs = [torch.full((3, 8), 1.0 + i, device=device, requires_grad=rank == 0) for i in range(3)]
    outs = [exchange(x, splits)[0][: 2 + 2 * rank] for x in xs]
    del exchange
    gc.collect()
    sum(out.square().sum() * (rank + 1) for out in outs).backward()
    return [x.grad[:, 0].tolist() for x in xs if x.requires_grad]


def test_results_last_until_backward_which_every_rank_joins(device, transport):
    assert ranks.run(2, several_alive, device, transport) == [[[2, 4, 4], [4, 8, 8], [6, 12, 12]], []]


def modes(device, transport, backend):
    rank = dist.get_rank()
    with torch.inference_mode():
        exchange = AllToAllV(max_rows=16, width=8, dtype=torch.float32, device=device, transport=transport)

    def plain(x, splits):
        exchange(x + 1, splits)  # a compiler must keep it, as another rank may use the result
        out, out_splits = exchange(x.sin(), splits)
        return exchange.reverse(out.cos() * (rank + 1), out_splits, rows=x.shape[0])[0].tanh()

    def step(function, tokens):
        torch.manual_seed(tokens + rank)
        x, splits = (
            torch.randn(tokens, 8, device=device, requires_grad=True),
            torch.tensor([tokens - 2, 1], device=device),
        )
        y = function(x, splits)
        return y.detach(), *(torch.autograd.grad(y.sum(), x) if torch.is_grad_enabled() else ())

    def checkpointed(x, splits):
        return checkpoint(plain, x, splits, use_reentrant=False)

    expected = {tokens: step(plain, tokens) for tokens in (5, 7)}
    torch.testing.assert_close(step(checkpointed, 5), expected[5], rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(step(plain, 5)[0], expected[5][0])
    for function in (plain, checkpointed) if transport == "peer" else (checkpointed,):
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
        compiled = function if rank == 1 and function is plain else compiled
        torch.testing.assert_close(step(compiled, 5), expected[5])
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(step(compiled, 7), expected[7])
    exchange.check()


def test_compile_checkpointing_and_inference_mode(device, transport):
    ranks.run(2, modes, device, transport, "inductor" if device.type == "cuda" else "aot_eager", timeout=240)


def out_of_order(device, transport):
    """Inductor would schedule these two by their sizes, which differ between the ranks."""
    rank = dist.get_rank()
    exchange = AllToAllV(max_rows=64, width=8, dtype=torch.float32, device=device, transport=transport)

    def both(a, b, splits):
        first, second = (exchange(x, splits)[0][:2] for x in (a, b))
        return second * first.exp()

    def step(function):
        torch.manual_seed(rank)
        a, b = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in ((2, 60), (60, 2))[rank])
        y = function(a, b, torch.ones(2, dtype=torch.int64, device=device))
        return y.detach(), torch.autograd.grad(y.sum(), (a, b))

    compiled = torch.compile(lambda *inputs: checkpoint(both, *inputs, use_reentrant=False), fullgraph=True)
    torch.compiler.reset()
    torch.testing.assert_close(step(compiled), step(both))


@pytest.mark.gpu
def test_inductor_keeps_the_order_of_independent_exchanges_in_a_checkpoint(device):
    ranks.run(2, out_of_order, device, "peer")


def on_two_streams(device):
    exchange = AllToAllV(max_rows=2**16, width=512, dtype=torch.float32, device=device, transport="peer")
    splits, results = torch.full((2,), 2**15, device=device), []
    inputs = [torch.full((2**16, 512), float(number), device=device) for number in range(4)]
    torch.cuda.synchronize()
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(exchange(x, splits)[0])
    exchange.check()
    assert all(map(torch.equal, results, inputs))


@pytest.mark.gpu
def test_calls_on_different_streams_take_turns(device):
    ranks.run(2, on_two_streams, device)


def in_pairs(device, transport):
    group, rank = [dist.new_group([0, 2]), dist.new_group([1, 3])][dist.get_rank() % 2], dist.get_rank()
    exchange = AllToAllV(group, max_rows=2, width=1, dtype=torch.int64, device=device, transport=transport)
    out, _ = exchange(
        torch.tensor([[rank], [rank + 10]], device=device), torch.ones(2, dtype=torch.int64, device=device)
    )
    return out.flatten().tolist()


def test_groups_within_the_world(device, transport):
    assert ranks.run(4, in_pairs, device, transport) == [[0, 2], [1, 3], [10, 12], [11, 13]]
