"""Recording and replaying routing, and routers on `anymoe.route`."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import anymoe
import ranks
from anymoe.models.routers import formula_of, replace_router

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPS = {"n_routed_experts": 8, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 1}
GROUPS |= {"first_k_dense_replace": 1, "num_hidden_layers": 3, "routed_scaling_factor": 2.5}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 16}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "deepseek_v2": GROUPS | LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": GROUPS | LATENT,
    "glm4_moe": GROUPS | {"n_group": 1, "norm_topk_prob": False},
    "olmoe": {"num_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "sliding_window": 4},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 16},
}
pytestmark = pytest.mark.filterwarnings("ignore:`(gradient_checkpointing_enable|past_key_values)` is deprecated")
slow = pytest.mark.exhaustive
families = pytest.mark.parametrize("family", ["qwen3_moe", *(pytest.param(f, marks=slow) for f in list(FAMILIES)[1:])])
kinds = pytest.mark.parametrize("reentrant", [False, True])
TOKENS = torch.randint(3, 64, (2, 6), generator=torch.Generator().manual_seed(0))


def build(family="qwen3_moe", **changes):
    config = AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1 or name.endswith("bias"):
            tensor.normal_(std=0.2)
    return model.eval()


def routers(model):
    return [module for name, module in model.named_modules() if name.endswith((".gate", ".router"))]


def record(model, *args, **kwargs):
    with anymoe.record_routing(model) as recorded:
        model(*args, **kwargs)
    return recorded.ids


def random_ids(tokens=6):
    return torch.rand(2, 2, tokens, 8).argsort()[..., :2]


def loss(model):
    return model(TOKENS, labels=TOKENS, use_cache=False).loss


def gradients(model, total):
    model.zero_grad()
    total.backward()
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


@families
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replaying_a_models_own_routing_changes_no_bit(family, dtype):
    model = build(family).to(dtype)
    ids = record(model, TOKENS)
    assert (ids.shape, ids.dtype) == ((2, 2, 6, 2), torch.int64)
    with anymoe.replay_routing(model, ids):
        logits = model(TOKENS).logits
    assert logits.equal(model(TOKENS).logits)


@families
def test_replay_is_the_stock_router_with_its_choice_forced(family, monkeypatch):
    model, ids = build(family), random_ids()
    with anymoe.replay_routing(model, ids.to(torch.uint8)):
        total = loss(model)
    got = gradients(model, total)
    assert all(router.weight.grad.any() for router in routers(model))
    with anymoe.replay_routing(anymoe.patch(patched := copy.deepcopy(model)), ids):
        assert_close(loss(patched), total)
        assert record(patched, TOKENS).sort().values.equal(ids.sort().values)

    queue, topk = list(ids.flatten(1, 2)), torch.topk

    def forced(scores, k, dim=-1, **options):
        if scores.shape != (12, 8):
            return topk(scores, k, dim, **options)
        return scores.gather(1, queue[0]), queue.pop(0)

    monkeypatch.setattr(torch, "topk", forced)
    monkeypatch.setattr(torch.Tensor, "topk", forced)
    for router in routers(model):
        router.topk_method = "greedy"  # DeepSeek V2 would zero the scores outside its own groups
    expected = loss(model)
    assert not queue
    assert_close(total, expected)
    assert_close(got, gradients(model, expected))


def test_router_logits_still_give_the_auxiliary_loss():
    model = build()
    free = model(TOKENS, output_router_logits=True)
    with anymoe.replay_routing(model, random_ids()):
        replayed = model(TOKENS, output_router_logits=True)
    assert replayed.router_logits[0].equal(free.router_logits[0])
    replayed.aux_loss.backward()
    assert all(router.weight.grad.any() for router in routers(model))


def test_experts_whose_scores_underflow_still_share_the_weight():
    model = build()
    for router in routers(model):
        router.weight.data *= 1000
    with anymoe.replay_routing(model, random_ids()):
        assert all(grad.isfinite().all() for grad in gradients(model, loss(model)))


MODES = {
    "sample": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "beams that end": {"num_beams": 4, "num_return_sequences": 4, "sequence_bias": [[[2], 1.5]]},
    "no cache": {"use_cache": False},
    "beams, no cache": {"num_beams": 3, "use_cache": False, "return_dict_in_generate": True},
    "static": {"cache_implementation": "static"},
    "lookup": {"prompt_lookup_num_tokens": 3},
}


@pytest.mark.parametrize(
    ("family", "mode"),
    [("qwen3_moe", mode) for mode in MODES]
    + [pytest.param(family, mode, marks=slow) for family in list(FAMILIES)[1:] for mode in ("sample", "beams")],
)
def test_the_record_of_generate_follows_the_returned_sequences(family, mode):
    model, prompt = build(family), TOKENS.clone()
    prompt[1, :2] = 0
    prompt = prompt[:1].repeat(1, 2) if mode == "lookup" else prompt
    options = {"attention_mask": prompt != 0, "max_new_tokens": 6, "suppress_tokens": [0]} | MODES[mode]
    torch.manual_seed(1)
    with anymoe.record_routing(model) as recorded:
        result = model.generate(prompt, **options)
    torch.manual_seed(1)
    plain = model.generate(prompt, **options)
    sequences = getattr(result, "sequences", result)
    assert type(result) is type(plain)
    assert sequences.equal(getattr(plain, "sequences", plain))
    if mode == "beams that end":
        assert len((sequences == 2).sum(1).unique()) > 1
    mask = (sequences != 0) & ((sequences == 2).cumsum(1) == 0)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    again, real = record(model, sequences, **inputs), mask[:, :-1]
    assert recorded.ids.shape == again[:, :, :-1].shape
    assert recorded.ids[:, real].sort().values.equal(again[:, :, :-1][:, real].sort().values)


def test_the_token_after_the_ids_is_routed_freely():
    model, ids = build(), random_ids(5)
    with anymoe.record_routing(model) as recorded, anymoe.replay_routing(model, ids):
        logits = model(TOKENS, output_router_logits=True).router_logits
    assert recorded.ids[:, :, :5].equal(ids)
    assert recorded.ids[:, :, 5].equal(torch.stack(logits).view(2, 2, 6, 8)[:, :, 5].topk(2).indices)


def test_generate_replays_through_its_cache():
    model, ids = build(), random_ids(9)
    with anymoe.replay_routing(model, ids):
        with anymoe.record_routing(model) as recorded:
            model.generate(TOKENS, max_new_tokens=4, min_new_tokens=4)
        with pytest.raises(ValueError, match="num_beams is 2"):
            model.generate(TOKENS, num_beams=2)
        with pytest.raises(ValueError, match="guidance_scale is 2"):
            model.generate(TOKENS, guidance_scale=2)
    assert recorded.ids.equal(ids)


@kinds
@pytest.mark.parametrize("how", ["transformers", "wrapper"])
def test_each_recomputation_replays_the_ids_of_its_own_pass(how, reentrant):
    model, first, second = build().train(), random_ids(), random_ids(5)

    def step():
        ids = first.clone()
        with anymoe.replay_routing(model, ids), anymoe.record_routing(model) as recorded:
            total = loss(model)
        ids.zero_()
        total = total + 2 * loss(model)
        with anymoe.replay_routing(model, second):
            total = total + 3 * loss(model)
        with anymoe.replay_routing(model, random_ids()), anymoe.record_routing(model) as idle:
            found = gradients(model, total)
        assert recorded.ids.equal(first)
        with pytest.raises(RuntimeError, match="nothing is recorded"):
            idle.ids.sum()
        return found

    expected = step()
    if how == "transformers":
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        for layer in model.model.layers:
            layer.mlp = checkpoint_wrapper(layer.mlp, CheckpointImpl["REENTRANT" if reentrant else "NO_REENTRANT"])
    assert_close(step(), expected)
    assert not any(router._forward_hooks for router in routers(model))
    assert "forward" not in vars(model.model)


@kinds
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpoint_that_cannot_be_replayed_is_an_error(reentrant):
    model = build().train().requires_grad_(False)
    block = model.model.layers[1].mlp
    block.experts.requires_grad_(True)
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=reentrant)
    ids = record(model, TOKENS)
    with pytest.raises(RuntimeError, match="checkpoint"):  # noqa: PT012
        with anymoe.replay_routing(model, ids):
            total = loss(model)
        total.backward()


@slow
@kinds
@pytest.mark.parametrize("more", [{}, {"modules_to_save": ["gate"]}, {"target_parameters": ["gate.weight"]}])
def test_peft(more, reentrant):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False, **more)
    model, ids = peft.get_peft_model(build(), config), random_ids()
    with anymoe.record_routing(model) as recorded:
        sequences = model.generate(input_ids=TOKENS, max_new_tokens=3, min_new_tokens=3, num_beams=2)
    assert recorded.ids.equal(record(model, sequences[:, :-1]))
    with anymoe.replay_routing(model.train(), ids):
        assert record(model, TOKENS).equal(ids)
        expected = gradients(model, loss(model))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        total = loss(model)
    assert_close(gradients(model, total), expected)


def under_ddp():
    torch.manual_seed(0)
    model, ids = anymoe.patch(build()).train(), [random_ids(), random_ids()]
    total = 0
    for one in ids:
        with anymoe.replay_routing(model, one):
            total = total + loss(model) / 2
    expected, mine = gradients(model, total), ids[torch.distributed.get_rank()]
    model.gradient_checkpointing_enable()
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    with anymoe.replay_routing(ddp, mine), anymoe.record_routing(ddp) as recorded:
        total = loss(ddp)
    assert_close(gradients(ddp, total), expected)
    assert recorded.ids.equal(mine)


@slow
def test_ddp():
    ranks.run(2, under_ddp)


@slow
def test_blocks_that_were_compiled_before_replay_too():
    model, ids = anymoe.patch(build()).train(), random_ids()
    with anymoe.replay_routing(model, ids):
        expected = gradients(model, loss(model))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    for layer in model.model.layers:
        layer.mlp.compile(backend="eager", fullgraph=True)
    gradients(model, loss(model))
    with anymoe.replay_routing(model, ids):
        total = loss(model)
    assert_close(gradients(model, total), expected)


def test_beams_from_embeddings_are_recorded_with_their_prompt():
    model = build()
    with anymoe.record_routing(model) as recorded:
        new = model.generate(inputs_embeds=model.model.embed_tokens(TOKENS), num_beams=2, max_new_tokens=3)
    assert recorded.ids.equal(record(model, torch.cat([TOKENS, new[:, :-1]], 1)))


def test_what_does_not_fit_is_refused_before_it_runs():
    model, ids = build(), random_ids()
    model.model.embed_tokens.register_forward_hook(lambda *_: pytest.fail("it ran"))
    for wrong, error, message in [
        (ids.float(), TypeError, "integers"),
        (ids > 0, TypeError, "integers"),
        (ids.tolist(), TypeError, "a list"),
        (ids[0], ValueError, r"must have \[2, batch, tokens, 2\]"),
        (ids[:1], ValueError, "shape"),
        (ids[..., :1], ValueError, "shape"),
        (ids * 0 + 8, ValueError, "has 8, but must be from 0 to 7"),
        (ids * 0 - 1, ValueError, "has -1"),
        (ids[:, :1], ValueError, "must have 1 of 6"),
        (random_ids(4), ValueError, "must have 2 of 4"),
        (random_ids(7), ValueError, "must have 2 of 7"),
    ]:
        with pytest.raises(error, match=message), anymoe.replay_routing(model, wrong):
            model(TOKENS)


def test_a_block_records_one_batch_from_its_start():
    model = build()
    with anymoe.record_routing(model) as recorded:
        cache = model(TOKENS[:, :4]).past_key_values
        model(TOKENS[:, 4:], past_key_values=cache)
        with pytest.raises(ValueError, match="second batch"):
            model(TOKENS)
        with pytest.raises(RuntimeError, match="outside to be copied"):
            copy.deepcopy(model)
    assert recorded.ids.equal(record(model, TOKENS))
    with pytest.raises(ValueError, match="the cache holds 6 tokens"):
        record(model, TOKENS, past_key_values=cache)
    with pytest.raises(TypeError, match="the cache is a list"):
        record(model, TOKENS, past_key_values=[])


def test_other_routers_are_refused_and_left_alone():
    altered, subclassed = build(), build()
    router = routers(altered)[1]
    router.forward = functools.partial(router.forward)

    class Doubled(type(router)):
        def forward(self, x):
            return super().forward(2 * x)

    routers(subclassed)[1].__class__ = Doubled
    for model in altered, subclassed, build("llama"), torch.nn.Linear(1, 1):
        for block in anymoe.record_routing(model), anymoe.replay_routing(model, random_ids()):
            with pytest.raises(ValueError, match="anymoe knows"), block:
                pytest.fail("it was entered")
    for router in routers(altered)[1], routers(subclassed)[1], routers(build("deepseek_v3", num_experts_per_tok=5))[0]:
        stock = type(router)
        replace_router(router)
        assert type(router) is stock


def dense(router, outputs):
    """The logits, and each expert's weight."""
    named = dict(zip(formula_of(router).outputs, outputs, strict=True))
    if "scores" in named:
        return named["logits"], named["scores"]
    return named["logits"], named["weights"].new_zeros(named["logits"].shape).scatter(1, named["ids"], named["weights"])


