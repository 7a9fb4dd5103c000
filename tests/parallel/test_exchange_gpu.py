"""What only a GPU can show of AllToAllV. The ranks share one card."""

import gc

import pytest
import torch
import torch.distributed as dist

import ranks
from anymoe.parallel import AllToAllV

pytestmark = pytest.mark.gpu


def both(device, **arguments):
    arguments = {"max_rows": 64 * dist.get_world_size(), "width": 1024, "dtype": torch.bfloat16, **arguments}
    return [AllToAllV(**arguments, device=device, transport=name, timeout=40) for name in ("peer", "collective")]


def step(exchange, x, splits):
    out, out_splits = exchange(x, splits)
    back, _ = exchange.reverse(out.sin() * (dist.get_rank() + 1), out_splits, rows=len(x))
    return back.detach(), out_splits, *torch.autograd.grad(back, x, x.detach().cos())


def replayed(device):
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    peer, collective = both(device)
    x = torch.randn(128 * world, 1024, dtype=torch.bfloat16, device=device, requires_grad=True)
    splits = torch.full((world,), 3, device=device)
    step(peer, x, splits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(peer, x, splits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    gc.collect()  # freeing an earlier test's buffer would wait for the GPU
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(peer, x, splits)
    for turn in range(6):
        x.detach().normal_()
        splits.random_(65)
        graph.replay()
        for name, got in (("graph", captured), ("eager", step(peer, x, splits))):
            peer.check()
            assert all(map(torch.equal, got, step(collective, x, splits))), (name, turn)

    splits.zero_()[0] = 65
    graph.replay()
    graph.replay()
    with pytest.raises(ValueError, match=f"rank 0 would receive {65 * world} rows, but max_rows is {64 * world}"):
        peer.check()
    assert captured[0].isnan().all()
    with pytest.raises(ValueError, match="rank 0 would receive"):
        peer(x, splits)


@pytest.mark.parametrize(("world", "backend"), [(2, "gloo"), (4, "gloo"), (1, "nccl")])
def test_a_cuda_graph_follows_new_splits_and_reports_faults(device, world, backend):
    ranks.run(world, replayed, device, backend=backend)


def huge(device):
    """Rank 0 receives 2.5 GiB. With rows of an odd width, that is as many elements to the kernel."""
    rank, rows, width = dist.get_rank(), 40_960, 32_769
    exchange = AllToAllV(max_rows=2 * rows, width=width, dtype=torch.int8, device=device, transport="peer", timeout=40)

    def make(source):
        torch.manual_seed(source)
        return torch.empty(rows, width, dtype=torch.int8, device=device).random_()

    x = make(rank)
    out, splits = exchange(x, torch.tensor([rows, 0], device=device))
    back, _ = exchange.reverse(out, splits, rows=rows)
    exchange.check()
    assert torch.equal(back, x)
    assert rank == 1 or (torch.equal(out[:rows], x) and torch.equal(out[rows:], make(1)))


def release():
    torch.cuda.empty_cache()


@pytest.mark.large
def test_buffers_past_2_to_the_31_bytes(device):
    ranks.run(2, huge, device)
    ranks.run(2, release)
