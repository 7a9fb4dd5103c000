"""Each public function as a loop that shares no code with the package, and the comparison against it."""

import contextlib
import functools
import warnings

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_flatten_with_path, tree_map_only

import anymoe
import reference_fp8
import reference_generating
from anymoe.catalog.generating import attention, sampler
from anymoe.catalog.loopback import loopback, routing_loopback
from anymoe.ops.dense import dense as dense_op
from anymoe.ops.linear import packed_linear
from anymoe.ops.matvec import add_norm_matvec, matvec

FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
}
GATED = {
    "swiglu": anymoe.Activation("silu"),
    "geglu": anymoe.Activation("gelu"),
    "geglu_tanh": anymoe.Activation("gelu_tanh"),
    "reglu": anymoe.Activation("relu"),
    "gpt_oss": anymoe.Activation("silu", limit=7, alpha=1.702, up_offset=1),
}


def activate(pre, activation, interleaved):
    if callable(activation):
        return activation(pre)
    if activation in FUNCTIONS:
        return FUNCTIONS[activation](pre)
    form = GATED.get(activation, activation)
    limit = form.limit or torch.inf
    if not form.gated:
        return FUNCTIONS[form.function](form.alpha * pre.clamp(max=limit)) / form.alpha
    gate, up = (pre[:, ::2], pre[:, 1::2]) if interleaved else pre.tensor_split(2, 1)
    gate = FUNCTIONS[form.function](form.alpha * gate.clamp(max=limit)) / form.alpha
    return gate * (up.clamp(-limit, limit) + form.up_offset)


def linear(x, weight, bias, factor, precision):
    """fp64 gives the exact result, whatever the precision."""
    if precision and x.dtype != torch.float64:
        return reference_fp8.linear(x, weight, bias, factor, precision).to(x.dtype)
    return F.linear(x, weight, bias) * (1 if factor is None else factor)


