"""Where kernels launch, and how often they compile."""

import pytest
import torch

from anymoe.ops.backend import backend_for
from calls import experts_call

triton = pytest.importorskip("triton")


@pytest.mark.kernels
def test_the_kernels_run_and_not_the_pytorch_path(device):
    assert backend_for(device).__name__ == "anymoe.kernels"


@pytest.mark.gpu
def test_token_counts_add_few_compiles(device, monkeypatch):
    call = experts_call(device, tokens=300, hidden=256, intermediate=128, experts=32, top_k=8)

    def run(tokens):
        arguments = *(tensor[:tokens] for tensor in call.args[:3]), *call.args[3:]
        call.func(*arguments).sum().backward()
        with torch.no_grad():
            call.func(*arguments)

    compiled = []
    for tokens in (1, 2, 30, 100, 300):  # one of each: one token, few rows, more of them, short tiles, full tiles
        run(tokens)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    for tokens in range(1, 301):
        run(tokens)
    assert compiled == []
