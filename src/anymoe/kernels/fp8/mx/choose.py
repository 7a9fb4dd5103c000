"""Which GPUs multiply MXFP8, and in what tiles."""

import functools
import logging

import torch
import triton

from anymoe.kernels.device import current_target, real_target
from anymoe.kernels.tiles import Tile
from anymoe.targets import TARGETS, Target, release


def native(target: Target) -> bool:
    """Whether Triton uses its block-scaled instructions. Elsewhere it converts the operands to bf16, in silence."""
    return target.microscaling and (target.name != "sm_121" or release(triton.__version__) >= (3, 8))


@functools.cache
def _say_once(name: str) -> None:
    message = "anymoe: Triton %s emulates MXFP8 on %s, which is slower than bf16, so it is for trying a recipe only"
    logging.getLogger("anymoe").warning(message, triton.__version__, name)


def check_mxfp8() -> None:
    """Refuses a GPU that lacks its type of FP8."""
    if (target := current_target()).fp8 != "e4m3fn":
        able = ", ".join(name for name, other in TARGETS.items() if other.fp8 == "e4m3fn")
        raise ValueError(f"this GPU is {target.name}, which has no FP8 of type e4m3fn; MXFP8 needs one of {able}")
    if not native(real_target()):
        _say_once(real_target().name)


def mx_tile(result: torch.dtype, cols: int, simple: bool) -> Tile:
    """Always 128 rows, since sm_100 has no block-scaled instruction for fewer.

    The wide tile is for `simple` ends: stores through descriptors, and no low-rank term.
    """
    target = current_target()
    if not target.tensor_memory:
        tile = Tile(128, 128, 128, 8, 3 if target.descriptors else 2)
    elif simple and cols > 128 and result.itemsize == 2:
        tile = Tile(128, 256, 128, 8, 3)
    else:
        tile = Tile(128, 128, 128, 8, 4)
    # Pipelined, a step may overwrite the converted operand that the one before still reads (triton-lang/triton#9433).
    return tile if native(real_target()) else tile._replace(stages=1)