def decoded(packed):
    """The fp64 weights of a `Packed`, by the formats' definitions."""

    def small_float(bits, exponent_bits, mantissa_bits):
        sign, exponent = bits >> exponent_bits + mantissa_bits, (bits >> mantissa_bits) % 2**exponent_bits
        significand = (exponent > 0) + (bits % 2**mantissa_bits).double() / 2**mantissa_bits
        return (1 - 2 * sign) * significand * (exponent.clamp(min=1) + 1 - 2 ** (exponent_bits - 1)).double().exp2()

    codes, scales = packed.codes.long(), packed.scales
    if packed.format == "fp8_block":
        return small_float(codes, 4, 3) * scales.repeat_interleave(128, 2)[..., : codes.shape[2]]
    nibbles = torch.stack([codes % 16, codes // 16], 3).flatten(2)
    if packed.format == "int4":
        group = nibbles.shape[2] // scales.shape[2]
        zeros = 8 if packed.zeros is None else packed.zeros.long().repeat_interleave(group, 2)
        return (nibbles - zeros) * scales.double().repeat_interleave(group, 2)
    values = small_float(codes, 4, 3) if packed.format == "mxfp8" else small_float(nibbles, 2, 1)
    if packed.format != "nvfp4":
        return values * (scales.double() - 127).exp2().repeat_interleave(32, 2)
    return values * small_float(scales.long(), 4, 3).repeat_interleave(16, 2) * packed.global_scales[..., None]


def merged(stack, adapter, dtype):
    stack = stack if torch.is_tensor(stack) else decoded(stack).to(dtype)
    return stack if adapter is None else stack + (*adapter, 1)[2] * adapter[1].to(dtype) @ adapter[0].to(dtype)


def experts(
    x, ids, weights, gate_up, down, *, activation="swiglu", gate_up_bias=None, down_bias=None, interleaved=False,
    weight_input=False, precision=None, gate_up_adapter=None, down_adapter=None,
):  # fmt: skip
    gate_up, down = merged(gate_up, gate_up_adapter, x.dtype), merged(down, down_adapter, x.dtype)
    y = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    biases = [[None] * len(down) if bias is None else bias.unbind() for bias in (gate_up_bias, down_bias)]
    for expert, (first, second, first_bias, second_bias) in enumerate(zip(gate_up, down, *biases, strict=True)):
        token, choice = (ids.long() == expert).nonzero(as_tuple=True)
        weight = weights[token, choice, None]
        rows = (x[token] * weight).to(x.dtype) if weight_input else x[token]
        rows = activate(linear(rows, first, first_bias, None, precision), activation, interleaved)
        rows = linear(rows, second, second_bias, None if weight_input else weight, precision)
        y = y.index_add(0, token, rows.to(y.dtype))
    return y.to(x.dtype)


def grouped_mm(a, b, offs, *, precision=None):
    *groups, tail = a.tensor_split(offs.tolist())
    products = [linear(rows, matrix.T, None, None, precision) for rows, matrix in zip(groups, b, strict=True)]
    return torch.cat([*products, a.new_zeros(len(tail), b.shape[2])])


def route(
    logits, top_k, *, score="softmax", renormalize=False, bias=None, groups=1, top_groups=None, group_score="top2",
    scale=1.0,
):  # fmt: skip
    def scores(x):
        return x.softmax(1) if score == "softmax" else x.sigmoid()

    size, chosen = logits.shape[1] // groups, []
    for key in (scores(logits.double()) + (0 if bias is None else bias)).tolist():
        best = 2 if group_score == "top2" else 1
        merit = [sum(sorted(key[group * size : (group + 1) * size])[-best:]) for group in range(groups)]
        kept = sorted(range(groups), key=lambda group: -merit[group])[:top_groups]
        chosen.append(sorted((e for e in range(len(key)) if e // size in kept), key=lambda e: -key[e])[:top_k])
    ids = torch.tensor(chosen, dtype=torch.int64, device=logits.device).view(-1, top_k)
    weights = scores(logits.to(torch.promote_types(logits.dtype, torch.float32))).gather(1, ids)
    return ids, scale * (weights / weights.sum(1, keepdim=True) if renormalize else weights)


def rms_norm(x, weight, eps=1e-6):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt() * weight).to(x.dtype)


def add_rms_norm(x, residual, weight, eps=1e-6):
    total = x + residual
    return rms_norm(total, weight, eps), total


def normed_dense(x, residual, gain, eps, weight, bias):
    normed, total = add_rms_norm(x, residual, gain, eps)
    return F.linear(normed, weight, bias), normed, total


def first_rows(x, splits):
    return torch.cat([x[: splits[0]], torch.zeros_like(x[splits[0] :])])


def dense(x, weight):
    return F.linear(x, decoded(weight)[0].to(x.dtype))


def routing(weights, ids, held, ranks):
    owners, visits = (ids // held).tolist(), []
    for row in owners:
        by_choice = [owner if owner not in row[:place] else -1 for place, owner in enumerate(row)]
        visits.append([rank if rank in row else -1 for rank in range(ranks)] if ranks <= len(row) else by_choice)
    visits = torch.tensor(visits, dtype=torch.int32, device=ids.device).view(-1, min(ranks, ids.shape[1]))
    slots = torch.stack([(ids // held == rank).sum() for rank in range(ranks)])
    return weights.to(torch.promote_types(weights.dtype, torch.float32)), (ids - held).int(), visits, slots


REFERENCES = {anymoe.experts: experts, anymoe.grouped_mm: grouped_mm, anymoe.route: route}
REFERENCES |= {anymoe.rms_norm: rms_norm, anymoe.add_rms_norm: add_rms_norm, loopback: first_rows}
REFERENCES |= {
    packed_linear: dense,
    routing_loopback: routing,
    matvec: F.linear,
    dense_op: F.linear,
    add_norm_matvec: normed_dense,
}
REFERENCES |= {attention: reference_generating.attention, sampler: reference_generating.sampler}
REFERENCES |= {getattr(anymoe.fp8, name): getattr(reference_fp8, name) for name in anymoe.fp8.__all__}


@contextlib.contextmanager
def poisoned():
    """Fresh tensors hold NaN, or the largest integer. Left alone they are often zero, which hides unwritten rows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Deterministic behavior")
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def widen(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def upstream(output):
    """A gradient for `output`: always the same values, and ones that every dtype holds exactly."""
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).mul(32).round().div(32).to(output)


def results(call, function=None, cast=lambda tensor: tensor):
    """The outputs of a `functools.partial`, then the gradients of its arguments, by name."""

    def prepare(value):
        return cast(value.detach()).requires_grad_(value.requires_grad)

    args, keywords = tree_map_only(torch.Tensor, prepare, (call.args, call.keywords))
    outputs = (function or call.func)(*args, **keywords)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    found = {f"output {place}": output.detach() for place, output in enumerate(outputs)}
    paths = tree_flatten_with_path({**dict(enumerate(args)), **keywords})[0]
    named = {"".join(map(str, (path[0].key, *path[1:]))): value for path, value in paths}
    leaves = {f"gradient of {name}": value for name, value in named.items() if getattr(value, "requires_grad", False)}
    if leaves:
        outputs = [output for output in outputs if output.is_floating_point()]
        grads = torch.autograd.grad(outputs, list(leaves.values()), list(map(upstream, outputs)))
        found.update(zip(leaves, grads, strict=True))
    return found


def assert_rows_close(got, exact, rough, name="result", dtype=None):
    """Each row is within twice the error of `rough`, which is PyTorch's own result in the same dtype.

    One score for the whole tensor would hide a wrong row. Rows that are exactly zero must be exactly zero.
    `dtype` is the one that the work was done in, if that is not the result's.
    """
    assert (got.shape, got.dtype) == (rough.shape, rough.dtype), name
    if not got.is_floating_point() or got.itemsize == 1 or got.numel() == 0:
        assert torch.equal(got.double(), exact.double()), name
        return
    size = exact.norm(dim=-1)
    scale = size + size.square().mean().sqrt() / 4 + 1e-300  # a small row may be what is left of large terms
    errors, usual = ((tensor.double() - exact).norm(dim=-1) / scale for tensor in (got, rough))
    dtype = dtype or got.dtype
    floor = 1e-3 if dtype.itemsize == 1 else max(torch.finfo(dtype).eps, 1e-5)  # FP8 tensor cores sum in fewer bits
    bound = 2 * usual.max() + floor
    worst = [int(index) for index in torch.unravel_index(errors.nan_to_num(torch.inf).argmax(), errors.shape)]
    assert errors.max() <= bound, f"{name}: row {worst} is off by {errors.max():.3g}, over {bound:.3g}"
    assert not got[(size == 0) & (rough.norm(dim=-1) == 0)].any(), f"{name}: a row should be exactly zero"


def assert_matches_reference(call, function=None):
    """Compare the value and every gradient of a call with the fp64 loop, and return them."""
    reference = REFERENCES[call.func]
    with poisoned():
        got = results(call, function)
    exact = results(call, reference, widen)
    rough = results(call, reference)
    assert got.keys() == exact.keys()
    for name in got:
        own_dtype = name.startswith("output") and call.args[0].itemsize > 1
        assert_rows_close(got[name], exact[name], rough[name], name, None if own_dtype else call.args[0].dtype)
    return got


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert torch.equal(first[name].double(), second[name].double()), name
