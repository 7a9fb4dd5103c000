"""Lays a batch out in one buffer and runs it: padded to the next size that has a CUDA graph, or as it is."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anymoe.models.generate.cuda_graph import record
from anymoe.models.generate.paged import PAGE, CacheLayer, Forward, Rows
from anymoe.models.generate.transfer import staged
from anymoe.operands import Pages

_DECODING = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # requests
_MIXED = (16, 32, 64, 128, 192, 256, 384, 512, 640, *range(768, 8193, 256))  # tokens


class Part(NamedTuple):
    """A request's tokens in one batch."""

    ids: Sequence[int]  # ~row stands for the token in that row of the last `carry`, which the host has not yet seen
    past: int  # how many come before them
    pages: Sequence[int]


class Limits(NamedTuple):
    requests: int  # in a batch
    tokens: int  # in a batch
    length: int  # of a request


class _Size(NamedTuple):
    tokens: int
    requests: int
    wanted: int
    decoding: bool

    def starts(self) -> list[int]:
        """Of the ids, their sources, positions and slots, the wanted rows, the requests and the table. On 16 bytes."""
        return [0, *itertools.accumulate(n + -n % 4 for n in (*[self.tokens] * 4, self.wanted, 4 * self.requests))]


class Step:
    def __init__(self, forward: Forward, cache: list[CacheLayer], limits: Limits, device: torch.device) -> None:
        self._forward, self._cache, self._limits, self._device = forward, cache, limits, device
        self._head = limits.requests + -limits.requests % 4  # room for the carried tokens
        largest = _Size(limits.tokens, limits.requests + 1, limits.tokens + limits.requests, False).starts()[-1]
        size = self._head + largest + limits.requests * (limits.length // PAGE + 1)
        self._inputs = torch.zeros(size, dtype=torch.int32, device=device)
        self._sizes: dict[bool, list[int]] = {False: [], True: []}
        self._graphs: dict[_Size, Callable[[], Tensor]] = {}

    def record(self, *, prompts: bool) -> None:
        """The graphs for decoding, and for batches with `prompts` if so. They share the largest one's memory."""
        requests, tokens, _ = self._limits
        sizes = {False: [n for n in _MIXED if n <= tokens and prompts], True: [n for n in _DECODING if n <= requests]}
        every = [self._padded(n, decoding) for decoding in sizes for n in reversed(sizes[decoding])]
        pool, logits = torch.cuda.graph_pool_handle(), self([], [])
        logits = logits.new_empty(requests, logits.shape[1])

        def step(size: _Size) -> Tensor:
            return logits[: size.wanted].copy_(self._run(size))

        for size in every:
            self._upload(size, [], [])
            self._graphs[size] = record(functools.partial(step, size), self._device, check=size is every[0], pool=pool)
        self._sizes = sizes

    def close(self) -> None:
        if self._graphs:
            torch.cuda.synchronize(self._device)
        self._sizes, self._graphs = {False: [], True: []}, {}

    def carry(self, tokens: Tensor) -> None:
        self._inputs[: len(tokens)].copy_(tokens)

    def __call__(self, parts: list[Part], wanted: Sequence[int]) -> Tensor:
        """The logits of those rows, which the next call may overwrite."""
        tokens = sum(len(part.ids) for part in parts)
        sizes = self._sizes[decoding := tokens == len(parts)]
        place = bisect.bisect_left(sizes, tokens)
        if place < len(sizes) and len(wanted) <= (size := self._padded(sizes[place], decoding)).wanted:
            self._upload(size, parts, wanted)
            return self._graphs[size]()[: len(wanted)]
        self._upload(size := _Size(max(tokens, 1), max(len(parts), 1), max(len(wanted), 1), decoding), parts, wanted)
        return self._run(size)[: len(wanted)]

    def _padded(self, tokens: int, decoding: bool) -> _Size:
        requests = min(tokens, self._limits.requests)
        return _Size(tokens, requests + (not decoding), requests, decoding)

    def _upload(self, size: _Size, parts: list[Part], wanted: Sequence[int]) -> None:
        """Padding is token 0, in requests of length 0, and reaches no page."""
        starts, count = size.starts(), len(parts)
        table = np.fromiter(itertools.chain.from_iterable(part.pages for part in parts), np.int32)
        buffer = np.concatenate([np.zeros(starts[-1], np.int32), table])
        ids, sources, positions, slots, rows, requests = (buffer[a:b] for a, b in itertools.pairwise(starts))
        lengths = [(len(part.ids), part.past, len(part.pages)) for part in parts]
        new, past, pages = np.array(lengths, np.int32).reshape(-1, 3).T
        firsts, places, used = new.cumsum() - new, pages.cumsum() - pages, new.sum()

        ids[:used] = np.fromiter(itertools.chain.from_iterable(part.ids for part in parts), np.int32)
        sources[:] = np.where(ids < 0, ~ids, self._head + np.arange(len(ids)))
        positions[:used] = own = np.arange(used) + np.repeat(past - firsts, new)
        slots[:used], slots[used:] = table[np.repeat(places, new) + own // PAGE] * PAGE + own % PAGE, -1
        rows[: len(wanted)] = wanted
        requests = requests.reshape(-1, 4)
        requests[:count] = np.stack([firsts, new, past + new, places], 1)
        if size.decoding:
            requests[count:, 0], requests[count:, 1] = np.arange(count, size.requests), 1
        else:
            requests[count:, 0] = size.tokens
            requests[count : count + 1, :2] = used, size.tokens - used
        target = self._inputs[self._head : self._head + len(buffer)]
        target.copy_(staged(buffer, np.int32, self._device), non_blocking=self._device.type == "cuda")

    def _run(self, size: _Size) -> Tensor:
        *parts, table = self._inputs[self._head :].tensor_split(size.starts()[1:])
        sources, positions, slots = (part[: size.tokens] for part in parts[1:4])
        pages, ids = Pages(table, parts[5].view(-1, 4), size.decoding), self._inputs.index_select(0, sources)
        return self._forward(Rows(ids, positions, slots, parts[4][: size.wanted], pages, self._cache))
