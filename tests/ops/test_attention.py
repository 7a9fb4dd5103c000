import dataclasses
import functools

import pytest
import torch

from anymoe.catalog.generating import attention
from anymoe.operands import Pages, Rotation, Sight
from anymoe.ops.attention import attend, store_keys
from calls import moved
from reference import assert_matches_reference


def attention_call(device, requests, heads=(4, 2), widths=(32, 32), page=16, dtype=torch.bfloat16, half=0, **options):
    """Requests are (rows, length). Wherever no request has a past, the cache holds NaN."""
    counts = [-(-length // page) for _, length in requests]
    table, T = torch.randperm(sum(counts) + 1).int(), sum(rows for rows, _ in requests)
    cache = [torch.full((len(table), heads[1], page, width), torch.nan, dtype=dtype) for width in widths]
    rows, slots = [], []
    for index, (count, length) in enumerate(requests):
        rows.append((len(slots), count, length, first := sum(counts[:index])))
        place = torch.arange(length)
        pages, past = table[first + place // page], max(0, length - count)
        slots += (pages * page + place % page)[past:].tolist() or [-1] * count
        for x in cache:
            x[pages[:past], :, place[:past] % page] = torch.randn(past, heads[1], x.shape[3], dtype=dtype)
    sizes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
    qkv = [2 * torch.randn(T, *size, dtype=dtype) for size in sizes]
    if half:
        angles, gains = torch.randn(T, half), torch.rand(2, widths[0]) + 0.5
        options |= {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype), "eps": 1e-5}
        options |= {"q_gain": gains[0].to(dtype), "k_gain": gains[1].to(dtype)}
    options["decoding"] = len(requests) == T and all(count == 1 for count, _ in requests)
    tensors = *qkv, torch.tensor(slots).int(), *cache, table, torch.tensor(rows).int()
    return moved(functools.partial(attention, *tensors, **options), device)


MIXED, DECODING = [(1, 90), (37, 70), (0, 0), (16, 16), (3, 0), (0, 0)], [(1, 1), (1, 130), (1, 16), (1, 0)]
KINDS = {
    "plain": {},
    "window and sinks": {"window": 24, "sinks": torch.tensor([0.0, 3, -2, 9])},
    "chunks": {"window": 20, "chunked": True},
    "groups of 3, partly rotated": {"heads": (9, 3), "widths": (24, 24), "half": 6},
    "latent": {"heads": (2, 2), "widths": (48, 16), "page": 128},
}


@pytest.mark.parametrize("requests", [MIXED, DECODING], ids=["mixed", "decoding"])
@pytest.mark.parametrize("kind", KINDS)
def test_attention_with_padding(device, requests, kind):
    assert_matches_reference(attention_call(device, requests, **KINDS[kind]))


@pytest.mark.parametrize("requests", [[(1, 300)], [(5, 300)], [(1, 0)]])
@pytest.mark.parametrize("options", [{}, {"window": 40, "sinks": torch.tensor([1.0, 5])}])
def test_a_lone_request_is_split_along_its_keys(device, requests, options, monkeypatch):
    paged = pytest.importorskip("anymoe.kernels.attention.paged")
    monkeypatch.setattr(
        paged, "current_target", lambda real=paged.current_target: dataclasses.replace(real(), processors=8)
    )
    assert_matches_reference(attention_call(device, requests, (2, 1), **options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "widths", "half"),
    [
        ((32, 4), (128, 128), 64),
        ((96, 8), (128, 128), 32),
        ((64, 8), (64, 64), 32),
        ((16, 2), (256, 256), 32),
        ((16, 16), (192, 128), 0),
    ],
)
def test_real_heads_and_long_contexts(device, heads, widths, half, dtype):
    for requests in ([(700, 3000), (1, 5000), (300, 300), (23, 0)], [(1, 9000), (1, 77)]):
        assert_matches_reference(attention_call(device, requests, heads, widths, 64, dtype, half))


@pytest.mark.large
def test_pages_past_32_bits(device):
    cache = torch.empty(2**31 // (16 * 32) + 2, 1, 16, 32, dtype=torch.bfloat16, device=device)
    q, k = torch.randn(2, 1, 1, 32, dtype=torch.bfloat16, device=device)
    table = torch.tensor([len(cache) - 1], dtype=torch.int32, device=device)
    q = store_keys(q, k, k, table * 16, cache, cache, Rotation())
    assert torch.equal(cache[-1, 0, 0], k[0, 0])
    assert torch.equal(attend(q, cache, cache, Pages(table, table.new_tensor([[0, 1, 1, 0]]), True), Sight(1.0)), k)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"page": 24}, "power of two"), ({"heads": (3, 2)}, "3 heads"), ({"widths": (272, 16)}, "at most 256")],
)
def test_what_it_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        attention_call("cpu", [(1, 1)], **options)()
