import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import anymoe.nn.stacks

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DEEPSEEK = {
    "n_routed_experts": 4,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 0,
    "n_group": 2,
    "topk_group": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
FAMILIES = {
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "granitemoe": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 16},
    "glm4_moe": {"n_routed_experts": 4, "moe_intermediate_size": 32, "head_dim": 16},
    "olmoe": {"num_experts": 4},
    "jetmoe": {"num_local_experts": 4, "kv_channels": 16, "num_attention_heads": 4},
    "llama": {},
}


@pytest.fixture
def tiny_config():
    return lambda family, **changes: AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)


@pytest.fixture
def tiny(tiny_config):
    """Builds a small random model that runs transformers' own loop over the experts."""

    def build(family, **changes):
        model = AutoModelForCausalLM.from_config(tiny_config(family, **changes), experts_implementation="eager")
        for parameter in model.parameters():
            if parameter.ndim > 1:  # some routers and all expert biases start at zero
                torch.nn.init.normal_(parameter, std=0.2)
        return model.eval()

    return build


@pytest.fixture
def calls(monkeypatch):
    """The `activation` of each call that models make to `anymoe.experts`."""
    seen = []

    def spy(*args, **kwargs):
        seen.append(kwargs["activation"])
        return anymoe.experts(*args, **kwargs)

    monkeypatch.setattr(anymoe.nn.stacks, "experts", spy)
    return seen
