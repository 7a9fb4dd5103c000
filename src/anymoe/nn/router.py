"""The router: chooses each token's experts, and keeps their load even."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anymoe.nn import reentrant
from anymoe.nn.arguments import check_sizes, check_tensors, flatten_choices, flatten_tokens
from anymoe.nn.balance import add_load, balance_loss, count, z_loss
from anymoe.nn.replicas import Replicated, sum_load
from anymoe.ops.arguments import INTEGERS
from anymoe.ops.route import route

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Routing(NamedTuple):
    """What the router decided in one call."""

    ids: Tensor  # int64 [..., k], best first
    weights: Tensor  # fp32 [..., k]
    counts: Tensor  # int64 [E]: how often each expert was chosen
    balance_loss: Tensor  # fp32 [], with no coefficient applied
    z_loss: Tensor  # the same


class _Logits(torch.autograd.Function):
    """`x @ weight.T` in fp32, since 16-bit logits tie often. Backward stays in x's dtype, and keeps no copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):  # autocast refuses "meta"
            return F.linear(x.float(), weight.float())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        grad_x = grad @ weight.to(x.dtype) if ctx.needs_input_grad[0] else None
        grad_weight = (grad.T @ x).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight


class Router(Replicated):
    """A linear layer with fp32 output, then `anymoe.route`, whose options it takes.

    Attributes:
        weight: [E,H].
        selection_bias: fp32 [E] if asked for, else None. It sways the choice and not the weights; see `update_bias`.
            It is never cast: in bf16, a step of 0.001 on a bias of 0.5 rounds to nothing.
        load: int64 [E], how often this rank chose each expert in training mode since it was last zeroed. Not saved.
    """

    selection_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool = False,
        groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        scale: float = 1.0,
        selection_bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden=hidden, num_experts=num_experts, top_k=top_k)
        self.hidden, self.num_experts, self.top_k = hidden, num_experts, top_k
        self.score, self.renormalize, self.scale = score, renormalize, scale
        self.groups, self.top_groups, self.group_score = groups, top_groups, group_score
        self._choose(torch.empty(0, num_experts, device="cpu", dtype=torch.float32), None)  # bad options fail now

        self.weight = nn.Parameter(torch.empty(num_experts, hidden, device=device, dtype=dtype))
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", bias)
        self.register_buffer("load", torch.empty(num_experts, device=device, dtype=torch.int64), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -(self.hidden**-0.5), self.hidden**-0.5)
        for buffer in self.buffers(recurse=False):
            buffer.zero_()

    def forward(
        self, x: Tensor, *, ids: Tensor | None = None, return_routing: bool = False
    ) -> tuple[Tensor, Tensor] | Routing:
        """`(ids, weights)`, both [..., k], for x [..., H]; with `return_routing`, the whole `Routing`.

        Given `ids`, it replays that choice. Their weights come from today's logits, so the router still learns.
        """
        logits = _Logits.apply(flatten_tokens(x, self.hidden), self.weight)
        replayed = ids is not None
        if ids is None:
            ids, weights = self._choose(logits, self.selection_bias)
        else:
            check_tensors(ids=ids)
            if ids.dtype not in INTEGERS:
                raise ValueError(f"ids has dtype {ids.dtype}, but must have an integer dtype")
            ids = flatten_choices("ids", ids, x, self.top_k).long()
            weights = self._weigh(logits, ids)
        if self.training:
            add_load(self.load, ids, may_skip=replayed)
        ids, weights = ids.reshape(*x.shape[:-1], self.top_k), weights.reshape(*x.shape[:-1], self.top_k)
        if not return_routing:
            return ids, weights
        counts = count(ids, self.num_experts)
        balance, z = balance_loss(self._log_scores(logits), counts), z_loss(logits)
        if not torch.is_grad_enabled() and reentrant.active:
            weights, balance, z = reentrant.guard(weights, balance, z)
        return Routing(ids, weights, counts, balance, z)

    @torch.no_grad()
    def update_bias(self, rate: float = 1e-3, *, group: "ProcessGroup | DeviceMesh | None" = None) -> None:
        """DeepSeek-V3's balancing: raise the bias of experts below the mean `load`, lower the others', zero `load`.

        Every rank that holds this router calls it after each optimizer step. It sums `load` over the ranks that DDP,
        FSDP and `shard_experts` have joined, or over `group` instead.
        """
        if self.selection_bias is None:
            raise RuntimeError("this router has no bias to update: build it with selection_bias=True")
        if not 0 <= rate < math.inf:
            raise ValueError(f"rate is {rate}, but must be a finite number that is not negative")
        sum_load(self, group)
        self.selection_bias.add_((self.load.sum() - self.load * self.num_experts).sign(), alpha=rate)
        self.load.zero_()

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}, num_experts={self.num_experts}, top_k={self.top_k}, score={self.score!r}"

    def _choose(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return route(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            bias=bias,
            groups=self.groups,
            top_groups=self.top_groups,
            group_score=self.group_score,
            scale=self.scale,
        )

    def _log_scores(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1) if self.score == "softmax" else F.logsigmoid(logits)

    def _weigh(self, logits: Tensor, ids: Tensor) -> Tensor:
        """The weights that `route` gives these ids. In logarithms, since a replayed choice's scores may underflow."""
        skipped = (ids < 0) | (ids >= self.num_experts)
        chosen = self._log_scores(logits).gather(-1, ids.masked_fill(skipped, 0))
        chosen = chosen.masked_fill(skipped, torch.finfo(chosen.dtype).min)
        weights = chosen.softmax(-1) if self.renormalize else chosen.exp()
        return weights.masked_fill(skipped, 0) * self.scale

    def after_loading(self) -> None:
        """Leave the buffers usable after `to_empty` or `assign=True`, neither of which sets `load`."""
        if self.selection_bias is not None:
            self.selection_bias = self.selection_bias.float()
        if self.load.device != self.weight.device:
            self.load = torch.empty_like(self.load, device=self.weight.device)
        self.load.zero_()
