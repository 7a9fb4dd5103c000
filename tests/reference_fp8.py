"""FP8 rounding as plain loops. The scale follows torchao's rule, which works it out in fp64."""

import torch

FN = torch.float8_e4m3fn


def dialect(tensor):
    is_gfx942 = tensor.is_cuda and "gfx942" in torch.cuda.get_device_properties(tensor.device).gcnArchName
    return torch.float8_e4m3fnuz if is_gfx942 else FN


def quantize_rows(x, *, dtype=None, power_of_two=False):
    dtype = dtype or dialect(x)
    top = torch.finfo(dtype).max
    amax = torch.nn.functional.pad(x.double().abs(), (0, 1), value=1e-12).amax(-1, keepdim=True)
    multiplier = (top / amax).float()
    if power_of_two:
        multiplier = (2 ** multiplier.double().log2().floor()).float()
    return (x.float() * multiplier).clamp(-top, top).to(dtype), 1 / multiplier[..., 0]


def quantize_groups(x, offs, *, dim, **options):
    *groups, tail = x.movedim(dim, 1).tensor_split(offs.tolist(), 1)
    values, scales = zip(*(quantize_rows(group, **options) for group in groups), strict=True)
    q = torch.cat([*(part.float() for part in values), torch.zeros_like(tail).float()], 1)
    return q.to(values[0].dtype).movedim(1, dim), torch.stack(scales)


def scaled_grouped_mm(a, b, offs, a_scales, b_scales, *, out_dtype=torch.bfloat16):
    wide = a_scales.dtype
    *groups, tail = (a.to(wide) * a_scales[:, None]).tensor_split(offs.tolist())
    c = torch.cat([*map(torch.mm, groups, b.to(wide) * b_scales[:, None]), tail.new_zeros(len(tail), b.shape[2])])
    return c if wide == torch.float64 else c.to(out_dtype)


def microscaled(x):
    """A matrix rounded to MXFP8 along its rows, in fp32."""
    spans = torch.nn.functional.pad(x.double(), (0, -x.shape[1] % 32)).unflatten(1, (-(-x.shape[1] // 32), 32))
    fraction, exponent = torch.frexp(spans.abs().amax(2, keepdim=True) / 448)
    scales = torch.ldexp(torch.ones_like(fraction), exponent - (fraction == 0.5).int())
    return ((spans / scales).float().to(FN).double() * scales).flatten(1)[:, : x.shape[1]].float()


def rounded_product(a, b, precision):
    """`a @ b.T`, with both rounded to FP8 along the sum."""
    if precision == "mxfp8":
        return microscaled(a) @ microscaled(b).T
    (a, a_scales), (b, b_scales) = quantize_rows(a), quantize_rows(b)
    return a.float() @ b.float().T * a_scales[:, None] * b_scales


class Linear(torch.autograd.Function):
    """`factor * (x @ weight.T)`, with all three products in FP8. In backward the factor goes with x."""

    @staticmethod
    def forward(ctx, x, weight, factor, precision):
        ctx.precision = precision
        ctx.save_for_backward(x, weight, factor)
        return factor * rounded_product(x, weight, precision)

    @staticmethod
    def backward(ctx, grad):
        x, weight, factor = ctx.saved_tensors
        back = rounded_product(grad, weight.T, ctx.precision)
        grad_weight = rounded_product(grad.T, (factor * x).T, ctx.precision)
        return factor * back, grad_weight, (back * x).sum(1, keepdim=True), None


def linear(x, weight, bias=None, factor=None, precision="fp8_rowwise"):
    """In fp32."""
    factor = x.new_ones(len(x), 1) if factor is None else factor
    y = Linear.apply(x.float(), weight.float(), factor.float(), precision)
    return y if bias is None else y + factor.float() * bias
