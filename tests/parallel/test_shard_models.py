"""Each layout of transformers' experts, patched and sharded, against the family's own code on one process."""

import copy
import importlib
import importlib.util

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

import anymoe
import ranks
from anymoe.parallel import shard_experts

ranks.preload("anymoe.models.patch")
H, E = 32, 4
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compare(eager, run):
    """`run(module, batches)` is the result of those of two batches. The loss is a mean, so the gradients are too."""
    for parameter in eager.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    expected = run(eager, slice(None))
    expected.square().mean().backward()
    mesh, rank = DeviceMesh.from_group(dist.group.WORLD, "cpu"), dist.get_rank()
    for options in ({}, {"replicated": True}, {"split": "intermediate"}):
        model = copy.deepcopy(eager)
        model.zero_grad()
        shard_experts(anymoe.patch(model), mesh, **options)
        mine = slice(None) if options else slice(rank, rank + 1)
        got = run(model, mine)
        got.square().mean().backward()
        torch.testing.assert_close(got, expected[mine], **CLOSE)
        for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
            if not isinstance(ours, DTensor):
                dist.all_reduce(ours.grad)
                ours.grad /= 2
            torch.testing.assert_close(full(ours.grad).view(theirs.shape), theirs.grad, **CLOSE)
        state = model.state_dict()
        torch.testing.assert_close({key: full(value) for key, value in state.items()}, eager.state_dict())
        model.load_state_dict(state)
        torch.testing.assert_close(run(model, mine), got, rtol=0, atol=0)


def whole_model(family):
    sizes = {"hidden_size": H, "intermediate_size": 12, "intermediate_size_mlp": 12, "head_dim": 16, "vocab_size": 64}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": E}
    config = AutoConfig.for_model(family, **sizes, **counts, num_experts_per_tok=2, bos_token_id=1, eos_token_id=2)
    text = torch.randint(64, (2, 7))
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    compare(model, lambda model, batches: model(text[batches], use_cache=False).logits)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_whole_models(family):
    """Plain; transposed, biased and interleaved; transposed, with weights on the input."""
    ranks.run(2, whole_model, family)


def uneven_shares(folder, experts, quantize):
    mesh, text = DeviceMesh.from_group(dist.group.WORLD, "cpu"), torch.randint(64, (3, 7))
    if dist.get_rank() == 0:
        sizes = {"hidden_size": H, "intermediate_size": H, "vocab_size": 64, "num_hidden_layers": 1}
        counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": experts}
        AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **sizes, **counts)).save_pretrained(folder)
    dist.barrier()
    expected, mine = anymoe.load(folder, quantize=quantize)(text).logits, text[dist.get_rank(), None]
    model = anymoe.load(folder, quantize=quantize, mesh=mesh, overlap=2)
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(mine).logits[0], expected[dist.get_rank()], **CLOSE)
    model.save_pretrained(folder / "again")
    torch.testing.assert_close(anymoe.load(folder / "again")(text).logits, expected, rtol=0, atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("experts", "quantize"), [(4, None), (5, "nvfp4")])
def test_experts_that_the_ranks_do_not_divide_load_and_save(tmp_path, experts, quantize):
    ranks.run(3, uneven_shares, tmp_path, experts, quantize)


class Config:
    """Answers for the config of any family, whatever it calls its sizes."""

    _experts_implementation = "eager"

    def __init__(self, activation):
        self.answers = {"act": activation, "latent": None, "eps": 1e-5, "limit": 5.0, "cap": 5.0, "alpha": 1.5}
        self.answers |= {"intermediate": 12, "ffn": 12, "experts": E, "hidden": H}

    def __getattr__(self, name):
        for word, answer in {}.items() if name.startswith("_") else self.answers.items():
            if word in name:
                return answer
        raise AttributeError(name)


def experts_alone(source, name, activation):
    x, ids, weights = torch.randn(2, 7, H), torch.randint(E, (2, 7, 2)), torch.rand(2, 7, 2)

    def run(module, batches):
        return module(*(tensor[batches].flatten(0, 1) for tensor in (x, ids, weights))).view(-1, 7, H)

    compare(getattr(importlib.import_module(source), name)(Config(activation)), run)


@pytest.mark.parametrize(
    ("family", "name", "activation"),
    [
        ("nemotron_h", "NemotronHExperts", "relu2"),  # no gate
        ("mixtral", "MixtralExperts", "mish"),  # a gate that is called
        ("inkling2", "Inkling2Experts", "silu"),  # and one of the family's own
        ("ergo", "ErgoExperts", "silu"),  # a norm after each expert, with weights by expert
    ],
)
def test_other_layouts(family, name, activation):
    if importlib.util.find_spec(f"transformers.models.{family}") is None:
        pytest.skip("not in this release of transformers")
    ranks.run(2, experts_alone, f"transformers.models.{family}.modeling_{family}", name, activation)
