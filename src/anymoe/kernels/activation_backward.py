"""The row-wise middle of the backward pass. It is a kernel of its own because it spills in a GEMM's epilogue."""

import torch
import triton
import triton.language as tl

from anymoe.activation import Epilogue
from anymoe.kernels.blocks import at, cdiv, span
from anymoe.kernels.epilogue import gate_and_up, gate_term, up_term

_ROWS, _COLS = 4, 256


@triton.jit(do_not_specialize=["rows", "groups"])
def activation_backward_kernel(
    grad, pre, weights, order, offsets, grad_pre, grad_weights, rows, groups, width,
    ACT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """From `grad = dy @ down` [R,I], not yet weighted, and the pre-activation, with a = activation(pre) and weight w:

    `grad_pre = w * grad * a'`, `grad_weights = sum(grad * a)`, and `w * a` in the place of `grad` for down's gradient.
    The second saves keeping the experts' outputs, and the third their activations. Skipped rows get zeros.
    """
    row = span(tl.program_id(0), ROWS)
    exists, live = row < rows, row < tl.load(offsets + groups)
    slot = tl.load(order + row, exists, other=0).to(tl.int64)
    weight = tl.load(weights + slot, live, other=0.0).to(tl.float32)[:, None]
    narrow, wide = at(row, width)[:, None], at(row, 2 * width if ACT.gated else width)[:, None]

    total = tl.zeros((ROWS, COLS), tl.float32)
    for block in range(tl.cdiv(width, COLS)):
        col, pair = span(block, COLS)[None, :], span(block, 2 * COLS)[None, :]
        read, write = live[:, None] & (col < width), exists[:, None] & (col < width)
        g = tl.load(grad + narrow + col, read, other=0.0).to(tl.float32)
        if ACT.interleaved:
            both = tl.load(pre + wide + pair, live[:, None] & (pair < 2 * width), other=0.0)
            gate, up = gate_and_up(both.to(tl.float32), ACT)
        else:
            gate = tl.load(pre + wide + col, read, other=0.0).to(tl.float32)
            if ACT.paired:
                up = tl.load(pre + wide + width + col, read, other=0.0).to(tl.float32)

        value, slope = gate_term(gate, ACT)
        grad_gate = weight * g * slope
        if ACT.gated:
            factor, up_slope = up_term(up, ACT)
            grad_gate, grad_up, value = grad_gate * factor, weight * g * value * up_slope, value * factor
        total += g * value

        tl.store(grad + narrow + col, weight * value, write)
        if ACT.interleaved:
            both = tl.join(grad_gate, grad_up).reshape(ROWS, 2 * COLS)
            tl.store(grad_pre + wide + pair, both, exists[:, None] & (pair < 2 * width))
        else:
            tl.store(grad_pre + wide + col, grad_gate, write)
            if ACT.paired:
                tl.store(grad_pre + wide + width + col, grad_up, write)
    tl.store(grad_weights + slot, tl.sum(total, 1), exists)


def activation_backward(
    grad: torch.Tensor,
    pre: torch.Tensor,
    weights: torch.Tensor,
    order: torch.Tensor,
    offsets: torch.Tensor,
    epilogue: Epilogue,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of `pre` and, in fp32, of `weights`, and the weighted activation, which overwrites `grad`."""
    R, width = grad.shape
    grad_pre, grad_weights = pre.new_empty(pre.shape), pre.new_empty(weights.shape, dtype=torch.float32)
    activation_backward_kernel[(cdiv(R, _ROWS),)](
        grad, pre.contiguous(), weights.contiguous(), order, offsets, grad_pre, grad_weights,
        R, len(offsets) - 1, width, epilogue, _ROWS, _COLS,
    )  # fmt: skip
    return grad_pre, grad_weights, grad
