"""Importing this makes Triton's interpreter round as a GPU does, and skip work that has no effect on results."""

import dataclasses

import torch
import triton.language as tl
from triton.runtime import interpreter

FLOATS = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
FLOATS |= {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e4b8: torch.float8_e4m3fnuz}
patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()


def round_to_nearest(array, source, wanted, rounding):
    """The interpreter's own cast to bf16 truncates, and those to FP8 are wrong for a few values in a hundred."""
    values = torch.from_numpy(array.flatten().view("uint8")).view(FLOATS[source]).to(FLOATS[wanted])
    return values.view(torch.uint8).numpy().view(f"uint{wanted.primitive_bitwidth}").reshape(array.shape)


def patch_once_a_launch(function):
    """The interpreter patches all of `triton.language` again at every call of a helper."""
    if function.__module__ not in patched:
        patched.add(function.__module__)
        return patch_language(function)


def launch_afresh(*args, **kwargs):
    patched.clear()
    return launch(*args, **kwargs)


interpreter._convert_float = round_to_nearest
interpreter._patch_lang = patch_once_a_launch
interpreter.GridExecutor.__call__ = launch_afresh
# It computes an overflow check for every integer operation, and then asserts it only in debug mode.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
tl.float8e4b8.to_ir = lambda builder: tl.float8e4b8  # the one FP8 type that its table lacks
