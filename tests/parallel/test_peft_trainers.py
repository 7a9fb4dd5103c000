"""TRL's trainers with a `peft_config`, on several ranks whose experts are whole or sharded, and on one."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from models.test_resuming import make_tokenizer, trained
from parallel.test_shard_trainer import arguments, dataset, fit, stored, write
from parallel.test_shard_wrappers import everyone, launched
from safetensors.torch import load_file

import anymoe
import ranks

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore:.*pin_memory")]
assert_close = functools.partial(torch.testing.assert_close, rtol=2e-3, atol=1e-4)
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)

ROWS = {
    "SFT": [{"text": " ".join(f"w{i + j}" for j in range(2 + i % 5))} for i in range(16)],
    "DPO": [{"prompt": f"w{i} w1", "chosen": f" w2 w{i + 9}", "rejected": " w4 w5"} for i in range(16)],
    "GRPO": [{"prompt": f"w{i} w1"} for i in range(8)],
}


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def tune(kind, root, name, quantize, way=None, resume=None, wrapped=False):
    """Two steps, after which the first is declared the best. Returns the log, and the weights after each step."""
    peft, trl, datasets, transformers = map(pytest.importorskip, ("peft", "trl", "datasets", "transformers"))
    world, weights = dist.get_world_size() if dist.is_initialized() else 1, {}

    class Note(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            weights[state.global_step] = trained(model)

        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_lateness"] = state.global_step

    settings = {"use_cpu": True, "max_steps": 2, "save_steps": 1, "logging_steps": 1, "disable_tqdm": True}
    settings |= {"eval_strategy": "steps", "load_best_model_at_end": True, "metric_for_best_model": "lateness"}
    settings |= {"greater_is_better": False, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "max_grad_norm": 0.1}
    more = {}
    if kind == "GRPO":  # answers end at different times on the ranks
        settings, more = settings | {"max_completion_length": 12, "beta": 0.1 * wrapped}, {"reward_funcs": reward}
        settings |= {"generation_kwargs": {"eos_token_id": list(range(2, 22))}}
    else:  # to compare with one process
        settings |= {"bf16": False, "per_device_train_batch_size": 8 // world, "per_device_eval_batch_size": 8 // world}

    with launched() if world > 1 else contextlib.nullcontext():
        torch.manual_seed(0)
        model = anymoe.load(root / "base", quantize=quantize, **{} if way is None else {"mesh": everyone(), **way})
        config, rows = peft.LoraConfig(r=2, target_modules="all-linear"), datasets.Dataset.from_list(ROWS[kind])
        trainer = getattr(trl, f"{kind}Trainer")(
            peft.get_peft_model(model, config) if wrapped else model,
            args=getattr(trl, f"{kind}Config")(str(root / name), **settings),
            train_dataset=rows,
            eval_dataset=rows.select(range(2)) if kind == "GRPO" else rows,
            processing_class=make_tokenizer(),
            peft_config=None if wrapped else config,
            callbacks=[Note()],
            **more,
        )
        trainer.train(resume and str(root / resume / "checkpoint-1"))
        if not resume:
            assert_equal({key: trainer.model.get_parameter(key) for key in weights[1]}, weights[1])
        trainer.save_model()
        trainer.evaluate()
    names = ("loss", "grad_norm", "eval_loss")
    return [float(log[key]) for log in trainer.state.log_history for key in names if key in log], weights


def resumes(world, kind, root, quantize, way, **options):
    run = functools.partial(ranks.run, world, tune) if world > 1 else lambda *args, **kwargs: [tune(*args, **kwargs)]
    (log, weights), *others = run(kind, root, "many", quantize, way, **options)
    assert all(not torch.equal(weights[1][key], weights[2][key]) for key in weights[1] if "experts" in key)
    for _, theirs in others:
        assert_equal(theirs, weights)
    assert_equal(run(kind, root, "resumed", quantize, way, "many", **options)[0][1], {2: weights[2]})
    return log, weights


@pytest.fixture
def root(tmp_path):
    for name in ("peft", "trl", "datasets"):
        pytest.importorskip(name)
    write(tmp_path / "base", "qwen3_moe", moe_intermediate_size=48)
    return tmp_path


@pytest.mark.parametrize(
    ("kind", "quantize", "way"),
    [
        *(("SFT", quantize, way) for quantize in (None, "nvfp4") for way in (None, {}, {"split": "intermediate"})),
        ("SFT", "nvfp4", {"replicated": True}),
        ("DPO", "nvfp4", {}),
    ],
    ids=str,
)
def test_as_one_process(root, kind, quantize, way):
    wrapped = kind == "DPO"  # which gives the reference an adapter of its own
    got = resumes(2, kind, root, quantize, way, wrapped=wrapped)
    assert_close(got, tune(kind, root, "one", quantize, wrapped=wrapped))
    assert got[0][1] > 0.1  # so it was clipped
    assert_close(*(load_file(root / name / "adapter_model.safetensors") for name in ("many", "one")))


@pytest.mark.parametrize(
    ("world", "quantize", "way", "wrapped"),
    [(1, None, None, False), (1, "nvfp4", None, True), (2, "nvfp4", None, False), (2, "nvfp4", {}, False)],
    ids=str,
)
def test_grpo(root, world, quantize, way, wrapped):
    resumes(world, "GRPO", root, quantize, way, wrapped=wrapped)


@pytest.mark.parametrize("way", [{"replicated": True}, {"split": "intermediate"}], ids=str)
def test_trainer_gives_ranks_their_own_tokens_under_any_split(tmp_path, way):
    write(source := tmp_path / "source", "gpt_oss")
    runs = ranks.run(2, fit, source, tmp_path / "many", 2, **way)[0], fit(source, tmp_path / "one")
    assert_close(*([log for log, _ in steps] for steps in runs))
    assert_close(stored(tmp_path / "many"), stored(tmp_path / "one"))


def fit_ours(root, name, world=1, resume=None, quantize=None, **changes):
    from transformers import Trainer

    model = anymoe.load(root / "base", quantize=quantize, mesh=everyone() if world > 1 else None)
    torch.manual_seed(0)
    anymoe.nn.add_adapters(model, 2)
    with launched() if world > 1 else contextlib.nullcontext():
        Trainer(model, arguments(root / name, world, **changes), train_dataset=dataset()).train(resume)
    if resume:
        assert_equal(trained(anymoe.load(root / name / "checkpoint-5", mesh=everyone())), trained(model))
    return trained(model)


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
def test_trainer_with_our_adapters_on_sharded_experts(root, quantize):
    weights = ranks.run(2, fit_ours, root, "many", 2, quantize=quantize)[0]
    assert_close(weights, fit_ours(root, "one", quantize=quantize))
    checkpoint = str(root / "many" / "checkpoint-3")
    assert_equal(ranks.run(2, fit_ours, root, "resumed", 2, checkpoint, quantize=quantize)[0], weights)
    assert_equal(trained(anymoe.load(root / "many" / "checkpoint-5")), weights)
