"""Low-rank adapters. H=64 and I=32 make `gate_up` square, which would hide a transpose from a check of shapes."""

import copy
import os
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ranks
from anymoe.formats import pack
from anymoe.nn import MoE, add_adapters, load_adapters, save_adapters
from calls import experts_call, replace
from reference import assert_matches_reference


def adapted_call(device, format=None, rank=2, dtype=torch.bfloat16, names=("gate_up", "down"), **options):
    call, changes = experts_call(device, dtype, intermediate=32, **options), {}
    for name, stack in zip(("gate_up", "down"), call.args[3:], strict=True):
        E, N, K = stack.shape
        changes[name] = pack(stack, format) if format else stack.detach()
        pair = (torch.randn(E, rank, K) / K**0.5, torch.randn(E, N, rank))
        if name in names:
            changes[f"{name}_adapter"] = tuple(half.to(device, dtype).requires_grad_() for half in pair)
    return replace(call, **changes)


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_equals_merged_weights(device, format):
    found = assert_matches_reference(adapted_call(device, format))
    gradients = [value for name, value in found.items() if "adapter" in name]
    assert len(gradients) == 4
    assert all(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gpt_oss", "interleaved": True, "biased": True, "transposed": True, "rank": 16},
        {"weight_input": True, "names": ["down"]},
        {"ids": [[0, -1], [4, 4], [2, 2]], "names": ["gate_up"], "format": "fp8_block"},
        {"tokens": 0},
    ],
    ids=["gpt-oss", "llama4", "skipped", "no tokens"],
)
def test_other_layouts(device, options):
    assert_matches_reference(adapted_call(device, dtype=torch.float32, **options))


