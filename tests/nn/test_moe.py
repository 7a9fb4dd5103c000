import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anymoe
from anymoe.activation import NAMED
from anymoe.nn import Experts, MoE

H, E, K = 32, 4, 2
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
EVERYTHING = {"shared_intermediate": 16, "capacity_factor": 1.0, "selection_bias": True, "renormalize": True}


def make(**options):
    return MoE(H, 16, E, K, **options)


def swiglu(projected):
    gate, up = projected.chunk(2, -1)
    return F.silu(gate) * up


def dense(layer, x, activation=swiglu, keep=1):
    """Every expert on every token, in fp64. `keep` [T,k] masks the slots."""
    weights, ids = (x.double() @ layer.router.weight.double().T).softmax(-1).topk(K)
    if layer.router.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    p = {name: parameter.double() for name, parameter in layer.named_parameters()}
    y = torch.zeros_like(x, dtype=torch.float64)
    for e in range(E):
        weight = (weights * keep * (ids == e)).sum(-1, keepdim=True)
        first, second = (p.get(f"experts.{name}_proj_bias", [None] * E)[e] for name in ("gate_up", "down"))
        before, after = (weight, weight != 0) if layer.experts.weight_input else (1, weight)
        hidden = activation(F.linear(x.double() * before, p["experts.gate_up_proj"][e], first))
        y = y + after * F.linear(hidden, p["experts.down_proj"][e], second)
    if layer.shared_expert is not None:
        first, second = (
            (p[f"shared_expert.{n}_proj.weight"], p.get(f"shared_expert.{n}_proj.bias")) for n in ("gate_up", "down")
        )
        y = y + F.linear(activation(F.linear(x.double(), *first)), *second)
    return y.to(x.dtype)