@families
@pytest.mark.parametrize("mode", ["fp32", "bf16", "autocast"])
def test_a_replaced_router_equals_the_stock_one(family, mode, device):
    dtype = torch.bfloat16 if mode == "bf16" else torch.float32
    stock = routers(build(family))[0].to(device, dtype)
    replace_router(ours := copy.deepcopy(stock))
    assert type(ours) is not type(stock)
    x = torch.randn(24, 32).to(device, dtype)
    with torch.autocast(device.type, torch.bfloat16) if mode == "autocast" else contextlib.nullcontext():
        outputs = ours(x), stock(x)
    assert [(t.dtype, t.shape) for t in outputs[0]] == [(t.dtype, t.shape) for t in outputs[1]]
    (logits, got), (stock_logits, expected) = dense(ours, outputs[0]), dense(stock, outputs[1])
    assert logits.equal(stock_logits)
    same = ((got > 0) == (expected > 0)).all(1)
    assert same.sum() >= (24 if mode == "fp32" else 21)  # 16 bits have ties
    tolerance = 1e-5 if mode == "fp32" else 3e-2
    assert_close(got[same], expected[same], rtol=tolerance, atol=0)
    grad = torch.randn_like(got) * same[:, None]
    got.backward(grad)
    expected.backward(grad)
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert (mine.grad - theirs.grad).norm() <= tolerance * theirs.grad.norm()


