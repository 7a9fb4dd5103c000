"""Adapters on sharded experts, ours and PEFT's, against one process that takes all ranks' batches."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel.test_shard_trainer import TEXT, write
from parallel.test_shard_wrappers import CPU, STEPS, TOKENS, H, adam, build, compare, everyone, full, grid, train
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import anymoe
import ranks
from anymoe.nn import add_adapters, load_adapters, save_adapters
from anymoe.parallel import shard_experts
from anymoe.parallel.sharded import own_tokens

peft = pytest.importorskip("peft")
ranks.preload("peft")
exhaustive = pytest.mark.exhaustive
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-5)
WAYS = [{}, {"replicated": True}, {"split": "intermediate"}]


def with_adapters(model):
    torch.manual_seed(1)
    add_adapters(model, 3, alpha=5, freeze=False)
    for weight in model[1].experts.adapter.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return model


def ours(folder, packed, device=CPU, first=False, compiled=False, own=False, **options):
    """With the same tokens, nothing wraps the model."""
    whole = build(packed, device)
    model, same = copy.deepcopy(whole), not own and (options.get("replicated") or "split" in options)
    shard = functools.partial(shard_experts, mesh=everyone(device), **options)
    model = shard(with_adapters(model)) if first else with_adapters(shard(model))
    with_adapters(whole)
    batches = torch.randn(STEPS if device == CPU and not options.get("capacity") else 1, 2, 2, TOKENS, H).to(device)
    wrapped = model if same else DistributedDataParallel(model)
    if compiled:
        model[1].compile(fullgraph=True, backend="aot_eager")
    with own_tokens(model) if own else contextlib.nullcontext():
        got = train(wrapped, adam(model), batches if same else batches[:, :, dist.get_rank()])
    compare(got, train(whole, adam(whole), batches))
    save_adapters(model, folder / "adapters")
    load_adapters(again := build(packed), folder / "adapters")
    assert_close(again[1].experts.adapter.state_dict(), whole[1].experts.adapter.cpu().state_dict())
    load_adapters(model, folder / "adapters")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("way", WAYS, ids=str)
def test_our_adapters_train_as_in_one_process(tmp_path, way, packed):
    ranks.run(2, ours, tmp_path, packed, first=packed, **way)


@exhaustive
@pytest.mark.kernels
@pytest.mark.parametrize("way", [*WAYS[::2], {"split": "intermediate", "own": True}], ids=str)
def test_over_the_peer_transport(tmp_path, device, way):
    ranks.run(2, ours, tmp_path, False, device, transport="peer", capacity=128, timeout=300, **way)


@exhaustive
@pytest.mark.parametrize("way", WAYS[::2], ids=str)
def test_compiled(tmp_path, way):
    ranks.run(2, ours, tmp_path, False, compiled=True, **way)


def idle(device):
    whole = with_adapters(build(device=device).requires_grad_(False))[1].experts
    model = DistributedDataParallel(shard_experts(copy.deepcopy(whole), everyone(device)))
    x, ids = torch.randn(2, TOKENS, H).to(device), torch.tensor([0, 1], device=device).expand(2, TOKENS, 2)
    for module, rows in ((whole, slice(None)), (model, dist.get_rank())):
        module(x[rows], ids[rows], torch.ones_like(x[rows, :, :2])).square().mean().backward()
    assert_close(*([weight.grad for weight in each.adapter.parameters()] for each in (model.module, whole)))


@exhaustive
def test_a_rank_whose_experts_get_no_tokens_takes_part(device):
    ranks.run(2, idle, device)


def ours_under_fsdp(packed, dp):
    whole, mesh = build(packed), grid(dp)
    model = with_adapters(shard_experts(copy.deepcopy(whole), mesh["ep"]))
    with_adapters(whole)
    fully_shard(model[1].experts.adapter, mesh=mesh)
    fully_shard(model[1].experts, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh)
    batches = torch.randn(STEPS, 1, mesh.size(), TOKENS, H)
    compare(train(model, adam(model), batches[:, :, dist.get_rank()]), train(whole, adam(whole), batches))


@exhaustive
@pytest.mark.parametrize(("world", "dp", "packed"), [(2, 1, True), (4, 2, False)])
def test_our_adapters_under_fsdp(world, dp, packed):
    ranks.run(world, ours_under_fsdp, packed, dp)


def broadcasts():
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(with_adapters(build(packed=True)))
    codes = model.module[1].experts.down_proj.codes
    first = codes.tolist()
    codes.fill_(dist.get_rank())
    for _ in range(2):
        model(torch.randn(TOKENS, H)).sum().backward()
    return first, codes.unique().item()


def test_ddp_broadcasts_packed_weights_once():
    (first, zero), (second, one) = ranks.run(2, broadcasts)
    assert first == second
    assert (zero, one) == (0, 1)


def adapt(model, **options):
    torch.manual_seed(1)
    targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["o_proj"]}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets | options))


def step(model, rows):
    model.zero_grad()
    model(input_ids=rows).logits.square().mean().backward()
    return [full(weight.grad) for weight in model.parameters() if weight.requires_grad]


def pefts(folder, quantize, dp=None, **way):
    load = functools.partial(anymoe.load, folder / "base", quantize=quantize)
    whole, rank = adapt(load()), dist.get_rank()
    model = wrapped = adapt(load(mesh=everyone() if dp is None else grid(dp)["ep"], **way))
    if dp is not None:
        layer = model.get_base_model().model.layers[0]
        fully_shard(layer.mlp.experts.get_base_layer(), mesh=grid(dp)["dp"])
        fully_shard(layer, mesh=grid(dp))
        fully_shard(model, mesh=grid(dp))
    elif not way:
        wrapped = DistributedDataParallel(model)
    rows = TEXT[: dist.get_world_size()]
    assert_close(step(wrapped, rows if way else rows[rank, None]), step(whole, rows))

    if rank == 0 or dp is not None:  # as PEFT's users do
        model.save_pretrained(folder / "many", is_main_process=rank == 0)
    if rank == 0:
        whole.save_pretrained(folder / "one")
        assert_close(*(load_file(folder / name / "adapter_model.safetensors") for name in ("many", "one")))
    dist.barrier()
    opened = anymoe.load(folder / "many", quantize=quantize, mesh=everyone(), **way)
    assert_close(opened(input_ids=rows).logits, whole(input_ids=rows).logits)


@exhaustive
@pytest.mark.parametrize("quantize", [None, "nvfp4"])
@pytest.mark.parametrize(
    ("family", "way"),
    [
        *(("gpt_oss", way) for way in WAYS),
        *(("llama4_text", way) for way in WAYS[::2]),
        ("qwen3_moe", {"split": "intermediate"}),
        ("qwen3_moe", {"dp": 1}),
    ],
    ids=str,
)
def test_peft_has_one_processes_gradients_and_files(tmp_path, family, way, quantize):
    write(tmp_path / "base", family, intermediate_size=48, moe_intermediate_size=48)  # three blocks, for two ranks
    ranks.run(2, pefts, tmp_path, quantize, **way)


def other_orders(folder):
    """PEFT before `shard_experts`; FSDP2 without it; and transformers' own way to hold an adapter."""
    mine, expected = TEXT[dist.get_rank(), None], step(adapt(anymoe.load(folder)), TEXT[:2])
    assert_close(step(DistributedDataParallel(shard_experts(adapt(anymoe.load(folder)), everyone())), mine), expected)
    for quantize in (None, "nvfp4"):
        whole, model = (adapt(anymoe.load(folder, quantize=quantize)) for _ in range(2))
        fully_shard(model.get_base_model().model.layers[0].mlp.experts.get_base_layer(), mesh=everyone())
        assert_close(step(fully_shard(model, mesh=everyone()), mine), step(whole, TEXT[:2]))
    model = anymoe.load(folder, quantize="nvfp4", mesh=everyone(), split="intermediate")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=[], target_parameters=["down_proj"]))
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "lora")
        saved = load_file(folder / "lora" / "adapter_model.safetensors")
        assert [list(tensor.shape) for tensor in saved.values()] == [[8, 32], [32, 8]]


