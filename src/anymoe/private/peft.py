"""PEFT's private names."""

import operator
from typing import Any

from anymoe.private import checked_name, require

_LAYER = "peft.tuners.lora.layer"

# For `wraps`.
INJECT = "peft.tuners.tuners_utils:BaseTuner.inject_adapter"
MERGE_AND_UNLOAD = "peft.tuners.tuners_utils:BaseTuner.merge_and_unload"
LINEAR_MERGE = f"{_LAYER}:Linear.merge"
STACK_FORWARD = f"{_LAYER}:ParamWrapper.forward"
STACK_MERGE = f"{_LAYER}:ParamWrapper.merge"
STACK_WEIGHT = f"{_LAYER}:ParamWrapper.get_param"


def find_swapped() -> Any:
    """Tells of a `ParamWrapper` whether its update, as the stack is stored, is B @ A rather than the transpose."""
    used = require(f"{_LAYER}:ParamWrapper.get_delta_factors").__code__.co_names
    return operator.attrgetter(checked_name(f"{_LAYER}:ParamWrapper._did_swap_in_out_features", used))
