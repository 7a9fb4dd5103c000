import copy

import pytest
import torch
from torch.testing import assert_close

import anymoe
from anymoe.nn import Router

DEEPSEEK_V3 = {"score": "sigmoid", "renormalize": True, "groups": 4, "top_groups": 2, "scale": 2.5}


def test_chooses_as_route_does_with_every_option():
    router = Router(16, 8, 2, selection_bias=True, **DEEPSEEK_V3)
    router.selection_bias.normal_()
    x = torch.randn(3, 5, 16)
    ids, weights = router(x)
    expected = anymoe.route(x.view(15, 16) @ router.weight.T, 2, bias=router.selection_bias, **DEEPSEEK_V3)
    assert_close((ids, weights), tuple(part.view(3, 5, 2) for part in expected))


@pytest.mark.parametrize("autocast", [False, True])
def test_logits_that_tie_in_bf16_are_told_apart(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    router = Router(2, 2, 1, dtype=dtype)
    router.weight.data = torch.tensor([[1, 0], [1, 2**-10]], dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        ids, weights = router(torch.ones(1, 2, dtype=dtype))
    assert ids.item() == 1
    assert weights.dtype == torch.float32


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_losses_and_their_gradients_follow_the_papers(score):
    router = Router(16, 8, 2, score=score)
    x = torch.randn(24, 16, requires_grad=True)
    routing = router(x, return_routing=True)

    logits = x @ router.weight.T
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    counts = routing.ids.flatten().bincount(minlength=8)
    balance = 8 * (counts / 48 * (scores / scores.sum(-1, keepdim=True)).mean(0)).sum()
    assert_close(routing.counts, counts)
    for got, expected in ((routing.balance_loss, balance), (routing.z_loss, logits.exp().sum(-1).log().pow(2).mean())):
        assert_close(got, expected)
        assert_close(*(torch.autograd.grad(loss, (x, router.weight), retain_graph=True) for loss in (got, expected)))


@pytest.mark.parametrize("options", [{}, {"renormalize": True}, {"score": "sigmoid"}, DEEPSEEK_V3])
def test_replay_gives_the_same_weights_and_gradients(options):
    router = Router(16, 8, 2, **options)
    x, upstream = torch.randn(12, 16, requires_grad=True), torch.randn(12, 2)
    ids, weights = router(x)
    replayed_ids, replayed = router(x, ids=ids.to(torch.uint8))
    assert_close((replayed_ids, replayed), (ids, weights))
    assert_close(*(torch.autograd.grad(w, (x, router.weight), upstream) for w in (replayed, weights)))


def test_replay_takes_skipped_slots_and_scores_that_underflow():
    router = Router(4, 4, 2, renormalize=True)
    router.weight.data = torch.eye(4)
    x = torch.tensor([[500.0, 0, 0, 0]]).repeat(3, 1)
    routing = router(x, ids=torch.tensor([[2, 3], [1, -1], [4, -1]]), return_routing=True)
    assert routing.weights.tolist() == [[0.5, 0.5], [1, 0], [0, 0]]
    assert routing.counts.tolist() == router.load.tolist() == [0, 1, 1, 1]
    routing.weights[:, 0].sum().backward()
    assert router.weight.grad[:, 0].tolist() == [0, 0, 125, -125]


def test_bias_is_updated_in_place_so_that_an_earlier_state_dict_sees_it():
    router = Router(16, 4, 2, selection_bias=True)
    router.weight.data.zero_()  # everything ties, and goes to experts 0 and 1
    state = router.state_dict()
    router(torch.randn(16, 16))
    router.update_bias(0.25)
    assert state["selection_bias"].data_ptr() == router.selection_bias.data_ptr()
    assert state["selection_bias"].tolist() == [-0.25, -0.25, 0.25, 0.25]
    assert not router.load.any()


def test_bias_updates_even_out_a_skewed_load():
    router = Router(16, 8, 2, score="sigmoid", selection_bias=True)
    x = torch.randn(512, 16) + 1.5
    before = router(x, return_routing=True).counts
    for _ in range(150):
        router.update_bias(4e-3)
        after = router(x, return_routing=True).counts
    assert before.max() > 2 * 128
    assert after.max() < 1.2 * 128


@pytest.mark.parametrize("cast", [lambda m: m.to(torch.bfloat16), lambda m: m.half(), lambda m: m.type(torch.bfloat16)])
def test_buffers_survive_a_cast_of_the_model(cast):
    model = torch.nn.Sequential(Router(16, 4, 2, selection_bias=True))
    bias = model[0].selection_bias.normal_().clone()
    router = cast(model)[0]
    assert router.weight.dtype.itemsize == 2
    assert_close(router.selection_bias, bias, rtol=0, atol=0)
    assert router.load.dtype == torch.int64
    assert list(copy.deepcopy(router).state_dict()) == ["weight", "selection_bias"]


@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_a_meta_router_leaves_its_buffers_usable(assign):
    state = {"weight": torch.randn(4, 16), "selection_bias": torch.randn(4).bfloat16()}
    router = Router(16, 4, 2, selection_bias=True, device="meta")
    if not assign:
        router.to_empty(device="cpu").load.fill_(99)
    router.load_state_dict(state, assign=assign)
    router(torch.randn(5, 16))
    assert router.load.sum() == 10
    assert_close(router.selection_bias, state["selection_bias"].float())


def test_load_starts_from_zero_when_a_loader_gives_it_memory():
    router = Router(16, 4, 2, device="meta")
    router.load = torch.full_like(router.load, 99, device="cpu")  # as `from_pretrained` does, with what was there
    assert router.load.tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("tokens", [0, 1, 300])
def test_eager_calls_count_without_the_operator(device, tokens):
    router, x = Router(16, 8, 2, device=device), torch.randn(tokens, 16, device=device)
    x[:1] = torch.nan
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ids = torch.cat([router(x)[0], router(-x)[0]])
    assert router.load.tolist() == ids.flatten().bincount(minlength=8).tolist()
    assert "anymoe::add_load" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("group", [0, "world", [0, 1]])
def test_a_group_of_the_wrong_type_is_named(group):
    with pytest.raises(TypeError, match="must be a ProcessGroup or a DeviceMesh"):
        Router(16, 4, 2, selection_bias=True).update_bias(group=group)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Router(16, 4, 5), "top_k"),
        (lambda: Router(16, 0, 1), "num_experts is 0"),
        (lambda: Router(16, 4, 2, score="tanh"), "score"),
        (lambda: Router(16, 4, 2, groups=3, top_groups=1), "groups"),
        (lambda: Router(16, 4, 2)(torch.ones(3, 8)), r"x has shape \[3, 8\].*16"),
        (lambda: Router(16, 4, 2)(torch.ones(3, 16), ids=torch.ones(3, 2)), "ids has dtype torch.float32"),
        (lambda: Router(16, 4, 2)(torch.ones(3, 16), ids=torch.ones(2, 3).int()), r"ids has shape \[2, 3\].*\[3, 2\]"),
        (lambda: Router(16, 4, 2).update_bias(), "selection_bias=True"),
        (lambda: Router(16, 4, 2, selection_bias=True).update_bias(-1), "rate is -1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()
