"""Importing this makes Triton's interpreter round as a GPU does, and skip work that has no effect on results."""

import dataclasses
import types

import torch
import triton.language as tl
from triton.runtime import interpreter

FLOATS = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
FLOATS |= {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e4b8: torch.float8_e4m3fnuz}
patch_language, patched = interpreter._patch_lang, set()
make_block_type, block_types = tl.block_type.__init__, {}


def round_to_nearest(array, source, wanted, rounding):
    """The interpreter's own cast to bf16 truncates, and those to FP8 are wrong for a few values in a hundred."""
    values = torch.from_numpy(array.flatten().view("uint8")).view(FLOATS[source]).to(FLOATS[wanted])
    return values.view(torch.uint8).numpy().view(f"uint{wanted.primitive_bitwidth}").reshape(array.shape)


def patch_once(function):
    """The interpreter patches all of `triton.language` at every launch and call of a helper, and then undoes it."""
    if function.__module__ not in patched:
        patched.add(function.__module__)
        patch_language(function)
    return types.SimpleNamespace(restore=lambda: None)


def remember_block_type(self, element, shape):
    """Every operation builds its result's type anew."""
    key = (str(element), *map(int, shape))
    if key not in block_types:
        make_block_type(self, element, shape)
        block_types[key] = vars(self).copy()
    vars(self).update(block_types[key])


interpreter._convert_float = round_to_nearest
interpreter._patch_lang = patch_once
tl.block_type.__init__ = remember_block_type
# It computes an overflow check for every integer operation, and then asserts it only in debug mode.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
tl.float8e4b8.to_ir = lambda builder: tl.float8e4b8  # the one FP8 type that its table lacks
