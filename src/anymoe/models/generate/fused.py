"""The usual decoder layer in few launches.

q, k and v are one product. Their norm, rotation and cache write are one kernel. Each residual sum is one with the next
norm and, for a single token, with the product after that.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anymoe.models.generate.paged import Rows
from anymoe.models.routers import on_route
from anymoe.operands import Rotation
from anymoe.ops.matvec import WIDEST, add_norm_matvec, matvec
from anymoe.ops.norm import add_rms_norm
from anymoe.ops.route import route


class Family(NamedTuple):
    """Where one differs from the rest. Biases, the heads' norms, sinks and a partial rotation show in its modules."""

    block: str = "mlp"
    router: str = "gate"
    shared: str | None = None  # the shared expert, in the block
    repeats_angles: bool = True  # its cos and sin have a column for each of a pair's two numbers
    multipliers: bool = False  # its config scales the embeddings, each layer's results and the logits


FAMILIES = {
    "qwen3_moe": Family(),
    "mixtral": Family(),
    "glm4_moe": Family(shared="shared_experts"),
    "gpt_oss": Family(router="router", repeats_angles=False),
    "granitemoe": Family("block_sparse_moe", "router", multipliers=True),
}


class Fused:
    """A `Forward`. It shares the model's weights, and leaves the model able to run."""

    def __init__(self, model: Any) -> None:
        self._model, self._family = model, FAMILIES[model.config.model_type]
        self._joined = [_join(layer.self_attn) for layer in model.model.layers]

    def __call__(self, rows: Rows) -> Tensor:
        model, family, config = self._model.model, self._family, self._model.config
        total = model.embed_tokens(rows.ids)
        if family.multipliers:
            total = total * config.embedding_multiplier
        angles = model.rotary_emb(total, rows.positions[None])
        cos, sin = (x[0, :, : x.shape[2] // (1 + family.repeats_angles)] for x in angles)
        x = torch.zeros_like(total)
        for index, layer in enumerate(model.layers):
            for part in (self._attention, self._block):
                x, total = part(x, total, layer, (rows, index, cos, sin))
                if family.multipliers:
                    x = x * config.residual_multiplier
        x, _ = _add_norm(x, total, model.norm)
        logits = self._model.lm_head(x.index_select(0, rows.wanted))
        return logits / config.logits_scaling if family.multipliers else logits

    def _attention(self, x: Tensor, total: Tensor, layer: Any, place: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        own, (rows, index, cos, sin) = layer.self_attn, place
        projections = own.q_proj, own.k_proj, own.v_proj
        if (joined := self._joined[index]) is None:
            x, total = _add_norm(x, total, layer.input_layernorm)
            qkv = [projection(x) for projection in projections]
        else:
            y, _, total = _add_norm_linear(x, total, layer.input_layernorm, *joined)
            qkv = [*y.split([projection.out_features for projection in projections], 1)]
        rotation = Rotation(cos, sin)
        if hasattr(own, "q_norm"):
            rotation = Rotation(cos, sin, own.q_norm.weight, own.k_norm.weight, own.q_norm.variance_epsilon)
        qkv = [part.unflatten(1, (-1, own.head_dim)) for part in qkv]
        x = rows.attend(index, qkv, rotation, own.scaling, getattr(own, "sinks", None)).flatten(1)
        if _single(x) and type(own.o_proj) is nn.Linear:
            return matvec(x, own.o_proj.weight, own.o_proj.bias), total
        return own.o_proj(x), total

    def _block(self, x: Tensor, total: Tensor, layer: Any, _: Any) -> tuple[Tensor, Tensor]:
        block, norm = getattr(layer, self._family.block), layer.post_attention_layernorm
        router: Any = getattr(block, self._family.router, None)
        if (formula := on_route(router)) is None:  # a dense layer, or a router with adapters
            x, total = _add_norm(x, total, norm)
            result = block(x[None])
            return (result[0] if isinstance(result, tuple) else result)[0], total
        bias = router.bias if formula.biased else None
        logits, x, total = _add_norm_linear(x, total, norm, router.weight, bias, formula.fp32 == "operands")
        y = block.experts(x, *route(logits, router.top_k, **formula.options(router)))
        return y + getattr(block, self._family.shared)(x) if self._family.shared else y, total


def _single(x: Tensor) -> bool:
    return x.shape[0] == 1 and x.shape[1] <= WIDEST


def _add_norm(x: Tensor, total: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    return add_rms_norm(x, total, norm.weight, norm.variance_epsilon)


def _add_norm_linear(
    x: Tensor, total: Tensor, norm: Any, weight: Tensor, bias: Tensor | None, fp32: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    if _single(x):
        return add_norm_matvec(x, total, norm.weight, norm.variance_epsilon, weight, bias, fp32)
    x, total = _add_norm(x, total, norm)
    return F.linear(x.float(), weight.float(), bias) if fp32 else F.linear(x, weight, bias), x, total


def _join(attention: Any) -> tuple[Tensor, Tensor | None] | None:
    """One weight and bias, of which plain q, k and v layers become views. Packed or adapted ones stay apart."""
    layers = [attention.q_proj, attention.k_proj, attention.v_proj]
    if any(type(layer) is not nn.Linear for layer in layers):
        return None

    def joined(parts: list[Tensor]) -> Tensor:
        whole = torch.cat([part.detach() for part in parts])
        for part, view in zip(parts, whole.split([len(part) for part in parts]), strict=True):
            part.data = view
        return whole

    biases = [layer.bias for layer in layers]
    return joined([layer.weight for layer in layers]), None if biases[0] is None else joined(biases)
