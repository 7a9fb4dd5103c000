"""`Packed` and `pack`."""

import pytest
import torch

from anymoe.formats import Packed, pack
from reference import decoded

# What the makers' own tools reach on normal weights.
ERRORS = {"nvfp4": 0.097, "mxfp4": 0.117, "int4": 0.096, "fp8_block": 0.027, "mxfp8": 0.027}


@pytest.fixture(params=ERRORS)
def format(request):
    return request.param


def as_bytes(*values):
    return torch.tensor([[values]], dtype=torch.uint8)


@pytest.mark.parametrize("size", [1e-30, 0.02, 1e30])
def test_error_of_packing(format, size):
    weight = torch.randn(2, 64, 320).double() * size
    assert (decoded(pack(weight.float(), format)) - weight).norm() < ERRORS[format] * weight.norm()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_fp4_rounds_to_nearest_and_ties_to_even(format):
    given = [6, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 2.51, 3.5, 5, 5.01, -0.74, -1.3, -2.4, -4.9, -6]
    nearest = [6, 0, 0.5, 1, 1, 2, 2, 3, 4, 4, 6, -0.5, -1.5, -2, -4, -6]
    scale = 448 if format == "nvfp4" else 1
    packed = pack(torch.tensor([[given * 2]]) * scale, format)
    assert decoded(packed).flatten().tolist() == [value * scale for value in nearest * 2]


def test_zero_blocks_stay_zero(format):
    weight = torch.zeros(1, 256, 256)
    weight[0, 3, 5] = -1
    torch.testing.assert_close(pack(weight, format).unpack(torch.float32), weight, rtol=1e-6, atol=0)


@pytest.mark.parametrize("scale", [1.0, 2.0**-3])
def test_fp8_bytes_are_e4m3fn_on_every_device(device, scale):
    packed = Packed("fp8_block", as_bytes(0x00, 0x80, 0x38, 0x7E), torch.tensor([[[scale]]])).to(device)
    assert packed.unpack().flatten().tolist() == [0, 0, scale, 448 * scale]


def test_a_part_is_the_same_whether_cut_before_or_after_packing(format):
    weight, rows = torch.randn(3, 10, 320), torch.tensor([7, 0, 4])
    packed = pack(weight, format)
    assert torch.equal(packed.select(slice(1, 3), rows).unpack(), pack(weight[1:, rows], format).unpack())
    for columns in (slice(0, 128), slice(128, None)):
        assert torch.equal(packed.select(columns=columns).unpack(), packed.unpack()[..., columns])
    with pytest.raises(ValueError, match=f"can be cut only at multiples of {packed.block}"):
        packed.select(columns=slice(8, 128))


@pytest.mark.parametrize("group", [32, 64, 128])
def test_int4_with_zero_points(group):
    codes, scales = torch.randint(256, (2, 3, 128), dtype=torch.uint8), torch.randn(2, 3, 256 // group).half()
    zeros = torch.randint(17, scales.shape, dtype=torch.uint8)
    packed = Packed("int4", codes, scales, zeros=zeros)
    assert torch.equal(packed.unpack(torch.float64), decoded(packed))
    assert torch.equal(packed.select(columns=slice(128, None)).unpack(), packed.unpack()[..., 128:])
    with pytest.raises(ValueError, match="zeros holds 17, but must be at most 16"):
        Packed("int4", codes, scales, zeros=torch.full_like(zeros, 17))
    with pytest.raises(ValueError, match="zeros is given, but mxfp4 has none"):
        Packed("mxfp4", codes, torch.ones(2, 3, 8, dtype=torch.uint8), zeros=zeros)


@pytest.mark.parametrize("cast", [lambda m: m.half(), lambda m: m.type(torch.bfloat16)], ids=["half", "type"])
def test_casting_a_model_leaves_the_codes_and_scales_alone(format, cast):
    packed = pack(torch.randn(2, 8, 64), format)
    before = packed.unpack(torch.float32)
    assert torch.equal(cast(torch.nn.Sequential(packed))[0].unpack(torch.float32), before)
    assert all(buffer.is_meta for buffer in packed.to("meta", torch.float16).buffers())
    packed.check()


def test_state_dict(format):
    first, second = (pack(torch.randn(2, 8, 64), format) for _ in range(2))
    assert list(first.state_dict()) == ["codes", "scales", *["global_scales"] * (format == "nvfp4")]
    second.load_state_dict(first.state_dict())
    assert torch.equal(first.unpack(), second.unpack())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("nf4", as_bytes(0), as_bytes(0)), "format is 'nf4', but must be one of nvfp4, mxfp4, int4, fp8_block, mxfp8"),
        (("int4", as_bytes(*[0] * 32), torch.ones(1, 1, 4)), r"scales is torch.float32 \[1, 1, 4\] on cpu, but must"),
        (("int4", as_bytes(*[0] * 16), as_bytes(1)), "scales is torch.uint8 .* but must be torch.bfloat16"),
        (("mxfp8", as_bytes(*[127] * 32), as_bytes(127)), "codes holds NaN"),
        (("mxfp4", as_bytes(*[0] * 8), as_bytes(0)), "rows hold 16 weights, but mxfp4 needs a multiple of 32"),
        (("mxfp4", as_bytes(*[0] * 16), as_bytes(0, 0)), r"scales is torch.uint8 \[1, 1, 2\] on cpu, but must be"),
        (("nvfp4", as_bytes(*[0] * 8), as_bytes(0)), "global_scales is missing"),
        (("mxfp4", as_bytes(*[0] * 16), as_bytes(255)), "scales holds NaN"),
        (("nvfp4", as_bytes(*[0] * 8), as_bytes(127), torch.ones(1, 1)), "scales holds NaN"),
        (("fp8_block", as_bytes(1, 255), torch.ones(1, 1, 1)), "codes holds NaN"),
        (("fp8_block", as_bytes(1, 1), torch.full((1, 1, 1), torch.inf)), "scales holds NaN or infinity"),
    ],
)
def test_parts_that_do_not_fit(arguments, message):
    with pytest.raises(ValueError, match=message):
        Packed(*arguments)


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.ones(4, 32), r"has shape \[4, 32\], but must be \[E,N,K\]"),
        (torch.ones(1, 4, 24), "has rows of 24, but nvfp4 needs a multiple of 16"),
        (torch.full((1, 4, 32), torch.nan), "holds NaN"),
    ],
)
def test_weights_that_cannot_be_packed(weight, message):
    with pytest.raises(ValueError, match=message):
        pack(weight, "nvfp4")


def test_dtypes_that_cannot_be_packed_or_unpacked():
    with pytest.raises(TypeError, match=r"weight is torch\.float8_e4m3fn"):
        pack(torch.ones(1, 4, 32).to(torch.float8_e4m3fn), "nvfp4")
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        pack(torch.ones(1, 4, 32), "nvfp4").unpack(torch.int8)
