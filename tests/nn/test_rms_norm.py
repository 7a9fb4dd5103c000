import pytest
import torch
from torch.testing import assert_close

import anymoe


def test_it_takes_the_place_of_pytorchs_module(device):
    theirs, ours = torch.nn.RMSNorm(96, 0.1, device=device), anymoe.nn.RMSNorm(96, 0.1, device=device)
    assert_close(ours.state_dict(), theirs.state_dict())
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    x, residual = torch.randn(2, 2, 3, 96, device=device)
    assert_close(ours(x), theirs(x))
    assert_close(ours(x, residual), (theirs(x + residual), x + residual))
    for module in (ours, theirs):
        module(x).square().sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad)


def test_built_on_the_meta_device():
    norm = anymoe.nn.RMSNorm(8, device="meta", dtype=torch.bfloat16)
    with torch.no_grad():
        assert norm(torch.empty(3, 8, device="meta")).shape == (3, 8)
    norm.to_empty(device="cpu").reset_parameters()
    assert_close(norm.weight, torch.ones(8, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "hidden is 0"), ((65_537,), "hidden is 65537, but must be at most 65536"), ((8, -1), "eps is -1")],
)
def test_bad_options(arguments, message):
    with pytest.raises(ValueError, match=message):
        anymoe.nn.RMSNorm(*arguments)


def test_an_input_of_another_width():
    with pytest.raises(ValueError, match=r"x has shape \[2, 7\], but must have shape \[\.\.\., 8\]"):
        anymoe.nn.RMSNorm(8)(torch.ones(2, 7))
