"""Every target's tiles and load path, on the GPU or interpreter at hand."""

import dataclasses
import types

import pytest
import torch

from anymoe.targets import TARGETS, Target
from calls import experts_call
from reference import assert_matches_reference

pytest.importorskip("triton")

from anymoe.kernels import device as devices
from anymoe.kernels.gemm.choose import gemm_tile
from anymoe.kernels.tiles import TILES

DISTINCT = {(TILES[name], target.descriptors): target for name, target in TARGETS.items()}
UNLISTED = Target("sm_121", 49_152, 48)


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


def test_an_unlisted_gpu_gets_cautious_tiles_from_its_drivers_limits():
    class Driver:
        utils = types.SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 32_768, "multiprocessor_count": 40}
        )

        def get_current_target(self):
            return types.SimpleNamespace(backend="hip", arch="gfx1151", warp_size=32)

    target = devices._describe(Driver(), 0)
    with devices.assume_target(target):
        tile = gemm_tile(torch.bfloat16, torch.bfloat16, 4096, 4096, True)
    assert (target.name, target.processors, target.descriptors) == ("gfx1151", 40, False)
    assert 2 * tile.stages * tile.depth * (tile.rows + tile.cols) <= 32_768 // 2
