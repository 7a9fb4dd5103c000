"""The router: chooses each token's experts, and keeps their load even."""

import math
import numbers
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anymoe.nn import reentrant
from anymoe.nn.arguments import check_choice, check_sizes, check_tensors, flatten_choices, flatten_tokens
from anymoe.nn.balance import BALANCES, add_load, balance_loss, count, load_importance_loss, sequence_loss, z_loss
from anymoe.nn.global_balance import global_balance
from anymoe.nn.logits import LEAST_TEMPERATURE, Linear, cosines
from anymoe.nn.noise import with_noise
from anymoe.nn.padding import as_mask, real_tokens, without_padding
from anymoe.nn.replicas import Replicated, sum_load
from anymoe.ops.arguments import INTEGERS
from anymoe.ops.route import route

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Routing(NamedTuple):
    """What the router decided in one call."""

    ids: Tensor  # int64 [..., k], best first; -1 for padding
    weights: Tensor  # fp32 [..., k]
    counts: Tensor  # int64 [E]: how often each expert was chosen
    balance_loss: Tensor  # fp32 [], with no coefficient applied
    z_loss: Tensor  # the same


class Router(Replicated):
    """A linear layer with fp32 output, then `anymoe.route`, whose options it takes.

    Args:
        balance: which loss `Routing.balance_loss` is: "batch", "sequence", "global", "first_choice" or
            "load_importance".
        noise: the standard deviation of the normal noise that training adds to the logits.
        cosine: a width D. The logits are then the cosines between a projection of x and the experts' rows of
            `weight`, over a learned temperature that starts at `temperature`.

    Attributes:
        weight: [E,H], or [E,D].
        projection, projection_bias, log_scale: [D,H], [D] and [1], with `cosine` only.
        selection_bias: fp32 [E] if asked for, else None. It sways the choice and not the weights; see `update_bias`.
            It is never cast: in bf16, a step of 0.001 on a bias of 0.5 rounds to nothing.
        load: int64 [E], how often this rank chose each expert in training mode since it was last zeroed. Not saved.
    """

    selection_bias: Tensor | None
    balance: str = "batch"  # these three are for pickles that lack them
    noise: float = 0.0
    cosine: int | None = None
    temperature: float
    projection: nn.Parameter
    projection_bias: nn.Parameter
    log_scale: nn.Parameter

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
        balance: str = "batch",
        noise: float = 0.0,
        cosine: int | None = None,
        temperature: float = 0.5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden=hidden, num_experts=num_experts, top_k=top_k)
        self.hidden, self.num_experts, self.top_k = hidden, num_experts, top_k
        self.score, self.renormalize, self.scale = score, renormalize, scale
        self.groups, self.top_groups, self.group_score = groups, top_groups, group_score
        self.balance, self.noise, self.cosine = balance, noise, cosine
        no_logits = torch.empty(0, num_experts, device="cpu", dtype=torch.float32)
        self._choose(no_logits, top_k, None)  # bad options fail now
        if not (isinstance(noise, numbers.Real) and 0 <= noise < math.inf):
            raise ValueError(f"noise is {noise!r}, but must be a finite number that is not negative")
        self._check_balance()

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        if cosine is None:
            self.weight = parameter(num_experts, hidden)
        else:
            check_sizes(cosine=cosine)
            if not (isinstance(temperature, numbers.Real) and LEAST_TEMPERATURE <= temperature < math.inf):
                raise ValueError(f"temperature is {temperature!r}, but must be finite and at least {LEAST_TEMPERATURE}")
            self.weight, self.log_scale, self.temperature = parameter(num_experts, cosine), parameter(1), temperature
            self.projection, self.projection_bias = parameter(cosine, hidden), parameter(cosine)
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", bias)
        self.register_buffer("load", torch.empty(num_experts, device=device, dtype=torch.int64), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.hidden**-0.5
        if self.cosine is None:
            nn.init.uniform_(self.weight, -bound, bound)
        else:
            nn.init.normal_(self.weight, std=0.01)  # only its direction counts, so a short one turns quickly
            nn.init.uniform_(self.projection, -bound, bound)
            nn.init.uniform_(self.projection_bias, -bound, bound)
            nn.init.constant_(self.log_scale, -math.log(self.temperature))
        for buffer in self.buffers(recurse=False):
            buffer.zero_()

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        top_k: int | None = None,
        ids: Tensor | None = None,
        return_routing: bool = False,
        _with_best: bool = False,
    ) -> Any:
        """`(ids, weights)`, both [..., k], for x [..., H]; with `return_routing`, the whole `Routing`.

        Args:
            mask: [...], True for a real token. Padding gets id -1 and weight 0, and is in no count or loss.
            top_k: for this call.
            ids: a choice to replay. Their weights come from today's logits, so the router still learns.
            _with_best: gives the result in a pair, with the logarithm [T] of each token's best score.
        """
        tokens, mask = flatten_tokens(x, self.hidden), as_mask(mask, x)
        mask = None if mask is None else mask.reshape(-1)
        if top_k is None:
            top_k = self.top_k
        else:
            check_sizes(top_k=top_k)
        logits = plain = self._logits(tokens, mask)
        if self.training and self.noise:
            logits = with_noise(plain, self.noise, self._ticket)
        may_skip = ids is not None or mask is not None
        if ids is None:
            ids, weights = self._choose(logits, top_k, self.selection_bias)
        else:
            check_tensors(ids=ids)
            if ids.dtype not in INTEGERS:
                raise ValueError(f"ids has dtype {ids.dtype}, but must have an integer dtype")
            ids = flatten_choices("ids", ids, x, top_k).long()
            weights = self._weigh(logits, ids)
        if mask is not None:
            ids, weights = ids.where(mask[:, None], -1), without_padding(weights, mask)
        if self.training:
            add_load(self.load, ids, may_skip)

        shape = (*x.shape[:-1], top_k)
        if return_routing:
            counts = count(ids, self.num_experts)
            balance, ids = self._balance_loss(plain, logits, ids, counts, mask, x.shape[:-1])
            differentiable: tuple[Tensor, ...] = weights.reshape(shape), balance, z_loss(plain, mask)
            if not torch.is_grad_enabled() and reentrant.active:
                differentiable = reentrant.guard(*differentiable)
            result: Any = Routing(ids.reshape(shape), differentiable[0], counts, *differentiable[1:])
        else:
            result = ids.reshape(shape), weights.reshape(shape)
        return (result, self._log_scores(logits.detach()).amax(-1)) if _with_best else result

    @torch.no_grad()
    def update_bias(self, rate: float = 1e-3, *, group: "ProcessGroup | DeviceMesh | None" = None) -> None:
        """DeepSeek-V3's balancing: raise the bias of experts below the mean `load`, lower the others', zero `load`.

        Every rank that holds this router calls it after each optimizer step. It sums `load` over the ranks that DDP,
        FSDP and `shard_experts` have joined, or over `group` or that of `set_group` instead.
        """
        if self.selection_bias is None:
            raise RuntimeError("this router has no bias to update: build it with selection_bias=True")
        if not 0 <= rate < math.inf:
            raise ValueError(f"rate is {rate}, but must be a finite number that is not negative")
        sum_load(self, group)
        self.selection_bias.add_((self.load.sum() - self.load * self.num_experts).sign(), alpha=rate)
        self.load.zero_()

    def extra_repr(self) -> str:
        options = {"score": self.score, "balance": self.balance, "noise": self.noise, "cosine": self.cosine}
        shown = (f"{name}={value!r}" for name, value in options.items() if value != getattr(Router, name, None))
        return f"hidden={self.hidden}, num_experts={self.num_experts}, top_k={self.top_k}, {', '.join(shown)}"

    def _logits(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        if self.cosine is None:
            return Linear.apply(tokens, self.weight, mask)
        projected = Linear.apply(tokens, self.projection, mask) + self.projection_bias
        return cosines(projected.float(), self.weight, self.log_scale, mask)

    def _check_balance(self) -> None:
        check_choice("balance", self.balance, BALANCES)
        if self.balance == "load_importance" and not self.noise:
            raise ValueError(f"noise is {self.noise}, but must be above 0 for balance='load_importance'")

    def _balance_loss(
        self, plain: Tensor, logits: Tensor, ids: Tensor, counts: Tensor, mask: Tensor | None, leading: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """For the logits without noise and with it. Also returns the ids: see `global_balance`."""
        self._check_balance()
        kind, experts = self.balance, self.num_experts
        scores = without_padding(self._log_scores(plain if kind == "load_importance" else logits).softmax(-1), mask)
        if kind == "load_importance":
            threshold = logits.gather(1, ids[:, -1:].clamp(0, experts - 1))
            return load_importance_loss(scores, threshold, self.noise, mask), ids
        if kind == "sequence":
            cut = math.prod(leading[:-1]), math.prod(leading[-1:])
            mask = None if mask is None else mask.view(cut)
            return sequence_loss(scores.view(*cut, experts), ids.reshape(*cut, ids.shape[1]), mask), ids
        if kind == "global" and self.training:
            tokens = counts.new_full((), ids.shape[0]) if mask is None else mask.sum()
            return global_balance(scores.sum(0), counts, tokens, ids, self._ticket)
        counts = count(ids[:, :1], experts) if kind == "first_choice" else counts
        return balance_loss(scores, counts, real_tokens(scores, mask)), ids

    def _choose(self, logits: Tensor, top_k: int, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return route(
            logits,
            top_k,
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
