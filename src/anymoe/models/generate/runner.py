"""Chooses how a model is run, and sizes its batches and its cache."""

import functools
import sys
from typing import Any

import psutil
import torch
import torch.distributed as dist

from anymoe.models.generate.batching import SCORED, Batcher
from anymoe.models.generate.cuda_graph import NoGraph, check_placement, devices_of, input_device, on_gpu
from anymoe.models.generate.decoder import Decoder
from anymoe.models.generate.fused import FAMILIES, Fused
from anymoe.models.generate.job import Runner
from anymoe.models.generate.paged import PAGE, CacheLayer, Forward, Unfit, empty_cache, own_forward
from anymoe.models.generate.probe import LENGTH, Choices, check_rope, compare, drop_unused_window, is_stock, probe_ids
from anymoe.models.generate.schedule import RESERVED
from anymoe.models.generate.step import Limits, Part, Step
from anymoe.models.private import group_layers_by_attn_type

_MOST_CACHED = 2**22  # tokens, unless the context is longer
_LEAST_CACHED = 8192  # likewise, unless it is shorter. One answer at a time needs less memory beside its cache
_CPU_BYTES = 2**32  # of a cache, unless one context needs more
# Rules of transformers' `generate` that the sampler lacks, each with the value that turns it off.
_IGNORED = {
    "bad_words_ids": 0,
    "begin_suppress_tokens": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": 0,
    "typical_p": 1,
}


@torch.no_grad()
def open_runner(
    model: Any,
    length: int | None,
    *,
    serving: bool,
    graphs: bool = True,
    cache_tokens: int | None = None,
    group: dist.ProcessGroup | None = None,
) -> Runner:
    """A runner for prompts and answers of up to `length` tokens together.

    Args:
        serving: it is for many answers, and is ready for any. Otherwise it is for one.
        group: the ranks over which the model's experts are sharded.
    """
    say = functools.partial(print, file=sys.stderr) if group is None or group.rank() == 0 else lambda _: None
    if ignored := [
        name for name, off in _IGNORED.items() if (getattr(model.generation_config, name, None) or off) != off
    ]:
        say(f"The generation config's {', '.join(ignored)} will not be applied.")
    drop_unused_window(model)
    try:
        forward, cache = _paged(model, group, say)
        device = model.get_input_embeddings().weight.device
        device = cache[0].keys.device if device.type == "meta" else device
        limits = _limits(device, length or _MOST_CACHED // 32, serving)
        pages = -(-(cache_tokens or limits.length) // PAGE)
        if not cache_tokens and group is None:
            pages = _pages_that_fit(forward, cache, limits, device) if serving else min(pages, _room(cache, 2**29))
            if pages * PAGE < min(limits.length, _LEAST_CACHED):
                raise Unfit("it leaves too little memory for batches")
    except Unfit as reason:
        if serving:
            say(f"This model makes one answer at a time: {reason}.")
        return Decoder(model, serving=serving, graphs=graphs, group=group)

    limits = limits._replace(length=min(limits.length, pages * PAGE))
    if serving and length and limits.length < length:
        say(f"The cache holds {limits.length:,} tokens, which is less than the context of {length:,}.")
    step = Step(forward, [layer.resized(pages + RESERVED) for layer in cache], limits, device)
    if graphs := graphs and on_gpu(model):
        try:
            check_placement(model, group)
            step.record(prompts=serving)
        except NoGraph as reason:
            graphs = False
            say(f"Decoding without CUDA graphs: {reason}.")
    return Batcher(step, pages, limits, model.generation_config, graphs, group)


def _paged(model: Any, group: dist.ProcessGroup | None, say: Any) -> tuple[Forward, list[CacheLayer]]:
    """The fastest forward pass over a paged cache that agrees with the model's own."""
    config, ids = model.config.get_text_config(decoder=True), probe_ids(model)
    try:
        group_layers_by_attn_type(config)
    except ValueError as error:
        kinds = sorted({*config.layer_types} - {"full_attention", "sliding_attention"})
        raise Unfit(f"it has layers of {' and '.join(kinds)}") from error
    if getattr(config, "kv_lora_rank", None):
        raise Unfit("it has latent attention")
    if getattr(config, "attn_temperature_tuning", False):
        raise Unfit("it scales its attention by the length of its own cache")
    check_rope(model)
    with (choices := Choices(model)).noting():
        own = model(input_ids=torch.tensor([ids], device=input_device(model)), use_cache=True)
    if not hasattr(filled := own.get("cache"), "layers"):
        raise Unfit("it keeps its cache in a way of its own")
    cache, half = empty_cache(filled), LENGTH // 2

    def tried(make: Any) -> Forward:
        """The second half comes first, as another request, so whatever passes between tokens must pass through us."""
        for layer in cache:
            layer.keys.fill_(torch.nan)
        try:
            step = Step(forward := make(), cache, Limits(2, LENGTH, LENGTH), cache[0].keys.device)
            with choices.following([*range(half, LENGTH), *range(half)]):
                logits = step([Part(ids[half:], half, [0]), Part(ids[:half], 0, [0])], range(LENGTH))
            if any(layer.keys[:, :, :LENGTH].isnan().any() for layer in cache):
                raise Unfit("one of its layers attends by itself")
            compare(logits.roll(half, 0), own.logits[0], model.dtype, group)
        except (ValueError, TypeError, AttributeError, IndexError, KeyError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise Unfit(f"{type(error).__name__}: {error}") from error
        return forward

    if is_stock(model) and model.config.model_type in FAMILIES and len(devices_of(model)) == 1:
        try:
            return tried(lambda: Fused(model)), cache
        except Unfit as reason:
            say(f"Running the model's own layers, not the fused one: {reason}.")
    return tried(lambda: functools.partial(own_forward, model)), cache


def _limits(device: torch.device, length: int, serving: bool) -> Limits:
    if device.type != "cuda":
        return Limits(32 if serving else 1, 512, length)
    large = torch.cuda.get_device_properties(device).total_memory > 2**35
    return Limits(1 if not serving else 256 if large else 64, 4096 if large else 2048, length)


def _pages_that_fit(forward: Forward, cache: list[CacheLayer], limits: Limits, device: torch.device) -> int:
    """All that the largest batch leaves: in the graphs' memory, once more outside them, and for choosing tokens."""
    one = -(-limits.length // PAGE)
    wanted = min(limits.requests * one, max(one, _MOST_CACHED // PAGE))
    if device.type != "cuda":
        page = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache)
        return min(wanted, max(one, _CPU_BYTES // page), _room(cache, 0))
    torch.cuda.reset_peak_memory_stats(device)
    step = Step(forward, cache, limits._replace(length=limits.tokens + PAGE), device)
    try:
        size = step([Part([0] * limits.tokens, 0, [0] * (limits.tokens // PAGE + 1))], [0]).shape[1]
    except torch.OutOfMemoryError:
        return 0
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    return min(wanted, _room(cache, 3 * peak + size * (32 * limits.requests + 8 * SCORED) + 2**29))


def _room(cache: list[CacheLayer], spare: int) -> int:
    """How many pages nine tenths of each GPU's free memory hold beside these bytes, or half of the host's."""
    torch.cuda.empty_cache()
    pages = []
    for device in {layer.keys.device for layer in cache}:
        page = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache if layer.keys.device == device)
        free = psutil.virtual_memory().available // 2
        if device.type == "cuda":
            free = (torch.cuda.mem_get_info(device)[0] - spare) * 9 // 10
        pages.append(free // page - RESERVED)
    return min(pages)
