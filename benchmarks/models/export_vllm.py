"""Has vLLM generate from tiny exports, and compares its log-probabilities with anymoe's for the same folders.

    python benchmarks/models/export_vllm.py [--vllm FOLDER] [--cases qwen3_moe:int4 ...] [--out FILE]

It needs an NVIDIA GPU. Each case has two processes: one exports and scores, in fp32 on the CPU, and one runs vLLM.
Errors are mean differences over the 20 likeliest tokens of each step. Two wrong models give them a scale: the one that
was exported, before its adapters and its rounding, and the export with each expert in its neighbour's place.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 256, "num_experts_per_tok": 4}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 256, "norm_topk_prob": True},
    "qwen3_moe_narrow": {"num_experts": 8, "moe_intermediate_size": 192, "norm_topk_prob": True},  # FP8 by row
    "mixtral": {"num_local_experts": 8, "head_dim": 64},
    "granitemoe": {"num_local_experts": 8, "attention_multiplier": 0.125, "tie_word_embeddings": True},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 64, "sliding_window": 128, "max_position_embeddings": 131072},
}
CASES = [f"qwen3_moe:{format}" for format in ("lora", "nvfp4", "mxfp4", "int4", "fp8_block", "mxfp8")]
CASES += ["qwen3_moe_narrow:fp8_block", "mixtral:int4", "granitemoe:nvfp4", "gpt_oss:mxfp4"]
PROMPTS = [[(37 * row + 11 * place**2) % 1000 + 3 for place in range(12)] for row in range(4)]
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
OFFLINE |= {"NCCL_SOCKET_IFNAME": "lo", "VLLM_USE_DEEP_GEMM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
OFFLINE |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "CUDA_MODULE_LOADING": "LAZY", "OMP_NUM_THREADS": "1"}


def wait_for(path):
    while not path.exists():
        time.sleep(0.2)


def put(path, value):
    path.with_suffix(".new").write_text(json.dumps(value))
    path.with_suffix(".new").replace(path)


def make(family, folder):
    """Its experts give most of the residual stream, so that a fault in them shows."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family.removesuffix("_narrow"), **SIZES | FAMILIES[family])
    )
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.06 if ".experts." in name else 0.03)
    model.bfloat16().save_pretrained(folder / "model")
    return model


def export(case, folder):
    import torch

    import anymoe
    from anymoe.cli import app
    from anymoe.nn.stacks import find_stacks

    family, format = case.split(":")
    model, options = make(family, folder), ["--quantize", format]
    if format == "lora":
        anymoe.nn.add_adapters(anymoe.patch(model), 8)
        for name, weight in model.named_parameters():
            if name.endswith("_b"):
                torch.nn.init.normal_(weight, std=0.3)
        anymoe.nn.save_adapters(model, folder / "adapters")
        options = ["--adapters", str(folder / "adapters")]
    app(["export", str(folder / "model"), str(folder / "out"), *options], standalone_mode=False)
    exported, before, moved = (anymoe.load(folder / name, dtype=torch.float32) for name in ("out", "model", "out"))
    for experts, _ in find_stacks(moved).values():
        for tensor in experts.state_dict().values():
            tensor.copy_(tensor.roll(1, 0))

    wait_for(folder / "answers.json")
    answers = json.loads((folder / "answers.json").read_text())
    tokens, ids, theirs = (torch.tensor([answer[key] for answer in answers]) for key in ("tokens", "ids", "logprobs"))

    @torch.no_grad()
    def score(model):
        logits = model(torch.cat([torch.tensor(PROMPTS), tokens], 1)).logits
        return logits[:, len(PROMPTS[0]) - 1 : -1].log_softmax(-1)

    scores = {"error": score(exported), "error_before_export": score(before), "error_with_experts_moved": score(moved)}
    row = {name: round((ours.gather(2, ids) - theirs).abs().mean().item(), 4) for name, ours in scores.items()}
    row["same_token"] = round((scores["error"].argmax(-1) == tokens).float().mean().item(), 3)
    # vLLM's own rounding, of FP8's activations above all, is as large as that of 8-bit weights.
    nearer = "fp8" in format or row["error"] < row["error_before_export"] / 2
    put(folder / "result.json", row | {"ok": nearer and row["error"] < row["error_with_experts_moved"] / 5})


def generate(_, folder):
    from vllm import LLM, SamplingParams

    wait_for(folder / "out")
    engine = LLM(
        str(folder / "out"), skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, max_num_seqs=4,
        max_num_batched_tokens=64, enable_prefix_caching=False, gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=2**26,
    )  # fmt: skip
    sampling = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, detokenize=False, logprobs=20)
    answers = []
    for result in engine.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling, use_tqdm=False):
        steps = [list(step.items())[:20] for step in result.outputs[0].logprobs]
        ids, logprobs = [[token for token, _ in step] for step in steps], [[p.logprob for _, p in s] for s in steps]
        answers.append({"tokens": list(result.outputs[0].token_ids), "ids": ids, "logprobs": logprobs})
    put(folder / "answers.json", answers)


def start(case, folder, vllm):
    folder.mkdir(parents=True)
    children = []
    for job, path in (("export", None), ("generate", vllm)):
        paths = path or os.environ.get("PYTHONPATH", "")
        with open(folder / f"{job}.log", "w") as log:
            command = [sys.executable, __file__, "--job", job, case, folder]
            environment = OFFLINE | dict(os.environ) | {"PYTHONPATH": paths}
            children.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    return children


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--vllm", help="vLLM's PYTHONPATH, in place of this one's")
    parser.add_argument("--cases", nargs="+", default=CASES, help="FAMILY:FORMAT; lora merges adapters, in bf16")
    parser.add_argument("--limit", type=float, default=180, help="seconds for everything")
    parser.add_argument("--logs", type=Path, help="a folder to keep each process's output in")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return {"export": export, "generate": generate}[args.job[0]](args.job[1], Path(args.job[2]))

    began, rows = time.monotonic(), {}
    with tempfile.TemporaryDirectory() as work:
        folders = {case: Path(work, case.replace(":", "-")) for case in args.cases}
        running = {case: start(case, folder, args.vllm) for case, folder in folders.items()}
        while running:
            time.sleep(0.5)
            seconds = round(time.monotonic() - began)
            for case, children in list(running.items()):
                failed, result = any(child.poll() for child in children), folders[case] / "result.json"
                if not (result.exists() or failed or seconds > args.limit):
                    continue
                for child in running.pop(case):
                    child.kill(), child.wait()
                logs = {path.stem: path.read_text(errors="replace") for path in folders[case].glob("*.log")}
                row = {"ok": False, "why": "failed" if failed else "late"} | {k: v[-400:] for k, v in logs.items()}
                row = json.loads(result.read_text()) if result.exists() else row
                print(json.dumps({"case": case, "seconds": seconds} | row), flush=True)
                rows[case] = row
                for job, text in logs.items() if args.logs else ():
                    (args.logs / f"{folders[case].name}-{job}.log").write_text(text)
    if args.out:
        import torch

        from anymoe.bench.measure import describe

        args.out.write_text(json.dumps(describe(torch.device("cuda")) | {"cases": rows}) + "\n")
    return not all(row["ok"] for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
