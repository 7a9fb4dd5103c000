"""The call of a module whose experts `shard_experts` has spread."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anymoe.formats import Packed
from anymoe.nn.stacks import SHARDING, Layout, Stacks, run_stacks
from anymoe.ops.arguments import FLOATS, INTEGERS, autocast, check_tensor
from anymoe.ops.custom import trains
from anymoe.ops.experts.api import Adapter
from anymoe.parallel.dispatch import combine, dispatch
from anymoe.parallel.factors import completed, cut_factors, each_factor, for_averaging
from anymoe.parallel.gradients import mark_gradients, to_locals
from anymoe.parallel.link import LINKS, Layer, Link
from anymoe.parallel.ordering import collective_op, keep_order
from anymoe.parallel.overlapped import can_overlap, run_overlapped, travels_in_fp8
from anymoe.parallel.replicated import sum_gradient, sum_over_ranks
from anymoe.parallel.shares import Halves, attributes_of
from anymoe.parallel.watch import WATCHES, Watch
from anymoe.private.torch import in_backward, watched


@dataclasses.dataclass
class Sharding:
    """Runs a sharded module's experts."""

    link: Link | None
    experts: int  # in all
    held: int  # on the first rank. The last ones may hold fewer
    split: str
    replicated: bool
    divisor: int  # of the experts' gradients
    halves: Halves
    mesh: DeviceMesh | None = None
    watch: Watch | None = None  # on several ranks
    layer: Layer | None = None  # its place on the link
    part: slice | None = None  # this rank's, of the experts or of their width
    width: int | None = None  # in all
    own_tokens: bool = False  # for now, whatever `split` and `replicated` say
    hidden: bool = False  # for now, state dicts leave the shares out

    @property
    def same_tokens(self) -> bool:
        """Whether all ranks now hold the same tokens, and each computes a part of one result."""
        return (self.replicated or self.split == "intermediate") and not self.own_tokens

    def attach(self, module: nn.Module, name: str) -> None:
        if self.link is not None:
            self.layer = self.link.add_layer(name)
            self.layer.module = weakref.ref(module)
        if self.divisor != 1:
            vars(module)["set_gradient_divide_factor"] = functools.partial(_set_divide_factor, weakref.ref(module))
        mark_gradients(list(module.parameters(recurse=False)))
        setattr(module, SHARDING, self)

    def __call__(
        self, module: nn.Module, layout: Layout, x: Tensor, ids: Tensor, weights: Tensor, **pairs: Adapter
    ) -> Tensor:
        held = [getattr(module, attribute) for attribute in attributes_of(layout)]
        stacks, layer, traced = self._local(held, layout, x), self.layer, watched()
        if not traced:
            self.halves.check()
            mark_gradients(held)
        if layer is None:
            return run_stacks(stacks, layout, x, ids, weights, **pairs)
        x = autocast(x)
        check_tensor("x", x, ("T", stacks.down.shape[1]), FLOATS)
        check_tensor("ids", ids, (x.shape[0], "k"), INTEGERS, x)
        check_tensor("weights", weights, ids.shape, FLOATS, x)
        same_tokens = self.same_tokens
        if self.watch is not None and traced:
            weights = _inspect(weights, x.detach() if same_tokens else None, layer.tag, layer.link.name)
        elif self.watch is not None and not x.is_meta and not in_backward():
            self.watch.see_call(layer.tag, x, weights)
        if self.split == "intermediate" and stacks.down_bias is not None:  # only one rank adds it
            stacks = stacks._replace(down_bias=sum_gradient(stacks.down_bias, layer) * layer.link.is_first)
        if same_tokens:
            pairs = self._cut(completed(pairs, layer, x.shape[1]), layout)
            return self._run_part(layer, stacks, layout, x, ids, weights, pairs)
        if self.split == "intermediate":
            ids, weights = _to_every_rank(ids, weights, self.held, layer.link.size)
        else:
            ids = self._known(ids, layer)
        pairs = for_averaging(self._cut(pairs, layout), self.divisor)
        if can_overlap(layout):
            return run_overlapped(layer, stacks, layout, (x, ids, weights), pairs, self.held, self.divisor)
        learns = any(isinstance(stack, Tensor) and stack.requires_grad for stack in stacks)
        learns = learns or any(trains(pair) for pair in pairs.values())
        came = dispatch(layer, x, ids, weights, self.held, learns, self.divisor, travels_in_fp8(layout.precision))
        results = run_stacks(stacks, layout, came.rows, came.ids, came.weights, _rows=came.slots.shape[0], **pairs)
        return combine(layer, results, came.inverse, came.sent, came.received, came.relayed, self.divisor)

    def _known(self, ids: Tensor, layer: Layer) -> Tensor:
        """Where the last ranks hold fewer experts, an id past the last one would pass for theirs."""
        return ids if self.held * layer.link.size == self.experts else ids.long().where(ids.long() < self.experts, -1)

    def _count(self) -> int:
        """Of this rank's experts."""
        return self.part.stop - self.part.start if self.part is not None and self.split == "experts" else self.held

    def _cut(self, pairs: dict[str, Adapter], layout: Layout) -> dict[str, Adapter]:
        pairs = pairs if self.part is None else cut_factors(pairs, layout, self.split, self.part)
        return pairs if self._count() else each_factor(pairs, _with_an_idle_expert)

    def _local(self, held: list[Any], layout: Layout, x: Tensor) -> Stacks:
        """`held` is in the order of `Stacks`."""
        shares = to_locals(held)
        if shares[1].shape[0] != (count := self._count()):
            raise RuntimeError(
                f"this rank holds {shares[1].shape[0]} experts, but must hold {count}: under FSDP2, call the module "
                "that was given to fully_shard"
            )
        if not count:
            shares = [None if share is None else _with_an_idle_expert(share) for share in shares]
        for attribute, dim in self.halves.dims.items():
            place = 0 if attribute == layout.first else 2
            shares[place] = shares[place].flatten(dim, dim + 1)
        gate_up, down, *biases = shares
        if layout.transposed:
            gate_up, down = (stack.mT if isinstance(stack, Tensor) else stack for stack in (gate_up, down))
        if biases and isinstance(down, Packed):  # they are buffers, which FSDP2's mixed precision does not cast
            biases = [None if bias is None else bias.to(x.dtype) for bias in biases]
        return Stacks(gate_up, down, *biases or (None, None))

    def _run_part(
        self, layer: Layer, stacks: Stacks, layout: Layout, x: Tensor, ids: Tensor, weights: Tensor, pairs: Any
    ) -> Tensor:
        link = layer.link
        if torch.compiler.is_compiling():
            keep_order()
        if self.split == "experts":
            ids = self._known(ids, layer).long() - link.rank * self.held
        elif layout.adapter_dropout and stacks.down.shape[2] * link.size != self.width:
            raise ValueError(
                "lora_dropout is set, but must be 0 where the ranks hold unequal parts of the width and the same "
                "tokens, since their random numbers would fall out of step: use split='experts'"
            )
        part = run_stacks(stacks, layout, sum_gradient(x, layer), ids, sum_gradient(weights, layer), **pairs)
        return sum_over_ranks(part, layer)


