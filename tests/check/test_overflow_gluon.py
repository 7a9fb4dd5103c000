"""Gluon's forms: warps with roles of their own, and copies that run in the background."""

import linecache

import pytest
import torch

from anymoe.kernels.gemm import hopper

if not hopper.ENABLED:
    pytest.skip("these kernels are written for the releases of Gluon that anymoe knows", allow_module_level=True)

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from anymoe.kernels.gemm.hopper.loading import WIDE, copy_async
from anymoe.kernels.gemm.hopper.storing import _store


@gluon.jit
def copies(x, block, count, stride):
    row = gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(1, WIDE))
    start = row * stride
    copy_async(block, x + start[:, None] + gl.arange(0, 64, gl.SliceLayout(0, WIDE))[None, :], (row < count)[:, None])


@gluon.jit
def stores(blocks, block, step):
    _store(blocks, [gl.program_id(0) * step, 0], block)


@gluon.jit
def roles(x, count, stride, step):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    block = gl.allocate_shared_memory(gl.float16, [64, 64], LAYOUT)
    blocks = tma.make_tensor_descriptor(x, [count, 64], [64, 1], [64, 64], LAYOUT)
    gl.warp_specialize([(stores, (blocks, block, step)), (copies, (x, block, count, stride))], [4], [56])


@pytest.mark.parametrize(
    ("count", "step", "source"),
    [(2**15, 64, None), (2**15 + 1, 64, "row * stride"), (2**15, 2**22, "* step")],
    ids=["safe", "address", "coordinate"],
)
def test_every_role_is_followed(problems, count, step, source):
    found = problems(roles, (1024,), torch.empty(2**32, dtype=torch.float16, device="meta"), count, 2**16, step)
    assert len(found) == (source is not None)
    for problem in found:
        assert problem.value >= 2**31
        assert source in linecache.getline(*problem.place)
