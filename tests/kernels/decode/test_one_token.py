"""Decoding one token, which has kernels of its own."""

import pytest
import torch

from calls import experts_call, laid_out, replace
from reference import assert_matches_reference

pytest.importorskip("triton")

from anymoe.kernels.decode import choose

pytestmark = pytest.mark.kernels
SIZES = {"hidden": 16, "intermediate": 16, "experts": 32, "trains": False}


@pytest.fixture(autouse=True)
def _no_other_path(monkeypatch):
    monkeypatch.setattr(choose, "_tile", lambda *_: pytest.fail("took another path"))


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "relu2", "biased": True}, {"activation": "gpt_oss", "interleaved": True, "biased": True}],
    ids=["swiglu", "ungated", "interleaved"],
)
def test_one_token(device, options):
    assert_matches_reference(experts_call(device, ids=[[3, 31, 3]], **SIZES, **options))


def test_skipped_slots_read_no_weights(device, dtype):
    call = experts_call(device, dtype, ids=[[-1, 5, 32, 2**32]], biased=True, **SIZES)
    call.args[2][call.args[1] != 5] = torch.nan
    y = assert_matches_reference(replace(call, x=laid_out(call.args[0], "stepped")))["output 0"]
    assert y.all()
    assert not replace(call, ids=call.args[1] - 9 * (call.args[1] == 5))().any()


def test_rows_longer_than_a_block(device, monkeypatch):
    from anymoe.kernels.decode import one_token

    monkeypatch.setattr(one_token, "_BLOCK", 32)
    assert_matches_reference(
        experts_call(device, ids=[[1]], **SIZES | {"hidden": 48, "intermediate": 48, "experts": 2})
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "intermediate", "top_k"), [(2048, 768, 8), (2048, 1408, 6), (7168, 256, 8)])
def test_real_widths(device, hidden, intermediate, top_k):
    sizes = {"hidden": hidden, "intermediate": intermediate, "experts": top_k, "top_k": top_k}
    assert_matches_reference(experts_call(device, tokens=1, trains=False, **sizes))
