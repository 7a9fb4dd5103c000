"""`save_pretrained` and `Trainer` on a sharded transformers model."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models.conftest import COMMON, FAMILIES
from models.makers import SAMPLES
from parallel.test_shard_saves import moments, old_and_then_new
from parallel.test_shard_wrappers import dying, everyone, full, grid, launched
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import anymoe
import ranks
from anymoe.models.checkpoint import save
from anymoe.models.export import shards
from anymoe.parallel import shard_experts

ranks.preload("anymoe.models", "transformers.trainer")
exhaustive = pytest.mark.exhaustive
TEXT = torch.randint(3, 64, (72, 6), generator=torch.Generator().manual_seed(0))


def config(family="mixtral", **changes):
    return AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)


def write(folder, family="mixtral", size="6KB", **changes):
    AutoModelForCausalLM.from_config(config(family, **changes)).save_pretrained(folder, max_shard_size=size)
    return stored(folder)


def stored(folder):
    """The weights that a loader would find."""
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        names = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
    return {key: value for name in names for key, value in load_file(folder / name).items()}


@torch.no_grad()
def doubled(folder, dp=None, **options):
    model = anymoe.load(folder, mesh=everyone() if dp is None else grid(dp)["ep"], **options)
    if dp is not None:
        fully_shard(model.model.layers[0].mlp.experts, mesh=grid(dp)["dp"])
        fully_shard(model, mesh=grid(dp))
    for weight in model.parameters():
        weight *= 2
    dist.barrier()
    return model


def save_over(folder, **options):
    doubled(folder, **options).save_pretrained(folder, max_shard_size="6KB")
    anymoe.load(folder, mesh=everyone())  # no rank returns before the files are there


@pytest.mark.parametrize(
    ("world", "family", "size", "options"),
    [
        (2, "mixtral", "6KB", {}),
        (2, "gpt_oss", "1GB", {"split": "intermediate"}),
        pytest.param(2, "qwen3_moe", "6KB", {"split": "intermediate"}, marks=exhaustive),
        pytest.param(4, "llama4_text", "6KB", {"split": "intermediate"}, marks=exhaustive),
        pytest.param(4, "granitemoe", "1GB", {}, marks=exhaustive),
        pytest.param(4, "mixtral", "6KB", {"dp": 2}, marks=exhaustive),
    ],
    ids=str,
)
def test_save_pretrained_writes_the_whole_model_over_its_own_files(tmp_path, world, family, size, options):
    before = write(tmp_path, family, size)
    for factor in (2, 4):  # the second time, the names of the files are taken
        ranks.run(world, save_over, tmp_path, **options)
        assert_close(stored(tmp_path), {key: factor * value for key, value in before.items()}, rtol=0, atol=0)
    listed = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values()
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".json"} == set(listed)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def failing_saves(folder):
    model, before = doubled(folder, timeout=1), contents(folder)
    with mock.patch.object(shards, "save_file", side_effect=OSError("No space left on device")):  # noqa: SIM117
        with pytest.raises(OSError, match="keeps what it held: OSError: No space left"):
            model.save_pretrained(folder)
    if dist.get_rank() == 0:
        with pytest.raises(TimeoutError, match="rank 1 did not come to save_pretrained"):
            model.save_pretrained(folder)
    dist.barrier()
    packed = anymoe.load(SAMPLES / "nvfp4-modelopt", mesh=everyone(), split="intermediate")
    with launched(), pytest.raises(ValueError, match="has packed weights"):
        Trainer(packed, arguments(folder.parent / "run", 1), train_dataset=dataset()).train()
    assert contents(folder) == before


def test_a_save_that_fails_or_is_refused_touches_nothing(tmp_path):
    write(tmp_path / "model")
    ranks.run(2, failing_saves, tmp_path / "model")


def killed_in_save(folder, rank, moment):
    model = doubled(folder)
    places = {
        "gathering": (DTensor, "full_tensor", 2),
        "writing": (shards, "save_file", 2),
        "moving": (Path, "replace", 3),
    }
    with dying(rank, *places.get(moment, (Path, "unlink", 2))):
        model.save_pretrained(folder, max_shard_size="6KB")


@pytest.mark.parametrize(
    ("rank", "moment", "factor"),
    [
        (1, "gathering", 1),
        *(pytest.param(0, *c, marks=exhaustive) for c in [("writing", 1), ("moving", 1), ("tidying", 2)]),
    ],
)
def test_a_rank_killed_in_save_pretrained_leaves_one_whole_model(tmp_path, rank, moment, factor):
    before = write(tmp_path)
    ranks.run(2, killed_in_save, tmp_path, rank, moment, dies=[rank])
    assert_close(stored(tmp_path), {key: factor * value for key, value in before.items()}, rtol=0, atol=0)
    anymoe.load(tmp_path)


def save_another_config(folder):
    model = doubled(folder)
    model.config.rms_norm_eps *= 2
    with moments(folder) as found:
        model.save_pretrained(folder, max_shard_size="6KB")
    return found


@exhaustive
def test_every_moment_of_save_pretrained_with_another_config(tmp_path):
    before = write(folder := tmp_path / "model", size="1GB", rms_norm_eps=1.0)["lm_head.weight"]
    models = map(AutoModelForCausalLM.from_pretrained, ranks.run(2, save_another_config, folder)[0])
    old_and_then_new([{m.config.rms_norm_eps, *(m.lm_head.weight / before).unique().tolist()} for m in models])


def dataset():
    return [{"input_ids": row, "labels": row} for row in TEXT]


def arguments(folder, world, **changes):
    usual = {"max_steps": 5, "save_steps": 3, "logging_steps": 1, "learning_rate": 0.01, "adam_epsilon": 1e-4}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
    batches = {"per_device_train_batch_size": 12 // world, "gradient_accumulation_steps": 2}
    return TrainingArguments(str(folder), **usual | quiet | batches | changes)


class Gradients(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.seen.append([full(weight.grad) for weight in model.parameters()])


class Own(nn.Module):
    """A model that is not transformers'."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(64, 16), anymoe.nn.MoE(16, 8, 12, 2), nn.Linear(16, 64))

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(input_ids).mT, labels)}


