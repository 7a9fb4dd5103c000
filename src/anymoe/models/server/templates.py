"""Keeps transformers' server from parsing an answer by a format that the model's chat template does not have."""

from types import SimpleNamespace
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedConfig

from anymoe.models.private import serving


def match_template(tokenizer: Any, config: PreTrainedConfig) -> None:
    """The server takes a family's format, and if a prompt lacks that format's opening, answers with the prompt too.

    A model with a template of its own then gets a format in which all but the special tokens is the answer's text.
    """
    family: Any = SimpleNamespace(config=config, model_type=config.model_type)  # 5.17 wants a model, others a config
    if (known := serving().get_response_template(tokenizer, family)) is None:
        return
    try:
        turns = [{"role": "user", "content": "Hello"}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    except (TemplateError, TypeError, LookupError):  # it needs more than this, so nothing can be told
        return
    if not serving().load_response_template(known).start_anchor_re.search(prompt):
        content = {"repeats": True, "join": "", "content_args": {"strip": False}}
        if special := [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]:
            content["close"] = special
        tokenizer.response_template = {"start_anchor_pattern": r"\Z", "fields": {"content": content}}
