"""Measure the manual's tables, each into a file that records its command, commit and card.

    python benchmarks/figures.py training serving     # without names, it lists them

Run it from the repository's root, with nothing else on the GPU. docs/benchmarks.md names the peers to install.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

SERVING = "benchmarks/models/serve.py anymoe vllm --cache 140000 --rounds 1"
COMMANDS = {
    "host": "benchmarks/ops/host.py",
    "training": "benchmarks/ops/speed.py run",
    "kernel_times": "benchmarks/ops/kernel_times.py --model qwen3-30b --model deepseek-v3-ep8",
    "scaling": "benchmarks/ops/scaling.py",
    "model": "benchmarks/models/train.py",
    "lora": "benchmarks/models/lora.py",
    "finetune": "benchmarks/models/finetune.py",
    "cold_start": "benchmarks/ops/cold_start.py",
    "packed": "benchmarks/ops/packed.py --peers",
    "serving": SERVING,
    "serving_gpt_oss": f"{SERVING} --model gpt-oss-20b",
    "generate": "benchmarks/models/generate.py",
    "sharded": "benchmarks/parallel/sharded.py --rounds 3",
    "exchange": "benchmarks/parallel/exchange.py",
    "overlap": "benchmarks/parallel/overlap.py",
    "invariance": "benchmarks/ops/invariance.py",
    "step": "benchmarks/ops/step.py",
    "fp8": "benchmarks/ops/fp8.py",
    "fp8_quality": "benchmarks/ops/fp8_quality.py",
    "norm": "benchmarks/ops/norm.py",
    "hardware": "benchmarks/check/hardware.py",
    "export_vllm": "benchmarks/models/export_vllm.py",
    "load_memory": "benchmarks/models/load_memory.py --experts 32",
    "export_memory": "benchmarks/models/export_memory.py --experts 32",
    "soak": "benchmarks/models/serve_soak.py",
    "quantized_quality": "benchmarks/models/quantized_quality.py",
    "machines": "-m torch.distributed.run --nproc-per-node 4 benchmarks/parallel/machines.py",
}


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    folder: Path = Path("benchmarks/data"),
    local: Annotated[str, typer.Option(help="The script's options for this machine, such as a peer's path.")] = "",
):
    if not names or not COMMANDS.keys() >= set(names):
        raise SystemExit("\n".join(f"{name:19}python {command}" for name, command in COMMANDS.items()))
    if subprocess.check_output(["git", "status", "--porcelain", "src", "benchmarks/*.py"]):
        raise SystemExit("Commit your changes first, or the figures would name a commit that they are not from.")
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
    for name in names:
        command = COMMANDS[name]
        with tempfile.NamedTemporaryFile("r") as file:
            if subprocess.call([sys.executable, *command.split(), *shlex.split(local), "--out", file.name]):
                raise SystemExit(f"{name} failed, so its figures stay as they were.")
            figures = {"command": command, "commit": commit, **json.load(file)}
        (folder / f"{name}.json").write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
