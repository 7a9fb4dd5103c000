"""Opens a checkpoint with transformers, and refuses the ones that it would open wrongly."""

import copy
import os
import re
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from anymoe.models.patching import find_experts, patch

_QUANTIZER_KEY = re.compile(r"[._](scales?|scale_inv|scale_2|packed|blocks|qweight|zero_point)$")


def load(name_or_folder: str | os.PathLike[str], **from_pretrained_arguments: Any) -> PreTrainedModel:
    """A model from the Hugging Face hub or a folder, as the class that saved it, with its experts on anymoe.

    Pickled weights need `use_safetensors=False`, and the checkpoint's own code needs `trust_remote_code=True`.

    Raises:
        OSError: the model cannot be found or read.
        ValueError: it has no experts that anymoe can run, is quantized, or lacks some of its weights.
    """
    source = os.path.expanduser(name_or_folder)
    arguments = {"trust_remote_code": False, "use_safetensors": True} | from_pretrained_arguments
    for name in ("experts_implementation", "ignore_mismatched_sizes", "output_loading_info"):
        if name in arguments:
            raise TypeError(f"load sets {name} itself; to choose it, call from_pretrained and then anymoe.patch")

    # All that the config can tell is checked before any weights are downloaded.
    config = _read_config(source, arguments)
    _check_unquantized(source, config, arguments.get("quantization_config"))
    model_class = _saved_class(config)
    with torch.device("meta"):
        if model_class:
            find_experts(model_class(copy.deepcopy(config)))
        else:
            trusted = arguments["trust_remote_code"]
            find_experts(AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trusted))

    loader: Any = model_class or AutoModelForCausalLM
    try:
        model, report = loader.from_pretrained(
            source, output_loading_info=True, ignore_mismatched_sizes=True, **arguments
        )
    except SafetensorError as error:
        raise OSError(f"{source} has a damaged or incomplete safetensors file: {error}") from error
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):  # transformers gives this fault no type of its own
            raise
        raise ValueError(f"{source} has weights that do not fit together: see CONVERSION in the report") from error
    _check_complete(source, report)
    return patch(model)


def _read_config(source: str, arguments: dict[str, Any]) -> PreTrainedConfig:
    if isinstance(given := arguments.get("config"), PreTrainedConfig):
        return given
    if not os.path.isdir(source) and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise FileNotFoundError(f"{source!r} is neither a folder nor a hub name like 'owner/model'")
    folder = os.path.join(source, arguments.get("subfolder", ""))
    if os.path.isdir(source) and not given and not os.path.isfile(os.path.join(folder, "config.json")):
        raise FileNotFoundError(f"{source} has no config.json, so it is not a transformers checkpoint")
    # The rest may override the config's fields, as they do in `from_pretrained`.
    skipped = ("config", "dtype", "torch_dtype", "quantization_config")
    overrides = {name: value for name, value in arguments.items() if name not in skipped}
    return AutoConfig.from_pretrained(given or source, **overrides)


def _saved_class(config: PreTrainedConfig) -> Any:
    """The class that wrote the checkpoint, if transformers has it. An auto class may drop a head or a vision tower."""
    model_class = getattr(transformers, config.architectures[0], None) if config.architectures else None
    return model_class if model_class and type(config) is model_class.config_class else None


def _check_unquantized(source: str, config: PreTrainedConfig, requested: Any) -> None:
    """transformers expands compressed-tensors NVFP4 experts without their global scale, and raises nothing."""
    for part in (config, config.get_text_config(decoder=True)):
        if not (saved := getattr(part, "quantization_config", None)):
            continue
        method = dict(saved).get("quant_method", "an unnamed method")
        message = f"{source} is quantized with {method}, but anymoe needs bf16, fp16 or fp32 weights"
        expander = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}.get(method)
        if not expander:
            raise ValueError(message)
        if not getattr(requested, "dequantize", False):
            hint = f"anymoe.load(..., quantization_config=transformers.{expander}(dequantize=True))"
            raise ValueError(f"{message}; {hint} expands them")


def _check_complete(source: str, report: dict[str, Any]) -> None:
    """transformers fills what it does not find with random numbers, and drops scales that it does not expect."""
    faults = {
        "has quantized weights that its config does not declare": [
            key for key in report["unexpected_keys"] if _QUANTIZER_KEY.search(key)
        ],
        "has weights of the wrong shape": [
            f"{key} is {list(got)} and must be {list(needed)}" for key, got, needed in report["mismatched_keys"]
        ],
        "lacks weights": list(report["missing_keys"]),
    }
    for fault, keys in faults.items():
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise ValueError(f"{source} {fault}: {', '.join(sorted(keys)[:3])}{more}")
