"""Holds the checker's verdicts against a real NVIDIA GPU. Needs `compute-sanitizer`, and about 60 GB of GPU memory.

    python benchmarks/check/hardware.py [--out FILE]

- Each of anymoe's kernels takes the shared memory that was predicted.
- Kernels judged to overflow go wrong at that size, and not at the size before.
- The Inductor kernel judged too large is refused, and launches with the stage count that was suggested.

The parts run in parallel, each in its own process. Exits with 1 if any disagrees or fails.
"""

import argparse
import ast
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl

from anymoe import check
from anymoe.bench.measure import describe
from anymoe.cli.check import launch_operators
from anymoe.shapes import PRESETS

MODELS = {"qwen3-30b": 4096, "gpt-oss-20b": 512, "llama4-maverick-tp4": 16384}  # and their tokens
OVERRUNS = Path(__file__).parents[2] / "tests/check/inductor/overruns.py"
WIDTH = 2**20
LAST_SAFE = 2**31 // WIDTH  # rows
SECONDS = 1800


@triton.jit
def row_product(x, order, rows, width):
    tl.store(x + tl.program_id(0) * width, 1)


@triton.jit
def loaded_index(x, order, rows, width):
    tl.store(x + tl.load(order + tl.program_id(0)) * width, 1)


@triton.jit
def loop_carried(x, order, rows, width):
    offset = 0
    for _ in range(rows):
        tl.store(x + offset, 1)
        offset += width


@triton.jit
def mask_bound(x, order, rows, width):
    offset = tl.program_id(0).to(tl.int64) * width
    tl.store(x + offset, 1, offset <= (rows - 1) * width)


PROBES = {kernel.__name__: kernel for kernel in (row_product, loaded_index, loop_carried, mask_bound)}


def probe(names, rows, device):
    """Has each kernel mark the first byte of every row. Returns what they marked."""
    x, marks = torch.empty(rows, WIDTH, dtype=torch.int8, device=device), {}
    order = torch.arange(rows, dtype=torch.int32).to(device)
    for name in names:
        x[:, 0] = 0
        PROBES[name][(1 if name == "loop_carried" else rows,)](x, order, rows, WIDTH, num_warps=1)
        marks[name] = x[:, 0].clone()
    return marks


def target():
    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def checked(subject):
    report = check.run(subject, target())
    if report.exit_code == 2:
        raise RuntimeError(str(report))
    return report


def shared_memory(model):
    loaded, predicted = defaultdict(set), defaultdict(set)

    def note(module, function, name, files, _):
        [metadata] = (path for file, path in files.items() if file.endswith(".json"))
        loaded[name].add(json.loads(Path(metadata).read_text())["shared"])

    launch = partial(launch_operators, PRESETS[model], MODELS[model], "bfloat16")
    with ThreadPoolExecutor() as pool:
        report = pool.submit(checked, launch)
        triton.knobs.runtime.kernel_load_end_hook.add(note)
        launch(torch.device("cuda"))
        torch.cuda.synchronize()
    for kernel in report.result().kernels:
        if not kernel.not_applicable:
            predicted[kernel.name].add(kernel.shared_memory)
    return {name: [sorted(predicted[name]), sorted(loaded[name])] for name in predicted | loaded}


def verdicts(rows):
    return {kernel.name: kernel.overflow for kernel in checked(partial(probe, list(PROBES), int(rows))).kernels}


def marked(rows, *names):
    return {name: all(marks.tolist()) for name, marks in probe(names, int(rows), "cuda").items()}


