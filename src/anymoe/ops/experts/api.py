"""`anymoe.experts`: each token through its chosen experts, summed by weight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anymoe.activation import Activation, Epilogue, find_activation
from anymoe.formats import Packed
from anymoe.ops.arguments import FLOATS, as_epilogue, autocast, autocasts, check_tensor, wants_fp8
from anymoe.ops.custom import trains
from anymoe.ops.experts import autograd
from anymoe.ops.experts.checks import check_step
from anymoe.ops.experts.steps import Projection

Adapter = tuple[Tensor, Tensor]
_known_epilogue = functools.lru_cache(256)(as_epilogue)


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
        precision: "fp8_rowwise" runs all the products, forward and backward, in FP8.
        gate_up_adapter, down_adapter: `(a, b)`, [E,r,in] and [E,out,r]. The stack acts as if `b @ a` were added to it.

    Returns:
        [T,H], in x's dtype or autocast's.
    """
    first = _projection("gate_up", gate_up, gate_up_bias, gate_up_adapter)
    second = _projection("down", down, down_bias, down_adapter)
    if autocasts(x):
        x, first, second = autocast(x), _cast(first), _cast(second)
    fp8, epilogue = wants_fp8(precision), None
    if not callable(activation):
        find = as_epilogue if torch.compiler.is_compiling() else _known_epilogue
        epilogue = find(find_activation(activation), bool(interleaved))
    elif interleaved:
        raise ValueError("interleaved is True, but must be False for a callable activation, which splits its own input")
    if weight_input or epilogue is None:  # these look at the arguments before a step does
        check_step(x, ids, weights, Projection(*first), Projection(*second), epilogue, _rows, fp8)
    if not weight_input:
        return _run(x, ids, weights, first, second, epilogue or activation, _rows, fp8)

    # Every slot becomes a token of its own, with one expert and a weight of 1.
    valid = (ids.long() >= 0) & (ids.long() < down.shape[0])
    rows = (x[:, None] * weights.where(valid, 0)[:, :, None]).to(x.dtype).flatten(0, 1)
    y = _run(
        rows, ids.reshape(-1, 1), weights.new_ones(ids.numel(), 1), first, second, epilogue or activation, None, fp8
    )
    return y if ids.shape[1] == 1 else y.view(*ids.shape, x.shape[1]).sum(1, dtype=y.dtype)


def _projection(name: str, stack: Tensor | Packed, bias: Tensor | None, adapter: Adapter | None) -> tuple[Any, ...]:
    """The fields of a `Projection`."""
    a = b = None
    if adapter is not None:
        if not isinstance(adapter, (tuple, list)) or len(adapter) != 2 or adapter[0] is None or adapter[1] is None:
            raise TypeError(f"{name}_adapter is a {type(adapter).__name__}, but must be a pair of tensors (a, b)")
        a, b = adapter
    if isinstance(stack, Packed):
        format, codes, scales, extra, _ = stack.as_codes()
        return codes, bias, a, b, scales, extra, format
    return stack, bias, a, b, None, None, ""


def _cast(projection: tuple[Any, ...]) -> tuple[Any, ...]:
    return *[autocast(tensor) for tensor in projection[:4]], *projection[4:]


def _run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: tuple[Any, ...],
    second: tuple[Any, ...],
    activation: Any,
    rows: int | None,
    fp8: bool,
) -> Tensor:
    if isinstance(activation, Epilogue):
        tensors = (x, ids, weights, *first, *second)
        return autograd.whole(*tensors, *activation, rows, fp8, trains(tensors))[0]
    pre, *slots = autograd.up(x, ids, *first, rows, fp8)
    activated = activation(pre)
    check_tensor("the result of activation", activated, (pre.shape[0], Projection(*second).stack.shape[2]), FLOATS, x)
    return autograd.down(activated.to(x.dtype), weights, *second, *slots, fp8)
