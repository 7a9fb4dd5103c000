"""Where kernels launch, and how often they compile."""

import contextlib
import types

import pytest
import torch

from anymoe.ops.backend import backend
from calls import experts_call

triton = pytest.importorskip("triton")


def test_the_tensors_device_is_current_during_a_launch(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    with backend(types.SimpleNamespace(is_cpu=False, device=torch.device("cuda", 1))):
        assert current == [0, 1]
    assert current == [0]


@pytest.mark.kernels
def test_the_kernels_run_and_not_the_pytorch_path(device):
    with backend(torch.empty(1, device=device)) as run:
        assert run.__name__ == "anymoe.kernels"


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
