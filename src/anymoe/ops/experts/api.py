"""`anymoe.experts`: each token through its chosen experts, summed by weight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.activation import Activation, Epilogue, find_activation
from anymoe.formats import Packed
from anymoe.formats.projection import Projection
from anymoe.operands import Sorted
from anymoe.ops.arguments import FLOATS, as_epilogue, autocast, autocasts, check_precision, check_tensor
from anymoe.ops.custom import trains
from anymoe.ops.experts import autograd
from anymoe.ops.experts.checks import check_step
from anymoe.ops.grouped_mm import grouped_mm
from anymoe.ops.plain import activate
from anymoe.private.torch import in_backward, ordinary, watched

Adapter = tuple[Tensor, Tensor] | tuple[Tensor, Tensor, float]
known_epilogue = functools.lru_cache(256)(as_epilogue)


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    *,
    activation: str | Activation | Callable[[Tensor], Tensor] = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    weight_input: bool = False,
    precision: str | None = None,
    gate_up_adapter: Adapter | None = None,
    down_adapter: Adapter | None = None,
    adapter_dropout: float = 0.0,
    _rows: int | None = None,  # from T to T*k, and no fewer than the slots that are not skipped: it sizes the buffers
) -> Tensor:
    """`y[t] = sum_j weights[t, j] * (down[e] @ activation(gate_up[e] @ x[t]))`, with `e = ids[t, j]`.

    Args:
        x: [T,H].
        ids: [T,k], of any integer type. An id outside [0, E) is skipped, and a repeated one counts twice.
        weights: [T,k].
        gate_up: [E,2I,H], or [E,I,H] when the activation has no gate. Pass weights stored the other way as `.mT`.
        down: [E,H,I]. Either stack may be `Packed`, and then gets no gradient.
        activation: a name or an `Activation`, which is fused; or a function from [rows, gate_up.shape[1]] to
            [rows, I] that treats each row alone. Skipped slots reach it as rows of zeros.
        gate_up_bias: [E,2I], or [E,I].
        down_bias: [E,H], added before the weighting.
        interleaved: gate and up rows alternate in `gate_up`; otherwise the gate half comes first.
        weight_input: weight each expert's input instead of its output, as Llama 4 does.
        precision: "fp8_rowwise" or "mxfp8" runs all the products, forward and backward, in FP8.
        gate_up_adapter, down_adapter: `(a, b)` or `(a, b, scale)`, [E,r,in] and [E,out,r] in any float dtype. The stack
            acts as if `scale * b @ a` were added to it.
        adapter_dropout: the share of each adapter's input to drop. Above 0, nothing is fused.

    Returns:
        [T,H], in x's dtype or autocast's.
    """
    first = as_projection("gate_up", gate_up, gate_up_bias, gate_up_adapter)
    second = as_projection("down", down, down_bias, down_adapter)
    if autocasts(x):
        x, first, second = autocast(x), autocast_projection(first), autocast_projection(second)
    fp8, epilogue = check_precision(precision), None
    if not callable(activation):
        find = as_epilogue if torch.compiler.is_compiling() else known_epilogue
        epilogue = find(find_activation(activation), bool(interleaved))
    elif interleaved:
        raise ValueError("interleaved is True, but must be False for a callable activation, which splits its own input")
    if not (isinstance(adapter_dropout, (int, float)) and 0 <= adapter_dropout <= 1):
        raise ValueError(f"adapter_dropout is {adapter_dropout!r}, but must be a number from 0 to 1")
    if weight_input or epilogue is None or adapter_dropout:  # these look at the arguments before a step does
        check_step(x, ids, weights, Projection(*first), Projection(*second), epilogue, _rows, fp8)
    run = functools.partial(_run_dropping, adapter_dropout) if adapter_dropout else _run
    if not weight_input:
        return run(x, ids, weights, first, second, epilogue or activation, _rows, fp8)

    # Every slot becomes a token of its own, with one expert and a weight of 1.
    valid = (ids.long() >= 0) & (ids.long() < down.shape[0])
    rows = (x[:, None] * weights.where(valid, 0)[:, :, None]).to(x.dtype).flatten(0, 1)
    y = run(
        rows, ids.reshape(-1, 1), weights.new_ones(ids.numel(), 1), first, second, epilogue or activation, None, fp8
    )
    return y if ids.shape[1] == 1 else _sum_in_order(y.view(*ids.shape, x.shape[1]))


def _sum_in_order(slots: Tensor) -> Tensor:
    """Over the choices of [T,k,H]. PyTorch's own sum would choose its order by T."""
    return sum(slots.unbind(1), slots.new_zeros(slots.shape[0], slots.shape[2], dtype=torch.float32)).to(slots.dtype)


