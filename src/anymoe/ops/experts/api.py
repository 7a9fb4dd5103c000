"""`anymoe.experts`: each token through its chosen experts, summed by weight."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anymoe.activation import Activation, find_activation
from anymoe.formats import Packed
from anymoe.ops import plain
from anymoe.ops.arguments import FLOATS, INTEGERS, autocast, check_counts, check_stack, check_tensor, wants_fp8
from anymoe.ops.encoding import UNPACKED, as_epilogue, encode, take_apart
from anymoe.ops.experts.autograd import project_down, project_up, sort
from anymoe.ops.grouped_mm import grouped_mm
from anymoe.ops.whole import forward_only, train_fp8

Adapter = tuple[Tensor, Tensor]


class _Projection(NamedTuple):
    stack: Tensor | Packed
    bias: Tensor | None
    adapter: Adapter | None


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
    x, fp8 = autocast(x), wants_fp8(precision)
    first = _projection("gate_up", gate_up, gate_up_bias, gate_up_adapter)
    second = _projection("down", down, down_bias, down_adapter)
    if not callable(activation):
        activation = find_activation(activation)
    elif interleaved:
        raise ValueError("interleaved is True, but must be False for a callable activation, which splits its own input")
    _check(x, ids, weights, first, second, activation, fp8)

    options = (first, second, activation, interleaved, fp8)
    if not weight_input:
        return _experts(x, ids, weights, *options, _rows)
    # Every slot becomes a token of its own, with one expert and a weight of 1.
    valid = (ids.long() >= 0) & (ids.long() < down.shape[0])
    rows = (x[:, None] * weights.where(valid, 0)[:, :, None]).to(x.dtype).flatten(0, 1)
    y = _experts(rows, ids.reshape(-1, 1), weights.new_ones(ids.numel(), 1), *options)
    return y if ids.shape[1] == 1 else y.view(*ids.shape, x.shape[1]).sum(1, dtype=y.dtype)


def _projection(name: str, stack: Tensor | Packed, bias: Tensor | None, adapter: Adapter | None) -> _Projection:
    if adapter is not None:
        if not isinstance(adapter, (tuple, list)) or len(adapter) != 2:
            raise TypeError(f"{name}_adapter is a {type(adapter).__name__}, but must be a pair of tensors (a, b)")
        adapter = autocast(adapter[0]), autocast(adapter[1])
    return _Projection(autocast(stack), autocast(bias), adapter)


def _check(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: _Projection,
    second: _Projection,
    activation: Activation | Callable[[Tensor], Tensor],
    fp8: bool,
) -> None:
    check_tensor("x", x, ("T", "H"), FLOATS)
    check_tensor("ids", ids, (x.shape[0], "k"), INTEGERS, x)
    check_tensor("weights", weights, ids.shape, FLOATS, x)
    check_stack("down", second.stack, ("E", x.shape[1], "I"), x)
    count, hidden, intermediate = second.stack.shape
    width = intermediate * (2 if activation.gated else 1) if isinstance(activation, Activation) else "N"
    check_stack("gate_up", first.stack, (count, width, hidden), x)
    for name, (stack, bias, adapter) in (("gate_up", first), ("down", second)):
        if bias is not None:
            check_tensor(f"{name}_bias", bias, stack.shape[:2], (x.dtype,), x)
        if adapter is not None:
            check_tensor(f"{name}_adapter[0]", adapter[0], (count, "r", stack.shape[2]), (x.dtype,), x)
            check_tensor(f"{name}_adapter[1]", adapter[1], (*stack.shape[:2], adapter[0].shape[1]), (x.dtype,), x)
        if fp8 and isinstance(stack, Packed):
            raise ValueError(f"precision is 'fp8_rowwise', but must be None, since {name} is packed as {stack.format}")
    check_counts("ids", ids.numel(), "down", count)


def _experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: _Projection,
    second: _Projection,
    activation: Activation | Callable[[Tensor], Tensor],
    interleaved: bool,
    fp8: bool,
    rows: int | None = None,
) -> Tensor:
    function, fused = activation, ""
    if isinstance(activation, Activation):
        epilogue = as_epilogue(activation, interleaved)
        if first.adapter is None and second.adapter is None:
            fused = encode(epilogue)
        function = functools.partial(plain.activate, epilogue=epilogue)
    (gate_up, gate_up_packing), (down, down_packing) = take_apart(first.stack), take_apart(second.stack)
    operands = (x, gate_up, first.bias, weights, down, second.bias)
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in operands)
    if fused and not trains:
        return forward_only(*operands, ids, fused, fp8, *gate_up_packing, *down_packing, rows)

    plan = sort(ids, down.shape[0], fp8, rows)
    if fused and fp8:
        return train_fp8(*operands, *plan, fused)[0]
    pre, activated = project_up(x, gate_up, first.bias, *plan, fused, fp8, *gate_up_packing)
    if first.adapter is not None:
        a, b = first.adapter
        pre = pre + grouped_mm(project_up(x, a, None, *plan, "", False, *UNPACKED)[0], b.mT, plan[2][1:])
    if not fused:
        pre = function(pre)  # type: ignore[operator]
        check_tensor("the result of activation", pre, (plan[0].shape[0], second.stack.shape[2]), FLOATS, x)
        pre = pre.to(x.dtype)
        activated = pre.detach()
    y = project_down(pre, weights, down, second.bias, activated, *plan, fused, fp8, *down_packing)
    if second.adapter is not None:
        a, b = second.adapter
        low = grouped_mm(pre, a.mT, plan[2][1:])
        y = y + project_down(low, weights, b, None, low.detach(), *plan, "", False, *UNPACKED)
    return y
