"""PEFT's LoRA on anymoe. PEFT keeps the adapters and their files; it has no hooks, so some of its methods are wrapped.

For any other model they do what they did. Nothing here imports PEFT until the program does.
"""

import functools
from typing import Any

from anymoe.models.lora import dropout, forward, inject, merge
from anymoe.parallel.state import without_shares
from anymoe.private import peft, wraps


def _among_whole_weights(original: forward.Method, model: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT picks its adapters from a state dict. For one with shares the ranks might have to meet."""
    with without_shares(model):
        return original(model, *args, **kwargs)


@functools.cache
def follow_peft() -> None:
    try:
        swapped = peft.find_swapped()
    except ImportError as error:  # this release still serves other models, and unpacked ones by its own path
        wraps(peft.INJECT)(functools.partial(inject.inject_unpacked, str(error)))
        return
    wraps(peft.INJECT)(inject.inject)
    for path in peft.ADAPTER_STATE:
        wraps(path)(_among_whole_weights)
    for path in peft.STACK_ADD_ADAPTER:
        wraps(path)(dropout.add_adapter)
    wraps("peft:LoraConfig.save_pretrained")(dropout.save_config)
    wraps(peft.STACK_WEIGHT)(inject.stack_weight)
    wraps(peft.STACK_FORWARD)(functools.partial(forward.forward, swapped))
    wraps(peft.STACK_MERGE)(merge.merge_stack)
    wraps(peft.LINEAR_MERGE)(merge.merge_linear)
    wraps(peft.MERGE_ADAPTER)(merge.merge_adapter)
    wraps(peft.MERGE_AND_UNLOAD)(merge.merge_and_unload)
