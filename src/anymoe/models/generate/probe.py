"""Tries other ways of running a model against its own forward pass, on a few tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.models.generate.cuda_graph import input_device
from anymoe.models.generate.paged import Unfit
from anymoe.models.overriding import replaced
from anymoe.models.private import ATTENTION_IMPLEMENTATION
from anymoe.nn.stacks import layout_of

LENGTH = 16


def probe_ids(model: Any) -> list[int]:
    size = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(size // 2, (LENGTH,), generator=torch.Generator().manual_seed(0)).tolist()


class Choices:
    """The experts that the model's own pass chose. A trial follows them where rounding has flipped a near tie.

    Such flips would make most of a real model's difference, and hide a fault or pass for one.
    """

    def __init__(self, model: Any) -> None:
        self._modules = [module for module in model.modules() if layout_of(module)]
        self._chosen: dict[Any, list[tuple[Tensor, Tensor]]] = {module: [] for module in self._modules}

    def noting(self) -> Any:
        return self._hooked(lambda module, x, ids, weights: self._chosen[module].append((ids, weights)))

    def following(self, rows: Sequence[int]) -> Any:
        """For a pass over those of the tokens, in that order."""
        calls = {module: iter(chosen) for module, chosen in self._chosen.items()}

        def follow(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...] | None:
            if (own := next(calls[module], None)) is None or len(own[0]) != LENGTH or len(ids) != len(rows):
                return None
            own_ids, own_weights = (tensor[list(rows)] for tensor in own)
            flipped = (ids.sort().values != own_ids.sort().values).any(1, keepdim=True)
            flipped &= flipped.sum() <= len(rows) // 2  # more than that is no rounding, and must show
            return x, own_ids.where(flipped, ids), own_weights.to(weights.dtype).where(flipped, weights)

        return self._hooked(follow)

    @contextmanager
    def _hooked(self, hook: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(
                    module.register_forward_pre_hook(
                        lambda module, args: hook(module, *args) if len(args) == 3 else None
                    )
                )
            yield


def compare(got: Tensor, expected: Tensor, dtype: torch.dtype, group: dist.ProcessGroup | None) -> None:
    """Raises `Unfit`, on all ranks or none. The rows of each half vote."""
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


def is_stock(model: Any) -> bool:
    """Whether its code is transformers'. A checkpoint's own may differ a little from its family's."""
    return type(model).__module__.startswith("transformers.models.")


def drop_unused_window(model: Any) -> None:
    """transformers' cache keeps to a config's `sliding_window` even where the model's masks do not, as OLMoE's."""
    config = model.config.get_text_config(decoder=True)
    if not getattr(config, "sliding_window", None) or getattr(config, "layer_types", None):
        return
    if is_stock(model) and getattr(config, ATTENTION_IMPLEMENTATION) in ("sdpa", "eager"):  # the window is in the mask
        ids = torch.tensor([probe_ids(model)], device=input_device(model))

        def logits(window: int) -> Tensor:
            with replaced(config, sliding_window=window):
                return model(input_ids=ids, use_cache=False).logits

        if logits(2).equal(logits(LENGTH)):
            config.sliding_window = None
