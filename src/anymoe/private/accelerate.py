"""accelerate's private names."""

from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn

from anymoe.private import checked_name

# A `device_map` leaves two attributes on a module: its hook, and the forward that it found.
_hooked = vars(add_hook_to_module(nn.Identity(), ModelHook()))
HOOK = checked_name("accelerate.hooks:add_hook_to_module._hf_hook", _hooked)
OLD_FORWARD = checked_name("accelerate.hooks:add_hook_to_module._old_forward", _hooked)

# For `wraps`.
HAS_DTENSOR = "accelerate.accelerator:model_has_dtensor"
SAVE_STATE = "accelerate.accelerator:save_accelerator_state"
LOAD_STATE = "accelerate.accelerator:load_accelerator_state"
LOAD_MODEL = "accelerate.checkpointing:load_model"
