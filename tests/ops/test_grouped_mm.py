import pytest
import torch
import torch.nn.functional as F

from calls import grouped_mm_call, replace
from reference import assert_matches_reference, assert_same_bits, results


@pytest.mark.parametrize(
    "sizes", [[5, 0, 11, 0], [0, 0, 0, 0], [0, 0, 16, 0], [1, 15, 17, 130], [64, 448], [128, 129, 127]], ids=str
)
def test_empty_and_skewed_groups(device, sizes):
    assert_matches_reference(grouped_mm_call(device, sizes))


@pytest.mark.parametrize("sizes", [[3, 4, 0, 5], [0, 0, 0, 0]], ids=str)
@pytest.mark.parametrize("width", [64, 13])
def test_rows_past_the_last_group_are_zero_and_never_read(device, sizes, width):
    call = grouped_mm_call(device, sizes, rows=32, depth=width, cols=width)
    call.args[0].detach()[sum(sizes) :] = torch.inf
    got = assert_matches_reference(call)
    assert not got["output 0"][sum(sizes) :].any()
    assert not got["gradient of 0"][sum(sizes) :].any()


def test_more_groups_and_tiles_than_one_block_of_the_schedule(device):
    call = grouped_mm_call(device, [0] * 290 + [3, 0, 17_000 if device.type == "cuda" else 70, 2], depth=16, cols=16)
    call.args[1].requires_grad_(device.type == "cuda")
    assert_matches_reference(call)


def test_one_matrix_expanded_to_all_groups(device):
    call = grouped_mm_call(device, [3, 4])
    assert_matches_reference(replace(call, b=call.args[1][:1].expand(2, -1, -1)))


def test_agrees_with_pytorch():
    call = grouped_mm_call("cpu", [8, 0, 24], torch.float32)
    torch.testing.assert_close(call(), F.grouped_mm(*call.args[:2], offs=call.args[2]))


def test_autocast(device):
    call = grouped_mm_call(device, [3, 4], torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        got = results(call)
    cast = results(call, cast=lambda tensor: tensor.bfloat16() if tensor.is_floating_point() else tensor)
    assert [tensor.dtype for tensor in got.values()] == [torch.bfloat16, torch.float32, torch.float32]
    assert_same_bits(got, {name: tensor.to(got[name].dtype) for name, tensor in cast.items()})


@pytest.mark.parametrize(
    ("ends", "message"),
    [([5, 3, 8], r"offs\[1\] is 3, .* from 5 to 8"), ([2, 4, 9], r"offs\[2\] is 9"), ([-1, 4, 8], r"offs\[0\] is -1")],
)
def test_bad_ends_are_an_error_on_the_cpu(ends, message):
    with pytest.raises(ValueError, match=message):
        replace(grouped_mm_call("cpu", [2, 2, 4]), offs=torch.tensor(ends))()


@pytest.mark.kernels
def test_bad_ends_are_clamped_on_a_gpu(device):
    call = grouped_mm_call(device, [0, 5, 0, 3])
    assert_same_bits(results(replace(call, offs=torch.tensor([-7, 5, 3, 2**40], device=device))), results(call))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 250])
def test_fp32_follows_pytorchs_precision_setting(device, width):
    call = grouped_mm_call(device, [256], torch.float32, depth=width, cols=width)
    exact = results(call, cast=torch.Tensor.clone)
    assert_matches_reference(call)
    torch.set_float32_matmul_precision("high")
    try:
        rough = results(call)
    finally:
        torch.set_float32_matmul_precision("highest")
    for name in exact:
        assert 1e-5 < (rough[name] - exact[name]).norm() / exact[name].norm() < 2e-3, name
