"""Padding, the balance losses, noise, the cosine gate, and options for one call: alone, compiled and on ranks."""

import copy
import functools
import gc
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ranks
from anymoe.nn import MoE, Router
from anymoe.nn.replicas import KNOWN
from anymoe.parallel import shard_experts

H, E, K = 16, 4, 2
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
EVERYTHING = {"shared_intermediate": 16, "bias": True, "capacity_factor": 0.75, "priority": "score", "cosine": 8}
exhaustive = pytest.mark.exhaustive


def make(**options):
    return MoE(H, 16, E, K, **options)


def padded(*shape, device="cpu"):
    mask = torch.rand(shape, device=device) < 0.6
    return (torch.randn(*shape, H, device=device) + 0.5).where(mask[..., None], torch.nan), mask


def loss_of(layer, x, mask=None, **call):
    y, routing = layer(x, mask=mask, return_routing=True, **call)
    return y.square().sum() / 8 + routing.balance_loss + 0.1 * routing.z_loss


def gradients(layer):
    grads = (parameter.grad for parameter in layer.parameters())
    return [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]


def step(layer, run, x, *arguments, **call):
    """From one seed: the loss, and the gradients of x and of every parameter."""
    torch.manual_seed(1)
    layer.zero_grad()
    loss = run(x := x.detach().requires_grad_(), *arguments, **call)
    torch.rand(1)  # as later layers would
    loss.backward()
    torch.optim.SGD([x], 0).step()  # the end of a global batch
    return [loss.detach(), x.grad, *gradients(layer)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        EVERYTHING,
        {"capacity_factor": 1.0, "weight_input": True, "bias": True, "balance": "first_choice"},
        {"capacity_factor": 0.7, "priority": "weight", "score": "sigmoid", "balance": "global"},
    ],
)
def test_padding_is_as_if_it_were_not_there(device, options):
    layer, (x, mask) = make(**options, device=device), padded(3, 9, device=device)
    expected = step(layer, functools.partial(loss_of, layer), x[mask])
    load = layer.router.load.clone()
    loss, grad, *grads = step(layer, functools.partial(loss_of, layer), x, mask)
    assert_close([loss, grad[mask], *grads], expected, **CLOSE)
    assert not grad[~mask].any()
    assert_close(layer.router.load, 2 * load)


def test_padding_has_no_output_expert_or_weight_in_a_replay_too():
    layer, (x, mask) = make(**EVERYTHING), padded(3, 9)
    y, routing = layer(x, mask=mask.long(), return_routing=True)
    assert not y[~mask].any()
    assert (routing.ids[~mask] == -1).all()
    assert not routing.weights[~mask].any()
    assert routing.counts.sum() == K * mask.sum()
    assert_close(layer(x, mask=mask, ids=routing.ids.clamp(min=0), return_routing=True), (y, routing))


@pytest.mark.parametrize("cosine", [None, 8])
def test_a_lone_router_keeps_padding_out_of_its_loss_and_gradients(cosine):
    router, (x, mask) = Router(H, E, K, cosine=cosine, noise=0.5, balance="load_importance").eval(), padded(20)

    def run(x, mask=None):
        routing = router(x, mask=mask, return_routing=True)
        return routing.weights.square().sum() + routing.balance_loss + routing.z_loss

    loss, grad, *grads = step(router, run, x, mask)
    assert_close([loss, grad[mask], *grads], step(router, run, x[mask]), **CLOSE)


@pytest.mark.parametrize("balance", ["batch", "sequence", "global", "first_choice", "load_importance"])
@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0), ()])
def test_no_real_tokens_give_zero_losses_and_gradients(balance, shape):
    layer, mask = make(**EVERYTHING, noise=0.1, balance=balance), torch.zeros(shape, dtype=torch.bool)
    assert not any(map(torch.any, step(layer, functools.partial(loss_of, layer), torch.randn(*shape, H), mask)))


