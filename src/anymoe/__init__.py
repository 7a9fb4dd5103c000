"""Mixture-of-Experts kernels and layers for PyTorch, for every GPU that Triton supports."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anymoe import check, formats, fp8, nn, parallel
    from anymoe.activation import Activation
    from anymoe.invariance import batch_invariant
    from anymoe.models.checkpoint.load import load
    from anymoe.models.patch import patch
    from anymoe.models.record import record_routing
    from anymoe.models.replay import replay_routing
    from anymoe.ops.experts.api import experts
    from anymoe.ops.grouped_mm import grouped_mm
    from anymoe.ops.norm import add_rms_norm, rms_norm
    from anymoe.ops.route import route

__all__ = [
    "Activation",
    "add_rms_norm",
    "batch_invariant",
    "check",
    "experts",
    "formats",
    "fp8",
    "grouped_mm",
    "load",
    "nn",
    "parallel",
    "patch",
    "record_routing",
    "replay_routing",
    "rms_norm",
    "route",
]

# Names load on first use, so that `anymoe --help` waits for neither PyTorch nor transformers.
_SUBPACKAGES = ("check", "formats", "fp8", "nn", "parallel")
_HOMES = {
    "Activation": "activation",
    "add_rms_norm": "ops.norm",
    "batch_invariant": "invariance",
    "experts": "ops.experts.api",
    "grouped_mm": "ops.grouped_mm",
    "load": "models",
    "patch": "models",
    "record_routing": "models.record",
    "replay_routing": "models.replay",
    "rms_norm": "ops.norm",
    "route": "ops.route",
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"anymoe.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'anymoe' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"anymoe.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
