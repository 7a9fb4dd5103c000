"""Things that users store. `python tests/stored/releases.py FOLDER` writes them with the anymoe that it imports.

Each `format_N` folder was written once, by the release that brought that format, and is never written again.
`format_1` is commit e6d33cf's, with PyTorch 2.11 and transformers 5.17. Beside the files, `results.safetensors` holds
what each model computed. The builders use only what the manual shows, so they mean the same in every release.
"""

import os
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh

import anymoe
from anymoe.formats import pack
from anymoe.nn import MoE, RMSNorm, add_adapters, save_adapters

FORMATS = ("nvfp4", "mxfp4", "fp8_block")
SPLITS = ("experts", "intermediate")


def randomize(module):
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if name.endswith(("selection_bias", "_b", "norm.weight")):
            tensor.detach().normal_(0, 0.3)
    return module


def plain():
    options = {"score": "sigmoid", "renormalize": True, "selection_bias": True, "bias": True, "capacity_factor": 4.0}
    layer = MoE(32, 8, 4, 2, shared_intermediate=4, activation=anymoe.Activation(limit=2.0), **options)
    return randomize(torch.nn.Sequential(OrderedDict(norm=RMSNorm(32), moe=layer)))


def packed(format):
    layer = MoE(32, 32, 2, 2)
    for name in ("gate_up_proj", "down_proj"):
        stack = pack(getattr(layer.experts, name).detach(), format)
        delattr(layer.experts, name)
        setattr(layer.experts, name, stack)
    return layer


def adapted(layer):
    add_adapters(layer, 2, alpha=3.0)
    return randomize(layer)


LAYERS = {
    "plain": plain,
    **{format: lambda format=format: packed(format) for format in FORMATS},
    "adapted": lambda: adapted(plain()),
    "adapted_nvfp4": lambda: adapted(packed("nvfp4")),
}


def stock():
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    sizes = {"vocab_size": 8, "hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2}
    return AutoModelForCausalLM.from_config(Qwen3MoeConfig(**sizes, initializer_range=0.3)).eval()


def packed_model():
    with tempfile.TemporaryDirectory() as folder:
        stock().save_pretrained(folder)
        return anymoe.load(folder, quantize="nvfp4", device_map="cpu")


MODELS = {
    "patched_model": lambda: anymoe.patch(stock()),
    "packed_model": packed_model,
    "adapted_model": lambda: adapted(packed_model()),
}


@torch.no_grad()
def result(module):
    if hasattr(module, "config"):
        return module(torch.arange(6)[None]).logits
    return module(torch.arange(96.0).view(3, 32).sin())


def _write_shards(rank, folder, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=Path(store, "store").as_uri(), rank=rank, world_size=2)
    for split in SPLITS:
        layer = plain()
        layer.load_state_dict(torch.load(folder / "plain.state.pt"))
        anymoe.parallel.shard_experts(layer, init_device_mesh("cpu", (2,)), split=split)
        dcp.save(layer.state_dict(), checkpoint_id=f"sharded_{split}")  # relative, since the name is stored
    dist.destroy_process_group()


def _write_lone_shard(rank, folder):
    """On one rank, and there alone, a sharded module can be pickled."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layer = torch.load(folder / "plain.module.pt", weights_only=False)
    torch.save(anymoe.parallel.shard_experts(layer, init_device_mesh("cpu", (1,))), "sharded.module.pt")
    dist.destroy_process_group()


def write(folder):
    folder.mkdir()
    os.chdir(folder)
    results = {}
    for name, build in (LAYERS | MODELS).items():
        torch.manual_seed(0)
        module = build()
        results[name] = result(module).contiguous()
        torch.save(module.state_dict(), f"{name}.state.pt")
        if name in LAYERS:
            torch.save(module, f"{name}.module.pt")
        if name.startswith("adapted"):
            save_adapters(module, f"{name}.adapters.safetensors")
    save_file(results, "results.safetensors")
    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.spawn(_write_shards, (folder, store), 2)
    torch.multiprocessing.spawn(_write_lone_shard, (folder,), 1)


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
