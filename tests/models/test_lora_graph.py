"""The manual's recipe for training in a CUDA graph."""

import copy

import pytest
import torch
from test_docs import ROOT, blocks

import anymoe

peft = pytest.importorskip("peft")


@pytest.mark.gpu
def test_the_recipe_trains_as_an_eager_loop_does(tiny, device):
    (recipe,) = [block for block in blocks(ROOT / "docs/finetuning.md", "python") if "def train_in_a_graph" in block]
    exec(recipe, names := {})
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    model = peft.get_peft_model(anymoe.patch(tiny("qwen3_moe").to(device)), config).train()
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 64, (2, 2, 16)).repeat(3, 1, 1)]

    eager, expected = copy.deepcopy(model), []
    optimizer = torch.optim.AdamW([p for p in eager.parameters() if p.requires_grad], 0.01)
    for batch in batches:
        optimizer.zero_grad()
        loss = eager(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert expected[4] < 0.95 * expected[0]
    assert list(names["train_in_a_graph"](model, batches, 0.01)) == pytest.approx(expected, rel=2e-3)