def as_projection(name: str, stack: Tensor | Packed, bias: Tensor | None, adapter: Adapter | None) -> tuple[Any, ...]:
    """The fields of a `Projection`."""
    a, b, scale = None, None, 1.0
    if adapter is not None:
        if (
            not isinstance(adapter, (tuple, list))
            or len(adapter) not in (2, 3)
            or adapter[0] is None
            or adapter[1] is None
        ):
            raise TypeError(f"{name}_adapter is a {type(adapter).__name__}, but must be (a, b) or (a, b, scale)")
        a, b, scale = (*adapter, 1.0)[:3]
        if not isinstance(scale, (int, float, torch.SymFloat)):
            raise TypeError(f"{name}_adapter[2] is a {type(scale).__name__}, but must be a number")
    if isinstance(stack, Packed):
        format, codes, scales, extra, _ = stack.as_codes()
        return codes, bias, a, b, scales, extra, format, scale * 1.0
    return stack, bias, a, b, None, None, "", scale * 1.0


def autocast_projection(projection: tuple[Any, ...]) -> tuple[Any, ...]:
    """The kernels cast an adapter's factors themselves."""
    return autocast(projection[0]), autocast(projection[1]), *projection[2:]


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: tuple[Any, ...],
    second: tuple[Any, ...],
    activation: Any,
    rows: int | None,
    fp8: str,
) -> Tensor:
    if isinstance(activation, Epilogue):
        tensors = (x, ids, weights, *first, *second)
        inputs = (*tensors, *activation, rows, fp8, learns := trains(tensors))
        if learns and not watched() and in_backward() and all(ordinary(t) for t in tensors if isinstance(t, Tensor)):
            return autograd.recomputed(*inputs)
        return autograd.whole(*inputs)[0]
    pre, _, *slots = autograd.up(x, ids, *first, rows, fp8)
    return autograd.down(_activated(activation, pre, second), weights, *second, *slots, fp8)[0]


def _activated(activation: Any, pre: Tensor, down: tuple[Any, ...]) -> Tensor:
    if isinstance(activation, Epilogue):
        return activate(pre.float(), activation).to(pre.dtype)
    activated = activation(pre)
    check_tensor("the result of activation", activated, (pre.shape[0], Projection(*down).stack.shape[2]), FLOATS, pre)
    return activated.to(pre.dtype)


def _run_dropping(
    share: float,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: tuple[Any, ...],
    second: tuple[Any, ...],
    activation: Any,
    rows: int | None,
    fp8: str,
) -> Tensor:
    """An adapter's input now differs from its stack's, so each factor acts as a stack of its own."""
    weight, bias, a, b, *packing, scale = first
    pre, _, *slots = autograd.up(x, ids, weight, bias, None, None, *packing, 1.0, rows, fp8)
    ends = Sorted(*slots).offsets[1:]
    if a is not None:
        low = autograd.up(F.dropout(x, share), ids, *Projection(a.to(x.dtype)), rows, "")[0]
        pre = pre + grouped_mm(low * scale, b.mT.to(x.dtype), ends)
    activated, (weight, bias, a, b, *packing, scale) = _activated(activation, pre, second), second
    y = autograd.down(activated, weights, weight, bias, None, None, *packing, 1.0, *slots, fp8)[0]
    if a is None:
        return y
    low = grouped_mm(F.dropout(activated, share), a.mT.to(x.dtype), ends)
    return y + autograd.down(low * scale, weights, *Projection(b.to(x.dtype)), *slots, "")[0]