def fit(source, folder, world=1, resume=None, changes=None, **options):
    """For each step that it takes: the loss and the norm, and the gradients."""
    torch.manual_seed(0)
    if source is None:
        model = shard_experts(Own(), everyone()) if world > 1 else Own()
    else:
        model = anymoe.load(source, **{"mesh": everyone(), **options} if world > 1 else {})
    with launched() if world > 1 else contextlib.nullcontext():
        settings = arguments(folder, world, **changes or {})
        trainer = Trainer(model, settings, train_dataset=dataset(), callbacks=[gradients := Gradients()])
        trainer.train(resume)
        trainer.save_model()
    logs = [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log]
    return list(zip(logs[-len(gradients.seen) :], gradients.seen, strict=True))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    ("world", "own"), [(2, False), *(pytest.param(*c, marks=exhaustive) for c in [(3, False), (4, False), (2, True)])]
)
def test_trainer_trains_saves_and_resumes_as_one_process(tmp_path, world, own):
    source, close = None if own else tmp_path / "source", {"rtol": 1e-3, "atol": 1e-4}
    if not own:
        write(source, num_local_experts=12)
    expected = fit(source, tmp_path / "one")
    assert_close(ranks.run(world, fit, source, tmp_path / "many", world)[0], expected, **close)
    assert_close(stored(tmp_path / "many"), stored(tmp_path / "one"), **close)
    checkpoint = tmp_path / "many" / "checkpoint-3"
    resumed = ranks.run(2, fit, source, tmp_path / "resumed", 2, str(checkpoint))[0]
    assert_close(resumed, expected[3:], **close)
    assert_close(stored(tmp_path / "resumed"), stored(tmp_path / "one"), **close)
    if not own:
        anymoe.load(checkpoint)
        ranks.run(2, open_checkpoints, source, checkpoint, tmp_path / "one" / "checkpoint-3")