def test_nothing_as_large_as_a_stack_is_formed():
    call, sizes = adapted_call("cpu", "nvfp4", experts=16, tokens=4), []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            sizes.extend(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
            return result

    with Record():
        call().sum().backward()
    assert max(sizes) == call.keywords["gate_up_adapter"][0].numel()


def test_compiles_whole():
    call = adapted_call("cpu", "mxfp4")
    assert_matches_reference(call, torch.compile(call.func, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize(
    ("adapter", "error", "message"),
    [
        (torch.ones(4, 2, 32), TypeError, r"down_adapter is a Tensor, but must be \(a, b\)"),
        ((torch.ones(4, 32, 2), torch.ones(4, 64, 2)), ValueError, r"down_adapter\[0\] has shape \[4, 32, 2\]"),
        ((torch.ones(4, 2, 32), torch.ones(4, 64, 3)), ValueError, r"down_adapter\[1\] .* must be \[4, 64, 2\]"),
    ],
)
def test_bad_pairs(adapter, error, message):
    with pytest.raises(error, match=message):
        replace(adapted_call("cpu", dtype=torch.float32), down_adapter=adapter)()


@pytest.fixture
def base():
    return torch.nn.Sequential(MoE(64, 32, 4, 2), MoE(64, 32, 4, 2))


@pytest.fixture
def tuned(base):
    model = copy.deepcopy(base)
    add_adapters(model, 2, alpha=6)
    for name, parameter in model.named_parameters():
        if name.endswith("_b"):
            torch.nn.init.normal_(parameter)
    return model


def test_new_adapters_change_nothing_and_alone_train(base):
    x = torch.randn(32, 64)
    before = base(x)
    add_adapters(base, 4)
    torch.testing.assert_close(base(x), before)
    trained = [name.split(".", 1)[1] for name, parameter in base.named_parameters() if parameter.requires_grad]
    assert trained == [f"experts.adapter.{name}" for name in ("gate_up_a", "gate_up_b", "down_a", "down_b")] * 2

    optimizer, target, losses = torch.optim.Adam(base.parameters(), 3e-2), torch.randn(64) / 10, []
    for _ in range(40):
        losses.append((base(x) - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_alpha_scales_the_update(base, tuned):
    for whole, layer in zip(base, tuned, strict=True):
        adapter = layer.experts.adapter
        whole.experts.gate_up_proj.data += 3 * adapter.gate_up_b @ adapter.gate_up_a
        whole.experts.down_proj.data += 3 * adapter.down_b @ adapter.down_a
        x = torch.randn(8, 64)
        assert (layer(x) - whole(x)).norm() < 1e-5 * whole(x).norm()


def test_saved_adapters_load_into_a_fresh_model_and_into_existing_ones(base, tuned, tmp_path):
    file, x = tmp_path / "my adapters é.safetensors", torch.randn(8, 64)
    save_adapters(torch.compile(tuned), file)
    parts = ("gate_up_a", "gate_up_b", "down_a", "down_b", "scale")
    assert load_file(file).keys() == {f"{layer}.experts.adapter.{part}" for layer in (0, 1) for part in parts}
    load_adapters(base, file)
    assert torch.equal(base(x), tuned(x))
    assert not base[0].router.weight.requires_grad

    held = base[0].experts.adapter.down_b  # as an optimizer holds it
    held.data.zero_()
    load_adapters(base, file)
    assert torch.equal(held, tuned[0].experts.adapter.down_b)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.pop("1.experts.adapter.down_b"), r"1.experts.adapter.down_b in .* is missing"),
        (
            lambda t: t.update({"1.experts.adapter.gate_up_a": torch.ones(4, 64, 2)}),
            r"\[4, 64, 2\], but must be \[4, 2",
        ),
        (lambda t: t.update({"2.experts.adapter.scale": torch.ones(())}), "2.experts.adapter.scale in .* has no place"),
        (lambda t: t.clear(), "is empty"),
        (lambda t: t.update({"lm_head.weight": torch.ones(2)}), "holds lm_head.weight, but must be a file that save_"),
        (lambda t: t["1.experts.adapter.down_a"].fill_(torch.nan), r"1.experts.adapter.down_a in .* holds NaN"),
        (lambda t: t.update({key: value.int() for key, value in t.items()}), "is I32"),
        (lambda t: t.update({key: value.to(torch.float8_e4m3fn) for key, value in t.items()}), "is F8_E4M3"),
    ],
)
def test_a_file_that_does_not_fit_leaves_the_model_as_it_was(base, tuned, tmp_path, spoil, message):
    save_adapters(tuned, tmp_path / "a")
    tensors = load_file(tmp_path / "a")
    spoil(tensors)
    save_file(tensors, tmp_path / "b")
    with pytest.raises(ValueError, match=message):
        load_adapters(base, tmp_path / "b")
    assert not any("adapter" in name for name in base.state_dict())
    assert all(parameter.requires_grad for parameter in base.parameters())


def test_wrappers_for_training_do_not_change_the_file(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    save_adapters(tuned, tmp_path / "plain")
    tuned[0] = checkpoint_wrapper(tuned[0])
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        save_adapters(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(tuned)), tmp_path / "ddp")
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, "cpu")
        save_adapters(fully_shard(tuned, mesh=mesh), tmp_path / "fsdp")
    finally:
        torch.distributed.destroy_process_group()
    assert len({(tmp_path / name).read_bytes() for name in ("plain", "ddp", "fsdp")}) == 1


def test_a_file_for_some_layers_leaves_no_other_adapter_in_force(base, tuned, tmp_path):
    partial = copy.deepcopy(base)
    add_adapters(partial[0], 2)
    save_adapters(partial, tmp_path / "a")
    load_adapters(base, tmp_path / "a")
    assert base.state_dict().keys() == partial.state_dict().keys()
    with pytest.raises(ValueError, match=r"1.experts.adapter.\w+ in .* is missing"):
        load_adapters(tuned, tmp_path / "a")


def test_a_failed_save_keeps_the_older_file(tuned, tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "a").write_text("older")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # as a full disk does
    try:
        with pytest.raises(OSError, match="cannot write"):
            save_adapters(tuned, tmp_path / "a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


@pytest.mark.parametrize("shape", [(0, 1 << 20, 0), (0, 1 << 40, 0), (4, 0, 32)])
def test_a_rank_that_the_file_does_not_hold_is_refused_from_the_header(base, tmp_path, monkeypatch, shape):
    save_file({"0.experts.adapter.down_a": torch.empty(shape)}, tmp_path / "a")
    monkeypatch.setattr("anymoe.nn.adapters.Adapter", None)  # none may be built
    with pytest.raises(ValueError, match=rf"down_a in .*a is \[{shape[0]}, {shape[1]}, {shape[2]}\], but must be"):
        load_adapters(base, tmp_path / "a")


def test_values_that_overflow_the_models_adapters_are_refused(base, tuned, tmp_path):
    tuned[1].experts.adapter.down_b.data[0, 0, 0] = 1e6
    save_adapters(tuned, tmp_path / "a")
    add_adapters(base, 2, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"down_b in .* holds NaN or infinity as torch\.float16"):
        load_adapters(base, tmp_path / "a")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda adapter: adapter.down_b.data[0, 0, :1].fill_(torch.nan), "down_b of the model.* holds NaN"),
        (lambda adapter: adapter.scale.fill_(torch.inf), "scale of the model.* holds NaN or infinity"),
        (lambda adapter: adapter.to(torch.float8_e4m3fn), "is torch.float8_e4m3fn"),
        (lambda adapter: adapter.register_buffer("note", torch.ones(1)), "note of the model.* must be absent"),
    ],
)
def test_nothing_is_saved_that_could_not_be_loaded(tuned, tmp_path, spoil, message):
    (tmp_path / "a").write_text("older")
    spoil(tuned[1].experts.adapter)
    with pytest.raises(ValueError, match=message):
        save_adapters(tuned, tmp_path / "a")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]


