"""Makes transformers' server load one model through anymoe, and answer with our decoder.

Release 5.17 runs the model on a thread. Later ones spawn a process for it, and hand it a pickled `Loader`.
"""

import functools
import logging
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from anymoe.models.generate.loop import Decoder
from anymoe.models.generate.sampling import Sampling, count_penalty
from anymoe.models.generate.source import Source, context_length
from anymoe.models.private import serving
from anymoe.models.server.replies import find_stop
from anymoe.models.server.templates import match_template

SPAWNS = serving().spawns
SETTINGS = "anymoe"  # the entry of a request's generation config that holds all of its settings
CONNECTED: set[str] = set()  # the requests whose client still waits. A spawned model is told by transformers
_Base: Any = serving().Loader


class Loader(_Base):
    """Whatever it is asked for, it opens `source`. A plain tokenizer, unlike a processor, opens no URL and no file."""

    def __init__(self, source: Source, **options: Any) -> None:
        self.source = source
        super().__init__(**options)

    def open_model(self) -> Any:
        try:
            tokenizer = self.source.tokenizer()
            model = self.source.model(tokenizer)
        except (OSError, ValueError, MemoryError, ImportError):
            logging.getLogger("transformers.cli").setLevel(logging.CRITICAL)  # the command prints it, with no trace
            raise
        decoder = Decoder(model, graphs=self.source.graphs)
        if decoder.graphs:  # compiles, and learns whether graphs will do while no other thread uses the GPU
            decoder.generate(torch.ones(1, 2, dtype=torch.long, device=model.device), max_new_tokens=2)
        model.generate = functools.partial(_generate, decoder, tokenizer)
        return model

    def load_processor(self, *_: Any, **__: Any) -> Any:
        tokenizer = self.source.tokenizer()
        match_template(tokenizer, self.source.config())
        return tokenizer

    def load_config(self, *_: Any) -> tuple[Any, GenerationConfig]:
        config = self.source.config()
        if length := context_length(config):
            config.get_text_config().max_position_embeddings = length  # the server's limit must be ours
        return config, GenerationConfig()

    # The rest is for 5.17, where the loader is also the manager.
    @staticmethod
    def process_model_name(name: str) -> str:
        return name

    def get_gen_models(self) -> list[dict[str, Any]]:
        return [{"id": self.source.name, "object": "model", "created": 0, "owned_by": ""}]


def _generate(decoder: Decoder, tokenizer: Any, /, input_ids: Tensor, **given: Any) -> Tensor:
    """Stands for the model's `generate`."""
    settings = dict(given[SETTINGS] if SPAWNS else getattr(given["generation_config"], SETTINGS))
    request, stops, start = settings.pop("request"), settings.pop("stop", []), input_ids.shape[1]
    longest = max((len(stop.encode()) for stop in stops), default=0)  # in tokens, at worst

    def finished(ids: Tensor, *_: Any, **__: Any) -> bool:
        if not SPAWNS and request not in CONNECTED:
            return True
        last = ids[0, max(start, ids.shape[1] - longest - 1) :]
        return bool(stops) and find_stop(tokenizer.decode(last, skip_special_tokens=True), stops) is not None

    options: dict[str, Any] = {"max_new_tokens": settings.pop("max_new_tokens"), "streamer": given.get("streamer")}
    options["stopping_criteria"] = [finished, *given.get("stopping_criteria", [])]
    if bias := settings.pop("logit_bias", None):
        options["sequence_bias"] = {(int(token),): float(value) for token, value in bias.items()}
    if any(penalties := (settings.pop("frequency_penalty", 0), settings.pop("presence_penalty", 0))):
        options["logits_processor"] = [count_penalty(start, *penalties)]
    # Here, and not when the request arrives, since others may be ahead of it.
    torch.manual_seed(settings.pop("seed")) if "seed" in settings else torch.seed()
    defaults = decoder.model.generation_config
    options |= Sampling(**settings).options(defaults, sample=bool(defaults.do_sample))
    try:
        return decoder.generate(input_ids, **options)
    except torch.OutOfMemoryError:
        decoder.close()
    raise ValueError(f"the GPU has too little memory for this prompt of {start} tokens and its answer")
