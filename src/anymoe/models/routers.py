"""The routers of transformers that anymoe knows, and how to move one onto `anymoe.route`.

As with norms, classes named alike compute different things. So a router is known by the source of its forward method.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anymoe.invariance import is_invariant
from anymoe.models.known import change_class, ordinary, running_forward, statements
from anymoe.ops.dense import dense, linear_in_fp32
from anymoe.ops.route import MOST_EXPERTS, route

Outputs = tuple[Tensor, ...]


class Formula(NamedTuple):
    """What one family's router computes."""

    options: Callable[[Any], dict[str, Any]]  # a router's keywords for `route`
    dtype: str = "logits"  # of the weights: that of the "logits", that of the "input", or "fp32"
    fp32: str = ""  # what is cast to it: the product's "operands", or its "result"
    biased: bool = False  # whether the product adds the router's `bias`
    late_softmax: bool = False  # whether the softmax is over the chosen logits alone
    outputs: tuple[str, ...] = ("logits", "weights", "ids")  # "scores" are [T,E], and zero but for the chosen

    def logits(self, router: Any, x: Tensor) -> Tensor:
        if self.fp32 == "operands":
            return linear_in_fp32(x, router.weight)
        logits = (dense if is_invariant() else F.linear)(x, router.weight, router.bias if self.biased else None)
        return logits.float() if self.fp32 else logits

    def chosen(self, router: Any, outputs: Outputs) -> Tensor:
        """The ids [T,k] in what a router has returned."""
        if "ids" in self.outputs:
            return outputs[self.outputs.index("ids")]
        scores, logits = outputs
        return logits.detach().masked_fill(scores > 0, torch.inf).topk(router.top_k).indices  # a score can underflow

    def redirect(self, router: Any, outputs: Outputs, ids: Tensor) -> Outputs:
        """What the router would have returned had it chosen these ids, rounded at the same steps."""
        named = dict(zip(self.outputs, outputs, strict=True))
        logits = named["logits"]
        if "scores" in named:
            chosen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, ids, True)
            return logits.masked_fill(~chosen, -torch.inf).float().sigmoid().to(logits.dtype), logits
        weights = self._weights(logits, ids, self.options(router)).to(named["weights"].dtype)
        return tuple({"logits": logits, "weights": weights, "ids": ids}[name] for name in self.outputs)

    def _weights(self, logits: Tensor, ids: Tensor, options: dict[str, Any]) -> Tensor:
        if self.late_softmax:
            return logits.gather(1, ids).softmax(1, dtype=logits.dtype)
        if options.get("score") == "sigmoid":
            weights = logits.sigmoid().gather(1, ids)
            if options["renormalize"]:
                weights = (weights / (weights.sum(1, keepdim=True) + 1e-20)).to(weights.dtype)
        else:
            weights = logits.softmax(1, dtype=torch.float32).gather(1, ids)
            if options.get("renormalize"):  # unlike the router's own choices, these may all have underflowed
                total, stable = weights.sum(1, keepdim=True), logits.gather(1, ids).softmax(1, dtype=torch.float32)
                weights = torch.where(total > 1e-15, weights / total.clamp(min=1e-15), stable)
        return weights * options.get("scale", 1.0)


def _renormalized(_: Any) -> dict[str, Any]:
    return {"renormalize": True}


def _deepseek_v2(router: Any) -> dict[str, Any]:
    groups = {"groups": router.num_group, "top_groups": router.topk_group, "group_score": "max"}
    return {"scale": router.routed_scaling_factor} | ({} if router.topk_method == "greedy" else groups)


def _deepseek_v3(router: Any) -> dict[str, Any]:
    return {
        "score": "sigmoid",
        "renormalize": router.norm_topk_prob,
        "bias": router.e_score_correction_bias,
        "groups": router.num_group,
        "top_groups": router.topk_group,
        "scale": router.routed_scaling_factor,
    }


