"""Decides whether a launch's 32-bit arithmetic wraps where it matters: in an address, a mask or a branch.

`ir` parses the kernel. `lift` and `loops` turn it into expressions over unbounded integers (`graph`). `ranges` and
`search` bound those or find a failing point, and `verdict` draws the conclusion, which `problems` words.
"""

from anymoe.check.overflow.graph import Buffer, Place
from anymoe.check.overflow.problems import Problem
from anymoe.check.overflow.verdict import analyse

__all__ = ["Buffer", "Place", "Problem", "analyse"]
