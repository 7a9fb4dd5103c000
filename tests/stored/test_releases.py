"""What earlier releases stored opens whole, and computes what it did."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

import anymoe
import ranks
from stored.releases import LAYERS, MODELS, SPLITS, packed, packed_model, plain, result

pytestmark = pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("format_*")), ids=lambda f: f.name)
BUILDERS = LAYERS | MODELS


@pytest.fixture(autouse=True)
def _other_weights(_seed):
    torch.manual_seed(1)  # the files were written from seed 0


def assert_as_then(module, folder, name):
    torch.testing.assert_close(result(module), load_file(folder / "results.safetensors")[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", BUILDERS)
def test_state_dicts(folder, name):
    module = BUILDERS[name]()
    module.load_state_dict(torch.load(folder / f"{name}.state.pt"))
    assert_as_then(module, folder, name)


@pytest.mark.parametrize("name", LAYERS)
def test_pickled_modules(folder, name):
    module = torch.load(folder / f"{name}.module.pt", weights_only=False)
    assert_as_then(module, folder, name)
    assert module.state_dict().keys() == torch.load(folder / f"{name}.state.pt").keys()
    module(torch.ones(2, 32)).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters() if parameter.requires_grad)


def test_a_pickled_router_goes_on_balancing(folder):
    module = torch.load(folder / "plain.module.pt", weights_only=False)
    before = module.moe.router.selection_bias.clone()
    module(torch.ones(2, 32))
    module.moe.router.update_bias()
    assert not torch.equal(module.moe.router.selection_bias, before)


@pytest.mark.parametrize(
    ("name", "build"), [("adapted", plain), ("adapted_nvfp4", lambda: packed("nvfp4")), ("adapted_model", packed_model)]
)
def test_adapter_files(folder, name, build):
    module, state = build(), torch.load(folder / f"{name}.state.pt")
    module.load_state_dict({key: tensor for key, tensor in state.items() if ".adapter." not in key})
    anymoe.nn.load_adapters(module, folder / f"{name}.adapters.safetensors")
    assert_as_then(module, folder, name)


def open_shards(folder, written, split):
    torch.manual_seed(1)
    layer = plain()
    if split:
        anymoe.parallel.shard_experts(layer, init_device_mesh("cpu", (dist.get_world_size(),)), split=split)
    state = layer.state_dict()
    dcp.load(state, checkpoint_id=folder / f"sharded_{written}")
    layer.load_state_dict(state)
    assert_as_then(layer, folder, "plain")


@pytest.mark.parametrize("split", [None, *SPLITS])
@pytest.mark.parametrize("written", SPLITS)
def test_sharded_checkpoints(folder, written, split):
    ranks.run(2, open_shards, folder, written, split)


def open_lone_shard(folder):
    assert_as_then(torch.load(folder / "sharded.module.pt", weights_only=False), folder, "plain")


def test_a_module_pickled_on_its_one_rank(folder):
    ranks.run(1, open_lone_shard, folder)
