"""The peak memory of `anymoe.load`, beside the size of the model that it returns. Needs Linux.

    python benchmarks/models/load_memory.py --out FILE

It writes layers of Qwen3-30B-A3B's size with random weights, in bf16 (1.2 GB a layer) and as modelopt's NVFP4, and
loads each in a new process. The host's peak is the growth of its resident memory, which counts mapped files too.
"""

import json
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import anymoe.models
from anymoe.bench.measure import describe

H, I = 2048, 768  # noqa: E741
CASES = {  # the folder, and `quantize`
    "bf16": ("bf16", None),
    "bf16, quantize=fp8_block": ("bf16", "fp8_block"),
    "bf16, quantize=nvfp4": ("bf16", "nvfp4"),
    "bf16, quantize=mxfp4": ("bf16", "mxfp4"),
    "modelopt NVFP4": ("nvfp4", None),
}


def write(folder, layers, E, packed):
    """One shard a layer. The vocabulary is small, so that the figures are the layers'."""
    sizes = {"hidden_size": H, "moe_intermediate_size": I, "num_experts": E, "head_dim": 128, "vocab_size": 1024}
    config = Qwen3MoeConfig(num_hidden_layers=layers, dtype="bfloat16", **sizes)
    with torch.device("meta"):
        shapes = {key: value.shape for key, value in AutoModelForCausalLM.from_config(config).state_dict().items()}
    if packed:
        config.quantization_config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    config.save_pretrained(folder)

    values, index = (0.02 * torch.randn(4096 * H)).bfloat16(), {}
    for layer in range(layers):
        prefix = f"model.layers.{layer}."
        own = {key: shape for key, shape in shapes.items() if prefix in key or not (layer or "layers" in key)}
        own = {key: shape for key, shape in own.items() if "experts" not in key}
        for name, shape in (("gate", (I, H)), ("up", (I, H)), ("down", (H, I))):
            own |= {f"{prefix}mlp.experts.{expert}.{name}_proj.weight": torch.Size(shape) for expert in range(E)}
        tensors = {}
        for key, shape in own.items():
            if packed and "_proj" in key:
                tensors[key] = torch.randint(256, (shape[0], shape[1] // 2), dtype=torch.uint8)
                tensors[f"{key}_scale"] = torch.ones(shape[0], shape[1] // 16, dtype=torch.float8_e4m3fn)
                tensors[f"{key}_scale_2"] = torch.tensor(0.01)
            else:
                tensors[key] = values[: shape.numel()].view(shape).clone()
        save_file(tensors, folder / f"{layer}.safetensors")
        index |= dict.fromkeys(tensors, f"{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder, quantize, device):
    torch.zeros(1, device=device)
    before = resident("VmRSS")
    model = anymoe.models.load(folder, quantize=quantize, device_map=device)
    for tensor in model.state_dict().values():
        tensor.max()  # on a CPU, transformers leaves weights in their mapped file until they are used
    sizes = {"model_gb": model.get_memory_footprint(), "host_peak_gb": resident("VmHWM") - before}
    if device.type == "cuda":
        sizes["gpu_peak_gb"] = torch.cuda.max_memory_allocated()
    return {name: round(size / 1e9, 3) for name, size in sizes.items()}


def main(out: Path = Path("load_memory.json"), layers: int = 4, experts: int = 128):
    device, results = torch.device("cuda" if torch.cuda.is_available() else "cpu"), {}
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as root, processes:
        write(Path(root, "bf16"), layers, experts, packed=False)
        write(Path(root, "nvfp4"), layers, experts, packed=True)
        for case, (folder, quantize) in CASES.items():
            results[case] = processes.submit(measure, Path(root, folder), quantize, device).result()
            print(case, results[case], flush=True)
    out.write_text(
        json.dumps(describe(device) | {"layers": layers, "experts": experts, "results": results}, indent=1) + "\n"
    )


if __name__ == "__main__":
    typer.run(main)
