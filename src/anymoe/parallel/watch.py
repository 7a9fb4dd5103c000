"""Compares what the ranks must hold alike: the weights that are not sharded and, with the same tokens, the tokens.

The host waits for the first comparisons, since most mistakes show there. A later one is started on the device and read
when the next is due, so that it costs no wait, and all ranks raise in the same call.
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

EARLY, STEPS, CALLS = 3, 16, 32  # comparisons that are awaited; then optimizer steps, and calls, between two
_WEIGHTS, _VALUES, _TOKENS = 256, 64, 256  # the most that are sampled: weights, values of each, tokens of a call
# Relative. A dropout of 1% moves tokens by 0.14, and rounding them to bf16 by 0.003. Averaged gradients have the same
# bits everywhere; but with the same tokens each rank finds its own, by kernels that need not be deterministic.
_TOKEN_NOISE, _AVERAGED_NOISE, _RECOMPUTED_NOISE = 0.03, 1e-5, 0.1

WATCHES: weakref.WeakValueDictionary[str, "Watch"] = weakref.WeakValueDictionary()  # by the name of the link

Explain = Callable[[int, int], str]  # (rank, row) that differs from rank 0's


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Watch:
    """One for all layers of a `shard_experts` call over several ranks."""

    def __init__(
        self, module: nn.Module, link: Link, device: torch.device, width: int, same_tokens: bool, timeout: float
    ) -> None:
        self.module, self.link, self.device, self.timeout = weakref.ref(module), link, device, timeout
        self.parts = weakref.WeakValueDictionary(module.named_modules())  # which outlive a list made for the call
        self.same_tokens, self.ranks = same_tokens, set(dist.get_process_group_ranks(link.group))
        self.first: Tensor | None = None  # the tag of the layer that was called first
        self.stepping = link.add_layer("the weights after an optimizer's step")
        self.passes = self.noted = 0
        self.pending: dict[str, tuple[Tensor, Any, Explain]] = {}
        WATCHES[link.name] = self
        if same_tokens:  # made now: what a call allocates may belong to a CUDA graph's pool
            generator, width = torch.Generator().manual_seed(0), max(width, _VALUES)
            with torch.inference_mode(False):
                self.signs, self.mixer = (
                    (torch.randint(2, shape, generator=generator, device="cpu") * 2 - 1).to(device, torch.float32)
                    for shape in ((_TOKENS,), (width, _VALUES))
                )
                self.sketches = self.signs.new_zeros(CALLS + 1, width)  # a row for each call, and one for a count
                self.rows, self.ramp = self.sketches.unbind(), torch.arange(width, device=device).float()

    def see_call(self, tag: Tensor, x: Tensor | None) -> None:
        if (self.first is not None and not self.same_tokens) or capturing(self.device):
            return
        if self.first is None:
            self.link.line_up(tag, wait=True)
            self.compare_weights(wait=True)
            self.first = tag
        if not self.same_tokens or x is None:
            return
        self._note(x)
        self.passes += (starts := tag.data_ptr() == self.first.data_ptr())
        wait = self.passes <= EARLY or (starts and not self.link.peer)
        if wait or self.noted == CALLS:
            self.link.line_up(tag, wait)
            self.compare_tokens(wait, len(x))

    def see_step(self, step: int) -> None:
        """After an optimizer's step, counted from 1."""
        self.link.line_up(self.stepping.tag, wait=step <= EARLY)
        self.compare_weights(wait=step <= EARLY, stepped=True)

    def meet(self, call: str) -> None:
        self.link.check()
        meet(self.link.group, self.timeout, call)

    def check(self) -> None:
        """Raises what the comparisons under way have found. A rank may call it alone."""
        for kind in list(self.pending):
            self._finish(kind)

    def _note(self, x: Tensor) -> None:
        """Adds tokens up under random signs, which keeps the relative distance between two ranks' tokens."""
        sample, row = x.detach()[:: len(x) // _TOKENS + 1].float(), self.rows[self.noted]
        row = row if len(row) == x.shape[1] else row[: x.shape[1]]
        torch.mv(sample.T, self.signs[: len(sample)], out=row)
        self.noted += 1

    def compare_tokens(self, wait: bool, count: int = 0) -> None:
        """Those of all calls since the last comparison, and the number in this one."""
        torch.sin(self.ramp * count, out=self.rows[CALLS])  # so that counts which are close lie far apart
        sketches, self.noted = (self.sketches @ self.mixer).float(), 0
        self.sketches.zero_()
        self._start("tokens", sketches, _TOKEN_NOISE, _explain_tokens)
        if wait:
            self._finish("tokens")

    def replicas(self) -> dict[str, Tensor]:
        """This rank's values of the weights of which every rank must hold the same."""
        if (module := self.module()) is not None:
            weights = list(module.named_parameters())
        else:
            weights = [item for name, part in self.parts.items() for item in part.named_parameters(name, recurse=False)]
        found: dict[str, Tensor] = {}

        @functools.cache
        def spans_ranks(mesh: DeviceMesh) -> bool:
            return len(self.ranks.intersection(mesh.mesh.flatten().tolist())) > 1

        for name, weight in weights:
            if isinstance(weight, DTensor) and spans_ranks(weight.device_mesh):
                continue
            if weight.is_meta or nn.parameter.is_lazy(weight) or not weight.is_floating_point():
                continue
            if weight.ndim > 1 or not self.same_tokens:  # a bias may get only rounding errors, which Adam magnifies
                found[name] = weight
        return found

    @torch.no_grad()
    def compare_weights(self, wait: bool, stepped: bool = False) -> None:
        weights = [item for item in self.replicas().items() if wait or item[1].requires_grad]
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
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            table = rows.new_zeros(self.link.size, *rows.shape)
            table[self.link.rank] = rows
            dist.all_reduce(table, group=self.link.group)
        differences = _differences(table, noise).to("cpu", non_blocking=True)
        done = None if self.device.type == "cpu" else torch.accelerator.current_stream(self.device).record_event()
        self.pending[kind] = differences, done, explain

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
    return (
        f"ranks 0 and {rank} hold different tokens, but with replicated=True or split='intermediate' all ranks of the "
        "mesh must hold the same: give them one batch and one seed"
    )
