"""Both grouped GEMMs once more, for Hopper alone, in Gluon: Triton's language with explicit warps and barriers.

They gain on the portable kernels in three ways: separate warps load and multiply, a tile is stored while the next one
is summed, and the loading warps can gather tokens. This file does not import Gluon.
"""

import triton

from anymoe.kernels.addressing import INTERPRETED

# Gluon changes between releases, and a misplaced barrier gives wrong numbers. docs/targets.md says which have run.
RELEASES = ("3.6", "3.7", "3.8", "3.9")
ENABLED = ".".join(triton.__version__.split(".")[:2]) in RELEASES and not INTERPRETED.value
