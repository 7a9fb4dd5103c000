"""The names that transformers does not promise to keep."""

import functools
import inspect
import operator
from typing import Any

from transformers.quantizers import HfQuantizer
from transformers.utils import cached_file

from anymoe.private import checked_name, require

ExpertsInterface: Any = require("transformers.integrations.moe:ExpertsInterface")
default_gate = require("transformers.integrations.moe:_default_apply_gate")
GATE = checked_name("transformers.models.mixtral.modeling_mixtral:MixtralExperts._apply_gate")
EXPERTS_IMPLEMENTATION = checked_name("transformers:PreTrainedConfig._experts_implementation")
Llama4TextExperts: Any = require("transformers.models.llama4.modeling_llama4:Llama4TextExperts")
Llama4TextMoe: Any = require("transformers.models.llama4.modeling_llama4:Llama4TextMoe")


def post_expert_norm(module: Any) -> Any:
    """Only the families that have such a norm define it."""
    name, kind = "_apply_post_expert_norm", type(module)
    return getattr(module, name, None) or require(f"{kind.__module__}:{kind.__name__}.{name}")


ATTENTION_FUNCTIONS = require("transformers.modeling_utils:ALL_ATTENTION_FUNCTIONS")
ATTENTION_IMPLEMENTATION = checked_name("transformers:PreTrainedConfig._attn_implementation")
next_arguments = operator.attrgetter(checked_name("transformers:GenerationMixin._update_model_kwargs_for_generation"))

_BATCHING = "transformers.generation.continuous_batching"
FIFOScheduler: Any = require(f"{_BATCHING}:FIFOScheduler")
PagedAttentionCache: Any = require(f"{_BATCHING}:PagedAttentionCache")
RequestState: Any = require(f"{_BATCHING}:RequestState")
OffloadingManager: Any = require(f"{_BATCHING}.offloading_manager:OffloadingManager")
DistributedHelper: Any = require(f"{_BATCHING}.distributed:DistributedHelper")
group_layers_by_attn_type = require(f"{_BATCHING}.cache:group_layers_by_attn_type")

Concatenate: Any = require("transformers.core_model_loading:Concatenate")
ConversionOps: Any = require("transformers.core_model_loading:ConversionOps")
MergeModulelist: Any = require("transformers.core_model_loading:MergeModulelist")
WeightConverter: Any = require("transformers.core_model_loading:WeightConverter")
WeightRenaming: Any = require("transformers.core_model_loading:WeightRenaming")
rename_source_key = require("transformers.core_model_loading:rename_source_key")
get_model_conversion_mapping = require("transformers.conversion_mapping:get_model_conversion_mapping")
get_device = require("transformers.integrations.accelerate:get_device")
IGNORED_IF_STORED = checked_name("transformers:PreTrainedModel._keys_to_ignore_on_load_unexpected")
IGNORED_IF_MISSING = checked_name("transformers:PreTrainedModel._keys_to_ignore_on_load_missing")
IS_QUANTIZED = "_is_quantized"  # on a config. We only remove it, so a release need not have it

LAYER_CHECKPOINT = "_gradient_checkpointing_func"  # on a layer. Under another name, replay would refuse its checkpoints

revert_weight_conversion = require("transformers.core_model_loading:revert_weight_conversion")
CONVERSIONS = checked_name(  # on a model: those that loading used, or None for all of its family's
    "transformers:PreTrainedModel._weight_conversions", revert_weight_conversion.__code__.co_consts
)
HAS_PEFT = checked_name("transformers:PreTrainedModel._hf_peft_config_loaded")

# For `wraps`, which looks them up only when they are needed: Trainer is slow to import.
INITIALIZE_WEIGHTS = "transformers:PreTrainedModel._initialize_weights"
TRAINER_SAVE = "transformers:Trainer._save"
TRAINER_SAVE_CHECKPOINT = "transformers:Trainer._save_checkpoint"
TRAINER_FOLDER = "transformers:Trainer._get_output_dir"
TRAINER_SAVE_OPTIMIZER = "transformers:Trainer._save_optimizer_and_scheduler"
TRAINER_LOAD_OPTIMIZER = "transformers:Trainer._load_optimizer_and_scheduler"
TRAINER_RESUME = "transformers:Trainer._load_from_checkpoint"
TRAINER_LOAD_BEST = "transformers:Trainer._load_best_model"
TRAINER_AFTER_LOAD = "transformers:Trainer._issue_warnings_after_load"

cached_files = require("transformers.utils.hub:cached_files")
_keywords = inspect.signature(cached_files).parameters
_quiet = ("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors")
_off: dict[str, Any] = {
    checked_name(f"transformers.utils.hub:cached_files.{name}", _keywords): False for name in _quiet
}
file_or_none: Any = functools.partial(cached_file, **_off)

require("transformers.core_model_loading:WeightRenaming.rename_source_key")
require("transformers.quantizers:HfQuantizer._process_model_before_weight_loading")
require("transformers.quantizers:HfQuantizer.update_weight_conversions")


class InformedQuantizer(HfQuantizer):
    """Has in `loading` the model, the checkpoint's files and the device map, before any weight is read."""

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        self.loading = model, context["checkpoint_files"], context["device_map"]
