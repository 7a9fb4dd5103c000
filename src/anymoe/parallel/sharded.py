"""The call of a module whose experts `shard_experts` has spread."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from anymoe.nn.stacks import Layout, Stacks, run_stacks, stacks_of
from anymoe.ops.arguments import FLOATS, INTEGERS, autocast, check_tensor
from anymoe.parallel.dispatch import combine, dispatch
from anymoe.parallel.link import Layer, Link
from anymoe.parallel.ordering import keep_order
from anymoe.parallel.replicated import check_same_tokens, sum_gradient, sum_over_ranks
from anymoe.parallel.shares import Halves


@dataclasses.dataclass
class Sharding:
    """Runs a sharded module's experts."""

    link: Link | None
    experts: int  # in all
    held: int  # on this rank
    split: str
    replicated: bool
    divisor: int  # of the experts' gradients
    halves: Halves
    layer: Layer | None = None  # its place on the link
    compared: bool = False  # whether the ranks' tokens have been found the same

    def __call__(self, module: nn.Module, layout: Layout, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        stacks, layer = self._local(module, layout), self.layer
        if layer is None:
            return run_stacks(stacks, layout, x, ids, weights)
        x = autocast(x)
        check_tensor("x", x, ("T", stacks.down.shape[1]), FLOATS)
        check_tensor("ids", ids, (x.shape[0], "k"), INTEGERS, x)
        check_tensor("weights", weights, ids.shape, FLOATS, x)
        if self.replicated or self.split == "intermediate":
            return self._run_part(layer, stacks, layout, x, ids, weights)
        learns = any(isinstance(stack, Tensor) and stack.requires_grad for stack in stacks)
        came = dispatch(layer, x, ids, weights, self.held, learns, self.divisor)
        results = run_stacks(stacks, layout, came.rows, came.ids, came.weights, _rows=came.slots.shape[0])
        return combine(layer, results, came.inverse, came.sent, came.received, self.divisor)

    def _local(self, module: nn.Module, layout: Layout) -> Stacks:
        dims = [(getattr(module, attribute), dim) for attribute, dim in self.halves.dims.items()]
        if not torch.compiler.is_compiling():
            self.halves.check()

        def local(weight: Any) -> Any:
            share = weight.to_local() if isinstance(weight, DTensor) else weight
            return next((share.flatten(dim, dim + 1) for halved, dim in dims if halved is weight), share)

        stacks = stacks_of(module, layout, local)
        if stacks.down.shape[0] != self.held:
            raise RuntimeError(
                f"this rank holds {stacks.down.shape[0]} experts, but must hold {self.held}: under FSDP2, call the "
                "module that was given to fully_shard"
            )
        return stacks

    def _run_part(
        self, layer: Layer, stacks: Stacks, layout: Layout, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        link = layer.link
        if torch.compiler.is_compiling():
            keep_order()
        elif not (self.compared or (x.is_cuda and torch.cuda.is_current_stream_capturing())):
            check_same_tokens(x, link)
            self.compared = True
        if self.split == "experts":
            ids = ids.long() - link.rank * self.held
        elif stacks.down_bias is not None:  # only one rank adds it
            bias = sum_gradient(stacks.down_bias, layer)
            stacks = stacks._replace(down_bias=bias * link.is_first)
        part = run_stacks(stacks, layout, sum_gradient(x, layer), ids, sum_gradient(weights, layer))
        return sum_over_ranks(part, layer)
