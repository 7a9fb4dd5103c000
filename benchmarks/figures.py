"""Measure tables of docs/benchmarks.md, each into a file that records its command, commit and card.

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

COMMANDS = {
    "host": "ops/host.py",
    "training": "ops/speed.py run",
    "kernel_times": "ops/kernel_times.py --model qwen3-30b --model deepseek-v3-ep8",
    "scaling": "ops/scaling.py",
    "model": "models/train.py",
    "lora": "models/lora.py",
    "finetune": "models/finetune.py",
    "cold_start": "ops/cold_start.py",
    "packed": "ops/packed.py --peers",
    "serving": "models/serve.py anymoe vllm --cache 140000 --rounds 1",
    "serving_gpt_oss": "models/serve.py anymoe vllm --model gpt-oss-20b --cache 140000 --rounds 1",
    "generate": "models/generate.py",
    "sharded": "parallel/sharded.py --rounds 3",
    "exchange": "parallel/exchange.py",
    "overlap": "parallel/overlap.py",
    "invariance": "ops/invariance.py",
    "step": "ops/step.py",
    "fp8": "ops/fp8.py",
    "fp8_quality": "ops/fp8_quality.py",
    "norm": "ops/norm.py",
}


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    folder: Path = Path("benchmarks/data"),
    local: Annotated[str, typer.Option(help="The script's options for this machine, such as a peer's path.")] = "",
):
    if not names or not COMMANDS.keys() >= set(names):
        raise SystemExit("\n".join(f"{name:16}benchmarks/{command}" for name, command in COMMANDS.items()))
    if subprocess.check_output(["git", "status", "--porcelain", "src", "benchmarks/*.py"]):
        raise SystemExit("Commit your changes first, or the figures would name a commit that they are not from.")
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
    for name in names:
        command = f"benchmarks/{COMMANDS[name]}"
        with tempfile.NamedTemporaryFile("r") as file:
            subprocess.run([sys.executable, *command.split(), *shlex.split(local), "--out", file.name], check=True)
            figures = {"command": command, "commit": commit, **json.load(file)}
        (folder / f"{name}.json").write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
