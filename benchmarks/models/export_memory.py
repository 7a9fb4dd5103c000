"""The peak memory of `anymoe export`, beside the size of one layer in bf16. Needs Linux.

    python benchmarks/models/export_memory.py --experts 32 [--out FILE]

The checkpoints are those of load_memory.py, and each is exported in a new process.
"""

import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import typer
from load_memory import resident, write

from anymoe.bench.measure import describe
from anymoe.models.export.convert import convert

CASES = [("bf16", None), ("nvfp4", None), ("bf16", "fp8_block"), ("bf16", "nvfp4")]


def measure(folder, quantize):
    before = resident("VmRSS")
    with tempfile.TemporaryDirectory() as out:
        convert(str(folder), Path(out), quantize=quantize)
    return resident("VmHWM") - before


def main(layers: int = 4, experts: int = 128, out: Path | None = None):
    processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as root, processes:
        write(Path(root, "bf16"), layers, experts, packed=False)
        write(Path(root, "nvfp4"), layers, experts, packed=True)
        sizes = {"a layer": Path(root, "bf16", "1.safetensors").stat().st_size}
        for source, quantize in CASES:
            peak = processes.submit(measure, Path(root, source), quantize)
            sizes[f"{source} to {quantize or 'bf16'}"] = peak.result()
    gigabytes = {name: round(size / 1e9, 2) for name, size in sizes.items()}
    print(text := json.dumps(describe(torch.device("cpu")) | {"gb": gigabytes}, indent=1))
    if out:
        out.write_text(text + "\n")


if __name__ == "__main__":
    typer.run(main)
