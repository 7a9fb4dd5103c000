"""Sharded experts in a whole training step: FSDP2, clipping, the optimizer and checkpoints."""

import copy
import functools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ranks
from anymoe.nn import MoE
from anymoe.parallel import shard_experts

H, TOKENS = 16, 8
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-6)


def build():
    return nn.Sequential(nn.Linear(H, H), MoE(H, 8, 4, 2, bias=True, shared_intermediate=8))


@functools.cache
def grid(dp):
    return init_device_mesh("cpu", (dp, dist.get_world_size() // dp), mesh_dim_names=("dp", "ep"))


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def spread(model, mesh, split, fsdp):
    shard_experts(model, mesh["ep"], split=split)
    if fsdp:
        fully_shard(model[1].experts, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh)
    return model


def one_step(dp, split, fsdp):
    mesh, whole = grid(dp), build()
    model = copy.deepcopy(whole)
    if dp > 1:
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, MoE))
    spread(model, mesh, split, fsdp)
    batches, batch = (dist.get_world_size(), dist.get_rank()) if split == "experts" else (dp, mesh.get_local_rank("dp"))
    x = torch.randn(batches, TOKENS, H)
    whole(x).square().mean().backward()
    model(x[batch]).square().mean().backward()

    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        if split == "experts" and not isinstance(ours, DTensor):  # what DDP would do
            dist.all_reduce(ours.grad)
            ours.grad /= batches
        assert_close(full(ours.grad).view(theirs.shape), theirs.grad)
    if fsdp:
        norms = [full(nn.utils.clip_grad_norm_(each.parameters(), 0.01, foreach=True)) for each in (model, whole)]
        assert_close(*norms)
    for each in (model, whole):
        torch.optim.SGD(each.parameters(), 1.0, foreach=fsdp).step()
    assert_close({key: full(value) for key, value in model.state_dict().items()}, whole.state_dict())
    return full(model[1].router.weight).tolist()


def with_a_divide_factor(dp, factor):
    whole, world = build(), dist.get_world_size()
    model = spread(copy.deepcopy(whole), grid(dp), "experts", fsdp=True)
    for module in (model, model[1].experts):
        module.set_gradient_divide_factor(factor)
        # gloo has no scaled sum. With this flag and a lone rank, FSDP2 would divide twice.
        module.set_force_sum_reduction_for_comms(module is model or dp > 1)
    x = torch.randn(world, TOKENS, H)
    (whole(x).square().sum() / factor).backward()
    model(x[dist.get_rank()]).square().sum().backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert_close(full(ours.grad), theirs.grad)


@pytest.mark.parametrize(("world", "dp", "factor"), [(2, 1, 1.0), (2, 1, 2.0), (4, 2, 4.0)])
def test_fsdps_divide_factor_means_for_the_experts_what_it_does_for_other_weights(world, dp, factor):
    ranks.run(world, with_a_divide_factor, dp, factor)


@pytest.mark.parametrize("split", ["experts", "intermediate"])
@pytest.mark.parametrize(("world", "dp", "fsdp"), [(2, 1, False), (2, 1, True), (4, 2, True)])
def test_a_step_is_the_one_process_step_in_scale_too(world, dp, fsdp, split):
    first, *others = ranks.run(world, one_step, dp, split, fsdp)
    assert all(router == first for router in others)


def documented():
    page = (Path(__file__).parents[2] / "docs" / "parallel.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    return names["layer"].router.selection_bias.tolist()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would take a GPU for each rank")
def test_the_manuals_example_keeps_the_routers_alike():
    first, second = ranks.run(2, documented)
    assert first == second
    assert any(first)


def save(folder, split):
    dcp.save(spread(build(), grid(1), split, fsdp=False).state_dict(), checkpoint_id=folder)


def load(folder):
    expected = build().state_dict()
    for dp, split, fsdp in [(1, "experts", False), (1, "intermediate", False), (2, "intermediate", True)]:
        with torch.device("meta"):
            model = build()
        spread(model, grid(dp), split, fsdp).to_empty(device="cpu")
        dcp.load(state := model.state_dict(), checkpoint_id=folder)
        if split == "intermediate" and not fsdp:
            with pytest.raises(RuntimeError, match="call load_state_dict"):
                model(torch.ones(1, H))
        model.load_state_dict(state)
        whole = build()
        whole.load_state_dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
        assert_close(whole.state_dict(), expected, rtol=0, atol=0)
        x = torch.randn(TOKENS, H)
        assert_close(model(x), whole(x))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("split", ["experts", "intermediate"])
def test_a_checkpoint_of_two_ranks_loads_on_one_and_on_four(tmp_path, split):
    ranks.run(2, save, tmp_path, split)
    expected, state = build().state_dict(), build().state_dict()
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert_close(state, expected, rtol=0, atol=0)
    ranks.run(4, load, tmp_path)
