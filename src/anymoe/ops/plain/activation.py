"""The activations, and their gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.activation import Epilogue
from anymoe.operands import Microscaled, Scaled, Sorted
from anymoe.ops.plain.mx import mx_quantize
from anymoe.ops.plain.quantize import quantize_rows


def _gate_and_up(pre: Tensor, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
    half = pre.shape[1] // 2
    gate, up = pre.unflatten(1, (half, 2)).unbind(2) if epilogue.interleaved else pre.split([half, half], 1)
    return gate, up


def _gate_term(x: Tensor, epilogue: Epilogue) -> Tensor:
    if epilogue.limit:
        x = x.clamp(max=epilogue.limit)
    match epilogue.function:
        case "silu":
            return F.silu(x) if epilogue.alpha == 1 else x * torch.sigmoid(epilogue.alpha * x)
        case "gelu" | "gelu_tanh":
            return F.gelu(x, approximate="none" if epilogue.function == "gelu" else "tanh")
        case "relu":
            return x.relu()
        case "relu2":
            return x.relu().square()
    return x


def _gate_backward(grad: Tensor, x: Tensor, epilogue: Epilogue) -> Tensor:
    grad = grad.masked_fill(x > (epilogue.limit or torch.inf), 0)
    match epilogue.function:
        case "silu":
            return torch.ops.aten.silu_backward(grad, epilogue.alpha * x)
        case "gelu" | "gelu_tanh":
            return torch.ops.aten.gelu_backward(grad, x, approximate="none" if epilogue.function == "gelu" else "tanh")
        case "relu":
            return grad * (x > 0)
        case "relu2":
            return grad * 2 * x.relu()
    return grad


def _up_term(x: Tensor, epilogue: Epilogue) -> Tensor:
    if epilogue.limit:
        x = x.clamp(-epilogue.limit, epilogue.limit)
    return x + epilogue.up_offset if epilogue.up_offset else x


def activate(pre: Tensor, epilogue: Epilogue) -> Tensor:
    if not epilogue.gated:
        return _gate_term(pre, epilogue)
    gate, up = _gate_and_up(pre, epilogue)
    return _gate_term(gate, epilogue) * _up_term(up, epilogue)


def activation_backward(
    grad: Tensor,
    pre: Tensor,
    weights: Tensor,
    slots: Sorted,
    more: Tensor | None,
    epilogue: Epilogue,
    fp8: torch.dtype | None,
) -> tuple[Tensor, Scaled | None, Tensor]:
    used = int(slots.offsets[-1])
    order, g, x = slots.order[:used], grad[:used].float(), pre[:used].float()
    weight = weights.flatten()[order, None].float()
    grad_pre = pre.new_zeros(pre.shape)
    if epilogue.gated:
        (gate, up), (grad_gate, grad_up) = _gate_and_up(x, epilogue), _gate_and_up(grad_pre[:used], epilogue)
        left, right = _gate_term(gate, epilogue), _up_term(up, epilogue)
        grad_gate.copy_(_gate_backward(weight * g * right, gate, epilogue))
        grad_up.copy_((weight * g * left).masked_fill(up.abs() > (epilogue.limit or torch.inf), 0))
        value = left * right
    else:
        grad_pre[:used] = _gate_backward(weight * g, x, epilogue)
        value = _gate_term(x, epilogue)
    grad_weights = weight.new_zeros(weights.shape) if more is None else more
    grad_weights.view(-1)[order] += (g * value).sum(1)
    grad[:used] = weight * value
    return grad_pre, quantize_rows(grad_pre, fp8) if fp8 else None, grad_weights.to(weights.dtype)


def fused_backward_for(grad: object, b: object, pre: Tensor, epilogue: Epilogue) -> None:
    """The product and the activation's backward stay apart."""


def mx_activation_backward(
    grad: Tensor, pre: Tensor, weights: Tensor, slots: Sorted, more: Tensor | None, epilogue: Epilogue, by_column: bool
) -> tuple[Tensor, Microscaled, Tensor, Microscaled]:
    grad_pre, _, grad_weights = activation_backward(grad, pre, weights, slots, more, epilogue, None)
    quantized = mx_quantize(grad_pre, slots.groups, True, by_column)
    return grad_pre, quantized, grad_weights, mx_quantize(grad, slots.groups, False, by_column)
