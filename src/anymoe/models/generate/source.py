"""Opens a model and its tokenizer as `generate` and `serve` are told to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoTokenizer, PreTrainedConfig

from anymoe.limits import read_model_config, without_gc
from anymoe.models.checkpoint.config import read_config
from anymoe.models.checkpoint.folder import Folder, blaming
from anymoe.models.checkpoint.load import load
from anymoe.models.checkpoint.tokenizer import check_tokenizer
from anymoe.models.lora.folder import CONFIG, check_lora, load_lora
from anymoe.nn.adapters import load_adapters, open_adapters

_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_TOKENIZER_FILES = ["tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"]
_TOKENIZER_FILES += ["vocab.json", "tekken.json", "merges.txt", "chat_template.jinja"]


@dataclass(frozen=True)
class Source:
    """A hub name or a folder, and how to run it."""

    name: str
    quantize: str | None = None
    adapters: Path | None = None
    device_map: str | None = None  # the GPU when there is one
    trust_remote_code: bool = False
    graphs: bool = True

    def config(self) -> PreTrainedConfig:
        folder = Folder(os.path.expanduser(self.name), {})
        if (saved := folder.read(CONFIG)) is not None and not folder.find("config.json"):
            base = saved.get("base_model_name_or_path") or "their model"
            raise ValueError(f"{self.name} holds only adapters: give {base} as MODEL, and the folder as --adapters")
        return read_config(folder, {"trust_remote_code": self.trust_remote_code})

    def tokenizer(self) -> Any:
        folder = Folder(os.path.expanduser(self.name), {})
        if config := folder.find("config.json"):  # which the tokenizer reads too
            read_model_config(config)
        files = {name: path for name in _TOKENIZER_FILES if (path := folder.find(name))}
        check_tokenizer(files)
        with without_gc(), blaming(f"cannot make a tokenizer from {', '.join(files) or 'the files'} of {self.name}"):
            tokenizer = AutoTokenizer.from_pretrained(
                folder.readable(),
                trust_remote_code=self.trust_remote_code,
                clean_up_tokenization_spaces=False,  # which would take the spaces from before an answer's punctuation
            )
        if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():  # what transformers makes of no files
            raise FileNotFoundError(f"{self.name} has no tokenizer files")
        return tokenizer

    def model(self, tokenizer: Any, mesh: DeviceMesh | None = None) -> Any:
        """With a mesh, this rank's share of the experts, for ranks that all hold the same tokens."""
        place: dict[str, Any] = {"device_map": self._place()} if mesh is None else {"mesh": mesh, "replicated": True}
        lora = Folder(str(self.adapters), {}) if self.adapters and os.path.isdir(self.adapters) else None
        if lora and check_lora(lora).get("alora_invocation_tokens"):
            raise ValueError(f"{lora.source} is an activated LoRA, which only PEFT's own generate runs")
        if self.adapters and not lora:
            open_adapters(self.adapters)
        with advice_on_memory():
            model: Any = load(self.name, quantize=self.quantize, trust_remote_code=self.trust_remote_code, **place)
        if lora:
            model = load_lora(model, lora).get_base_model()
        elif self.adapters:
            load_adapters(model, self.adapters)
        if not model.can_generate():
            raise ValueError(f"{self.name} is a {type(model).__name__}, which does not generate text")
        # Some checkpoints name the end of a document in the one place, and the end of a turn in the other.
        ends = model.generation_config.eos_token_id
        ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
        model.generation_config.eos_token_id = sorted(ends) or None
        return model

    def _place(self) -> str:
        if self.device_map is None:
            return "cuda" if torch.cuda.is_available() else "cpu"
        gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if self.device_map not in (known := (*_DEVICE_MAPS, "cpu", *["cuda"] * bool(gpus), *gpus)):
            why = "" if gpus else ": PyTorch sees no GPU"
            raise ValueError(f"--device-map is {self.device_map!r}, but must be one of {', '.join(known)}{why}")
        return self.device_map


@contextmanager
def advice_on_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"the GPU is too small; try --quantize, or --device-map auto on several. {error}") from error


def context_length(config: PreTrainedConfig) -> int | None:
    """How many tokens the model takes, prompt and answer together, if its config says."""
    text = config.get_text_config(decoder=True)
    if not (length := getattr(text, "max_position_embeddings", None)):
        return None
    # Users stretch a model by adding a rope factor, and leave its stated length alone.
    rope = getattr(text, "rope_parameters", None) or {}
    return max(length, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", length)))


class TooLong(ValueError):
    """More tokens than the context holds."""


def room_after(prompt_tokens: int, context: int | None) -> int | None:
    """How many tokens an answer may have."""
    if context is not None and prompt_tokens >= context:
        raise TooLong(f"the prompt has {prompt_tokens} tokens, but must be under the model's context of {context}")
    if not prompt_tokens:
        raise ValueError("the prompt has no tokens, but must have some")
    return None if context is None else context - prompt_tokens
