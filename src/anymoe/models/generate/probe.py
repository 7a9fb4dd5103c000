"""Tries other ways of running a model against its own forward pass, on a few tokens."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.models.generate.paged import Unfit

LENGTH = 16


def probe_ids(model: Any) -> list[int]:
    size = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(size // 2, (LENGTH,), generator=torch.Generator().manual_seed(0)).tolist()


def compare(got: Tensor, expected: Tensor, dtype: torch.dtype, group: dist.ProcessGroup | None) -> None:
    """Raises `Unfit`, on all ranks or none. Rounding flips a near tie between experts here and there, so rows vote."""
    allowed = max(0.01, 1.5 * torch.finfo(dtype).eps ** 0.5)
    got, expected = (x.float() - x.float().mean(1, keepdim=True) for x in (got, expected))
    errors = ((got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).nan_to_num(torch.inf)
    error = errors.view(2, -1).median(1).values.max()
    if group is not None:
        dist.all_reduce(error, dist.ReduceOp.MAX, group)
    if error > allowed:
        raise Unfit(f"its logits would differ by {error:.0%}")


def check_rope(model: Any) -> None:
    """These change with the longest position of a call, far beyond the probe's."""
    for module in model.modules():
        for kind in ("dynamic", "longrope"):
            if kind in str(getattr(module, "rope_type", "")):
                raise Unfit(f"its rope is of the type {kind}")
