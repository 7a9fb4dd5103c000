"""The table of operators. The checker compiles every entry and the generic tests run every entry."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anymoe.activation import find_activation
from anymoe.catalog.generating import attention_call, matvec_call, sampler_call
from anymoe.catalog.loopback import loopback, routing_loopback
from anymoe.formats import Packed, pack
from anymoe.formats.codes import FORMATS
from anymoe.ops.dense import dense
from anymoe.ops.experts.api import experts
from anymoe.ops.grouped_mm import grouped_mm
from anymoe.ops.linear import packed_linear
from anymoe.ops.norm import add_rms_norm, rms_norm
from anymoe.ops.quantize import device_dialects, quantize_groups, quantize_rows, scaled_grouped_mm
from anymoe.ops.route import route
from anymoe.shapes import Shape
from anymoe.targets import Target

Call = functools.partial[Any]
Device = torch.device | str


@dataclass(frozen=True)
class Operator:
    """One way to call a public function.

    Attributes:
        build: makes the call on random tensors, from a model's shape, a token count, a dtype and a device. Tensors that
            require a gradient are the ones to differentiate.
        refuses: why a target cannot run it, or None.
    """

    name: str
    build: Callable[[Shape, int, torch.dtype, Device], Call]
    refuses: Callable[[Target], str | None] = lambda target: None


def _normal(size: tuple[int, ...], dtype: torch.dtype, device: Device, std: float = 1.0) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device).normal_(0, std)


def _stack(shape: Shape, outputs: int, inputs: int, dtype: torch.dtype, device: Device) -> Tensor:
    """[E, outputs, inputs] in the model's memory order."""
    size = (shape.experts, inputs, outputs) if shape.transposed else (shape.experts, outputs, inputs)
    stack = _normal(size, dtype, device, inputs**-0.5)
    return stack.mT if shape.transposed else stack


def _ends(shape: Shape, rows: int, device: Device) -> Tensor:
    """Uneven groups, and some rows past the last one."""
    return torch.randint(rows + 1, (shape.experts,), dtype=torch.int32, device=device).sort().values


