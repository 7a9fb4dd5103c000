"""Granite 3.1 1B: its real weights, and its real size."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, GraniteMoeConfig

import anymoe
from anymoe.ops.experts import autograd

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def row_errors(got, exact):
    return (got.double() - exact.double()).norm(dim=-1) / exact.double().norm(dim=-1)


def loop(x, ids, weights, gate_up, down):
    y = torch.zeros_like(x)
    for expert in ids.unique():
        token, slot = torch.where(ids == expert)
        gate, up = F.linear(x[token], gate_up[expert].to(x.dtype)).chunk(2, -1)
        y[token] += F.linear(F.silu(gate) * up, down[expert].to(x.dtype)) * weights[token, slot, None].to(x.dtype)
    return y


@pytest.mark.hub
@torch.no_grad()
def test_real_first_layer_on_real_activations(device):
    model = AutoModel.from_pretrained(GRANITE, num_hidden_layers=1, experts_implementation="eager")
    block, seen = model.layers[0].block_sparse_moe, []
    block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    model(**AutoTokenizer.from_pretrained(GRANITE)("The capital of France is", return_tensors="pt"))
    x, block = seen[0].to(device), block.to(device)
    gate_up, down = block.experts.gate_up_proj, block.experts.down_proj
    assert x.dtype == gate_up.dtype == torch.bfloat16

    logits = x.float() @ block.router.weight.float().T
    ids, weights = anymoe.route(logits, 8, renormalize=True)
    best, best_ids = logits.double().topk(8)
    assert ids.equal(best_ids)
    torch.testing.assert_close(weights, best.softmax(-1).float())

    exact = loop(x.double(), ids, weights, gate_up, down)
    allowed = 2 * row_errors(loop(x, ids, weights, gate_up, down), exact)
    assert (row_errors(anymoe.experts(x, ids, weights, gate_up, down), exact) <= allowed).all()


def real_size(device):
    config = GraniteMoeConfig(
        vocab_size=49155,
        hidden_size=1024,
        intermediate_size=512,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
        attention_multiplier=0.015625,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        logits_scaling=6.0,
        tie_word_embeddings=True,
    )
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager").eval()


@pytest.mark.gpu
def test_a_model_of_the_real_size_trains_through_a_few_plans(device):
    def losses(model):
        optimizer, found = torch.optim.AdamW(model.train().parameters(), 3e-4), []
        for length in range(300, 312):  # a new token count in every step
            tokens = torch.arange(length, device=device)[None] * 7 % 50
            found.append(model(tokens, labels=tokens).loss)
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(found).detach()

    model = real_size(device)
    for name, parameter in model.named_parameters():  # so that the loss can fall through the experts alone
        parameter.requires_grad_("block_sparse_moe" in name)
    stock = copy.deepcopy(model)
    stock.set_experts_implementation("grouped_mm")
    ours, theirs = losses(anymoe.patch(model)), losses(stock)
    assert ours[-1] < ours[0] - 0.5
    assert (ours - theirs).abs().max() < 0.1 * (theirs[0] - theirs[-1])
    assert len(autograd.whole._step.plans) == 1


@pytest.mark.gpu
@torch.no_grad()
def test_a_model_of_the_real_size_generates(device, calls):
    model = real_size(device)
    config, prompt = model.config, torch.randint(3, model.config.vocab_size, (1, 48), device=device)

    options = {"max_new_tokens": 8, "min_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    out = anymoe.patch(model).generate(prompt, do_sample=False, **options)
    assert len(calls) == 8 * config.num_hidden_layers

    def eager_logits():
        return model(out.sequences[:, :-1], logits_to_keep=8).logits[0]

    model.set_experts_implementation("eager")
    eager = eager_logits()
    model.float()
    exact = eager_logits()
    assert len(calls) == 8 * config.num_hidden_layers
    # Rounding flips a near tie between experts here and there, so a row is held to eager's worst, not its own.
    allowed = 2 * row_errors(eager, exact).max()
    assert row_errors(torch.cat(out.logits), exact).max() <= allowed

    for layer in model.model.layers:  # the experts must matter to the logits, or the above shows nothing
        layer.block_sparse_moe.experts.down_proj.zero_()
    assert row_errors(eager_logits(), exact).min() > 2 * allowed
