"""Overrides for torchtitan 0.4.0, named on its command line:

    --override anymoe.torchtitan.experts --override anymoe.torchtitan.rms_norm

Parameters, state-dict keys and sharding stay torchtitan's. It sums gradients over ranks, so nothing is divided here.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch_remat as remat
import torchtitan
from torch import Tensor

from anymoe.operands import Batch, Count, empty_sorted
from anymoe.ops.arguments import check_precision
from anymoe.ops.backend import Backend
from anymoe.ops.custom import custom_op
from anymoe.ops.experts.api import experts as run_experts
from anymoe.ops.norm import rms_norm as run_norm
from anymoe.parallel.dispatch import combine, dispatch
from anymoe.parallel.link import Layer, Link, check_capacity, count_machines, link_for_tokens
from anymoe.parallel.overlapped import travels_in_fp8
from anymoe.parallel.transport.headers import DEFAULT_TIMEOUT

if torchtitan.__version__ != "0.4.0":  # its hooks change from one release to the next
    raise ImportError(f"torchtitan is {torchtitan.__version__}, but anymoe's overrides need 0.4.0")

from torchtitan.config import derive, override
from torchtitan.models.common import RMSNorm
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import (
    AllToAllTokenDispatcher,
    BaseEPTokenDispatcher,
    LocalTokenDispatcher,
)

_links: weakref.WeakValueDictionary[tuple[Any, ...], Link] = weakref.WeakValueDictionary()


def _region(module: Any, name: str, function: Any) -> Any:
    """What torchtitan's activation checkpointing saves or repeats as one."""
    return remat.region(function, module.remat_region_name(name), recompute=module.remat_should_recompute(name))


@custom_op("sort")
def _sort(run: Backend, ids: Batch, experts: int, rows: Count) -> tuple[Tensor, Tensor, Tensor]:
    return run.sort(ids, experts, rows)[:3]


@custom_op("spread")
def _spread(run: Backend, x: Batch, inverse: Batch, count: Count | None) -> Tensor:
    """Tokens to `count` rows in expert order or, without a count, back. Each is the other's gradient."""
    return run.combine(x.contiguous(), inverse) if count is None else run.spread(x, inverse, count)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, inverse, count = inputs
    ctx.save_for_backward(inverse)
    ctx.count = x.shape[0] if count is None else None


_sort.register_fake(lambda ids, experts, rows: empty_sorted(ids, experts, rows)[:3])
_spread.register_fake(lambda x, inverse, count: x.new_empty(inverse.shape[0] if count is None else count, x.shape[1]))
_spread.register_autograd(
    lambda ctx, grad: (_spread(grad, *ctx.saved_tensors, ctx.count), None, None), setup_context=_save
)