def sharded(*shape):
    model = torch.nn.Sequential(MoE(64, 32, 4, 2))
    add_adapters(model, 2)
    return fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)]))


def limit_files(on_excess):
    """A write past 1,000 bytes fails, or by the signal's default kills the process."""
    import resource

    signal.signal(signal.SIGXFSZ, on_excess)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def save_on_ranks(folder, shape):
    model, rank = sharded(*shape), torch.distributed.get_rank()
    adapter = model[0].experts.adapter
    for step in range(1, 6):
        adapter.down_b.data.to_local().fill_(step)
        save_adapters(model, folder / "shared")
        assert load_file(folder / "shared")["0.experts.adapter.down_b"].eq(step).all()
    save_adapters(model, folder / f"rank {rank}")
    assert (folder / f"rank {rank}").read_bytes() == (folder / "shared").read_bytes()

    if rank == 0:
        limit_files(signal.SIG_IGN)
    with pytest.raises(OSError, match="cannot write"):
        save_adapters(model, folder / "shared")
    if rank == shape[-1] - 1:
        adapter.down_b.data.to_local()[0, 0, 0] = torch.nan
    if len(shape) == 1:  # replicas hold no NaN
        with pytest.raises(ValueError, match="holds NaN"):
            save_adapters(model, folder / "shared")


@pytest.mark.parametrize("shape", [(2,), pytest.param((2, 2), marks=pytest.mark.exhaustive)])
def test_ranks_that_save_to_one_path_all_succeed_or_all_fail(tmp_path, shape):
    world = 2 * len(shape)
    ranks.run(world, save_on_ranks, tmp_path, shape, fresh=True)
    assert sorted(os.listdir(tmp_path)) == [*(f"rank {rank}" for rank in range(world)), "shared"]
    assert len({file.read_bytes() for file in tmp_path.iterdir()}) == 1


def adapt_too_late(file):
    model = MoE(64, 32, 4, 2)
    add_adapters(tuned := copy.deepcopy(model), 2)
    save_adapters(tuned, file)
    mesh = init_device_mesh("cpu", (1,))
    ddp, fsdp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), fully_shard(model, mesh=mesh)
    for wrapped in (ddp, fsdp):
        for adapt, argument in ((add_adapters, 2), (load_adapters, file)):
            with pytest.raises(ValueError, match="before fully_shard or DDP"):
                adapt(wrapped, argument)
    load_adapters(torch.nn.parallel.DistributedDataParallel(tuned), file)  # as a run that resumes does


def test_adapters_that_a_wrapper_would_not_keep_equal_are_refused(tmp_path):
    ranks.run(1, adapt_too_late, tmp_path / "a")


def die_saving(file, victim):
    model = sharded(torch.distributed.get_world_size())
    if torch.distributed.get_rank() == victim:
        limit_files(signal.SIG_DFL) if victim == 0 else os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):  # gloo's, for the lost rank
        save_adapters(model, file)


@pytest.mark.parametrize(("world", "victim"), [(1, 0), (2, 0), pytest.param(2, 1, marks=pytest.mark.exhaustive)])
def test_a_rank_killed_during_a_save_leaves_the_older_file(tmp_path, world, victim):
    (tmp_path / "a").write_text("older")
    ranks.run(world, die_saving, tmp_path / "a", victim, dies=[victim])
    assert (tmp_path / "a").read_text() == "older"


def test_other_errors(base, tuned, tmp_path):
    save_adapters(tuned, tmp_path / "a")
    (tmp_path / "cut").write_bytes((tmp_path / "a").read_bytes()[:-9])
    for call, error, message in [
        (lambda: load_adapters(base, tmp_path / "cut"), OSError, "cut is a damaged"),
        (lambda: load_adapters(base, tmp_path / "none"), FileNotFoundError, "none"),
        (lambda: load_adapters(base, tmp_path), FileNotFoundError, "is not a file"),
        (lambda: save_adapters(tuned, tmp_path / "none" / "a"), OSError, "cannot write"),
        (lambda: save_adapters(base, tmp_path / "a"), ValueError, "has no adapters to save"),
        (lambda: add_adapters(tuned, 2), ValueError, "0.experts.adapter exists already"),
        (lambda: add_adapters(base, 0), ValueError, "rank is 0"),
        (lambda: add_adapters(base, 2, alpha="4"), ValueError, "alpha is '4'"),
        (lambda: add_adapters(base, 2, dtype=torch.float8_e4m3fn), TypeError, "dtype is torch.float8_e4m3fn"),
        (lambda: add_adapters(torch.nn.Linear(2, 2), 2), ValueError, "Linear has no experts"),
    ]:
        with pytest.raises(error, match=message):
            call()