@exhaustive
def test_other_orders_and_wrappers(tmp_path):
    write(tmp_path, "qwen3_moe", moe_intermediate_size=32)
    ranks.run(2, other_orders, tmp_path)


def dropping(folder, **way):
    model = adapt(anymoe.load(folder, mesh=everyone(), **way), lora_dropout=0.5)
    without = step(model.eval(), TEXT[:2])
    return [(grad - other).tolist() for grad, other in zip(step(model.train(), TEXT[:2]), without, strict=True)]


@exhaustive
@pytest.mark.parametrize("way", WAYS[1:], ids=str)
def test_dropout_leaves_ranks_with_the_same_tokens_in_step(tmp_path, way):
    write(tmp_path, "qwen3_moe", num_hidden_layers=2)
    first, second = ranks.run(2, dropping, tmp_path, **way)
    assert first == second
    assert all(map(any, first))


def refusals(folder):
    load = functools.partial(anymoe.load, folder, mesh=everyone())
    for options in ({"bias": "all"}, {"modules_to_save": ["mlp"]}, {"target_parameters": ["down_proj_bias"]}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} .* sharded"):
            adapt(load(), **options)
    model = adapt(load())
    for merge in (model.merge_adapter, model.merge_and_unload):
        with pytest.raises(ValueError, match="merging needs them whole"):
            merge()
    assert not model.get_model_status().merged_adapters
    with mock.patch.object(model.config, "_experts_implementation_internal", "eager"):  # noqa: SIM117
        with pytest.raises(ValueError, match="only anymoe runs"):
            model(input_ids=TEXT[:1])

    model = adapt(load(quantize="nvfp4", split="intermediate"), lora_dropout=0.1).train()
    with pytest.raises(ValueError, match="unequal parts"):
        model(input_ids=TEXT[:1])

    # FSDP2 would average these adapters only among ranks that have the same experts.
    model = adapt(anymoe.load(folder, mesh=grid(1)["ep"]))
    fully_shard(model.get_base_model().model.layers[0].mlp.experts, mesh=grid(1)["dp"])
    step(fully_shard(model, mesh=grid(1)), TEXT[dist.get_rank(), None])
    with pytest.raises(ValueError, match=r"experts.*lora_.* differs between ranks.*whole mesh"):
        adam(model).step()


@exhaustive
def test_what_could_not_be_saved_or_kept_equal_is_refused(tmp_path):
    write(tmp_path, "gpt_oss", intermediate_size=48)
    ranks.run(2, refusals, tmp_path)