def test_the_sequence_loss_is_the_mean_over_the_sequences_that_have_tokens():
    router, (x, mask) = Router(H, E, K, score="sigmoid", balance="sequence"), padded(2, 2, 9)
    mask[0, 1] = False
    got = step(router, lambda x: router(x, mask=mask, return_routing=True).balance_loss, x)

    def one_by_one(x):
        pairs = zip(x.flatten(0, 1), mask.flatten(0, 1), strict=True)
        return sum(router(tokens[real], return_routing=True).balance_loss for tokens, real in pairs) / 3

    router.balance = "batch"
    assert_close(got, step(router, one_by_one, x))


def balance_of(layer, x, mask):
    return layer(x, mask=mask, return_routing=True)[1].balance_loss


def checkpointed(function, reentrant=False):
    return functools.partial(checkpoint, function, use_reentrant=reentrant)


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


WRAPS = {
    "plain": lambda function: function,
    "checkpoint": checkpointed,
    "reentrant": functools.partial(checkpointed, reentrant=True),
    "compiled": compiled,
    "compiled_checkpoint": lambda function: compiled(checkpointed(function)),
    "checkpoint_compiled": lambda function: checkpointed(compiled(function)),
}
every_wrap = pytest.mark.parametrize(
    "wrap", [pytest.param(name, marks=[exhaustive] * ("compiled" in name)) for name in WRAPS]
)


@every_wrap
def test_the_global_loss_covers_the_calls_since_the_optimizers_step(wrap):
    layer, whole = make(balance="global"), make()
    run, optimizer = WRAPS[wrap](functools.partial(balance_of, layer)), torch.optim.SGD(layer.parameters(), 1.0)
    for _ in range(2):
        whole.load_state_dict(layer.state_dict())
        x, mask = padded(3, 9)
        losses = [run(tokens.clone().requires_grad_(), real) for tokens, real in zip(x, mask, strict=True)]
        layer.eval()(x[0] + 1, mask=mask[0], return_routing=True)  # which adds nothing
        layer.train()
        assert_close(losses[0], balance_of(whole, x[0], mask[0]))
        (sum(losses) / 3).backward()
        assert_close(layer.router.weight.grad, *torch.autograd.grad(balance_of(whole, x, mask), whole.router.weight))
        optimizer.step()
        optimizer.zero_grad()


@every_wrap
def test_checkpoints_and_compilers_repeat_noise_and_all_else(wrap):
    layer, (x, mask) = make(**EVERYTHING, noise=1.0, balance="sequence"), padded(3, 9)
    run = functools.partial(loss_of, layer, top_k=3, capacity_factor=0.5)
    assert_close(step(layer, WRAPS[wrap](run), x, mask), step(layer, run, x, mask), **CLOSE)
    assert layer.router.load.sum() == 2 * 3 * mask.sum()


@exhaustive
def test_one_graph_serves_every_layer_and_mask_and_follows_a_calls_options():
    run = compiled(loss_of, "eager", dynamic=True)
    for turn, call in enumerate(
        [{}, {}, {"top_k": 3, "capacity_factor": 0.5}, {"top_k": 2, "capacity_factor": math.inf}]
    ):
        layer, (x, mask) = make(**EVERYTHING, balance="global"), padded(3, 9 + 2 * turn)
        with torch.compiler.set_stance("fail_on_recompile" if turn == 1 else "default"):
            got = step(layer, functools.partial(run, layer), x, mask, **call)
        assert_close(got, step(layer, functools.partial(loss_of, layer), x, mask, **call), **CLOSE)


@pytest.mark.parametrize("factor", [1e30, math.inf])
def test_a_layers_huge_capacity_drops_nothing(factor):
    layer, (x, mask) = make(), padded(3, 9)
    expected = layer(x, mask=mask)
    layer.capacity_factor = factor
    assert torch.equal(layer(x, mask=mask), expected)


