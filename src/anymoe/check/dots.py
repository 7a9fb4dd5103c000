"""What became of a kernel's dots: the matrix instructions that they got, and those that they should have got."""

import re
from collections import defaultdict
from collections.abc import Iterator

from anymoe.check.compiled import Compiled
from anymoe.check.limits import Fault
from anymoe.check.overflow import Place
from anymoe.check.overflow.ir import Module, Operation
from anymoe.targets import Target

_INSTRUCTION = re.compile(
    r"\b(?:(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\.[\w.:]+|v_(?:mfma|smfmac|wmma|swmmac)_\w+)"
)
_NOISE = re.compile(r"\.aligned|\.row\.col")
_DOTS = ("tt.dot", "tt.dot_scaled", "ttng.warp_group_dot", "ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled")
_EMULATED = {
    "scaled": "`tl.dot_scaled` is emulated, though this target multiplies such blocks natively",
    "fp8": "`tl.dot` on FP8 is emulated, though this target multiplies FP8 natively",
    "matrix": "`tl.dot` is emulated, though this target's matrix units take its operands",
}
_SERVES = {"scaled": {"scaled"}, "fp8": {"fp8", "scaled"}, "matrix": {"matrix", "fp8", "scaled"}}


def instructions(built: Compiled) -> tuple[str, ...]:
    """The matrix instructions in the assembly, and "fma" if a dot runs without any."""
    found = [_NOISE.sub("", name) for name in _INSTRUCTION.findall(built.assembly)]
    return tuple(dict.fromkeys(found + ["fma" for op in _dots(built.gpu_module) if _got(op) == "fma"]))


def emulated(built: Compiled, target: Target) -> Iterator[tuple[Fault, Place | None]]:
    """The dots for which the compiler silently passed over the target's own instruction."""
    got = defaultdict(set)
    for op in _dots(built.gpu_module):
        got[built.gpu_module.source(op.location)].add(_got(op))
    for op in _dots(built.module) if got else ():
        place, wanted = built.module.source(op.location), _wanted(op, target)
        if wanted and place in got and not got[place] & _SERVES[wanted]:
            message = f"{_EMULATED[wanted]}. The kernel got {', '.join(instructions(built))}."
            yield Fault("warning", "emulated", f"{message} Try a larger tile, or other operand types."), place


def operand_types(op: Operation) -> list[str]:
    """The element types of a dot's two factors."""
    return re.findall(r"(?:tensor|memdesc)<(?:\d+x)+(\w+)", op.text.partition(" : ")[2])[:2]


def _dots(module: Module) -> Iterator[Operation]:
    return (op for op in module.operations() if op.name in _DOTS)


def _wanted(op: Operation, target: Target) -> str | None:
    """The kind of instruction that the target has for a dot of the source."""
    if op.name.endswith("_scaled"):
        narrow = not re.search(r"[lr]hs = (bf16|fp16)", op.text)
        return "scaled" if target.microscaling and narrow else "matrix"
    kinds = operand_types(op)
    if all(kind.startswith("f8") for kind in kinds):
        ours = target.fp8 and all(kind.endswith("UZ") == target.fp8.endswith("uz") for kind in kinds)
        return "fp8" if ours else "matrix"
    if kinds[0] == "f32":
        return "matrix" if target.tf32 and "inputPrecision = tf32" in op.text else None
    return "matrix" if kinds[0] in ("f16", "bf16", "i8") else None


def _got(op: Operation) -> str:
    if op.name.endswith("_scaled"):
        return "scaled"
    if op.name == "tt.dot" and "#blocked" in op.text.rpartition(" -> ")[2]:
        return "fma"
    return "fp8" if operand_types(op)[0].startswith("f8") else "matrix"
