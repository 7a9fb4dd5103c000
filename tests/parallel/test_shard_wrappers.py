"""Sharded layers under DDP, FSDP2 and accelerate, against one process that takes all ranks' batches."""

import contextlib
import copy
import functools
import os
import random
import shutil
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import ranks
from anymoe.formats import pack
from anymoe.nn import MoE
from anymoe.parallel import shard_experts

ranks.preload("accelerate", "torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.optim")
H, E, TOKENS, STEPS, LIMIT = 16, 12, 4, 5, 0.1
CPU = torch.device("cpu")
assert_close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-6)
exhaustive = pytest.mark.exhaustive


def build(packed=False, device=CPU):
    model = nn.Sequential(nn.Linear(H, H), MoE(H, 48, E, 2, bias=True))
    experts = model[1].experts
    for name in ("gate_up_proj", "down_proj") if packed else ():
        stack = getattr(experts.requires_grad_(False), name)
        delattr(experts, name)
        setattr(experts, name, pack(stack, "nvfp4"))
    return model.to(device)


@functools.cache
def grid(dp):
    return init_device_mesh("cpu", (dp, dist.get_world_size() // dp), mesh_dim_names=("dp", "ep"))


def everyone(device=CPU):
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def full(tensor):
    """Over gloo, which gathers only on the CPU."""
    if isinstance(tensor, DTensor) and tensor.is_cuda:
        tensor = DTensor.from_local(tensor.to_local().cpu(), everyone(), tensor.placements)
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().flatten().clone()


def adam(model, **options):
    return torch.optim.AdamW(trained(model), 0.01, eps=1e-4, **options)


def loss_of(model, x):
    return (model(x) - 10 * x).square().mean()


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def train(model, optimizer, batches, pause=contextlib.nullcontext, foreach=None):
    """batches is [steps, micro-batches, ..., H]. For each step: the loss, the gradients' norm, and the gradients."""
    history = []
    for step in batches:
        total = 0
        for number, x in enumerate(step, 1):
            with pause() if number < len(step) else contextlib.nullcontext():
                loss = loss_of(model, x) / len(step)
                loss.backward()
            total += loss.detach()
        norm = nn.utils.clip_grad_norm_(model.parameters(), LIMIT, foreach=foreach)
        assert norm > LIMIT
        history.append([total, full(norm), *(full(weight.grad) for weight in trained(model))])
        optimizer.step()
        optimizer.zero_grad()
    return history


def compare(got, expected):
    for step in got:
        dist.all_reduce(step[0])
        step[0] /= dist.get_world_size()
    assert_close(got, expected)


def under_ddp(device=CPU, packed=False, no_sync=True, dp=1, split="experts", micro=2, lists=None, **options):
    whole, rank = build(packed, device), dist.get_rank()
    model, mesh = copy.deepcopy(whole), grid(dp)["ep"] if dp > 1 else everyone(device)
    count, mine = (dist.get_world_size(), rank) if split == "experts" else (dp, rank // mesh.size())
    batches = torch.randn(STEPS, micro, count, TOKENS, H).to(device)
    shard_experts(model[1], mesh, split=split, **options)  # DDP wraps its parent
    if rank >= mesh.size():  # DDP starts all replicas from the first
        model[1].experts.down_proj_bias.detach().zero_()
    wrapped = DistributedDataParallel(model.to(device))
    optimizer = adam(wrapped, **{lists: True} if lists else {})
    pause = wrapped.no_sync if no_sync else contextlib.nullcontext
    compare(train(wrapped, optimizer, batches[:, :, mine], pause, lists and True), train(whole, adam(whole), batches))
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("packed", [False, True])
def test_ddp_leaves_the_shares_alone(packed):
    ranks.run(2, under_ddp, packed=packed)


@pytest.mark.parametrize("lists", ["foreach", "fused"])
def test_clipping_and_optimizers_take_lists_as_on_gpus(lists):
    ranks.run(2, under_ddp, lists=lists, no_sync=False)


@exhaustive
@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("world", "dp", "split"), [(3, 1, "experts"), (3, 1, "intermediate"), (4, 2, "experts"), (4, 2, "intermediate")]
)
def test_ddp_on_more_ranks_and_over_replicas_of_the_shares(world, dp, split, packed, no_sync):
    ranks.run(world, under_ddp, packed=packed, no_sync=no_sync, dp=dp, split=split)


@exhaustive
@pytest.mark.kernels
@pytest.mark.parametrize(("world", "packed"), [(2, True), (3, False), (4, False)])
def test_ddp_over_the_peer_transport(device, world, packed):
    if device.type == "cpu" and world != 3:
        pytest.skip("the interpreter is slow")
    ranks.run(world, under_ddp, device, packed, micro=1, transport="peer", capacity=TOKENS * world, timeout=200)


class Counting(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1


def other_tools():
    """A scaler skips a step on all ranks if one share overflows. ZeRO steps an optimizer within its own step."""
    whole, rank = build(), dist.get_rank()
    model = DistributedDataParallel(shard_experts(copy.deepcopy(whole), everyone()))
    optimizer, scaler, x = adam(model), torch.amp.GradScaler("cpu"), torch.randn(2, TOKENS, H)
    whole(x).square().mean().backward()
    for overflows in (True, False):
        optimizer.zero_grad()
        scaler.scale(model(x[rank]).square().mean()).backward()
        if overflows and rank == 1:
            model.module[1].experts.down_proj.grad.to_local()[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        assert bool(optimizer.state) != overflows
    assert_close([full(w.grad) for w in model.parameters()], [full(w.grad) for w in whole.parameters()])

    model.zero_grad(set_to_none=False)
    assert not any(full(weight.grad).any() for weight in model.float().parameters())
    train(model, counting := Counting(model.parameters()), x[rank].expand(2, 1, -1, -1))
    assert [group["count"] for group in counting.param_groups] == [2]
    plain = [weight for weight in model.parameters() if not isinstance(weight, DTensor)]
    train(model, ZeroRedundancyOptimizer(plain, torch.optim.SGD, lr=1.0), x[rank].expand(4, 1, -1, -1))


def test_a_gradient_scaler_and_zero():
    ranks.run(2, other_tools)


def overflow_under_fsdp2(fused):
    mesh = grid(2)
    model = shard_experts(build(), mesh["ep"])
    fully_shard(model[1].experts, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(model(torch.randn(TOKENS, H)).square().mean()).backward()
    if dist.get_rank() == 1:
        model[1].experts.down_proj.grad.to_local()[0] = torch.inf
    if not fused:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale()


@exhaustive
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_fsdp2s_part_of_a_share_reaches_every_rank(fused):
    assert ranks.run(4, overflow_under_fsdp2, fused) == [4.0] * 4


def compiled():

    whole = build()
    model = DistributedDataParallel(shard_experts(copy.deepcopy(whole), everyone()))
    model.module.compile(fullgraph=True, backend="aot_eager")
    batches = torch.randn(STEPS, 2, 2, TOKENS, H)
    with torch._dynamo.config.patch(optimize_ddp=False):
        got = train(model, adam(model), batches[:, :, dist.get_rank()], model.no_sync)
    compare(got, train(whole, adam(whole), batches))


@exhaustive
def test_ddp_around_a_compiled_model():
    ranks.run(2, compiled)


def under_fsdp(dp, packed):
    whole, mesh = build(packed), grid(dp)
    model = shard_experts(copy.deepcopy(whole), mesh["ep"])
    if not packed:
        for wrong in [{"mesh": mesh}, {}][: 1 if torch.cuda.is_available() else 2]:  # by default FSDP takes the GPU
            with pytest.raises(ValueError, match=r"fully_shard\(experts, mesh=mesh\['dp'\]\)"):
                fully_shard(shard_experts(build(), mesh["ep"]), **wrong)
    if dp > 1 or not packed:  # packed experts need not be given
        fully_shard(model[1].experts, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh)
    batches = torch.randn(STEPS, 2, dist.get_world_size(), TOKENS, H)
    compare(train(model, adam(model), batches[:, :, dist.get_rank()]), train(whole, adam(whole), batches))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("world", "dp"), [(2, 1), *(pytest.param(*c, marks=exhaustive) for c in [(3, 1), (4, 2)])])
def test_fsdp2_trains_or_says_what_to_call(world, dp, packed):
    ranks.run(world, under_fsdp, dp, packed)


@contextlib.contextmanager
def launched():
    """What torchrun sets. accelerate keeps its state in classes, which must not outlive a test."""
    from accelerate.state import AcceleratorState, GradientState

    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    with mock.patch.dict(os.environ, place | {"MASTER_ADDR": "127.0.0.1"}):
        try:
            yield
        finally:
            AcceleratorState._reset_state(True)
            GradientState._reset_state()


@launched()
def under_accelerate(folder, packed, split="experts", as_on_gpus=False):
    from accelerate import Accelerator, DistributedType
    from safetensors.torch import load_file

    whole, world = build(packed), dist.get_world_size()
    batches = torch.randn(STEPS, 2, world if split == "experts" else 1, TOKENS, H)
    mine = batches[:, :, dist.get_rank() % batches.shape[2]]

    def start(model):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        shard_experts(model, everyone(), split=split)
        with contextlib.ExitStack() as patches:
            if as_on_gpus:
                patches.enter_context(mock.patch.object(Accelerator, "multi_device", True))
                patches.enter_context(mock.patch.dict(os.environ, ACCELERATE_BYPASS_DEVICE_MAP="true"))
            return accelerator, *accelerator.prepare(model, adam(model))

    def run(accelerator, model, optimizer, steps):
        for step in steps:
            total = 0
            for x in step:
                with accelerator.accumulate(model):
                    accelerator.backward(loss := loss_of(model, x))
                    total += loss.detach() / len(step)
                    if accelerator.sync_gradients:
                        norm = accelerator.clip_grad_norm_(model.parameters(), LIMIT)
                        yield [total, full(norm), *(full(weight.grad) for weight in trained(model))]
                    optimizer.step()
                    optimizer.zero_grad()

    first, got = start(copy.deepcopy(whole)), []
    for steps in (mine[:1], mine[1:3]):
        got += run(*first, steps)
        first[0].save_state(folder)
    first[0].wait_for_everyone()
    assert len(list(folder.glob("expert_state-*"))) == (not packed)
    second = start(build(packed))
    second[0].load_state(folder)
    got += run(*second, mine[3:])
    compare(got, train(whole, adam(whole), batches))

    second[0].save_model(second[1], folder / "final")
    second[0].wait_for_everyone()
    assert_close(load_file(folder / "final" / "model.safetensors"), dict(whole.state_dict()), atol=1e-4)
    with mock.patch.object(Accelerator, "distributed_type", DistributedType.FSDP):  # noqa: SIM117
        with pytest.raises(ValueError, match="set up for FSDP, but"):
            second[0].prepare(second[1])
    with (
        mock.patch("anymoe.parallel.accelerator.FOLLOWERS", []),
        mock.patch.dict(sys.modules, {"transformers.trainer": sys}),
        pytest.raises(ValueError, match=r"import anymoe\.models"),
    ):
        second[0].prepare(second[1])


@pytest.mark.parametrize(
    ("world", "options"),
    [
        (2, {"packed": False, "as_on_gpus": True}),
        pytest.param(2, {"packed": False, "split": "intermediate"}, marks=exhaustive),
        pytest.param(3, {"packed": True}, marks=exhaustive),
        pytest.param(4, {"packed": False}, marks=exhaustive),
    ],
    ids=str,
)
def test_accelerate_trains_saves_and_resumes(tmp_path, world, options):
    ranks.run(world, under_accelerate, tmp_path, **options)


@contextlib.contextmanager
def dying(rank, owner, name, call):
    """That rank ends in that call, counted from 1, of `owner.name`. The others must raise."""
    original, calls = getattr(owner, name), iter(range(1, 1000))

    def die(*args, **kwargs):
        return os._exit(0) if next(calls) == call else original(*args, **kwargs)

    with mock.patch.object(owner, name, die) if dist.get_rank() == rank else pytest.raises(BaseException):  # noqa: PT011
        yield


@launched()
def killed_in_save_state(folder, rank):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), shard_experts(build(), everyone())
    model, optimizer = accelerator.prepare(model, adam(model))
    train(model, optimizer, torch.randn(1, 1, TOKENS, H))
    accelerator.save_state(folder / "state")
    if accelerator.is_main_process:
        shutil.copytree(folder / "state", folder / "before")
    train(model, optimizer, torch.randn(1, 1, TOKENS, H))
    with dying(rank, random, "getstate", 1):  # once the weights and the optimizer are written
        accelerator.save_state(folder / "state")


@exhaustive
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_killed_in_save_state_leaves_the_old_state(tmp_path, rank):
    ranks.run(2, killed_in_save_state, tmp_path, rank, dies=[rank])
    before = [path for path in (tmp_path / "before").rglob("*") if path.is_file()]
    assert len(before) > 4
    assert all(
        path.read_bytes() == (tmp_path / "state" / path.relative_to(tmp_path / "before")).read_bytes()
        for path in before
    )


@launched()
def interrupted(folder, call):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=call == "limited", total_limit=1)
    accelerator, model = Accelerator(cpu=True, project_config=project), build(packed=call == "packed")
    model, optimizer = accelerator.prepare(shard_experts(model, everyone()), adam(model))
    save, moment = functools.partial(accelerator.save_state, folder), (random, "getstate", 1)
    if call == "save_model":
        save, moment = functools.partial(accelerator.save_model, model, folder, "8KB"), (accelerator, "save", 2)
    for _ in range(2):
        save()
        train(model, optimizer, torch.randn(1, 1, TOKENS, H))
    if accelerator.is_main_process:
        shutil.copytree(folder, folder.with_name("before"))
    with dying(0, *moment):
        save()
        dist.barrier()


@exhaustive
@pytest.mark.parametrize("call", ["save_model", "limited", "packed"])
def test_a_rank_killed_in_accelerates_other_saves_leaves_the_old_files(tmp_path, call):
    ranks.run(2, interrupted, tmp_path / "saved", call, dies=[0])
    before = {
        path.relative_to(tmp_path / "before"): path for path in (tmp_path / "before").rglob("*") if path.is_file()
    }
    assert len(before) > 2
    assert all(path.read_bytes() == (tmp_path / "saved" / name).read_bytes() for name, path in before.items())
    if call == "limited":
        assert {name.parts[1] for name in before} == {"checkpoint_1"}
