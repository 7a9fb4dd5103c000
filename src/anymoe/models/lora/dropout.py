"""`lora_dropout` on routed experts. PEFT refuses it, since it adds the factors' product to the stack; we do not."""

import copy
from typing import Any

from torch import nn

from anymoe.models.lora.forward import KEYWORDS, Method
from anymoe.nn.stacks import layout_of

_ALLOWED = "_anymoe_dropout"  # on a config, and not among the fields that it saves


def allow(model: nn.Module, config: Any) -> None:
    if getattr(config, "lora_dropout", 0) and any(map(layout_of, model.modules())):
        setattr(config, _ALLOWED, True)


def _for_peft(config: Any) -> Any:
    if not (getattr(config, _ALLOWED, False) and config.lora_dropout and config.target_parameters):
        return config
    plain = copy.copy(config)
    plain.lora_dropout = 0.0
    return plain


def add_adapter(original: Method, self: Any, *args: Any, config: Any, **kwargs: Any) -> None:
    """A wrapper's constructor and its `update_layer` each add one. A module holds the rate, as for linear layers."""
    before = set(getattr(self, "lora_A", ()))
    original(self, *args, config=_for_peft(config), **kwargs)
    if config.lora_dropout and self.parameter_name in KEYWORDS:
        for name in self.lora_A.keys() - before:
            self.lora_dropout[name] = nn.Dropout(config.lora_dropout)


def save_config(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    """With a rate, PEFT by itself would refuse to open the folder."""
    return original(_for_peft(self), *args, **kwargs)
