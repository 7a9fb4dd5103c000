"""Goes through a training step on meta tensors before the first real one, where that shortens the compiling.

A step has up to six variants of Hopper's kernel, of seconds each, and launching would compile them one after another.
The step is guessed from its first product. A wrong guess changes no result: the launch compiles what is missing.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from anymoe.activation import Epilogue
from anymoe.formats.codes import Stack
from anymoe.ops.experts import steps
from anymoe.ops.experts.steps import Plan
from anymoe.ops.products import Products

_rehearsed: set[tuple[object, ...]] = set()


def rehearse(mm: Products, plan: Plan, x: Tensor, gate_up: Stack, bias: Tensor | None, epilogue: Epilogue) -> None:
    """Takes the arguments of `steps.up`. It does its work once for each kind of layer."""
    if mm.fp8 or not isinstance(gate_up, Tensor):
        return
    (experts, width, _), rows = gate_up.shape, plan.order.shape[0]
    kind = (x.device, x.dtype, plan.inverse.shape[1], width, gate_up.stride(), bias is None, epilogue)
    if kind not in _rehearsed and (run := mm.run.rehearsal(x, rows // experts, width)):
        _rehearsed.add(kind)
        run(functools.partial(_step, Plan(*map(_meta, plan)), _meta(x), _meta(gate_up), bias is not None, epilogue))


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _step(plan: Plan, x: Tensor, gate_up: Tensor, biased: bool, epilogue: Epilogue, run: Any) -> None:
    """`down` is taken to be stored as `gate_up` is, and to have a bias if that has."""
    mm, (experts, width, hidden) = Products(run, None), gate_up.shape
    pre, weights, inner = x.new_empty(len(plan.order), width), x.new_empty(0), width // (1 + epilogue.gated)
    down = x.new_empty(experts, hidden, inner) if gate_up.stride(2) == 1 else x.new_empty(experts, inner, hidden).mT
    up_bias, down_bias = (x.new_empty(experts, size) if biased else None for size in (width, hidden))
    y = steps.down(mm, plan, steps.up(mm, plan, x, gate_up, up_bias, epilogue, pre), weights, down, down_bias)
    steps.down_backward(mm, plan, y, pre, weights, down, None, epilogue, True, False)
    steps.up_backward(mm, plan, pre, pre, x, gate_up, False)