@families
def test_patch_moves_the_routers_unless_told_not_to(family):
    stock = type(routers(build(family))[0])
    assert [type(router) is stock for router in routers(anymoe.patch(build(family)))] == [False, False]
    assert [type(router) for router in routers(anymoe.patch(build(family), routers=False))] == [stock, stock]


@families
def test_a_replaced_router_keeps_its_state_hooks_and_pickling(family):
    model, seen = build(family), []
    state, expected, ids = model.state_dict(keep_vars=True), model(TOKENS).logits, record(model, TOKENS)
    first, second = routers(model)
    add_hook_to_module(first, ModelHook())
    with second.register_forward_hook(lambda *_: seen.append(1)):
        for module in [*model.modules()] * 2:
            replace_router(module)
        assert_close(model(TOKENS).logits, expected)
    assert seen == [1]
    assert first._old_forward.__func__ is type(second).forward
    assert {k: id(v) for k, v in model.state_dict(keep_vars=True).items()} == {k: id(v) for k, v in state.items()}
    x, loaded = torch.randn(3, 32), pickle.loads(pickle.dumps(second))
    assert type(loaded) is type(second)
    assert_close(loaded(x), second(x))
    assert len(loaded.double()(x.double())[0]) == 3  # by the stock code
    with anymoe.replay_routing(model, ids):
        assert model(TOKENS).logits.equal(expected)


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_replaced_router_compiles_whole(family):
    torch.compiler.reset()
    replace_router(router := routers(build(family))[0])
    x = torch.randn(5, 32)
    assert_close(torch.compile(router, fullgraph=True, backend="aot_eager")(x), router(x))


@pytest.mark.hub
@slow
@torch.no_grad()
def test_granite_in_bf16_takes_the_experts_that_it_generated_with():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model, taken = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=6), []
    prompt = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    with anymoe.record_routing(model) as recorded:
        sequences = model.generate(**prompt, max_new_tokens=12, min_new_tokens=12)
    for layer in model.model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[1]))
    with anymoe.replay_routing(model, recorded.ids):
        model(sequences)
    assert torch.stack(taken)[:, :-1].equal(recorded.ids[:, 0])