@pytest.mark.parametrize("balance", ["batch", "sequence", "global", "first_choice"])
def test_the_balance_loss_does_not_follow_the_default_dtype(balance):
    router, x = Router(H, E, K, balance=balance), torch.randn(140_000, H)  # more choices of each than fp16 can count
    expected = copy.deepcopy(router)(x, return_routing=True).balance_loss
    torch.set_default_dtype(torch.float16)
    try:
        assert torch.equal(router(x, return_routing=True).balance_loss, expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_noise_is_for_training_and_leaves_the_z_loss_alone():
    router, x = Router(H, E, K, noise=1.0), torch.randn(64, H)
    first, second = router(x, return_routing=True), router(x, return_routing=True)
    assert not first.ids.equal(second.ids)
    quiet = router.eval()(x, return_routing=True)
    assert_close(quiet.ids, (x @ router.weight.T).topk(K).indices)
    assert_close(first.z_loss, quiet.z_loss)


def test_a_cosine_gate_starts_at_its_temperature_and_stays_in_fp32():
    router = Router(H, E, K, cosine=8, temperature=0.25, device="meta").to_empty(device="cpu")
    router.reset_parameters()
    shapes = {key: list(value.shape) for key, value in router.state_dict().items()}
    assert shapes == {"weight": [E, 8], "log_scale": [1], "projection": [8, H], "projection_bias": [8]}
    assert router.log_scale.exp().item() == pytest.approx(4)
    x, narrow = torch.randn(9, H).bfloat16(), copy.deepcopy(router).bfloat16()
    with torch.autocast("cpu"):
        got = narrow(x)
    assert_close(got, narrow.float()(x.float()), rtol=0, atol=0)


def test_a_copy_has_a_global_batch_of_its_own_and_leaves_nothing_behind():
    layer, (x, mask) = make(balance="global"), padded(2, 9)
    balance_of(layer, x[0], mask[0])
    twin = pickle.loads(pickle.dumps(layer))
    assert_close(loss := balance_of(twin, x[1], mask[1]), balance_of(layer.eval(), x[1], mask[1]))
    ticket = int(twin.router._ticket)
    del twin
    gc.collect(1)
    loss.backward()
    assert ticket not in KNOWN


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(balance="seq"), "balance is 'seq'.*'sequence'"),
        (lambda: make(balance="load_importance"), "noise is 0.0, but must be above 0"),
        (lambda: make(noise=-1), "noise is -1"),
        (lambda: make(priority=True), "priority is True.*'score'"),
        (lambda: make(cosine=0), "cosine is 0"),
        (lambda: make(cosine=8, temperature=0.001), "temperature is 0.001"),
        (lambda: make()(torch.ones(2, 3, H), mask=torch.ones(3, 2).bool()), r"mask has shape \[3, 2\].*\[2, 3\]"),
        (lambda: make()(torch.ones(3, H), mask=torch.ones(3)), "mask has dtype torch.float32"),
        (lambda: make()(torch.ones(3, H), top_k=0), "top_k is 0"),
        (lambda: make()(torch.ones(3, H), top_k=5), "top_k is 5"),
        (lambda: make()(torch.ones(3, H), capacity_factor=0), "capacity_factor is 0"),
    ],
)
def test_bad_options_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@functools.cache
def grid(rows):
    return init_device_mesh("cpu", (rows, dist.get_world_size() // rows), mesh_dim_names=("dp", "ep"))


def by_hand(layer):
    router = Router(H, E, K, selection_bias=True)
    router.set_group(dist.group.WORLD)
    router.load[dist.get_rank()] = 1
    router.update_bias(1)
    assert router.selection_bias.tolist() == [-1, -1, -1, 1]  # of three ranks
    with pytest.raises(RuntimeError, match="set_group"):
        balance_of(layer, *padded(3))
    layer.router.set_group(dist.group.WORLD)
    for parameter in layer.parameters():
        parameter.register_post_accumulate_grad_hook(lambda done: dist.all_reduce(done.grad, dist.ReduceOp.AVG))
    return layer


def with_fsdp(layer):
    shard_experts(layer, grid(2)["ep"])
    fully_shard(layer.experts, mesh=grid(2)["dp"])
    return fully_shard(layer, mesh=grid(2))


JOINS = {
    "ddp": DistributedDataParallel,
    "by_hand": by_hand,
    "sharded": lambda layer: DistributedDataParallel(shard_experts(layer, grid(1)["ep"])),
    "fsdp": with_fsdp,
}


def as_one_process(join, wrap):
    """Ranks have unequal numbers of real tokens, and the last has none."""
    layer, world, rank = (
        make(balance="global", cosine=8, noise=1e-9, shared_intermediate=16),
        dist.get_world_size(),
        dist.get_rank(),
    )
    whole, (x, mask) = copy.deepcopy(layer), padded(world, 9)
    whole.router.balance, mask[-1] = "batch", False

    def run(module, x, mask, top_k, share):
        y, routing = module(x, mask=mask, top_k=top_k, return_routing=True)
        return y.square().sum() / share + routing.balance_loss

    if wrap == "compiled":
        layer.compile(backend="aot_eager", fullgraph=True)
    joined = JOINS[join](layer)
    ours = functools.partial(run, joined)
    ours = checkpointed(ours) if wrap == "checkpoint" else ours
    for top_k in (3, 3 if wrap == "compiled" else 1):
        loss, _, *grads = step(layer, ours, x[rank], mask[rank], top_k, 1)
        expected, _, *expected_grads = step(whole, functools.partial(run, whole), x, mask, top_k, world)
        dist.all_reduce(loss)
        assert_close([loss / world, *grads], [expected, *expected_grads], **CLOSE)


@pytest.mark.parametrize(
    ("world", "join", "wrap"),
    [
        pytest.param(2, "ddp", "plain", marks=exhaustive),
        pytest.param(3, "by_hand", "checkpoint", marks=exhaustive),
        pytest.param(2, "sharded", "compiled", marks=exhaustive),
        pytest.param(4, "fsdp", "checkpoint", marks=exhaustive),
    ],
)
def test_ranks_get_the_loss_and_gradients_of_one_process(world, join, wrap):
    ranks.run(world, as_one_process, join, wrap, timeout=300)


def same_tokens():
    x = torch.randn(12, H)
    for part, options in [("", {"replicated": True}), ("experts", {"split": "intermediate"})]:
        whole = make(noise=1.0)
        layer = copy.deepcopy(whole)
        shard_experts(torch.nn.ModuleList([layer.get_submodule(part)]), grid(1)["ep"], **options)
        torch.nn.ModuleList([layer.router])  # neither list lasts, and this one has no experts

        def seeded(x, layer=layer):
            torch.manual_seed(1 + dist.get_rank())
            return checkpoint(loss_of, layer, x, use_reentrant=False)

        assert_close(step(layer, seeded, x)[:3], step(whole, functools.partial(loss_of, whole), x)[:3], **CLOSE)


@exhaustive
def test_ranks_with_the_same_tokens_take_the_same_noise_whatever_their_seeds():
    ranks.run(2, same_tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("balance", ["batch", "sequence", "global", "first_choice", "load_importance"])
def test_nothing_waits_for_the_device(device, balance):
    layer, (x, mask) = make(**EVERYTHING, noise=0.1, balance=balance, device=device), padded(3, 9, device=device)
    expected = step(layer, functools.partial(loss_of, layer), x, mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step(layer, functools.partial(loss_of, layer), x, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_checkpoint_in_or_around_inductors_code_repeats_its_noise(device):
    layer, (x, mask) = make(noise=1.0, balance="global", device=device), padded(3, 9, device=device)
    plain = functools.partial(loss_of, layer)
    expected = step(layer, run := compiled(plain, "inductor"), x, mask)
    assert_close(step(layer, checkpointed(run), x, mask), expected, **CLOSE)
    assert_close(step(layer, compiled(checkpointed(plain), "inductor"), x, mask), expected, **CLOSE)
