"""Every code times every scale, through each decoder. One-hot rows make a product give back the weights exactly."""

import dataclasses

import pytest
import torch

from anymoe.formats import Packed
from anymoe.ops.linear import packed_linear
from reference import decoded

E4M3 = [byte for byte in range(256) if byte % 128 != 127]


def every_code_and_scale(format):
    """Each row has one scale, and holds each code in each place of an int16 word."""
    if format == "fp8_block":
        codes = torch.tensor([E4M3, E4M3[::-1]], dtype=torch.uint8)[None]
        return Packed(format, codes, torch.tensor([[[1.0, 2.0**-20], [2.0**20, -1.0]]]))
    nibbles = (torch.arange(16)[:, None] + torch.tensor([0, 5, 10, 15])).flatten() % 16
    scales = torch.tensor(E4M3 if format == "nvfp4" else range(255), dtype=torch.uint8)[None, :, None]
    codes = (nibbles[::2] + 16 * nibbles[1::2]).byte().expand(1, scales.shape[1], 32)
    if format == "mxfp4":
        return Packed(format, codes, scales.expand(-1, -1, 2))
    return Packed(format, codes, scales.expand(-1, -1, 4), torch.full(scales.shape[:2], 0.25))


@pytest.fixture(params=["nvfp4", "mxfp4", "fp8_block"])
def packed(request, device):
    return every_code_and_scale(request.param).to(device)


def test_unpack_in_pytorch(packed, dtype):
    assert torch.equal(packed.unpack(dtype), decoded(packed).to(dtype))


@pytest.mark.kernels
def test_unpack_kernel(packed, dtype):
    from anymoe.kernels.packed.unpack import unpack

    assert torch.equal(unpack(packed.as_codes(), dtype), decoded(packed).to(dtype))


def assert_product_gives_the_weights(packed, dtype):
    expected = decoded(packed)[0].to(dtype)
    one_hot = torch.eye(packed.shape[2], dtype=dtype, device=packed.device)
    got = torch.cat([packed_linear(rows, packed) for rows in one_hot.split(64)]).T
    finite = expected.isfinite().all(1)
    if packed.format == "fp8_block":  # its scale comes after the sum, so a weight that is too large spoils no other
        assert torch.equal(got, expected)
    assert not got[~finite].isfinite().all(1).any()
    # Some tensor cores flush the subnormal weights that MXFP4's three smallest scales give.
    flushed = (got == 0) & (expected.float().abs() < torch.finfo(torch.float32).tiny)
    assert ((got == expected) | flushed)[finite].all()


@pytest.mark.kernels
def test_product_with_this_devices_decoder(packed, dtype):
    assert_product_gives_the_weights(packed, dtype)


@pytest.mark.gpu
def test_product_with_the_portable_decoder(packed):
    from anymoe.kernels.device import assume_target, current_target

    with assume_target(dataclasses.replace(current_target(), name="gfx942")):
        assert_product_gives_the_weights(packed, torch.bfloat16)