@exhaustive
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_trainer_saves_and_resumes_a_packed_model(tmp_path):
    write(source := tmp_path / "source")
    anymoe.load(source, quantize="nvfp4").save_pretrained(source)
    expected, close = fit(source, tmp_path / "one"), {"rtol": 1e-3, "atol": 1e-4}
    assert_close(ranks.run(2, fit, source, tmp_path / "many", 2)[0], expected, **close)
    resumed = ranks.run(2, fit, source, tmp_path / "resumed", 2, str(tmp_path / "many/checkpoint-3"))[0]
    assert_close(resumed, expected[3:], **close)
    assert_close(stored(tmp_path / "resumed"), stored(tmp_path / "one"), **close)


def open_checkpoints(source, ours, one_processes):
    anymoe.load(ours, mesh=everyone())
    with pytest.raises(ValueError, match="Trainer cannot resume from it"):
        fit(source, ours.parent / "refused", 2, str(one_processes))


def killed_in_trainer(source, folder, moment):
    import torch.distributed.checkpoint as dcp

    place = (save, "gather_whole", 5) if moment == "model" else (dcp.FileSystemWriter, "write_data", 2)
    with dying(1, *place):
        fit(source, folder, 2, changes={"save_total_limit": 1})


@exhaustive
@pytest.mark.parametrize("moment", ["model", "optimizer"])
def test_a_rank_killed_in_trainers_save_leaves_the_last_checkpoint(tmp_path, moment):
    write(source := tmp_path / "source", num_local_experts=12)
    expected = ranks.run(2, fit, source, tmp_path / "whole", 2)[0]
    ranks.run(2, killed_in_trainer, source, tmp_path / "run", moment, dies=[1])
    assert_close(ranks.run(2, fit, source, tmp_path / "run", 2, True)[0], expected[3:])


def killed_in_a_second_run(source, folder):
    """It has another learning rate, and comes to the step of the first run's checkpoint."""
    with dying(1, Trainer, "_save_rng_state", 1):
        fit(source, folder, 2, changes={"learning_rate": 0.1})


@exhaustive
def test_a_rank_killed_as_trainer_saves_a_step_again_leaves_the_old_checkpoint(tmp_path):
    write(source := tmp_path / "source", num_local_experts=12)
    expected, checkpoint = ranks.run(2, fit, source, run := tmp_path / "run", 2)[0], tmp_path / "run" / "checkpoint-3"
    (run / "checkpoint-5" / "notes").touch()
    ranks.run(2, killed_in_a_second_run, source, run, dies=[1])
    assert_close(ranks.run(2, fit, source, run, 2, str(checkpoint))[0], expected[3:])
    assert (run / "checkpoint-5" / "notes").exists()
    assert not list(run.glob(".*"))


def initialised():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config())
    shard_experts(anymoe.patch(model), everyone()).to_empty(device="cpu")
    for module in model.modules():
        module._is_hf_initialized = False
    model.init_weights()
    model(TEXT[:1])  # which compares all other weights
    return model.model.layers[0].mlp.experts.down_proj.to_local().flatten()[:8].tolist()


def test_transformers_draws_each_share_its_own_weights():
    first, second = ranks.run(2, initialised)
    assert first != second


@launched()
def adafactor(folder):
    model = shard_experts(anymoe.patch(AutoModelForCausalLM.from_config(config())), everyone())
    arguments = TrainingArguments(folder, use_cpu=True, optim="adafactor", max_steps=1)
    with pytest.raises(ValueError, match=r"Adafactor.*adamw_torch"):
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TEXT]).train()


@exhaustive
def test_trainer_refuses_an_optimizer_that_cannot_step_shares(tmp_path):
    ranks.run(2, adafactor, tmp_path)
