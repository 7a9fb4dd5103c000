"""PEFT's private names."""

from anymoe.private import checked_name, require

_LAYER = "peft.tuners.lora.layer"

# For `wraps`.
ADAPTER_STATE = [f"{at}:{verb}_peft_model_state_dict" for at in ("peft", "peft.peft_model") for verb in ("get", "set")]
INJECT = "peft.tuners.tuners_utils:BaseTuner.inject_adapter"
MERGE_ADAPTER = "peft.tuners.tuners_utils:BaseTuner.merge_adapter"
MERGE_AND_UNLOAD = "peft.tuners.tuners_utils:BaseTuner.merge_and_unload"
LINEAR_MERGE = f"{_LAYER}:Linear.merge"
STACK_ADD_ADAPTER = [f"{_LAYER}:ParamWrapper.{method}" for method in ("__init__", "update_layer")]
STACK_FORWARD = f"{_LAYER}:ParamWrapper.forward"
STACK_MERGE = f"{_LAYER}:ParamWrapper.merge"
STACK_WEIGHT = f"{_LAYER}:ParamWrapper.get_param"


def find_swapped() -> str:
    """Names the attribute by which a `ParamWrapper` tells whether its update is B @ A, or the transpose."""
    used = require(f"{_LAYER}:ParamWrapper.get_delta_factors").__code__.co_names
    return checked_name(f"{_LAYER}:ParamWrapper._did_swap_in_out_features", used)
