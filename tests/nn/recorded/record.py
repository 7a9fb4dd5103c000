"""Records what Tutel and Megatron-Core compute on a CPU, for test_recorded.py. With both installed:

    python tests/nn/recorded/record.py

tutel.safetensors is from Tutel (Microsoft, MIT licence; github.com/microsoft/Tutel): `moe_layer.py` at e12920d,
`fast_dispatch.py` at 00b76fe, `losses.py` at 747ab11 and `cosine_top.py` at 1593472. Tutel is not on PyPI, so this ran
on a transcript of the branches that one process takes, with indexing in place of its C++ scatter and gather.

megatron.safetensors is from the routing functions of megatron-core 0.16.1 (NVIDIA, Apache 2.0 licence).
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

B, S, H, I, E, K = 3, 7, 8, 4, 4, 2  # noqa: E741
COSINE = {"type": "cosine_top", "proj_dim": 6}

# Tutel's gate, layer and call; then our layer and call.
TUTEL = {
    "default": ({}, {}, {}, {}, {}),
    "tight": ({"capacity_factor": 0.5}, {}, {}, {"capacity_factor": 0.5}, {}),
    "dropless": ({"capacity_factor": 0}, {}, {}, {"capacity_factor": None}, {}),
    "capped": ({"capacity_factor": -0.75}, {}, {}, {"capacity_factor": 0.75}, {}),
    "prescore": (
        {},
        {"is_postscore": False, "normalize_gate": False},
        {},
        {"weight_input": True, "renormalize": False},
        {},
    ),
    "noise": ({"gate_noise": 2.0}, {}, {}, {"noise": 2.0 / E}, {}),
    "cosine": (COSINE, {}, {}, {"cosine": 6}, {}),
    "cosine_clamped": (COSINE | {"init_t": 0.005}, {}, {}, {"cosine": 6}, {}),
    "priority": (
        {"capacity_factor": 0.5},
        {"batch_prioritized_routing": True},
        {},
        {"capacity_factor": 0.5, "priority": "score"},
        {},
    ),
    "swin": (
        COSINE | {"gate_noise": 1.0, "capacity_factor": 0.75},
        {"batch_prioritized_routing": True, "is_gshard_loss": False},
        {},
        {"cosine": 6, "noise": 1.0 / E, "capacity_factor": 0.75, "priority": "score", "balance": "load_importance"},
        {},
    ),
    "call": ({}, {}, {"top_k": 3, "capacity_factor": 0.7}, {}, {"top_k": 3, "capacity_factor": 0.7}),
    "call_dropless": (
        {"capacity_factor": 0.5},
        {},
        {"capacity_factor": 0},
        {"capacity_factor": 0.5},
        {"capacity_factor": math.inf},
    ),
    "call_one": ({}, {}, {"top_k": 1}, {"renormalize": False}, {"top_k": 1}),
}


def tutel():
    from tutel.moe import moe_layer

    for name, (gate, options, call, _, _) in TUTEL.items():
        torch.manual_seed(0)
        experts = {"type": "ffn", "num_experts_per_device": E, "hidden_size_per_expert": I, "activation_fn": F.relu}
        layer = moe_layer({"type": "top", "k": K} | gate, H, experts, **options)
        for parameter in layer.experts.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        x = (torch.randn(B, S, H) + 0.5).requires_grad_()
        torch.manual_seed(1)
        y = layer(x, **call)
        (y.square().mean() + y.l_aux).backward()
        yield from {f"{name}/x": x, f"{name}/x.grad": x.grad, f"{name}/y": y, f"{name}/l_aux": y.l_aux}.items()
        for key, parameter in layer.named_parameters():
            yield from {f"{name}/{key}": parameter, f"{name}/{key}.grad": parameter.grad}.items()


def megatron():
    from megatron.core.transformer.moe import moe_utils as theirs

    torch.manual_seed(0)
    logits, real = torch.randn(B, 8, E) + torch.arange(E) / 2, torch.rand(B, 8) < 0.7
    yield from {"logits": logits, "real": real}.items()
    flat = logits.view(-1, E)

    def balance(logits, score, padding=None):
        chosen, scores = theirs.compute_routing_scores_for_aux_loss(logits, K, score, padding_mask=padding)
        return theirs.switch_load_balancing_loss_func(scores, chosen.sum(0), chosen.sum() / K, K, E, 1.0)

    for score in ("softmax", "sigmoid"):
        yield f"{score}/batch", balance(flat, score, ~real.flatten())
        yield f"{score}/sequence", torch.stack([balance(sequence, score) for sequence in logits]).mean()
        weights, chosen = theirs.topk_routing_with_score_function(flat, K, score_function=score)
        yield f"{score}/weights", theirs.apply_router_token_dropping(weights, chosen, K, 1.0, "probs")[0]
    yield "z", theirs.z_loss_func(flat, 1.0, ~real.flatten())


if __name__ == "__main__":
    for source in (tutel, megatron):
        tensors = {name: tensor.detach().clone() for name, tensor in source()}
        save_file(tensors, Path(__file__).with_name(f"{source.__name__}.safetensors"))
