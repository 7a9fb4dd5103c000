"""`anymoe.experts`: each token through its chosen experts, summed by weight."""

from collections.abc import Callable

import torch
from torch import Tensor

from anymoe.activation import Activation, find_activation
from anymoe.ops.arguments import FLOATS, INTEGERS, autocast, check_counts, check_tensor, wants_fp8
from anymoe.ops.encoding import as_epilogue, encode
from anymoe.ops.projections import project_down, project_up, sort
from anymoe.ops.whole import forward_only, train_fp8


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str | Activation | Callable[[Tensor], Tensor] = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    weight_input: bool = False,
    precision: str | None = None,
) -> Tensor:
    """`y[t] = sum_j weights[t, j] * (down[e] @ activation(gate_up[e] @ x[t]))`, with `e = ids[t, j]`.

    Args:
        x: [T,H].
        ids: [T,k], of any integer type. An id outside [0, E) is skipped, and a repeated one counts twice.
        weights: [T,k].
        gate_up: [E,2I,H], or [E,I,H] when the activation has no gate. Pass weights stored the other way as `.mT`.
        down: [E,H,I].
        activation: a name or an `Activation`, which is fused; or a function from [rows, gate_up.shape[1]] to
            [rows, I] that treats each row alone. Skipped slots reach it as rows of zeros.
        gate_up_bias: [E,2I], or [E,I].
        down_bias: [E,H], added before the weighting.
        interleaved: gate and up rows alternate in `gate_up`; otherwise the gate half comes first.
        weight_input: weight each expert's input instead of its output, as Llama 4 does.
        precision: "fp8_rowwise" runs all the products, forward and backward, in FP8.

    Returns:
        [T,H], in x's dtype or autocast's.
    """
    x, gate_up, down = autocast(x), autocast(gate_up), autocast(down)
    gate_up_bias, down_bias = (None if bias is None else autocast(bias) for bias in (gate_up_bias, down_bias))
    if not callable(activation):
        activation = find_activation(activation)
    elif interleaved:
        raise ValueError("interleaved is True, but must be False for a callable activation, which splits its own input")
    _check(x, ids, weights, gate_up, down, activation, gate_up_bias, down_bias)

    options = (gate_up, down, activation, gate_up_bias, down_bias, interleaved, wants_fp8(precision))
    if not weight_input:
        return _experts(x, ids, weights, *options)
    # Every slot becomes a token of its own, with one expert and a weight of 1.
    valid = (ids.long() >= 0) & (ids.long() < down.shape[0])
    rows = (x[:, None] * weights.where(valid, 0)[:, :, None]).to(x.dtype).flatten(0, 1)
    y = _experts(rows, ids.reshape(-1, 1), weights.new_ones(ids.numel(), 1), *options)
    return y if ids.shape[1] == 1 else y.view(*ids.shape, x.shape[1]).sum(1, dtype=y.dtype)


def _check(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: Activation | Callable[[Tensor], Tensor],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> None:
    check_tensor("x", x, ("T", "H"), FLOATS)
    check_tensor("ids", ids, (x.shape[0], "k"), INTEGERS, x)
    check_tensor("weights", weights, ids.shape, FLOATS, x)
    check_tensor("down", down, ("E", x.shape[1], "I"), (x.dtype,), x)
    count, hidden, intermediate = down.shape
    width = intermediate * (2 if activation.gated else 1) if isinstance(activation, Activation) else "N"
    check_tensor("gate_up", gate_up, (count, width, hidden), (x.dtype,), x)
    if gate_up_bias is not None:
        check_tensor("gate_up_bias", gate_up_bias, gate_up.shape[:2], (x.dtype,), x)
    if down_bias is not None:
        check_tensor("down_bias", down_bias, (count, hidden), (x.dtype,), x)
    check_counts("ids", ids.numel(), "down", count)


def _experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: Activation | Callable[[Tensor], Tensor],
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    interleaved: bool,
    fp8: bool,
) -> Tensor:
    fused = encode(as_epilogue(activation, interleaved)) if isinstance(activation, Activation) else ""
    operands = (x, gate_up, gate_up_bias, weights, down, down_bias)
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in operands)
    if fused and not trains:
        return forward_only(*operands, ids, fused, fp8)

    plan = sort(ids, down.shape[0], fp8)
    if fused and fp8:
        return train_fp8(*operands, *plan, fused)[0]
    pre, activated = project_up(x, gate_up, gate_up_bias, *plan, fused, fp8)
    if not isinstance(activation, Activation):
        pre = activation(pre)
        check_tensor("the result of activation", pre, (ids.numel(), down.shape[2]), FLOATS, x)
        pre = pre.to(x.dtype)
        activated = pre.detach()
    return project_down(pre, weights, down, down_bias, activated, *plan, fused, fp8)