def _route(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    logits = _normal((tokens, shape.experts), dtype, device).requires_grad_()
    bias = _normal((shape.experts,), torch.float32, device, 0.1) if shape.selection_bias else None
    return functools.partial(route, logits, shape.top_k, bias=bias, **shape.routing)


def _grouped_mm(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    rows = tokens * shape.top_k
    a = _normal((rows, shape.hidden), dtype, device).requires_grad_()
    b = _stack(shape, shape.intermediate, shape.hidden, dtype, device).mT.requires_grad_()
    return functools.partial(grouped_mm, a, b, _ends(shape, rows, device))


def _experts(shape: Shape, tokens: int, dtype: torch.dtype, device: Device, trains: bool = True) -> Call:
    width = shape.intermediate * (2 if find_activation(shape.activation).gated else 1)
    weights, ids = _normal((tokens, shape.experts), torch.float32, device).softmax(1).topk(shape.top_k)
    x = _normal((tokens, shape.hidden), dtype, device)
    gate_up = _stack(shape, width, shape.hidden, dtype, device)
    down = _stack(shape, shape.hidden, shape.intermediate, dtype, device)
    sizes = {"gate_up_bias": width, "down_bias": shape.hidden} if shape.biased else {}
    biases: dict[str, Any] = {name: _normal((shape.experts, size), dtype, device) for name, size in sizes.items()}
    for tensor in (x, weights, gate_up, down, *biases.values()):
        tensor.requires_grad_(trains)
    options: dict[str, Any] = {name: getattr(shape, name) for name in ("activation", "interleaved", "weight_input")}
    return functools.partial(experts, x, ids, weights, gate_up, down, **options, **biases)


def _decode(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    return _experts(shape, min(tokens, 4), dtype, device, trains=False)


def _one_token(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    return _experts(replace(shape, transposed=False), min(tokens, 1), dtype, device, trains=False)


def _prompt(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    """Too many rows for decoding, where there are that many, and few enough for short tiles."""
    return _experts(shape, min(tokens, 40 * shape.experts // shape.top_k), dtype, device, trains=False)


def _full_tiles(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    """Large enough for Hopper's own kernel, whatever the shape."""
    shape = replace(shape, hidden=max(shape.hidden, 272), intermediate=max(shape.intermediate, 144))
    return _experts(shape, tokens + 65 * shape.experts // shape.top_k + 1, dtype, device)


def _biased(shape: Shape, *arguments: Any) -> Call:
    return _experts(replace(shape, biased=True), *arguments)


def _adapted(build: Callable[..., Call], rank: int = 8) -> Callable[..., Call]:
    """The same call on frozen weights, with adapters. The second is laid out as PEFT has it: fp32, the expert last."""

    def adapted(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
        call, adapters = build(shape, tokens, dtype, device), {}
        for name, stack, kind in zip(("gate_up", "down"), call.args[3:], (dtype, torch.float32), strict=True):
            count, outputs, inputs = stack.requires_grad_(False).shape
            a = _normal((count, rank, inputs), kind, device, inputs**-0.5)
            b = _normal((count, outputs, rank) if name == "gate_up" else (outputs, rank, count), kind, device)
            b = b if name == "gate_up" else b.movedim(2, 0)
            adapters[f"{name}_adapter"] = *(x.requires_grad_(call.args[0].requires_grad) for x in (a, b)), rank**-0.5
        return functools.partial(call, **adapters)

    return adapted


def _own_activation(shape: Shape, *arguments: Any) -> Call:
    call = _experts(replace(shape, activation="relu", interleaved=False), *arguments)
    return functools.partial(call, activation=torch.tanh)


def _linear(shape: Shape, tokens: int, dtype: torch.dtype, device: Device, format: str) -> Call:
    """Few rows, which meet the weights packed. The gradient's product unpacks them."""
    width = shape.hidden + -shape.hidden % FORMATS[format].multiple
    weight = pack(_normal((1, shape.intermediate, width), dtype, device, width**-0.5), format)
    return functools.partial(packed_linear, _normal((min(tokens, 16), width), dtype, device).requires_grad_(), weight)


def _dense(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    weight = _normal((shape.intermediate, shape.hidden), dtype, device, shape.hidden**-0.5)
    return functools.partial(dense, _normal((tokens, shape.hidden), dtype, device), weight.requires_grad_())


def _with_zeros(weight: Tensor, format: str) -> Packed:
    """As AWQ and GPTQ have it, with scales in fp16."""
    packed = pack(weight, format)
    return Packed(format, packed.codes, packed.scales.half(), zeros=torch.randint_like(packed.scales, 7, 10).byte())


def _packed(
    build: Callable[..., Call], format: str, pack: Callable[[Tensor, str], Packed] = pack
) -> Callable[..., Call]:
    """The same call on frozen weights. Widths that the format cannot hold are rounded up."""

    def packed(shape: Shape, *arguments: Any) -> Call:
        unit = FORMATS[format].multiple
        hidden, intermediate = (size + -size % unit for size in (shape.hidden, shape.intermediate))
        call = build(replace(shape, hidden=hidden, intermediate=intermediate, transposed=False), *arguments)
        return functools.partial(experts, *call.args[:3], *(pack(w, format) for w in call.args[3:]), **call.keywords)

    return packed


def _norm(shape: Shape, tokens: int, dtype: torch.dtype, device: Device, adds: bool = False) -> Call:
    sizes = [*[(tokens, shape.hidden)] * (1 + adds), (shape.hidden,)]
    tensors = [_normal(size, dtype, device).requires_grad_() for size in sizes]
    function: Callable[..., Any] = add_rms_norm if adds else rms_norm
    return functools.partial(function, *tensors)


def _wide_norm(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    """Rows that are read twice, forward and backward."""
    return _norm(replace(shape, hidden=2**14 + shape.hidden), min(tokens, 2), dtype, device, adds=True)


def _in_fp8(build: Callable[..., Call], precision: str = "fp8_rowwise") -> Callable[..., Call]:
    return lambda *arguments: functools.partial(build(*arguments), precision=precision)


def _quantize_rows(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    return functools.partial(quantize_rows, _normal((tokens * shape.top_k, shape.hidden), dtype, device))


def _quantize_groups(shape: Shape, tokens: int, dtype: torch.dtype, device: Device, dim: int) -> Call:
    x = _normal((tokens * shape.top_k, shape.hidden), dtype, device)
    return functools.partial(quantize_groups, x, _ends(shape, x.shape[dim], device), dim=dim, power_of_two=dim == 1)


def _scaled_grouped_mm(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    a, b, offs = _grouped_mm(shape, tokens, dtype, device).args
    fp8 = device_dialects(a.device)[0]
    scales = [_normal(size, torch.float32, device).exp() for size in ((len(a),), (shape.experts, shape.intermediate))]
    return functools.partial(scaled_grouped_mm, a.detach().to(fp8), b.detach().to(fp8), offs, *scales, out_dtype=dtype)


def _exchange(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    x = _normal((tokens * shape.top_k, shape.hidden), dtype, device).requires_grad_()
    return functools.partial(loopback, x, torch.randint(len(x) // 2, len(x) + 1, (1,), device=device))


def _dispatch(shape: Shape, tokens: int, dtype: torch.dtype, device: Device) -> Call:
    weights, ids = _normal((tokens, shape.experts), dtype, device).topk(shape.top_k)
    return functools.partial(routing_loopback, weights, ids, -(-shape.experts // 4), 4)


def _without_fp8(target: Target) -> str | None:
    return None if target.fp8 else "no FP8 matrix units"


def _without_mxfp8(target: Target) -> str | None:
    from anymoe.kernels.fp8.mx.choose import native

    return None if native(target) else "no block-scaled instructions"


def _by_name(*operators: Operator) -> dict[str, Operator]:
    table: dict[str, Operator] = {}
    for operator in operators:
        if table.setdefault(operator.name, operator) is not operator:
            raise ValueError(f"two operators are named {operator.name}")
    return table


OPERATORS = _by_name(
    Operator("route", _route),
    Operator("grouped_mm", _grouped_mm),
    Operator("experts", _experts),
    Operator("experts_full_tiles", _full_tiles),
    Operator("experts_biased", _biased),
    Operator("experts_adapted", _adapted(_experts)),
    Operator("experts_adapted_full_tiles", _adapted(_full_tiles, rank=40)),
    Operator("experts_adapted_decode", _adapted(_decode)),
    Operator("experts_adapted_one_token", _adapted(_one_token)),
    Operator("experts_own_activation", _own_activation),
    Operator("experts_prefill", functools.partial(_experts, trains=False)),
    Operator("experts_decode", _decode),
    Operator("experts_one_token", _one_token),
    *(Operator(f"experts_{format}", _packed(_experts, format)) for format in FORMATS),
    *(Operator(f"experts_{format}_decode", _packed(_decode, format)) for format in FORMATS),
    *(Operator(f"experts_{format}_prefill", _packed(_prompt, format)) for format in ("nvfp4", "fp8_block")),
    *(Operator(f"linear_{format}", functools.partial(_linear, format=format)) for format in FORMATS),
    Operator("experts_nvfp4_adapted", _packed(_adapted(_experts, rank=16), "nvfp4")),
    Operator("experts_nvfp4_adapted_decode", _packed(_adapted(_decode), "nvfp4")),
    Operator("experts_int4_zeros", _packed(_experts, "int4", _with_zeros)),
    Operator("grouped_mm_fp8", _in_fp8(_grouped_mm), _without_fp8),
    Operator("experts_fp8", _in_fp8(_experts), _without_fp8),
    Operator("experts_in_mxfp8", _in_fp8(_experts, "mxfp8"), _without_mxfp8),
    Operator("quantize_rows", _quantize_rows, _without_fp8),
    Operator("quantize_groups_dim0", functools.partial(_quantize_groups, dim=0), _without_fp8),
    Operator("quantize_groups_dim1", functools.partial(_quantize_groups, dim=1), _without_fp8),
    Operator("scaled_grouped_mm", _scaled_grouped_mm, _without_fp8),
    Operator("dense", _dense),
    Operator("rms_norm", _norm),
    Operator("add_rms_norm", functools.partial(_norm, adds=True)),
    Operator("add_rms_norm_wide", _wide_norm),
    Operator("attention_prefill", functools.partial(attention_call, decoding=False)),
    Operator("attention_decode", functools.partial(attention_call, decoding=True)),
    Operator("matvec", functools.partial(matvec_call, norms=False)),
    Operator("add_norm_matvec", functools.partial(matvec_call, norms=True)),
    Operator("sample", sampler_call),
    Operator("exchange", _exchange),
    Operator("dispatch", _dispatch),
)
