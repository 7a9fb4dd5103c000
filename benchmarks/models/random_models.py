"""Models at full size with random weights."""

import torch
from transformers import AutoModelForCausalLM, GptOssConfig, Qwen3MoeConfig

import anymoe
from anymoe.formats import pack

QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
TINY = QWEN3_30B | {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "head_dim": 8}
TINY |= {"num_experts": 16, "moe_intermediate_size": 32}
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32, "intermediate_size": 2880, "eos_token_id": None}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GPU = DEVICE.type == "cuda"


def config_of(sizes):
    return (Qwen3MoeConfig if "moe_intermediate_size" in sizes else GptOssConfig)(**sizes)


def random_model(sizes):
    with DEVICE:
        return AutoModelForCausalLM.from_config(config_of(sizes), dtype=torch.bfloat16).eval()


def packed_model(sizes, format):
    """Built with slivers for experts, so that the bf16 ones never exist. Each is a copy of one random expert."""
    name = "moe_intermediate_size" if "moe_intermediate_size" in sizes else "intermediate_size"
    model, width = anymoe.patch(random_model(sizes | {name: 1})), sizes[name]
    for layer in model.model.layers:
        experts, H = layer.mlp.experts, model.config.hidden_size
        copies = torch.zeros(len(experts.down_proj), dtype=torch.long, device=DEVICE)
        for name, shape in (("gate_up_proj", (2 * width, H)), ("down_proj", (H, width))):
            one = pack(torch.randn(1, *shape, device=DEVICE) * model.config.initializer_range, format)
            delattr(experts, name)
            setattr(experts, name, one.select(experts=copies))
        if experts.has_bias:
            experts.gate_up_proj_bias.data = experts.gate_up_proj_bias.new_zeros(len(copies), 2 * width)
    return model
