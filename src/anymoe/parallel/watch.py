"""Compares what the ranks must hold alike: the weights that are not sharded and, with the same tokens, the tokens.

The host waits for the first comparisons, since most mistakes show there. A later one is started on the device and read
when the next is due, so that it costs no wait, and all ranks raise in the same call. Under the peer transport the
devices compare the tokens in each call's own exchange.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from anymoe.parallel.agreement import gather, meet
from anymoe.parallel.link import Link
from anymoe.parallel.routers import Routers
from anymoe.parallel.transport.collective import capturing
from anymoe.parallel.transport.headers import different_tokens
from anymoe.parallel.transport.places import Stage

EARLY, STEPS, CALLS = 3, 16, 32  # comparisons that are awaited; then optimizer steps, and calls, between two
_WEIGHTS, _VALUES, _TOKENS = 256, 64, 256  # the most that are sampled: weights, values of each, tokens of a call
# Relative. A dropout of 1% moves tokens by 0.14, and rounding them to bf16 by 0.003. Averaged gradients have the same
# bits everywhere; but with the same tokens each rank finds its own, by kernels that need not be deterministic.
_TOKEN_NOISE, _AVERAGED_NOISE, _RECOMPUTED_NOISE = 0.03, 1e-5, 0.1

WATCHES: weakref.WeakValueDictionary[str, "Watch"] = weakref.WeakValueDictionary()  # by the name of the link

Explain = Callable[[int, int], str]  # (rank, row) that differs from rank 0's


class Watch:
    """One for all layers of a `shard_experts` call over several ranks."""

    def __init__(
        self, module: nn.Module, link: Link, device: torch.device, width: int, same_tokens: bool, timeout: float
    ) -> None:
        self.module, self.link, self.device, self.timeout = weakref.ref(module), link, device, timeout
        self.parts = weakref.WeakValueDictionary(module.named_modules())  # which outlive a list made for the call
        self.same_tokens, self.ranks = same_tokens, set(dist.get_process_group_ranks(link.group))
        self.first: Tensor | None = None  # the tag of the layer that was called first
        self.latest = self.last = 0  # the addresses of the tags of the latest call, and of the last pass's last
        self.routers = Routers()
        self.unseen = self.in_graph = False  # whether calls since `before_step`, or any replays, may have drifted
        with torch.inference_mode(False):  # by rank, the weights that have differed after a step in a graph's replay
            self.strayed = torch.zeros(link.size, _WEIGHTS, dtype=torch.bool, device=device)
        self.explain_strayed: Explain | None = None
        self.stepping = link.add_layer("the weights after an optimizer's step")
        self.passes = self.noted = 0
        self.unstepped: int | None = 0  # training passes, until an optimizer's steps set the pace
        self.pending: dict[str, tuple[Tensor, Any, Explain]] = {}
        WATCHES[link.name] = self
        if same_tokens:  # made now: what a call allocates may belong to a CUDA graph's pool
            generator, width = torch.Generator().manual_seed(0), max(width, _VALUES)
            with torch.inference_mode(False):
                self.signs, self.mixer = (
                    (torch.randint(2, shape, generator=generator, device="cpu") * 2 - 1).to(device, torch.float32)
                    for shape in ((_TOKENS,), (width, _VALUES))
                )
                # Equal sizes would cancel what the tokens share, and miss a swap of two.
                self.signs *= 0.5 + torch.rand(_TOKENS, generator=generator, device="cpu").to(device)
                self.sketches = self.signs.new_zeros(CALLS + 1, width)  # a row for each call, and one for a count
                self.rows, self.ramp = self.sketches.unbind(), torch.arange(width, device=device).float()
                self.replayed = self.signs.new_zeros(link.size, 1, dtype=torch.bool)  # the ranks that drifted in one
            if link.peer:
                link.transport.tolerance.fill_(_TOKEN_NOISE)

    def see_call(self, tag: Tensor, x: Tensor | None, weights: Tensor | None = None) -> None:
        """`weights` are the routing's, in an uncompiled call."""
        if self.first is None and not capturing(self.device):
            self.link.line_up(tag, wait=True)
            self.routers.find_beside(self.link, self._given())
            self.compare_weights(wait=True)
            self.first = tag
        if self.routers.missing and x is not None and weights is not None:
            self.routers.find_behind(self.link.layers.get(tag.data_ptr()), x, weights)
        if self.same_tokens and x is not None:
            self._see_tokens(tag, x)
        elif not self.link.peer and self.first is not None and tag.data_ptr() == self.first.data_ptr():
            self._see_pass(tag)

    def _see_pass(self, tag: Tensor) -> None:
        """For weights updated by hand or by a compiled step. Under `peer` a graph may hide a rank's passes."""
        if self.unstepped is not None and (layer := self.link.layers.get(tag.data_ptr())) and layer.trains:
            self.unstepped += 1
            if self.unstepped % STEPS == 0:
                self.link.line_up(self.stepping.tag, wait=False)
                self.compare_weights(wait=False, stepped=True)

    def _see_tokens(self, tag: Tensor, x: Tensor) -> None:
        self.unseen, address, captured = True, tag.data_ptr(), capturing(self.device)
        self.in_graph |= captured
        if starts := self.first is not None and address == self.first.data_ptr():
            self.passes, self.last = self.passes + 1, self.latest
        self.latest, early = address, self.passes <= EARLY and not captured
        if self.link.peer:
            self.link.transport.take_turn()
            self._sketch(x, self.link.transport.sketch)
            if early:
                self.link.line_up(tag, wait=True)
        elif not captured:
            self._add_up(x, self.rows[self.noted])
            self.noted += 1
            wait = early or address == self.last or (starts and self.noted > 1)  # the last pass ended elsewhere
            if wait or self.noted == CALLS:
                self.link.line_up(tag, wait)
                self.compare_tokens(wait, len(x))
        elif address == self.last:  # one more all-reduce for a whole pass
            self.link.line_up(tag, wait=False)
            self.replayed |= self._share(self._sketch(x, self.signs.new_empty(_VALUES))[None], _TOKEN_NOISE)

    def before_step(self, stepping: set[int]) -> None:
        """Raises if tokens have drifted, before an optimizer moves the weights that have these ids."""
        if capturing(self.device):
            return
        if self.link.peer:
            if not self.link.transport.raised:  # or a model that was given up would stop every other's optimizer
                self.link.check()
        elif self.noted:
            if stepping.isdisjoint(id(weight) for _, weight in [*self._given(), *self.routers.weights()]):
                return
            self.link.line_up(self.stepping.tag, wait=True)
            self.compare_tokens(wait=True)
        self.unseen = False
        self._finish_tokens()

    def is_due(self, step: int) -> bool:
        """Whether `see_step` follows an optimizer's step, counted from 1. One in a graph stands for all its replays."""
        return step <= EARLY or step % STEPS == 0 or capturing(self.device)

    def see_step(self, step: int) -> None:
        wait, self.unstepped = step <= EARLY and not capturing(self.device), None
        self.link.line_up(self.stepping.tag, wait)
        self.compare_weights(wait, stepped=True)

    def meet(self, call: str) -> None:
        self.link.check()
        meet(self.link.group, self.timeout, call)

    def check(self) -> None:
        """Raises what the comparisons under way have found. A rank may call it alone."""
        self._finish_tokens()
        self._finish("weights")
        self._finish_replays(self.strayed, self.explain_strayed)

    def _add_up(self, x: Tensor, row: Tensor) -> Tensor:
        """Adds tokens up under random signs, which keeps the relative distance between two ranks' tokens."""
        sample = (x if len(x) < _TOKENS else x[:: len(x) // _TOKENS + 1]).detach().float()
        return torch.mv(sample.T, self.signs[: len(sample)], out=row if len(row) == x.shape[1] else row[: x.shape[1]])

    def _sketch(self, x: Tensor, sketch: Tensor) -> Tensor:
        row = self._add_up(x, self.rows[CALLS])
        return torch.mv((self.mixer if len(row) == len(self.mixer) else self.mixer[: len(row)]).T, row, out=sketch)

    def compare_tokens(self, wait: bool, count: int = 0) -> None:
        """Those of all calls since the last comparison, and the number in this one."""
        torch.sin(self.ramp * count, out=self.rows[CALLS])  # so that counts which are close lie far apart
        sketches, self.noted = (self.sketches @ self.mixer).float(), 0
        self.sketches.zero_()
        self._start("tokens", sketches, _TOKEN_NOISE, _explain_tokens)
        if wait:
            self._finish_tokens()

    def _finish_tokens(self) -> None:
        self._finish("tokens")
        if self.in_graph and not self.link.peer:
            self._finish_replays(self.replayed, _explain_tokens)

    def _finish_replays(self, differences: Tensor, explain: Explain | None) -> None:
        if explain is not None:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)  # a graph may have been replayed on any stream
            found = differences.to("cpu", copy=True)
            differences.zero_()
            _judge(found, explain)

    def _given(self) -> list[tuple[str, Tensor]]:
        if (module := self.module()) is not None:
            return list(module.named_parameters())
        return [item for name, part in self.parts.items() for item in part.named_parameters(name, recurse=False)]

    def replicas(self) -> dict[str, Tensor]:
        """This rank's values of the weights of which every rank must hold the same."""
        found: dict[str, Tensor] = {}

        @functools.cache
        def spans_ranks(mesh: DeviceMesh) -> bool:
            return len(self.ranks.intersection(mesh.mesh.flatten().tolist())) > 1

        for name, weight in [*self._given(), *self.routers.weights()]:
            if isinstance(weight, DTensor) and spans_ranks(weight.device_mesh):
                continue
            if weight.is_meta or nn.parameter.is_lazy(weight) or not weight.is_floating_point():
                continue
            if weight.ndim > 1 or not self.same_tokens:  # a bias may get only rounding errors, which Adam magnifies
                found[name] = weight
        return found

    @torch.no_grad()
    def compare_weights(self, wait: bool, stepped: bool = False) -> None:
        frozen_too = wait or self.unstepped is not None  # ranks that do not step may differ in what they froze
        weights = [item for item in self.replicas().items() if frozen_too or item[1].requires_grad]
        weights = weights if wait else weights[:: len(weights) // _WEIGHTS + 1]
        names, noise = [name for name, _ in weights], _RECOMPUTED_NOISE if self.same_tokens else _AVERAGED_NOISE
        samples = torch.zeros(len(names) if wait else _WEIGHTS, _VALUES, dtype=torch.float32, device=self.device)
        for place, (_, weight) in enumerate(weights):
            values = (weight.to_local() if isinstance(weight, DTensor) else weight).flatten()
            values = values[:: (len(values) // _VALUES + 1) | 1]  # an odd stride visits many columns
            samples[place, : len(values)].copy_(values, non_blocking=True)

        def explain(rank: int, row: int) -> str:
            advice = "build the model from one seed, or load it on every rank"
            if stepped and self.same_tokens:
                advice = "give all ranks one seed, and the same loss"
            elif stepped:
                advice = "wrap the model in DistributedDataParallel, or give it to fully_shard with the whole mesh"
            name = names[row] if row < len(names) else "a weight"
            return f"{name} differs between ranks 0 and {rank}, but all must hold the same: {advice}"

        if capturing(self.device):
            rows = samples[: len(names)]
            self.strayed[:, : len(names)] |= _differences(self._gather_in_graph(rows), noise)
            self.explain_strayed = explain
            return
        self._finish_replays(self.strayed, self.explain_strayed)
        if not wait:
            self._start("weights", samples, noise, explain)
            return
        lists, tables = zip(*gather(self.link.group, self.device, (names, samples.cpu())), strict=True)
        for rank, theirs in enumerate(lists):
            if theirs != lists[0]:
                raise ValueError(f"ranks 0 and {rank} hold different sets of weights, but must build the same model")
        _judge(_differences(torch.stack(tables), noise), explain)

    def _start(self, kind: str, rows: Tensor, noise: float, explain: Explain) -> None:
        self._finish(kind)
        if self.device.type == "cpu":  # here it costs nothing, and names a rank that is lost
            self.link.check()
        differences = self._share(rows, noise).to("cpu", non_blocking=True)
        done = None if self.device.type == "cpu" else torch.accelerator.current_stream(self.device).record_event()
        self.pending[kind] = differences, done, explain

    def _share(self, rows: Tensor, noise: float) -> Tensor:
        """The `_differences` of all ranks' rows."""
        return _differences(self._gather(rows), noise)

    def _gather(self, rows: Tensor) -> Tensor:
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            table = rows.new_zeros(self.link.size, *rows.shape)
            table[self.link.rank] = rows
            dist.all_reduce(table, group=self.link.group)
        return table

    def _gather_in_graph(self, rows: Tensor) -> Tensor:
        """Over `peer` if there is room, since a graph cannot hold every group's all-reduce."""
        link, tag = self.link, self.stepping.tag
        if not link.peer or not (most := (link.capacity or 0) // link.size):
            return self._gather(rows)
        return torch.cat([link.gather(tag, Stage.COMPARISON, part) for part in rows.split(most)], 1)

    def _finish(self, kind: str) -> None:
        if kind in self.pending:
            differences, done, explain = self.pending.pop(kind)
            if done is not None:
                done.synchronize()
            _judge(differences, explain)


def _differences(table: Tensor, noise: float) -> Tensor:
    """[ranks, rows, values] -> bool [ranks, rows]: where a rank is further from rank 0 than noise explains."""
    return (table - table[0]).norm(dim=2) > noise * table[0].norm(dim=1)


def _judge(differences: Tensor, explain: Explain) -> None:
    if differences.any():
        raise ValueError(explain(*differences.nonzero()[0].tolist()))


def _explain_tokens(rank: int, _: int) -> str:
    return different_tokens(rank)