class _Dispatcher(BaseEPTokenDispatcher):
    """Sends a token to each rank once, and puts it in expert order there."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseEPTokenDispatcher.Config):
        transport: str = "auto"
        capacity: int | None = None
        timeout: float = DEFAULT_TIMEOUT

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.options = config.transport, config.capacity, config.timeout
        self.layer: Layer | None = None

    def connect(self, x: Tensor) -> Layer | None:
        """None without expert parallelism. Layers share a link, which waits for the first tokens to be sized."""
        if self.layer is None and self.ep_mesh is not None:
            key = (self.ep_mesh.get_group(), x.device, x.shape[1], x.dtype, *self.options)
            link = _links[key] = _links.get(key) or link_for_tokens(*key, count_machines(*key[:2]))
            self.layer = link.add_layer(f"MoE layer {len(link.layers)}")
        return self.layer

    def dispatch(self, x: Tensor, scores: Tensor, ids: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Any]:
        if (layer := self.connect(x)) is None:
            return LocalTokenDispatcher.dispatch(self, x, scores, ids, counts)

        def send(x: Tensor, scores: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
            held = self.num_experts // layer.link.size
            came = dispatch(layer, x, ids, scores, held)
            order, inverse, offsets = _sort(came.ids, held, len(came.slots))
            weights = came.weights.where(inverse >= 0, 0).flatten()[order]
            rows = _spread(came.rows, inverse, len(order))
            return rows, offsets.diff(), weights, inverse, came.inverse, came.sent, came.received, came.relayed

        rows, counts, *metadata = _region(self, "dispatch", send)(x, scores, ids)
        remat.recompute_needs_tensor(counts)
        return rows, counts, metadata

    def combine(self, rows: Tensor, metadata: Any, x: Tensor) -> Tensor:
        if (layer := self.layer) is None:
            return LocalTokenDispatcher.combine(self, rows, metadata, x)

        def bring_back(rows: Tensor, weights: Tensor, inverse: Tensor, *route: Any) -> Tensor:
            return combine(layer, _spread((rows * weights[:, None]).to(rows.dtype), inverse, None), *route)

        return _region(self, "combine", bring_back)(rows, *metadata)


class _Experts(RoutedExperts):
    """Both projections, the activation and the sum as one `anymoe.experts`."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        precision: str | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.precision = config.precision

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        return _region(self, "experts", self._run)(x_TD, topk_scores_TK, topk_expert_ids_TK)

    def _run(self, tokens: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
        x = tokens.bfloat16()  # torchtitan's experts work in bf16, whatever they are given
        stacks = self.w13.weight.flatten(1, 2).bfloat16(), self.w2.weight.bfloat16()
        if (layer := self.token_dispatcher.connect(x)) is None:
            return run_experts(x, ids, scores, *stacks, precision=self.precision).to(tokens.dtype)
        fp8 = travels_in_fp8(self.precision)
        came = dispatch(layer, x, ids, scores, len(stacks[1]), stacks[0].requires_grad, fp8=fp8)
        y = run_experts(came.rows, came.ids, came.weights, *stacks, precision=self.precision, _rows=len(came.slots))
        return combine(layer, y, came.inverse, came.sent, came.received, came.relayed).to(tokens.dtype)


class _RMSNorm(RMSNorm):
    @dataclass(kw_only=True, slots=True)
    class Config(RMSNorm.Config):
        pass

    def forward(self, input: Tensor) -> Tensor:
        return run_norm(input, self.weight, self.eps)


@override(target=AllToAllTokenDispatcher.Config, exact=True, description="anymoe's token dispatcher")
def dispatcher(
    config: Any, transport: str = "auto", capacity: int | None = None, timeout: float = DEFAULT_TIMEOUT
) -> Any:
    """For any kind of experts. The options are those of `shard_experts`."""
    check_capacity(capacity)
    return derive(config, _Dispatcher.Config, transport=transport, capacity=capacity, timeout=timeout)


@override(target=RoutedExperts.Config, exact=True, description="anymoe's experts and token dispatcher")
def experts(
    config: Any,
    precision: str | None = None,
    transport: str = "auto",
    capacity: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Any:
    """For plain SwiGLU experts. It brings the dispatcher with it."""
    check_precision(precision)
    needs = {"w13": GroupedLinear.Config, "w2": GroupedLinear.Config, "activation_fn": SwiGLU.Config}
    for name, kind in (needs | {"output_postprocess": type(None)}).items():
        if (found := type(getattr(config, name))) is not kind:
            raise ValueError(
                f"the experts' {name} is a {found.__qualname__}, but anymoe.torchtitan.experts needs a "
                f"{kind.__qualname__}: anymoe.torchtitan.dispatcher takes any"
            )
    token_dispatcher = dispatcher(config.token_dispatcher, transport, capacity, timeout)
    return derive(config, _Experts.Config, precision=precision, token_dispatcher=token_dispatcher)


@override(target=RMSNorm.Config, exact=True, description="anymoe's RMSNorm")
def rms_norm(config: Any) -> Any:
    """A norm without a weight stays as it is."""
    return derive(config, _RMSNorm.Config) if config.elementwise_affine else config
