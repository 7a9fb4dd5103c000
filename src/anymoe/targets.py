"""What each GPU architecture offers. Needs no GPU, no PyTorch and no Triton."""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Target:
    """One GPU architecture."""

    name: str
    shared_memory: int  # bytes that one program may use
    processors: int  # multiprocessors or compute units of the first product; a real device reports its own
    products: tuple[str, ...] = ()
    warp_size: int = 32
    tensor_memory: int = 0  # columns
    descriptors: bool = False  # copies tiles through tensor descriptors in hardware
    tf32: bool = False
    fp8: str | None = None  # the e4m3 dialect that its matrix units multiply
    oldest_triton: tuple[int, int] = (3, 6)

    @property
    def microscaling(self) -> bool:
        """Whether its matrix units multiply block-scaled FP4 and FP8."""
        return self.name in ("sm_100", "sm_103", "sm_110", "sm_120", "sm_121", "gfx950")

    @property
    def backend(self) -> str:
        """Triton's name for the vendor's back end."""
        return "cuda" if self.name.startswith("sm_") else "hip"

    @property
    def arch(self) -> int | str:
        """Triton's name for the architecture."""
        return int(self.name.removeprefix("sm_")) if self.backend == "cuda" else self.name

    def too_old(self, triton: str) -> str | None:
        """Why this version of Triton cannot compile for it, or None."""
        if release(triton) >= self.oldest_triton:
            return None
        return f"Triton is {triton}, but must be {'.'.join(map(str, self.oldest_triton))} or later for {self.name}"


def release(version: str) -> tuple[int, ...]:
    """(3, 6) for "3.6.0+git"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


_BLACKWELL: dict[str, Any] = {"descriptors": True, "tf32": True, "fp8": "e4m3fn"}

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 166_912, 108, ("a100", "a30"), tf32=True),
        Target("sm_86", 101_376, 82, ("rtx3090", "a10", "a40", "a6000"), tf32=True),
        Target("sm_87", 166_912, 16, ("orin",), tf32=True),
        Target("sm_89", 101_376, 128, ("rtx4090", "l4", "l40s"), tf32=True, fp8="e4m3fn"),
        Target("sm_90", 232_448, 132, ("h100", "h200", "gh200"), descriptors=True, tf32=True, fp8="e4m3fn"),
        Target("sm_100", 232_448, 148, ("b200", "gb200"), tensor_memory=512, **_BLACKWELL),
        Target("sm_103", 232_448, 148, ("b300", "gb300"), tensor_memory=512, **_BLACKWELL),
        Target("sm_110", 232_448, 20, ("thor",), tensor_memory=512, oldest_triton=(3, 7), **_BLACKWELL),
        Target("sm_120", 101_376, 170, ("rtx5090", "rtx5080", "rtxpro6000"), **_BLACKWELL),
        Target("sm_121", 101_376, 48, ("gb10", "dgxspark"), **_BLACKWELL),
        Target("gfx90a", 65_536, 104, ("mi210", "mi250", "mi250x"), warp_size=64),
        Target("gfx942", 65_536, 304, ("mi300x", "mi300a", "mi325x"), warp_size=64, tf32=True, fp8="e4m3fnuz"),
        Target("gfx950", 163_840, 256, ("mi350x", "mi355x"), warp_size=64, fp8="e4m3fn"),
        Target("gfx1100", 65_536, 96, ("rx7900xtx", "w7900")),
        Target("gfx1101", 65_536, 60, ("rx7800xt", "rx7700xt", "w7700")),
        Target("gfx1151", 65_536, 40, ("8060s", "strixhalo")),
        Target("gfx1200", 65_536, 32, ("rx9060xt", "rx9060"), fp8="e4m3fn"),
        Target("gfx1201", 65_536, 64, ("rx9070xt", "r9700"), fp8="e4m3fn"),
    )
}


def unlisted(name: str, shared_memory: int, processors: int, warp_size: int) -> Target:
    """A GPU that has no row, from what its driver reports. Its generation tells what its matrix units multiply."""
    if name.startswith("sm_"):
        capability = int(name.removeprefix("sm_"))
        tf32, fp8 = capability >= 80, "e4m3fn" if capability >= 89 else None
    else:
        family = int(match[1]) if (match := re.fullmatch(r"gfx(\d+)\w", name)) else 0  # without the stepping
        later = 95 <= family < 100 or family >= 117  # from CDNA 4 and RDNA 4 on
        tf32, fp8 = False, "e4m3fn" if later else "e4m3fnuz" if family == 94 else None
    return Target(name, shared_memory, processors, warp_size=warp_size, tf32=tf32, fp8=fp8)


def find_target(name: str) -> Target:
    """The target with this architecture name (`sm_120`) or product name (`rtx5090`, `RTX 5090`)."""
    wanted = name.lower().replace(" ", "").replace("-", "")
    for target in TARGETS.values():
        if wanted == target.name or wanted in target.products:
            return target
    known = ", ".join(f"{target.name} ({', '.join(target.products)})" for target in TARGETS.values())
    raise ValueError(f"unknown target {name!r}; the known ones are {known}")