def _with_an_idle_expert(empty: Tensor) -> Tensor:
    """A rank that holds none takes the same steps as the others, with one that no token chooses."""
    return torch.cat([empty, empty.new_zeros(1, *empty.shape[1:])])


def _to_every_rank(ids: Tensor, weights: Tensor, experts: int, ranks: int) -> tuple[Tensor, Tensor]:
    """Each rank's part of the width of an expert counts as an expert of its own, and a token chooses all of them."""
    ids = ids.long()
    ids = ids.where((ids >= 0) & (ids < experts), experts * ranks)
    return torch.cat([ids + rank * experts for rank in range(ranks)], 1), weights.repeat(1, ranks)


@contextlib.contextmanager
def own_tokens(model: nn.Module) -> Iterator[None]:
    """Within it each rank has tokens of its own, under either split and with `replicated` too."""
    with contextlib.ExitStack() as undo:
        for _, sharding in sharded_modules(model).values():
            undo.callback(setattr, sharding, "own_tokens", sharding.own_tokens)
            sharding.own_tokens = True
            if (watch := sharding.watch) is not None:
                undo.callback(setattr, watch, "same_tokens", watch.same_tokens)
                watch.same_tokens = False
        yield


def _set_divide_factor(holder: weakref.ref[Any], factor: float) -> None:
    """Stands before FSDP2's method. Whoever sets the factor means it for the sum over all ranks, ours included."""
    module: Any = holder()
    type(module).set_gradient_divide_factor(module, factor)
    getattr(module, SHARDING).divisor = 1


@collective_op("inspect")
def _inspect(weights: Tensor, x: Tensor | None, tag: Tensor, name: str) -> Tensor:
    """What an uncompiled call does on the host. It returns a copy of `weights`, and so comes before the exchange."""
    if not in_backward():
        layer = LINKS[name].layers.get(tag.data_ptr())
        if layer is not None and layer.module is not None and (module := layer.module()) is not None:
            getattr(module, SHARDING).halves.check()
            mark_gradients(list(module.parameters(recurse=False)))
        WATCHES[name].see_call(tag, x)
    return weights.clone(memory_format=torch.contiguous_format)


@_inspect.register_fake
def _(weights: Tensor, *_: Any) -> Tensor:
    return weights.new_empty(weights.shape)


_inspect.register_autograd(lambda ctx, grad: (grad, None, None, None), setup_context=lambda ctx, inputs, output: None)


def sharded_modules(model: Any) -> dict[str, tuple[nn.Module, Sharding]]:
    """By name. Anything that is not a module has none."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return {name: (module, vars(module)[SHARDING]) for name, module in modules if SHARDING in vars(module)}


def shares_of(module: nn.Module) -> dict[str, Tensor]:
    """The tensors of a sharded module that differ from rank to rank, by their names in it."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] in _ATTRIBUTES}


_ATTRIBUTES = {f"{name}_proj{ending}" for name in ("gate_up", "up", "down") for ending in ("", "_bias")}
