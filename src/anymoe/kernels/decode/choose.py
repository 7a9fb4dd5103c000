"""Chooses among the forward passes for few tokens, each of which is the whole of `anymoe.experts`."""

import functools
from collections.abc import Callable

import torch

from anymoe.formats.codes import Codes
from anymoe.formats.projection import Projection
from anymoe.kernels.addressing import aligned, next_power_of_2
from anymoe.kernels.decode.few_tokens import MOST_SLOTS, few_tokens
from anymoe.kernels.decode.one_token import one_token
from anymoe.kernels.decode.packed import few_tokens_packed
from anymoe.kernels.device import current_target
from anymoe.kernels.gemm.choose import invariant, pinned
from anymoe.kernels.tiles import Tile, tiles_of

_MOST_READ, _MOST_BYTES = 16_384, 2**27  # of `one_token`: elements a program, and bytes a call


def decoder_for(ids: torch.Tensor, first: Projection, second: Projection) -> Callable[..., torch.Tensor] | None:
    """The one that pays, or None where sorting the tokens does."""
    if not 0 < (slots := ids.numel()) <= MOST_SLOTS:
        return None
    gate_up, down = first.stack, second.stack
    # Of these, only `few_tokens` sums in the order of the kernels for many tokens, and not for an adapter.
    if invariant() and (first.a is not None or second.a is not None or pinned(first.weight.dtype)):
        return None
    if isinstance(gate_up, Codes) and isinstance(down, Codes):
        few = slots <= max(16, 4 * len(down.codes))
        return few_tokens_packed if few and gate_up.codes.numel() and down.codes.numel() else None
    if isinstance(gate_up, Codes) or isinstance(down, Codes):
        return None
    if not invariant() and _one_token_pays(ids, gate_up, down):
        return one_token
    # An expert's rows should mostly fit one tile, since each further one reads its weights again.
    return functools.partial(few_tokens, _tile(gate_up), _tile(down)) if slots <= max(16, 10 * len(down)) else None


def _one_token_pays(ids: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> bool:
    """Also whether it is possible: the loads must be wide ones."""
    (tokens, top_k), (_, H, width) = ids.shape, down.shape
    if tokens != 1 or not 0 < top_k * (gate_up.shape[1] + width) * H * down.itemsize <= _MOST_BYTES:
        return False
    short = max(H, next_power_of_2(top_k) * width) <= _MOST_READ
    return short and gate_up.stride(2) == down.stride(2) == 1 and aligned(gate_up, down)


def _tile(stack: torch.Tensor) -> Tile:
    """Its long side follows the weights' memory."""
    tile = tiles_of(current_target()).few_rows
    if stack.dtype == torch.float32:
        return tile._replace(depth=32)
    return tile if stack.stride(2) == 1 else tile._replace(cols=2 * tile.cols, depth=tile.depth // 2)
