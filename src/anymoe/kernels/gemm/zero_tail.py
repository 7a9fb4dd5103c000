"""Zeroes the rows past the last group, which the GEMMs leave alone."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at
from anymoe.kernels.device import current_target
from anymoe.kernels.launch import launch


@triton.jit(do_not_specialize=["groups", "rows"])
def zero_tail_kernel(c, offsets, groups, rows, width, BLOCK: tl.constexpr):
    """Usually there is no tail, so a small fixed grid looks first and strides over what it finds."""
    first, end = at(tl.load(offsets + groups), width), at(rows, width)
    for start in range(first + at(tl.program_id(0), BLOCK), end, at(tl.num_programs(0), BLOCK)):
        index = start + tl.arange(0, BLOCK)
        tl.store(c + index, 0.0, index < end)


def zero_tail(c: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """In place, on a contiguous [M,N]."""
    launch(zero_tail_kernel, (2 * current_target().processors,), c, offsets, len(offsets) - 1, *c.shape, 4096)
    return c
