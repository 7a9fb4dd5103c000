"""The peer transport's kernels against a plain copy, between local buffers of one GPU. No interconnect takes part.

python benchmarks/parallel/exchange.py [--out FILE.json]
"""

import argparse
import json
from pathlib import Path

import torch

from anymoe.bench.measure import describe, graphed, median_ms
from anymoe.kernels.exchange.all_to_all import all_to_all
from anymoe.kernels.exchange.buffers import make_buffers, offset_of
from anymoe.kernels.exchange.copy_rows import copy_rows

WIDTH = 7168  # DeepSeek-V3's


def measure(rows: int, device: torch.device) -> dict[str, float]:
    """Milliseconds, from CUDA graphs, to move this many rows."""
    x = torch.randn(rows, WIDTH, dtype=torch.bfloat16, device=device)
    out, splits = torch.empty_like(x), torch.tensor([rows], device=device)
    buffer = torch.zeros(offset_of(1, rows, 2 * WIDTH), dtype=torch.uint8, device=device)
    fault = torch.zeros(1, dtype=torch.int64, device=device)
    buffers = make_buffers(torch.tensor([buffer.data_ptr(), fault.data_ptr()], device=device), 0, rows, timeout=5)

    def whole(direct: bool) -> torch.Tensor:
        header = rows, rows, rows, 0, 0, 0
        return all_to_all(buffers, [x], splits, None, header, rows, reverse=False, zero=False, direct=direct)[0]

    def leg(receive: bool) -> None:
        copy_rows(buffers, [x], [out], torch.empty_like(splits), receive=receive, reverse=False, zero=False, own=-1)

    assert torch.equal(whole(True), x)
    assert torch.equal(whole(False), x)
    work = {
        "plain copy": lambda: out.copy_(x),
        "copy kernel, into the buffer": lambda: leg(False),
        "copy kernel, out of the buffer": lambda: leg(True),
        "whole exchange, own rows (one copy)": lambda: whole(True),
        "whole exchange, through the buffer (two copies)": lambda: whole(False),
    }
    times = {name: median_ms(graphed(run), device) for name, run in work.items()}
    assert not fault.item()
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="also write the figures here, as JSON")
    out, device = parser.parse_args().out, torch.device("cuda")
    figures = {**describe(device), "width": WIDTH, "ms_by_rows": {}}
    print(json.dumps(describe(device)))
    for rows in (2**28 // (2 * WIDTH), 8):
        times, size = measure(rows, device), 2 * WIDTH * rows
        figures["ms_by_rows"][rows] = times
        print(f"{rows} rows, {size / 2**20:.1f} MiB")
        for name, ms in times.items():
            print(
                f"  {name:48} {1e3 * ms:8.1f} us {size / ms / 1e6:7.0f} GB/s {times['plain copy'] / ms:5.0%} of a copy"
            )
    if out:
        out.write_text(json.dumps(figures, indent=1) + "\n")
