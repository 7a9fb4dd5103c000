"""Each kind of experts class in transformers, alone, against its own eager forward."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers.activations import ACT2FN
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import anymoe
from anymoe.models import gates

H, E = 32, 4
CLOSE = {"rtol": 1e-4, "atol": 2e-3}  # of values in the hundreds
# Family, class and whether we fuse its gate: each gate that we fuse, each layout and each norm.
CLASSES = [
    ("aria", "AriaExperts", True),
    ("beam", "BeamExperts", True),
    ("deepseek_v4", "DeepseekV4Experts", True),
    ("ergo", "ErgoExperts", True),
    ("gemma4", "Gemma4TextExperts", True),
    ("glm5_next", "Glm5NextTextExperts", True),
    ("gpt_oss", "GptOssExperts", True),
    ("hy_v4", "HYV4Experts", True),
    ("hy_v4_vl", "HYV4VLExperts", True),
    ("inkling2", "Inkling2Experts", False),
    ("lfm2_moe", "Lfm2MoeExperts", True),
    ("minimax_m3_vl", "MiniMaxM3VLExperts", True),
    ("muse_spark", "MuseSparkExperts", True),
    ("nemotron_h", "NemotronHExperts", True),
    ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", True),
]


class Config:
    """Answers for the config of any family, whatever it calls its sizes."""

    _experts_implementation = "eager"

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        answers = {"act": "silu", "latent": None, "eps": 1e-5, "limit": 5.0, "cap": 5.0, "alpha": 1.5}
        answers |= {"intermediate": 48, "ffn": 48, "experts": E, "hidden": H}
        for word, answer in answers.items():
            if word in name:
                return answer
        raise AttributeError(name)


def compare(eager):
    """With inputs large enough to reach the clamps, a repeated id, and an expert that no token chose."""
    for parameter in eager.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours = anymoe.patch(copy.deepcopy(eager))
    x, weights, upstream = 3 * torch.randn(12, H), torch.rand(12, 2), torch.randn(12, H)
    ids = torch.randint(E - 1, (12, 2))

    def run(module):
        inputs = x.clone().requires_grad_(), weights.clone().requires_grad_()
        y = module(inputs[0], ids, inputs[1])
        return y, *torch.autograd.grad(y, (*inputs, *module.parameters()), upstream)

    assert_close(run(ours), run(eager), **CLOSE)

    # Expert parallelism marks the slots of other ranks with the id E.
    elsewhere = torch.rand(12, 2) < 0.5
    assert_close(ours(x, ids.masked_fill(elsewhere, E), weights), eager(x, ids, weights * ~elsewhere), **CLOSE)


@pytest.mark.parametrize(("family", "name", "fused"), CLASSES)
def test_matches_eager(calls, family, name, fused):
    experts_class = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)
    compare(experts_class(Config()))
    assert isinstance(calls[0], anymoe.Activation) == fused


def test_every_gate_that_we_fuse_is_compared_above():
    assert gates._GATES.keys() <= {name for _, name, fused in CLASSES if fused}


@pytest.mark.parametrize(
    "name", ["swish", "relu", "relu2", "gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_10", "prelu"]
)
def test_activation_functions(calls, name):
    module = MixtralExperts(Config())
    module.act_fn = ACT2FN[name]
    compare(module)
    assert callable(calls[0]) == (name in ("gelu_10", "prelu"))


@pytest.mark.parametrize("on_instance", [False, True])
def test_a_gate_that_the_user_replaced_is_called(monkeypatch, on_instance):
    module = anymoe.patch(MixtralExperts(Config()))
    torch.nn.init.ones_(module.gate_up_proj), torch.nn.init.ones_(module.down_proj)
    monkeypatch.setattr(module if on_instance else MixtralExperts, "_apply_gate", lambda *args: args[-1][:, :48] * 2)
    assert module(torch.ones(1, H), torch.zeros(1, 1).long(), torch.ones(1, 1)).eq(H * 2 * 48).all()
