"""Both grouped GEMMs once more, for Hopper alone, in Gluon: Triton's language with explicit warps and barriers.

They gain on the portable kernels in three ways: separate warps load and multiply, a tile is stored while the next one
is summed, and the loading warps can gather tokens. This file decides where they run, and does not import Gluon.
"""

from contextvars import ContextVar

import torch
import triton

from anymoe.kernels.addressing import INTERPRETED, aligned, describable
from anymoe.kernels.device import current_target, real_target

# Gluon changes between releases, and a misplaced barrier gives wrong numbers. These have been tested on a GPU.
RELEASES = ("3.6", "3.7", "3.8", "3.9")
ENABLED = ".".join(triton.__version__.split(".")[:2]) in RELEASES and not INTERPRETED.value
REHEARSING = ContextVar("rehearsing", default=False)  # then the products launch nothing: see `rehearsal`
_WIDEST_GATHER = 1536


def takes(dtype: torch.dtype, rows: int, cols: int) -> bool:
    """Whether they suit a product whose groups' results are about [rows, cols]. Descriptors must reach it, too."""
    fills_tiles = dtype.itemsize == 2 and rows > 64 and cols > 128
    return ENABLED and fills_tiles and current_target().name == real_target().name == "sm_90"


def gathers(tokens: torch.Tensor, rows: int, cols: int) -> bool:
    """Whether to leave tokens uncopied for such a product. A gather slows it by a share, and a copy by a fixed time."""
    pays = cols <= _WIDEST_GATHER and takes(tokens.dtype, rows, cols)
    return pays and describable(current_target(), tokens) and aligned(tokens)
