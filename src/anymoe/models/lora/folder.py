"""Opens the folder that PEFT's `save_pretrained` wrote."""

import importlib.util
import os
from typing import Any

from anymoe.limits import open_safetensors
from anymoe.models.checkpoint.folder import Folder, blaming

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KEEP_WEIGHTS = (True, False, "gaussian", "orthogonal", "eva")  # values of `init_lora_weights` that leave the model's


def check_lora(folder: Folder) -> dict[str, Any]:
    """The adapter's config. It reads no tensor, so it can come before the model is loaded."""
    config, weights = folder.read(CONFIG), folder.find(WEIGHTS)
    if config is None or weights is None:
        raise FileNotFoundError(f"{folder.source} must hold {CONFIG} and {WEIGHTS}, as PEFT saves them")
    if (kind := config.get("peft_type")) != "LORA":
        raise ValueError(f"peft_type in {folder.name(CONFIG)} is {kind!r}, but must be 'LORA'")
    open_safetensors(str(weights))
    if not importlib.util.find_spec("peft"):
        raise ImportError(f"{folder.source} is an adapter of PEFT's, which is not installed: pip install peft")
    return config


def base_of(folder: Folder, arguments: dict[str, Any]) -> Folder:
    """The model that an adapter was trained on. The revision and subfolder among `arguments` are the adapter's."""
    saved, config = check_lora(folder), folder.name(CONFIG)
    if not isinstance(name := saved.get("base_model_name_or_path"), str) or not name:
        raise ValueError(f"base_model_name_or_path in {config} is {name!r}, but must name the model")
    base = Folder(os.path.expanduser(name), arguments | {"subfolder": "", "revision": saved.get("revision")})
    if not base.find("config.json"):
        fault = "has no config.json" if base.local else f"is no folder in {os.getcwd()}, and was not found on the hub"
        raise FileNotFoundError(f"{name}, which {config} names as its model in base_model_name_or_path, {fault}")
    return base


def load_lora(model: Any, folder: Folder) -> Any:
    """A `PeftModel` for inference. PEFT by itself would pass over tensors that are missing or have no place."""
    import peft

    saved, weights = check_lora(folder), folder.find(WEIGHTS)
    assert weights
    with blaming(f"{folder.source} does not fit {model.name_or_path}"):
        config = peft.LoraConfig.from_peft_type(**saved | {"inference_mode": True, "base_model_name_or_path": None})
        adapted = peft.get_peft_model(model, config)
        report = adapted.load_adapter(str(weights.parent), "default", torch_device="cpu")
        for fault, keys in (("lacks", report.missing_keys), ("has no place for", report.unexpected_keys)):
            if keys:
                raise ValueError(f"it {fault} {min(keys)}")
        for name, weight in adapted.named_parameters():
            if ".lora_" in name and not weight.is_meta and not weight.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinity")
    return adapted
