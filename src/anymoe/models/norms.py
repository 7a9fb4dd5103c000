"""Moves a transformers model's RMSNorm layers onto anymoe.

Classes named alike compute different things, and a family's formula can change between releases. So a norm is known by
the source of its methods, and any other is left as it is.
"""

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anymoe.models.known import change_class, ordinary, running_forward, statements
from anymoe.nn.norm import RMSNorm
from anymoe.ops.norm import WIDEST, rms_norm


class _Formula(NamedTuple):
    methods: dict[str, str]  # their statements, by name
    promotes: bool  # whether a weight of another dtype decides the result's


_UNIT = """input_dtype = hidden_states.dtype
hidden_states = hidden_states.to(torch.float32)
variance = hidden_states.pow(2).mean(-1, keepdim=True)
hidden_states = hidden_states * torch.rsqrt(variance + self.variance_epsilon)
return """
_LLAMA_4 = {
    "forward": "output = self._norm(x.float()).type_as(x)\nreturn output * self.weight",
    "_norm": "return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)",
}
_FORMULAS = [
    _Formula({"forward": _UNIT + "self.weight * hidden_states.to(input_dtype)"}, True),  # Llama
    _Formula({"forward": _UNIT + "(self.weight * hidden_states).to(input_dtype)"}, False),  # gpt-oss
    _Formula({"forward": _UNIT + "(self.weight.to(torch.float32) * hidden_states).to(input_dtype)"}, False),  # Nemotron
    _Formula(_LLAMA_4, True),
]


class _Fused(nn.Module):
    """Goes before a known class among a norm's bases."""

    _stock: Any
    _promotes: bool
    weight: Tensor
    variance_epsilon: float

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        weight = self.weight
        if kwargs or len(args) != 1 or not _supported(args[0], weight):
            return self._stock.forward(self, *args, **kwargs)
        x = args[0]
        if self._promotes and x.dtype != weight.dtype:
            x = x.to(torch.promote_types(x.dtype, weight.dtype))
        return rms_norm(x, weight, self.variance_epsilon)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle could not find a class that was made at run time."""
        return _blank, (self._stock,), self.__getstate__()


def _supported(x: Tensor, weight: Tensor) -> bool:
    """Not for sharded tensors, fp64 or a weight that broadcasts over heads, all of which the model's own code takes."""
    return (
        ordinary(x) and ordinary(weight) and weight.shape == x.shape[-1:] and x.ndim > 0 and 1 <= x.shape[-1] <= WIDEST
    )


def _fused_class(stock: type) -> type | None:
    """The class to put in this one's place, if its formula is known."""
    for formula in _FORMULAS:
        codes = [getattr(getattr(stock, name, None), "__code__", None) for name in formula.methods]
        if list(map(statements, codes)) == list(formula.methods.values()):
            return _subclass(stock, formula.promotes)
    return None


@functools.cache
def _subclass(stock: type, promotes: bool) -> type:
    """Under the same name, by which transformers initialises weights."""
    return type(stock.__name__, (_Fused, stock), {"_stock": stock, "_promotes": promotes})


def _blank(stock: type) -> nn.Module:
    return object.__new__(_fused_class(stock) or stock)


def unfused_norm(module: nn.Module) -> bool:
    """Whether this goes by the name of an RMSNorm, and runs code that is not ours."""
    named = any(re.search("rms.*norm", kind.__name__, re.IGNORECASE) for kind in type(module).__mro__)
    return named and not isinstance(module, _Fused | RMSNorm)


def replace_norm(module: Any) -> None:
    """If this is a known norm, change its class."""
    if "weight" not in dict(module.named_parameters(recurse=False)) or "_norm" in vars(module):
        return
    if (fused := _fused_class(type(module))) and running_forward(module) is type(module).forward:
        change_class(module, fused)
