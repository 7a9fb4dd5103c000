"""With the options that docs/migration.md gives, the layer computes what Tutel and Megatron-Core did."""

import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from anymoe.nn import MoE

FOLDER = Path(__file__).with_name("recorded")
RECORD = runpy.run_path(str(FOLDER / "record.py"))
H, I, E, K = (RECORD[name] for name in "HIEK")  # noqa: E741
AS_TUTEL = {"activation": "relu", "bias": True, "renormalize": True, "capacity_factor": 1.0, "balance": "first_choice"}
NAMES = {  # theirs, ours, and whether it is transposed
    "gates.0.wg.weight": ("router.weight", False),
    "gates.0.sim_matrix": ("router.weight", True),
    "gates.0.temperature": ("router.log_scale", False),
    "gates.0.cosine_projector.weight": ("router.projection", False),
    "gates.0.cosine_projector.bias": ("router.projection_bias", False),
    "experts.batched_fc1_w": ("experts.gate_up_proj", False),
    "experts.batched_fc1_bias": ("experts.gate_up_proj_bias", False),
    "experts.batched_fc2_w": ("experts.down_proj", True),
    "experts.batched_fc2_bias": ("experts.down_proj_bias", False),
}


@pytest.mark.parametrize("name", RECORD["TUTEL"])
def test_outputs_losses_and_gradients_are_tutels(name):
    theirs = {key.removeprefix(f"{name}/"): value for key, value in load_file(FOLDER / "tutel.safetensors").items()}

    def converted(suffix):
        found = {pair: theirs[key + suffix] for key, pair in NAMES.items() if key in theirs}
        return {ours: value.mT if transposed else value for (ours, transposed), value in found.items()}

    options, call = RECORD["TUTEL"][name][3:]
    layer, x = MoE(H, I, E, K, **AS_TUTEL | options), theirs["x"].requires_grad_()
    layer.load_state_dict(converted(""))
    torch.manual_seed(1)
    y, routing = layer(x, return_routing=True, **call)
    (y.square().mean() + routing.balance_loss).backward()

    assert_close((y, routing.balance_loss), (theirs["y"], theirs["l_aux"]), rtol=1e-4, atol=1e-5)
    grads = {key: parameter.grad for key, parameter in layer.named_parameters()}
    assert_close((x.grad, grads), (theirs["x.grad"], converted(".grad")), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_losses_and_dropped_slots_are_megatrons(score):
    theirs = load_file(FOLDER / "megatron.safetensors")

    def route(mask=None, **options):
        layer = MoE(E, I, E, K, score=score, renormalize=True, **options)
        layer.router.weight.data = torch.eye(E)
        return layer(theirs["logits"], mask=mask, return_routing=True)[1]

    assert_close(route(theirs["real"])[3:], (theirs[f"{score}/batch"], theirs["z"]))
    assert_close(route(balance="sequence").balance_loss, theirs[f"{score}/sequence"])
    ids, weights = (part.flatten(0, 1) for part in route(capacity_factor=1.0, priority="weight")[:2])
    assert not weights.all()
    assert_close(torch.zeros(len(ids), E).scatter(1, ids, weights), theirs[f"{score}/weights"])
