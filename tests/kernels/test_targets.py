"""Every target's tiles and load path, on the GPU or interpreter at hand."""

import dataclasses
import types

import pytest
import torch

from anymoe.targets import TARGETS, Target, unlisted
from calls import experts_call
from reference import assert_matches_reference

pytest.importorskip("triton")

import triton

from anymoe.kernels import device as devices
from anymoe.kernels.gemm.choose import gemm_tile
from anymoe.kernels.tiles import TILES, tiles_of

DISTINCT = {(tiles_of(target), target.descriptors): target for target in TARGETS.values()}
UNLISTED = Target("sm_130", 49_152, 48)


@pytest.mark.exhaustive
@pytest.mark.kernels
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("target", [*DISTINCT.values(), UNLISTED], ids=lambda target: target.name)
def test_forced_tiles(device, target, transposed):
    here = devices.current_target()
    if target.shared_memory > here.shared_memory or target.descriptors > here.descriptors:
        pytest.skip("this GPU cannot hold that target's tiles")
    sizes = {"hidden": 272, "intermediate": 144} if device.type == "cuda" else {"hidden": 144, "intermediate": 80}
    sizes |= {"experts": 2, "top_k": 1, "transposed": transposed}
    with devices.assume_target(dataclasses.replace(target, processors=2)):
        assert_matches_reference(experts_call(device, tokens=1000 if device.type == "cuda" else 140, **sizes))
        assert_matches_reference(experts_call(device, tokens=3, trains=False, **sizes))


def test_every_target_has_tiles():
    assert TILES.keys() == TARGETS.keys()


def described(name):
    """By a driver that reports 32 KiB and 40 processors."""

    class Driver:
        utils = types.SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 32_768, "multiprocessor_count": 40}
        )

        def get_current_target(self):
            found = Target(name, 0, 0)
            return types.SimpleNamespace(backend=found.backend, arch=found.arch, warp_size=32)

    return devices._describe(Driver(), 0)


def test_an_unlisted_gpu_gets_cautious_tiles_from_its_drivers_limits():
    with devices.assume_target(target := described("gfx1102")):
        tile = gemm_tile(torch.bfloat16, torch.bfloat16, 4096, 4096, True)
    assert (target.name, target.processors, target.descriptors) == ("gfx1102", 40, False)
    assert 2 * tile.stages * tile.depth * (tile.rows + tile.cols) <= 32_768 // 2


def test_an_unlisted_gpu_has_the_fp8_of_its_generation():
    expected = {"sm_88": None, "sm_130": "e4m3fn", "gfx908": None, "gfx941": "e4m3fnuz", "gfx1150": None}
    expected |= {"gfx1250": "e4m3fn", "gfx1200": "e4m3fn"}
    assert {name: described(name).fp8 for name in expected} == expected
    assert all(unlisted(name, 0, 0, 32).fp8 == target.fp8 for name, target in TARGETS.items())


def test_thor_names_the_triton_that_it_needs(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    with pytest.raises(RuntimeError, match=r"Triton is 3.6.0, but must be 3.7 or later for sm_110"):
        described("sm_110")
    monkeypatch.setattr(triton, "__version__", "3.10.0+git")
    assert described("sm_110").tensor_memory == 512