def inductor():
    probe(["row_product"], 2, "cuda")  # the checker must not mind a caller that has launched kernels
    [finding] = (x for x in checked(OVERRUNS).findings if x.kind == "shared-memory")
    config, fewer = re.search(r"\((.*)\)\. It fits with (.*), which", finding.message).groups()
    strings = (node.value for node in ast.walk(ast.parse(OVERRUNS.read_text())) if isinstance(node, ast.Constant))
    [source] = (text for text in strings if f"def {finding.kernel}(" in str(text))
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        file.write("import triton\nimport triton.language as tl\n" + source[source.index("@triton.jit") :])
        file.flush()
        kernel = runpy.run_path(file.name)[finding.kernel]
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    tensors = [torch.zeros(16384, 7168, dtype=dtypes[x], device="cuda") for x in re.findall(r"'\*(\w+)'", source)]

    def launch(settings):
        options = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", settings)}
        try:
            compiled = kernel[(16384 // options["RSPLIT_SIZE"],)](*tensors, 16384, 7168, **options)
        except triton.OutOfResources as error:
            return f"refused: {error.required:,} B of {error.limit:,}"
        torch.cuda.synchronize()
        return f"runs: {compiled.metadata.shared:,} B"

    needs = re.search(r"which needs ([\d,]+ B)", finding.message)[1]
    return {
        "as written": [f"refused: {finding.value:,} B of {finding.limit:,}", launch(config)],
        fewer: [f"runs: {needs}", launch(f"{config}, {fewer}")],
    }


def part(function, *args, sanitize=False):
    """Runs a function of this file in a new process. Returns its result, or None, and its output."""
    command = [sys.executable, __file__, "--part", function.__name__, *map(str, args)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    if sanitize:  # PyTorch's allocator would hide an overrun
        command = ["compute-sanitizer", "--report-api-errors", "no", "--print-limit", "5", *command]
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    try:
        output = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return None, str(error)
    result = re.search(r"^result: (.*)", output, re.MULTILINE)
    return (json.loads(result[1]) if result else None), output


def observed(name, result, output):
    """What became of a kernel under the sanitizer."""
    if re.search(rf"Invalid __global__ write.*\n.*{name}", output):
        return "overflow", "invalid write"
    if result is None:
        return "failed", "failed"
    return ("safe", "right") if result[name] else ("overflow", "wrong result")


def main(out):
    with ThreadPoolExecutor(16) as pool:
        below = pool.submit(part, marked, LAST_SAFE, *PROBES, sanitize=True)
        above = {name: pool.submit(part, marked, LAST_SAFE + 1, name, sanitize=True) for name in PROBES}
        judged = {rows: pool.submit(part, verdicts, rows) for rows in (LAST_SAFE, LAST_SAFE + 1)}
        pairs = {model: pool.submit(part, shared_memory, model) for model in MODELS}
        pairs["inductor"] = pool.submit(part, inductor)

    table, failures = [], {}
    for title, future in pairs.items():
        result, output = future.result()
        if not result:
            failures[title] = output
        table += [(f"{title}: {name}", *pair, pair[0] == pair[1]) for name, pair in (result or {}).items()]
    for rows, future in judged.items():
        result, output = future.result()
        if result is None:
            failures[f"verdicts at {rows} rows"] = output
        for name in PROBES:
            run = (below if rows == LAST_SAFE else above[name]).result()
            verdict, (truth, seen) = (result or {}).get(name), observed(name, *run)
            table.append((f"{name} at {rows} rows", verdict, seen, verdict == truth))
            if truth == "failed":
                failures[f"launches at {rows} rows"] = run[1]

    for title, output in failures.items():
        print(f"--- {title} failed\n{output[-1500:]}")
    print(f"Triton {triton.__version__}, torch {torch.__version__}\n{'':9}{'':52}{'predicted':36}on the GPU")
    for title, predicted, real, same in table:
        print(f"{'agrees' if same else 'DIFFERS':9}{title:52}{predicted!s:35} {real}")
    print(f"{sum(row[-1] for row in table)} of {len(table)} agree; {len(failures)} parts failed")
    if out:
        rows = {title: f"{predicted} predicted, {real} seen" for title, predicted, real, _ in table}
        counts = {"agree": sum(row[-1] for row in table), "failed": [*failures]}
        out.write_text(json.dumps(describe(torch.device("cuda")) | counts | {"comparisons": rows}) + "\n")
    return int(bool(failures) or not all(row[-1] for row in table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--part", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.part:
        sys.exit(main(args.out))
    print("\nresult:", json.dumps(globals()[args.part[0]](*args.part[1:])), flush=True)
