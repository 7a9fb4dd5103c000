"""Moves a transformers model onto anymoe, wholly or not at all."""

import functools
import logging
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from anymoe.formats import Packed
from anymoe.models import llama4
from anymoe.models.interface import NAME, PRECISION, on_interface, projections
from anymoe.models.norms import replace_norm, unfused_norm
from anymoe.models.private import EXPERTS_IMPLEMENTATION
from anymoe.models.routers import replace_router
from anymoe.nn.experts import Experts
from anymoe.nn.stacks import layout_of
from anymoe.ops.arguments import check_precision

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, precision: str | None = None, norms: bool = True, routers: bool = True) -> Model:
    """Make a transformers model run its routed experts on anymoe, in place, and return it.

    Shared experts, parameters and state-dict keys stay as they are.

    Args:
        precision: "fp8_rowwise" or "mxfp8" runs the experts' products in FP8. Patching again changes it.
        norms: also run the RMSNorm layers whose formula anymoe knows.
        routers: also run the routers whose formula it knows.

    Raises:
        ValueError: the model has no experts, or has some that anymoe cannot run. It is then left unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module; anymoe.load takes a name")
    fp8 = check_precision(precision)
    found = find_experts(model)
    for name, module in found.items():
        _check_weights(name, module, fp8)

    for module in found.values():
        setattr(module, PRECISION, precision)
    for module in model.modules():
        if routers:
            replace_router(module)
        if llama4.replaceable(module):
            llama4.replace(module)
        # Every config, not only the experts': while decoding, `generate` pushes an outer one's choice inwards.
        elif isinstance(module, PreTrainedModel) or on_interface(module):
            setattr(module.config, EXPERTS_IMPLEMENTATION, NAME)
        elif norms:
            replace_norm(module)
            if unfused_norm(module):
                _log_once(type(module).__name__, "code", "it is not replaced")
    for module in found.values():
        if (layout := layout_of(module)) and callable(layout.activation):
            _log_once(type(module).__name__, "gate", "the gate runs unfused between the two matrix products")
    return model


@functools.cache
def _log_once(kind: str, part: str, outcome: str) -> None:
    message = "anymoe does not know the %s of %s, so %s: the results are the same, but slower"
    logging.getLogger("anymoe").warning(message, part, kind, outcome)


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """The model's routed experts by name, having checked that there are some and that we know the code of all."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if on_interface(module):
            found[name] = module
        elif llama4.replaceable(module):
            found[f"{name}.experts".lstrip(".")] = llama4.experts_of(module)

    for name, module in model.named_modules():
        if _looks_routed(name, module) and not any(_nested(name, known) for known in found):
            if isinstance(module, Experts):
                raise ValueError(f"{name} is an anymoe.nn.Experts, which runs on anymoe and needs no patching")
            raise ValueError(
                f"anymoe cannot run {name} ({type(module).__name__}): it needs unquantized experts that use "
                "transformers' experts interface, or Llama 4's without tensor parallelism"
            )
    if not found:
        raise ValueError(f"{type(model).__name__} has no experts, but anymoe needs a Mixture-of-Experts model")
    for name in found:
        block = model.get_submodule(name.replace(".base_layer", "").rpartition(".")[0])
        if getattr(model, "use_kernels", False) and hasattr(block, "kernel_layer_name"):
            raise ValueError(f"anymoe cannot run {name}: use_kernels=True has given its whole block to a hub kernel")
    return found


def _looks_routed(name: str, module: nn.Module) -> bool:
    kind = type(module).__name__
    return name.rpartition(".")[2] == "experts" or (kind.endswith("Experts") and "Shared" not in kind)


def _nested(a: str, b: str) -> bool:
    """Whether the two names are of one module, or one lies within the other."""
    return f"{a}.".startswith(f"{b}.") or f"{b}.".startswith(f"{a}.") or not b


def _check_weights(name: str, module: Any, fp8: str) -> None:
    for projection in projections(module):
        weight: Any = getattr(module, projection, None)
        if isinstance(weight, Packed):
            if fp8:
                packed = f"{name}.{projection} is packed as {weight.format}"
                raise ValueError(f"precision is {fp8!r}, but must be None, since {packed}")
            continue
        if type(weight) not in (nn.Parameter, Tensor, DTensor):  # quantizers keep theirs in subclasses, or elsewhere
            got = "missing" if weight is None else f"a {type(weight).__name__}"
        elif weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            got = str(weight.dtype)
        else:
            continue
        needs = "unquantized bf16, fp16 or fp32 experts, or those that anymoe.load has packed"
        raise ValueError(f"{name}.{projection} is {got}, but anymoe needs {needs}")
