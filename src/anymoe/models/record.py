"""`anymoe.record_routing`: which experts each token took."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anymoe.models.watch import Router, Span, Watcher
from anymoe.private.torch import in_backward


class Recording(Watcher):
    """The routing of one batch of sequences."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._pieces: list[Tensor] = []  # of `ids`, in the tokens' order
        self._tokens, self._embedded = 0, False
        self._first_end = 0  # of the first pass of the latest `generate`

    @property
    def ids(self) -> Tensor:
        """int64 [MoE layers, batch, tokens, k]."""
        if not self._pieces:
            raise RuntimeError("nothing is recorded: the model must run inside the block")
        if len(self._pieces) > 1:
            self._keep(torch.cat(self._pieces, 2))
        return self._pieces[0]

    def _keep(self, ids: Tensor) -> None:
        self._pieces, self._tokens = [ids], ids.shape[2]

    @contextlib.contextmanager
    def around_pass(self, span: Span) -> Iterator[None]:
        if in_backward():  # a checkpoint around the whole model
            yield
            return
        start = self._first_new(span)
        seen: list[Tensor] = []

        def note(router: Router, module: Any, _: Any, outputs: Any) -> None:
            ids = router.formula.chosen(module, outputs).view(span.batch, span.end - span.start, module.top_k)
            seen.append(ids[:, start - span.start :])

        with contextlib.ExitStack() as stack:
            for router in self.routers:
                stack.enter_context(router.module.register_forward_hook(functools.partial(note, router)))
            yield
        self.check_ran(len(seen))
        if start < self._tokens:  # the cache has dropped tokens that were guessed wrong
            self._keep(self.ids[:, :, :start])
        self._pieces.append(torch.stack([ids.to(seen[0].device) for ids in seen]))
        self._tokens, self._first_end = span.end, self._first_end or span.end
        self._embedded |= span.embedded

    def _first_new(self, span: Span) -> int:
        """The position from which this pass's routing is kept."""
        if span.start > self._tokens:
            raise ValueError(f"the cache holds {span.start} tokens, but must hold only the {self._tokens} recorded")
        if not self._pieces:
            return 0
        if span.batch == self._pieces[0].shape[1]:
            if span.start:
                return span.start
            if self.generating and self._first_end and span.end == self._tokens + 1:  # it has no cache
                return self._tokens
        raise ValueError("this pass starts a second batch, but each batch must have its own record_routing block")

    def generate(self, run: Callable[..., Any], setting: Callable[[str], Any]) -> Any:
        self._first_end = 0
        beams = (setting("num_beams") or 1) > 1
        result = run(return_dict_in_generate=True) if beams else run()
        sequences = getattr(result, "sequences", result)
        if beams:
            # For each returned sequence and each step, the row whose pass gave its token; -1 after its end.
            rows = result.beam_indices.to(self.ids.device, torch.int64)
            rows = torch.where(rows < 0, rows[:, :1], rows)
            prompt = self._first_end if self._embedded else sequences.shape[1] - rows.shape[1]
            rows = torch.cat([rows[:, :1].expand(-1, prompt - 1), rows], 1)
            self._keep(self.ids[:, rows, torch.arange(rows.shape[1], device=rows.device)])
            return result if setting("return_dict_in_generate") else sequences
        if not self._embedded:  # a pass may have seen guesses past the end
            self._keep(self.ids[:, :, : sequences.shape[1] - 1])
        return result


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[Recording]:
    """Record the experts that a transformers model chooses in one forward pass, or in `generate`.

    The result's `ids` are int64 [MoE layers, batch, tokens, k]. After `generate` they follow the returned sequences,
    with prompt and padding, but lack the last token, which no pass has seen.

    Raises:
        ValueError: anymoe does not know one of the routers, or the block runs a second batch.
    """
    recording = Recording(model)
    with recording.watching():
        yield recording
