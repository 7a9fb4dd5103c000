"""transformers' continuous batching decides who runs, hands out pages, and finds the prefixes that are shared.

It sees lengths and tokens alone. Its own cache holds nothing, and has one layer of full attention for any model.
"""

import itertools
import math
from collections import deque
from typing import Any, NamedTuple

import torch
from transformers import ContinuousBatchingConfig, PreTrainedConfig

from anymoe.models.generate.job import Answer
from anymoe.models.generate.paged import PAGE
from anymoe.models.private import DistributedHelper, FIFOScheduler, OffloadingManager, PagedAttentionCache, RequestState

RESERVED = 2  # pages that it never hands out


class Turn(NamedTuple):
    """An answer's share of one batch."""

    answer: Answer
    past: int
    new: int
    last: bool  # it reaches the last token that is known or being drawn
    pages: list[int]
    future: Any


class Schedule:
    def __init__(self, pages: int, requests: int) -> None:
        # Its default would turn off, for the whole process, what lets NCCL run both inside graphs and beside them.
        settings = ContinuousBatchingConfig(
            page_size=PAGE, num_sectors=pages, max_batch_tokens=1, disable_nccl_graph_mixing=False
        )
        meta, config = torch.device("meta"), PreTrainedConfig.from_dict({"num_hidden_layers": 1})
        shapes = {0: [(torch.Size((1, 1, 1, 1)), torch.float16, meta)] * 2}
        self._cache = cache = PagedAttentionCache(config, settings, meta, shapes)
        self._scheduler = FIFOScheduler(cache, None, requests)
        self._offloading = OffloadingManager(cache, self._scheduler, 0, 0, None, DistributedHelper(None, None))
        self._tables, self._ledger = cache.layer_to_allocator[0].block_table, cache.layer_to_allocator[0].ledger
        self._margin = math.floor(self._scheduler.safety_margin * pages) + 1
        self.answers: dict[int, Answer] = {}

    def add(self, answer: Answer) -> None:
        tokens = list(answer.tokens)
        if answer.job.score_prompt:  # it needs the logits of all its tokens, so it must share none
            tokens[0] = ~(answer.number % 2**31)
        self.answers[answer.number] = answer
        self._scheduler.add_waiting_request(RequestState(answer.number, tokens, max_new_tokens=None))

    def next(self, tokens: int) -> list[Turn]:
        """A batch, which may be scheduled before the last one is `complete`."""
        self._forget(max(self._margin, tokens // PAGE + 1))
        turns = []
        for future in self._scheduler.schedule_batch(tokens, 2**62)[0] or []:
            state, count = future.state, future.query_length
            answer, past = self.answers[state.request_id], state.position_offset
            turns.append(Turn(answer, past, count, future.has_new_token, self._tables[answer.number], future))
            state.position_offset, state.tokens_to_process = past + count, [0]
            if future.has_new_token and past + count + 1 >= answer.longest:
                del self._scheduler.active_requests[answer.number]
        return turns

    def complete(self, turn: Turn) -> None:
        """Its full pages can be shared from now on."""
        state = turn.future.state
        if turn.answer.number in self.answers:
            state.generated_tokens += turn.answer.tokens[len(state.initial_tokens) + len(state.generated_tokens) :]
            self._cache.mark_complete_blocks(state, turn.future.complete_blocks)

    def remove(self, answer: Answer) -> None:
        del self.answers[answer.number]
        self._tables.get(answer.number, []).reverse()  # its last pages are then the first to be forgotten
        self._scheduler.set_request_cancellation(answer.number)
        self._scheduler.clear_cancelled_requests()
        self._scheduler.block_new_requests = False

    def make_room(self, idle: bool) -> None:
        """Sends answers that found no page back to the queue, to be computed again. Their turns must be complete."""
        scheduler = self._scheduler
        scheduler.starved_requests = [one for one in scheduler.starved_requests if one[0].request_id in self.answers]
        if scheduler.starved_requests or (idle and self.answers):
            self._offloading.offload_requests()
            scheduler.waiting_requests_order = deque(sorted(scheduler.waiting_requests_order))  # as they arrived

    def _forget(self, wanted: int) -> None:
        """Frees the pages longest out of use until that many are free. The scheduler would free all of them at once."""
        pool, ledger = self._cache.pool, self._ledger
        if (missing := wanted - pool.num_free_sectors - pool.count_free_blocks(0)) > 0:
            for page in (pages := list(itertools.islice(ledger.cached_blocks, missing))):
                ledger.acquire(page)
                ledger.release(page, no_cache=True)
            pool.free_blocks(0, pages)
