"""PEFT's LoRA on the experts of Qwen3-30B-A3B cut to 12 layers: on transformers' code, patched, and packed.

    python benchmarks/models/lora.py [--tokens 2048]... [--out FILE]

A step is the loss, backward under gradient checkpointing and fused AdamW, for one sequence. The weights are random, in
bf16, and the adapters have rank 16. All versions share them, but that NVFP4's experts are packed copies. The GPU's time
alone is that of a CUDA graph.
"""

import json
from functools import partial
from pathlib import Path

import peft
import torch
import typer
from torch.utils.checkpoint import checkpoint

import anymoe
from anymoe.bench.measure import describe, graphed, in_turns
from anymoe.formats import pack
from anymoe.models.generate.job import Answer, Job
from anymoe.models.generate.runner import open_runner
from random_models import DEVICE, GPU, QWEN3_30B, TINY, random_model

NEW_TOKENS = 64


def with_weights_of(source, sizes, format=None):
    """A patched model that shares the source's parameters."""
    model = anymoe.patch(random_model(sizes | {"moe_intermediate_size": 1}))
    for name, parameter in source.named_parameters():
        owner, attribute = model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
        delattr(owner, attribute)
        setattr(owner, attribute, pack(parameter, format) if format and parameter.ndim == 3 else parameter)
    return model


def adapted(model, source=None):
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=16, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    model = peft.get_peft_model(model, config).train()
    if source is None:
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.002)
    else:
        factors = {name: value for name, value in source.named_parameters() if value.requires_grad}
        assert not model.load_state_dict(factors, strict=False, assign=True).unexpected_keys
    return model


def step(model, optimizer, ids):
    optimizer.zero_grad()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    return loss.detach()


def in_a_graph(work, pool):
    if not GPU:
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        work()
    return graph.replay


def layer_step(experts, sizes, count, recomputes):
    """One module's share of a step, with random routing."""
    x = torch.randn(count, sizes["hidden_size"], dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    weights, ids = torch.randn(count, sizes["num_experts"], device=DEVICE).softmax(1).topk(sizes["num_experts_per_tok"])
    leaves = [x, weights.requires_grad_(), *[p for p in experts.parameters() if p.requires_grad]]
    call = partial(checkpoint, experts, use_reentrant=False, preserve_rng_state=False) if recomputes else experts

    def work():
        return torch.autograd.grad(call(x, ids, weights), leaves, x.detach())

    return graphed(work) if GPU else work


def training(models, sizes, count):
    trained = [parameter for parameter in models["PEFT"].parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True, capturable=GPU)  # so that the routing stays as it is
    ids = torch.randint(sizes["vocab_size"], (1, count), device=DEVICE)
    work, checks = {name: partial(step, model, optimizer, ids) for name, model in models.items()}, {}
    for name, run in work.items():
        checks[name] = {"loss": run().item(), "norm": torch.nn.utils.get_total_norm([p.grad for p in trained]).item()}
    torch.testing.assert_close(checks["bf16"], checks["PEFT"], rtol=0.02, atol=0)
    torch.testing.assert_close(checks["nvfp4"], checks["PEFT"], rtol=0.15, atol=0)
    pool = torch.cuda.graph_pool_handle() if GPU else None
    work |= {f"{name} in a graph": in_a_graph(work[name], pool) for name in ("bf16", "nvfp4")}
    report = {"checks": checks, "step_ms": in_turns(work, DEVICE, 400)}

    work = {}
    for name in ("bf16", "nvfp4"):
        wrapper = models[name].get_base_model().model.layers[0].mlp.experts
        for kind, experts in (("frozen", wrapper.get_base_layer()), ("adapted", wrapper)):
            for ending in ("", ", checkpointed"):
                work[f"{name} {kind}{ending}"] = layer_step(experts, sizes, count, bool(ending))
    return report | {"experts_ms": in_turns(work, DEVICE, 60)}


def decoding(models, sizes):
    """Milliseconds a token, of the whole model."""

    def answer(runner, count):
        runner.add(Answer(Job([1, 2], count, ignore_eos=True)))
        while runner.busy:
            runner.step()

    work = {}
    for name, model in models.items():
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        runner = open_runner(base.eval(), 2 + NEW_TOKENS, serving=False)
        work[name], work[f"{name}, first"] = (partial(answer, runner, count) for count in (NEW_TOKENS, 1))
        work[name]()
    times = in_turns(work, DEVICE, 100)
    return {name: (times[name] - times[f"{name}, first"]) / (NEW_TOKENS - 1) for name in models}


def main(tokens: list[int] = [2048, 8192], tiny: bool = False, out: Path | None = None):  # noqa: B006
    torch.manual_seed(0)
    sizes = (TINY if tiny else QWEN3_30B | {"num_hidden_layers": 12}) | {"use_cache": False}
    stock, formats = random_model(sizes), {"bf16": None, "nvfp4": "nvfp4"}
    plain, models = ({name: with_weights_of(stock, sizes, f) for name, f in formats.items()} for _ in range(2))
    stock = adapted(stock)
    models = {name: adapted(model, stock) for name, model in models.items()}

    report = {**describe(DEVICE), "peft": peft.__version__, "tokens": {}}
    for count in tokens:
        report["tokens"][count] = training({"PEFT": stock, **models}, sizes, count)
        print(count, report["tokens"][count], flush=True)
    report["decode_ms"] = decoding(plain | {f"{name} adapted": m.get_base_model() for name, m in models.items()}, sizes)
    print(report["decode_ms"])
    if out:
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
