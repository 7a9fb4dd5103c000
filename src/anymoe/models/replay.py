"""`anymoe.replay_routing`: each token takes the experts that it is given."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anymoe.models.private import LAYER_CHECKPOINT
from anymoe.models.routers import Outputs
from anymoe.models.watch import Router, Span, Watcher, eagerly, overridden
from anymoe.private.torch import WRAPPER_CHECKPOINT, forward_gradients, in_backward

_CHECKPOINTS = (LAYER_CHECKPOINT, WRAPPER_CHECKPOINT)
_INTEGERS = (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.int64)


class _Pass:
    """One pass's ids. Its checkpoints hold on to it, so each recomputation finds its own whenever it comes."""

    def __init__(self, routers: list[Router], ids: Tensor, tokens: int) -> None:
        self.routers, self.ids, self.tokens = {router.module: router for router in routers}, ids, tokens
        self.calls, self.hooked, self.checkpoints = 0, False, 0

    @contextlib.contextmanager
    def applied(self, root: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in root.modules():
                if module in self.routers:  # first, so that other hooks see the replayed routing
                    stack.enter_context(module.register_forward_hook(self._redirect, prepend=True))
                for name in vars(module).keys() & _CHECKPOINTS:
                    stack.enter_context(overridden(module, name, functools.partial(self._checkpoint, module)))
            self.hooked = True
            stack.callback(setattr, self, "hooked", False)
            yield

    def _checkpoint(self, module: nn.Module, checkpoint: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def replayed(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                if not self.hooked:
                    stack.enter_context(eagerly())
                    stack.enter_context(self.applied(module))
                self.checkpoints += 1
                try:
                    return function(*args, **kwargs)
                finally:
                    self.checkpoints -= 1

        return checkpoint(replayed, *args, **kwargs)

    def _redirect(self, module: nn.Module, _: Any, outputs: Outputs) -> Outputs:
        if not self.checkpoints:
            _refuse_other_checkpoints()
        self.calls += 1
        _, formula, layer = self.routers[module]
        ids = self.ids[layer].to(outputs[0].device)
        batch, given, k = ids.shape
        if len(outputs[0]) != batch * self.tokens:
            raise RuntimeError(f"a router got {len(outputs[0])} tokens, but must get all {batch * self.tokens}")
        if given < self.tokens:
            ids = torch.cat([ids, formula.chosen(module, outputs).view(batch, self.tokens, k)[:, given:]], 1)
        return formula.redirect(module, outputs, ids.reshape(-1, k).contiguous())


def _refuse_other_checkpoints() -> None:
    """Their recomputation would choose its own experts."""
    if not forward_gradients() and not torch.is_inference_mode_enabled():  # as in a reentrant one's first pass
        raise RuntimeError(
            "a router runs in a checkpoint that cannot be replayed: it must be one of transformers' own or of "
            "checkpoint_wrapper, inside the model"
        )
    # The other kind counts saved tensors, and will miss this one even if routers are frozen.
    if torch.is_grad_enabled():
        torch.ones((), requires_grad=True).exp()


class _Replay(Watcher):
    def __init__(self, model: nn.Module, ids: Tensor) -> None:
        super().__init__(model)
        if not isinstance(ids, Tensor) or ids.dtype not in _INTEGERS:
            got = ids.dtype if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
            raise TypeError(f"ids is {got}, but must be a tensor of integers other than uint64")
        self.ids = ids.to(torch.int64, copy=True)  # the caller's may change before the backward pass
        for router, _, layer in self.routers:
            if ids.ndim != 4 or (len(ids), ids.shape[3]) != (self.layers, router.top_k) or not ids.numel():
                shape = f"[{self.layers}, batch, tokens, {router.top_k}]"
                raise ValueError(f"ids has shape {list(ids.shape)}, but must have {shape}: MoE layers first, k last")
            low, high = map(int, self.ids[layer].aminmax())
            if low < 0 or high >= router.num_experts:
                raise ValueError(f"ids has {low if low < 0 else high}, but must be from 0 to {router.num_experts - 1}")

    @contextlib.contextmanager
    def around_pass(self, span: Span) -> Iterator[None]:
        if in_backward():
            raise RuntimeError("the whole model is being recomputed, but a replayed checkpoint must be inside it")
        _, batch, tokens, _ = self.ids.shape
        fewest = 0 if span.cached or self.generating else tokens
        if span.batch != batch or not fewest <= span.end <= tokens + 1:
            raise ValueError(
                f"the pass has {span.batch} sequences of {span.end} tokens, but must have {batch} of {tokens}, as ids "
                f"has, or of {tokens + 1}"
            )
        this = _Pass(self.routers, self.ids[:, :, span.start : span.end], span.end - span.start)
        with this.applied(self.trunk):
            yield
        self.check_ran(this.calls)

    def generate(self, run: Callable[..., Any], setting: Callable[[str], Any]) -> Any:
        if (beams := setting("num_beams") or 1) > 1:
            raise ValueError(f"num_beams is {beams}, but must be 1 in replay_routing, since beams change rows")
        return run()


@contextlib.contextmanager
def replay_routing(model: nn.Module, ids: Tensor) -> Iterator[None]:
    """Send each token of a transformers model to the given experts, weighted by the router's present logits.

    Args:
        ids: integers [MoE layers, batch, tokens, k], as `record_routing` gives them. A pass may have one token more,
            such as the last that `generate` returned, for which the routers choose.

    Raises:
        ValueError: anymoe does not know one of the routers, or the ids fit neither the model nor a pass.
    """
    with _Replay(model, ids).watching():
        yield
