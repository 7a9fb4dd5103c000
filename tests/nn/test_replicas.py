"""On several ranks, loads and selection biases are those of one process that sees all the tokens."""

import contextlib
import copy
import functools
import os
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import anymoe
import ranks
from anymoe.nn import MoE, Router
from anymoe.nn.replicas import share_routers
from anymoe.parallel import shard_experts

H, E, TOKENS, MICRO, STEPS, RATE = 16, 12, 6, 2, 5, 2**-6
exhaustive = pytest.mark.exhaustive


class Model(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.layers = nn.ModuleList(MoE(H, 12, E, 2, selection_bias=True) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return {"loss": x.square().mean()}


def routers(model):
    return [module for module in model.modules() if isinstance(module, Router)]


@functools.cache
def grid(rows):
    return init_device_mesh("cpu", (rows, dist.get_world_size() // rows), mesh_dim_names=("row", "column"))


def average_by_hand(model, group=None):
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor):
            dist.all_reduce(parameter.grad, group=group)
            parameter.grad /= dist.get_world_size(group)


def train(model, batches, no_sync=False, before_step=None, update=Router.update_bias):
    """The loads before each update and the biases after it, for batches [steps, micro-batches, ...]."""
    optimizer, loads, biases = torch.optim.SGD(model.parameters(), 0.5), [], []
    for batch in batches:
        for index, x in enumerate(batch, 1):
            with model.no_sync() if no_sync and index < len(batch) else contextlib.nullcontext():
                model(x)["loss"].backward()
        if before_step:
            before_step(model)
        optimizer.step()
        optimizer.zero_grad()
        loads.append(torch.stack([router.load for router in routers(model)]))
        for router in routers(model):
            update(router, RATE)
        biases.append(torch.stack([router.selection_bias for router in routers(model)]))
    return torch.stack(loads), torch.stack(biases)


def compare(wrap, over=None, layers=2, **options):
    """Trains `wrap(model)`. The ranks of `over` share out the tokens."""
    whole, data = Model(layers), torch.randn(STEPS, MICRO, dist.get_world_size(over), TOKENS, H)
    loads, biases = train(wrap(copy.deepcopy(whole)), data[:, :, dist.get_rank(over)], **options)
    expected_loads, expected_biases = train(whole, data)
    dist.all_reduce(loads, group=over)
    assert torch.equal(loads, expected_loads)
    assert torch.equal(biases, expected_biases)
    assert biases.any()


def summing(group=None):
    def update(router, rate):
        dist.all_reduce(router.load, group=group)
        router.update_bias(rate)

    return update


def fsdp(model, mesh=None):
    fully_shard(model.layers[0], mesh=mesh)  # the other is the root's
    return fully_shard(model, mesh=mesh)


def sharded(model, mesh, **options):
    share_routers(shard_experts(model, mesh, **options), mesh)
    return model


def ddp():
    compare(DistributedDataParallel)


def ddp_without_sync():
    compare(DistributedDataParallel, no_sync=True)


def ddp_summed_by_the_caller():
    compare(DistributedDataParallel, update=summing())


def ddp_around_each_router():
    def wrap(model):
        for layer in model.layers:
            layer.router, layer.experts = DistributedDataParallel(layer.router), DistributedDataParallel(layer.experts)
        return model

    compare(wrap)


def ddp_with_checkpointing():
    def wrap(model):
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, MoE))
        return DistributedDataParallel(model)

    compare(wrap)


def ddp_compiled():
    def compiled(model):
        torch.compiler.reset()
        return torch.compile(model, backend="aot_eager", fullgraph=True)

    compare(lambda model: DistributedDataParallel(compiled(model)), layers=1)
    compare(lambda model: torch.compile(DistributedDataParallel(model), backend="aot_eager"), layers=1)


def ddp_with_a_compiled_update():
    torch.compiler.reset()
    compare(DistributedDataParallel, update=torch.compile(Router.update_bias, backend="aot_eager", fullgraph=True))


def fsdp1():
    options = {"device_id": torch.device("cpu"), "sharding_strategy": ShardingStrategy.FULL_SHARD}
    compare(lambda model: FullyShardedDataParallel(model, **options))


def fsdp2():
    compare(functools.partial(fsdp, mesh=grid(1)["column"]))


def fsdp2_summed_by_the_caller():
    compare(functools.partial(fsdp, mesh=grid(1)["column"]), update=summing())


def fsdp2_left_unsharded():
    """The root keeps its whole weights after a forward pass that has no backward."""
    whole, x = Model(), torch.randn(dist.get_world_size(), TOKENS, H)
    model = fsdp(copy.deepcopy(whole), grid(1)["column"])
    model(x[dist.get_rank()]), whole(x)
    assert not isinstance(model.layers[1].router.weight, DTensor)
    for ours, theirs in zip(routers(model), routers(whole), strict=True):
        ours.update_bias(), theirs.update_bias()
        assert torch.equal(ours.selection_bias, theirs.selection_bias)


def hsdp():
    compare(functools.partial(fsdp, mesh=grid(2)))


def experts_with_fsdp2():
    mesh = grid(2 if dist.get_world_size() == 4 else 1)

    def wrap(model):
        for layer in sharded(model, mesh["column"]).layers:
            fully_shard(layer.experts, mesh=mesh["row"])
        return fully_shard(model, mesh=mesh)

    compare(wrap)


def experts_alone():
    compare(functools.partial(sharded, mesh=grid(1)["column"]), before_step=average_by_hand)


def same_tokens():
    """Tensor parallelism along the columns, with FSDP2 along the rows."""
    mesh = grid(2)
    compare(lambda model: fsdp(sharded(model, mesh["column"], replicated=True), mesh["row"]), mesh.get_group("row"))
    compare(functools.partial(fsdp, mesh=mesh["row"]), mesh.get_group("row"))


def stages():
    """Each row is a stage with its own number of routers, all from one seed. The last rank of three is alone."""
    groups = [dist.new_group(members) for members in ([0, 1], range(2, dist.get_world_size()))]
    stage = dist.get_rank() // 2
    group, layers = groups[stage], 1 + 2 * stage
    by_hand = functools.partial(average_by_hand, group=group)
    compare(functools.partial(DistributedDataParallel, process_group=group), group, layers)
    compare(functools.partial(fsdp, mesh=dist.DeviceMesh.from_group(group, "cpu")), group, layers)
    compare(lambda model: model, group, layers, before_step=by_hand, update=summing(group))


def unrelated_ranks():
    """As the stages of a pipeline without data parallelism, which start from equal weights."""
    model, rank = Model(1 + dist.get_rank()), dist.get_rank()
    data = torch.randn(dist.get_world_size(), STEPS, MICRO, TOKENS, H)[rank]
    with mock.patch.object(dist, "is_initialized", return_value=False):
        expected = train(copy.deepcopy(model), data)
    torch.testing.assert_close(train(model, data), expected, rtol=0, atol=0)


def only_the_first_has_a_model():
    if dist.get_rank() == 0:
        assert train(Model(), torch.randn(STEPS, MICRO, TOKENS, H))[1].any()


def copies_are_not_wrapped():
    wrapped = DistributedDataParallel(Model())
    if dist.get_rank() == 0:
        for model in (copy.deepcopy(wrapped.module), pickle.loads(pickle.dumps(wrapped.module))):
            assert train(model, torch.randn(STEPS, MICRO, TOKENS, H))[1].any()


def averaged_by_hand():
    with pytest.raises(RuntimeError, match=r"drift apart: call update_bias\(group="):
        compare(lambda model: model, before_step=average_by_hand)
    for update in (
        summing(),
        functools.partial(Router.update_bias, group=dist.group.WORLD),
        functools.partial(Router.update_bias, group=grid(dist.get_world_size())),
    ):
        compare(lambda model: model, before_step=average_by_hand, update=update)


def averaged_by_hand_beyond_the_wrapper():
    wrap = functools.partial(DistributedDataParallel, process_group=grid(2).get_group("column"))
    with pytest.raises(RuntimeError, match="drift apart"):
        compare(wrap, before_step=average_by_hand)
    compare(wrap, before_step=average_by_hand, update=summing())


def cases(usual, *functions, worlds=(2, 3, 4)):
    for function in functions:
        for world in worlds:
            marks = () if world == usual else exhaustive
            yield pytest.param(function, world, marks=marks, id=f"{function.__name__}-{world}")


@pytest.mark.parametrize(
    ("function", "world"),
    [
        *cases(2, ddp, ddp_without_sync, ddp_summed_by_the_caller, fsdp2, fsdp2_left_unsharded, experts_alone),
        *cases(2, unrelated_ranks, only_the_first_has_a_model, copies_are_not_wrapped, averaged_by_hand),
        *cases(None, ddp_around_each_router, ddp_with_checkpointing, fsdp2_summed_by_the_caller, experts_with_fsdp2),
        *cases(None, ddp_compiled, ddp_with_a_compiled_update, fsdp1, worlds=[2]),
        *cases(3, stages, worlds=[3, 4]),
        *cases(None, hsdp, same_tokens, averaged_by_hand_beyond_the_wrapper, worlds=[4]),
    ],
)
def test_loads_and_biases_are_those_of_one_process(function, world):
    ranks.run(world, function, timeout=90)


def under_trainer(folder):
    """With the manual's callback. Trainer shuffles, so the one process is given what the ranks saw."""
    rank, world = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1")
    from transformers import Trainer, TrainingArguments

    seen, loads, biases = [], [], []

    page = (Path(__file__).parents[2] / "docs" / "modules.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(import transformers.*?)```", page, re.DOTALL)[1], manual := {"anymoe": anymoe})

    class Balance(manual["Balance"]):
        def on_step_end(self, *arguments, **keywords):
            loads.append(torch.stack([router.load for router in routers(model)]))
            super().on_step_end(*arguments, **keywords)
            biases.append(torch.stack([router.selection_bias for router in routers(model)]))

    whole, data = Model(), [{"x": x} for x in torch.randn(STEPS * MICRO * world, TOKENS, H)]
    model = copy.deepcopy(whole)
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given["x"]), with_kwargs=True)
    steps = {"max_steps": STEPS, "per_device_train_batch_size": 1, "gradient_accumulation_steps": MICRO}
    sgd = {"optim": "sgd", "learning_rate": 0.5 * MICRO, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **steps, **sgd)
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Balance()])
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)

    dist.all_gather(everyone := [torch.cat(seen) for _ in range(world)], torch.cat(seen))
    batches = torch.stack(everyone, 1).unflatten(0, (STEPS, MICRO))
    expected = train(whole, batches, update=lambda router, _: router.update_bias())
    dist.all_reduce(loads := torch.stack(loads))
    torch.testing.assert_close((loads, torch.stack(biases)), expected, rtol=0, atol=0)

    from accelerate import Accelerator

    compare(Accelerator(cpu=True).prepare, no_sync=True)


@exhaustive
@pytest.mark.parametrize("world", [2, 3, 4])
def test_under_trainer_and_accelerate(world, tmp_path):
    ranks.run(world, under_trainer, tmp_path, fresh=True)