_FORMULAS = {  # by the `_digest` of the forward method
    "793098f9664b271c": Formula(lambda router: {"renormalize": router.norm_topk_prob}),  # Qwen3-MoE, OLMoE
    "a27fa18e8112b1c9": Formula(_renormalized, "fp32"),  # Mixtral
    "6157a64b3d31dcc5": Formula(_renormalized, "input", "result", late_softmax=True),  # Granite
    "722cb972537a39d9": Formula(_deepseek_v2, "fp32", "operands"),
    "84897cf1e1d9a305": Formula(_deepseek_v3, fp32="operands"),  # also GLM-4.5
    "b1633bd68b47701d": Formula(_renormalized, biased=True, late_softmax=True),  # gpt-oss
    "6242f55b4598081f": Formula(lambda _: {"score": "sigmoid"}, biased=True, outputs=("scores", "logits")),  # Llama 4
}


class _Routed(nn.Module):
    """Goes before a known class among a router's bases."""

    _stock: Any
    _formula: Formula
    weight: Tensor
    top_k: int

    def forward(self, hidden_states: Tensor) -> Outputs:
        x, formula = hidden_states, self._formula
        flattens = not (formula.late_softmax or "scores" in formula.outputs)
        if not (ordinary(x) and ordinary(self.weight) and (flattens or x.ndim == 2)):  # sharded or fp64, say
            return self._stock.forward(self, x)
        logits = formula.logits(self, x.reshape(-1, self.weight.shape[1]))
        ids, weights = route(logits, self.top_k, **formula.options(self))
        weights = weights.to({"logits": logits.dtype, "input": x.dtype, "fp32": torch.float32}[formula.dtype])
        if "scores" in formula.outputs:
            return torch.zeros_like(logits).scatter(1, ids, weights), logits
        named = {"logits": logits, "weights": weights, "ids": ids}
        return tuple(named[name] for name in formula.outputs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle could not find a class that was made at run time."""
        return _blank, (self._stock,), self.__getstate__()


def _digest(stock: Any) -> str:
    body = statements(getattr(stock.forward, "__code__", None))
    return hashlib.sha256(str(body).encode()).hexdigest()[:16]


def _known(stock: type) -> Formula | None:
    formula = _FORMULAS.get(_digest(stock))
    if formula and "scores" in formula.outputs:  # it leaves the product to its base
        bases = [base for base in stock.__mro__ if "forward" in vars(base)]
        return formula if bases[1] is nn.Linear else None
    return formula


def formula_of(module: Any) -> Formula | None:
    """None unless this is a known router, on `route` or not, that runs its class's own code."""
    function = running_forward(module)
    if function is _Routed.forward:
        return module._formula
    return _known(type(module)) if function is type(module).forward else None


def on_route(module: Any) -> Formula | None:
    """The formula of a router that runs on `route`."""
    return formula_of(module) if isinstance(module, _Routed) else None


@functools.cache
def _subclass(stock: type, formula: Formula) -> type:
    """Under the same name, by which transformers initialises weights."""
    return type(stock.__name__, (_Routed, stock), {"_stock": stock, "_formula": formula})


def _blank(stock: type) -> nn.Module:
    formula = _known(stock)
    return object.__new__(_subclass(stock, formula) if formula else stock)


def _fits(router: Any, formula: Formula) -> bool:
    """Whether `route` takes these sizes. A stock router can choose more experts than its best groups hold."""
    options, experts = formula.options(router), router.num_experts
    groups, top_groups = options.get("groups", 1), options.get("top_groups", 1)
    if not groups or not top_groups or experts % groups:
        return False
    return experts <= MOST_EXPERTS and router.top_k <= experts // groups * top_groups


def replace_router(module: Any) -> None:
    """If this is a known router, change its class."""
    if isinstance(module, _Routed) or "weight" not in dict(module.named_parameters(recurse=False)):
        return
    if (formula := formula_of(module)) and _fits(module, formula):
        stock: type = type(module)
        change_class(module, _subclass(stock, formula))