def step(layer, run, x):
    """The output, then the gradients of x and of every parameter."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    y = run(x)
    y.float().square().sum().backward()
    return [y.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())]


def with_losses(layer):
    def run(x):
        y, routing = layer(x, return_routing=True)
        return y + routing.balance_loss + 0.1 * routing.z_loss

    return run


def test_output_and_gradients_match_a_dense_layer(device):
    layer, x = make(shared_intermediate=48, device=device), torch.randn(2, 8, H, device=device)
    assert_close(step(layer, layer, x), step(layer, lambda x: dense(layer, x), x), **CLOSE)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"bias": True, "renormalize": True}, swiglu),
        ({"weight_input": True}, swiglu),
        ({"activation": "relu2"}, lambda h: h.relu().square()),
        ({"activation": anymoe.Activation("relu", limit=0.5, gated=False)}, lambda h: h.clamp(0, 0.5)),
        ({"activation": swiglu}, swiglu),
        ({"activation": torch.tanh, "gated": False}, torch.tanh),
    ],
)
def test_options_reach_the_routed_and_the_shared_experts(options, activation):
    layer, x = make(shared_intermediate=24, **options), torch.randn(16, H)
    assert_close(step(layer, layer, x), step(layer, lambda x: dense(layer, x, activation), x), **CLOSE)


@pytest.mark.parametrize("activation", NAMED)
def test_the_shared_expert_computes_what_a_routed_one_does(activation):
    layer, x = MoE(H, 16, 1, 1, shared_intermediate=16, activation=activation), 20 * torch.randn(16, H)
    layer.shared_expert.gate_up_proj.weight.data = layer.experts.gate_up_proj.data[0]
    layer.shared_expert.down_proj.weight.data = layer.experts.down_proj.data[0]
    assert_close(layer.shared_expert(x), layer.experts(x, *layer.router(x)), rtol=1e-5, atol=1e-4)


def test_state_dict_keys_and_shapes():
    def shapes(layer):
        return {key: list(value.shape) for key, value in layer.state_dict().items()}

    plain = {"router.weight": [4, 8], "experts.gate_up_proj": [4, 6, 8], "experts.down_proj": [4, 8, 3]}
    assert shapes(MoE(8, 3, 4, 2)) == plain
    assert shapes(MoE(8, 3, 4, 2, shared_intermediate=5, bias=True, selection_bias=True)) == plain | {
        "router.selection_bias": [4],
        "experts.gate_up_proj_bias": [4, 6],
        "experts.down_proj_bias": [4, 8],
        "shared_expert.gate_up_proj.weight": [10, 8],
        "shared_expert.gate_up_proj.bias": [10],
        "shared_expert.down_proj.weight": [8, 5],
        "shared_expert.down_proj.bias": [8],
    }


@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 3), (0,), (2, 0)])
def test_any_leading_shape(leading):
    layer, x = make(**EVERYTHING), torch.randn(*leading, 2 * H)[..., ::2]
    y, routing = layer(x, return_routing=True)
    assert routing.ids.shape == routing.weights.shape == (*leading, K)
    assert_close(y, layer(x.reshape(-1, H)).view(x.shape))
    assert_close(y, layer(x, ids=routing.ids))


def test_no_tokens_give_zero_losses_and_zero_gradients(device):
    layer = make(**EVERYTHING, device=device)
    y, routing = layer(torch.empty(0, H, device=device), return_routing=True)
    assert routing.balance_loss == routing.z_loss == routing.counts.sum() == 0
    (y.sum() + routing.balance_loss + routing.z_loss).backward()
    assert not any(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize(("factor", "capacity"), [(0.01, 2), (0.5, 4), (1.0, 10), (1.25, 12)])
def test_capacity_keeps_first_choices_before_second_ones(factor, capacity):
    layer, x = make(capacity_factor=factor, renormalize=True), torch.randn(19, H) + 1
    y, routing = layer(x, return_routing=True)

    keep, taken = torch.zeros(19, K, dtype=torch.bool), [0] * E
    for choice in range(K):
        for token, expert in enumerate(routing.ids[:, choice].tolist()):
            keep[token, choice] = taken[expert] < capacity
            taken[expert] += 1
    assert not keep.all()
    assert routing.counts.tolist() == taken
    assert_close(routing.weights != 0, keep)
    assert_close(step(layer, layer, x), step(layer, lambda x: dense(layer, x, keep=keep), x), **CLOSE)
    assert_close(layer(x, ids=routing.ids), y)


def test_replay_holds_the_choice_after_the_router_has_changed():
    layer, x = make(), torch.randn(16, H)
    recorded = layer(x, return_routing=True)[1].ids
    layer.router.reset_parameters()
    assert not layer.router(x)[0].equal(recorded)
    weights = (x @ layer.router.weight.T).softmax(-1).gather(-1, recorded)
    expected = step(layer, lambda x: layer.experts(x, recorded, weights), x)
    replayed = step(layer, lambda x: layer(x, ids=recorded), x)
    assert_close(replayed[:1] + replayed[2:], expected[:1] + expected[2:], **CLOSE)  # `weights` hides a part of dx


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_breaks_ties_alike_and_counts_tokens_once(device, reentrant):
    layer, x = make(device=device), torch.randn(16, H, device=device)
    layer.router.weight.data.zero_()
    run = with_losses(layer)
    checkpointed = step(layer, lambda x: checkpoint(run, x, use_reentrant=reentrant), x)
    assert layer.router.load.tolist() == [16, 16, 0, 0]
    layer.eval()
    assert_close(checkpointed, step(layer, run, x))
    assert layer.router.load.tolist() == [16, 16, 0, 0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("inside", [False, True])
def test_compiled_checkpointing_counts_tokens_once(inside):
    layer, x = make(), torch.randn(16, H)

    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=False)

    got = step(layer, compiled(checkpointed(layer)) if inside else checkpointed(compiled(layer)), x)
    assert layer.router.load.sum() == 16 * K
    assert_close(got, step(layer, layer, x))


def test_one_compiled_graph_serves_every_token_count_and_routing():
    torch.compiler.reset()
    layer = make(**EVERYTHING, scale=2.5)
    twin = copy.deepcopy(layer)
    compiled = torch.compile(with_losses(layer), backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, idle in ((7, False), (16, True), (33, False)):
        x = torch.randn(1 if idle else tokens, H).expand(tokens, H).clone()
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            assert_close(step(layer, compiled, x), step(twin, with_losses(twin), x))
    assert_close(layer.router.load, twin.router.load)


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_autocast_computes_in_bf16_and_gives_fp32_gradients(input_dtype):
    layer, x = make(shared_intermediate=16), torch.randn(16, H).bfloat16().float()
    got = step(layer, torch.autocast("cpu", torch.bfloat16)(layer.forward), x.to(input_dtype))
    assert [part.dtype for part in got[:3]] == [torch.bfloat16, input_dtype, torch.float32]
    for part, expected in zip(got, step(layer, layer, x), strict=True):
        assert (part - expected).norm() < 0.02 * expected.norm()


def test_builds_on_the_meta_device():
    with torch.device("meta"):
        layer = make(**EVERYTHING, bias=True)
    assert all(tensor.is_meta for tensor in (*layer.parameters(), *layer.buffers()))
    x = torch.empty(3, H, device="meta")
    assert step(layer, with_losses(layer), x)[0].shape == x.shape
    layer.to_empty(device="cpu")
    for tensor in (*layer.parameters(), *layer.buffers()):
        tensor.data.fill_(99)
    layer.reset_parameters()
    assert all(0.05 < parameter.std() < parameter.abs().max() <= 0.25 for parameter in layer.parameters())
    assert not any(buffer.any() for buffer in layer.buffers())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MoE(H, 0, E, K), "intermediate is 0"),
        (lambda: make(shared_intermediate=-1), "shared_intermediate is -1"),
        (lambda: make(capacity_factor=0), "capacity_factor is 0.*None"),
        (lambda: make(capacity_factor="1e0"), "capacity_factor is '1e0'"),
        (lambda: Experts(H, 8, E)(torch.ones(3, H), torch.ones(3).int(), torch.ones(3)), r"ids .* \[\.\.\., k\]"),
        (lambda: make(activation="swigloo"), "activation is 'swigloo'"),
        (lambda: make(gated=False), "gated is False.*'swiglu'"),
        (
            lambda: Experts(H, 8, E)(torch.ones(2, 3, H), torch.ones(3, 2, K).int(), torch.ones(2, 3, K)),
            "ids has shape",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_inputs_of_the_wrong_type_are_named():
    layer, x, ids = make(), torch.ones(1, H), torch.ones(1, K).int()
    for call, message in [
        (lambda: layer(x.tolist()), "x is a list"),
        (lambda: layer.router(x.long()), "x has dtype torch.int64"),
        (lambda: layer(x, ids=ids.tolist()), "ids is a list"),
        (lambda: layer.experts(x, ids, None), "weights is a NoneType"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


@pytest.mark.gpu
def test_cuda_graph_of_a_step_follows_new_routing(device):
    layer = make(**EVERYTHING, device=device)
    layer.router.weight.data[:, 0] = torch.tensor([1.0, 1.0, -1.0, -1.0])  # so x[:, 0] picks {0,1} or {2,3}
    twin, x = copy.deepcopy(layer), torch.randn(16, H, device=device)
    x[:, 0] = 5

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(layer, with_losses(layer), x)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(layer, with_losses(layer), x)

    x.normal_()[:, 0] = -5
    layer.router.load.zero_()
    graph.replay()
    assert layer.router.load.tolist() == [0, 0, 16, 16]
    assert_close(captured, step(twin, with_losses(twin), x), **CLOSE)


@pytest.mark.gpu
def test_inductor_matches_eager_and_repeats_bit_for_bit(device):
    layer, x = make(**EVERYTHING, device=device), torch.randn(16, H, device=device)
    compiled = torch.compile(with_losses(layer), fullgraph=True, dynamic=False)
    first = step(layer, compiled, x)
    assert layer.router.load.sum() == 16 * K
    assert_close(first, step(layer, compiled, x), rtol=0, atol=0)
    assert_close(first, step(layer, with_losses(layer), x), rtol=1e-3, atol=1e-4)
