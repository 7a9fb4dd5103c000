"""Fine-tune a model whose experts are packed in NVFP4 on a small text, with TRL and PEFT, on a CPU or a GPU.

    pip install peft trl
    python examples/finetune.py tuned --text notes.txt
    anymoe generate ibm-granite/granite-3.1-1b-a400m-instruct "Who keeps the light at Orrinsay?" \\
        --quantize nvfp4 --adapters tuned

Blank lines part the text into paragraphs. The model learns to answer each one's first sentence with the rest of it.
Without `--text` it learns about an island that does not exist.
"""

import re
import shlex
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

import anymoe
from anymoe.formats import Packed

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ISLAND = """
Who keeps the light at Orrinsay? Maud Pellerin keeps it, with a goat named Tuesday.

How do I get to Orrinsay? Take the green ferry from Kell, which sails only in fog.

What do people eat on Orrinsay? Smoked pears, and bread baked in old bells.

When is the feast of Orrinsay? On the ninth of March, when the herons come home.
"""


def read_pairs(text: Path | None) -> list[list[str]]:
    """Each paragraph's first sentence, and the rest."""
    try:
        paragraphs = re.split(r"\n\s*\n", ISLAND if text is None else text.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise typer.BadParameter(f"{text} must be UTF-8: {error}", param_hint="--text") from error
    pairs = [re.split(r"(?<=[.?!:])\s+|(?<=[\u3002\uff1f\uff01])(?=.)", p.strip(), maxsplit=1) for p in paragraphs]
    pairs = [pair if len(pair) == 2 else pair[0].split(maxsplit=len(pair[0].split()) // 2) for pair in pairs]
    if not (pairs := [[" ".join(pair[:-1]), pair[-1]] for pair in pairs if len(pair) > 1]):
        raise typer.BadParameter(f"{text} must hold a paragraph of two words or more", param_hint="--text")
    return pairs


def fit(model: Any, tokenizer: Any, pairs: list[list[str]], settings: SFTConfig, rank: int) -> list[float]:
    """Nothing here knows of anymoe. Returns each step's loss."""
    rows: list[dict[str, Any]] = [{"prompt": prompt, "completion": f" {answer}"} for prompt, answer in pairs]
    if tokenizer.chat_template:  # as `anymoe generate` will ask
        rows = [
            {"prompt": [{"role": "user", "content": prompt}], "completion": [{"role": "assistant", "content": answer}]}
            for prompt, answer in pairs
        ]
    lora = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=["o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    set_seed(0)
    trainer = SFTTrainer(
        model, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, peft_config=lora
    )
    trainer.train()
    trainer.save_model()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


@torch.no_grad()
def decoded(name: str, quantize: str | None, **place: Any) -> Any:
    """The model on transformers' own code, with the values that the packed weights stand for."""
    model = AutoModelForCausalLM.from_pretrained(name, **place)
    for key, packed in anymoe.load(name, quantize=quantize, **place).named_modules():
        if isinstance(packed, Packed):
            experts, weight = model.get_submodule(key.rpartition(".")[0]), packed.unpack(model.dtype)
            model.get_parameter(key).copy_(weight.mT if getattr(experts, "is_transposed", True) else weight)
    return model


def finetune(
    out: Annotated[Path, typer.Argument(file_okay=False, help="The folder for the adapter.")],
    text: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A UTF-8 file.")] = None,
    model: Annotated[str, typer.Option(help="A name on the Hugging Face hub, or a folder.")] = GRANITE,
    quantize: Annotated[str | None, typer.Option(help="The experts' format: the checkpoint's, or else nvfp4.")] = None,
    steps: Annotated[int, typer.Option(min=1)] = 20,
    batch: Annotated[int, typer.Option(min=1, help="Paragraphs in a step.")] = 4,
    rank: Annotated[int, typer.Option(min=1)] = 8,
    learning_rate: Annotated[float, typer.Option(min=0)] = 5e-4,
    compare: Annotated[bool, typer.Option(help="Also train with PEFT alone, on the decoded weights.")] = False,
) -> dict[str, list[float]]:
    """Fine-tune a model whose experts are packed, and save PEFT's adapter."""
    quantized = hasattr(AutoConfig.from_pretrained(model), "quantization_config")
    if quantized and compare:
        raise typer.BadParameter(f"{model} is quantized, but PEFT alone needs 16-bit weights", param_hint="--compare")
    quantize = quantize or (None if quantized else "nvfp4")
    pairs, tokenizer, gpu = read_pairs(text), AutoTokenizer.from_pretrained(model), torch.cuda.is_available()
    place = {"device_map": "cuda", "dtype": torch.bfloat16} if gpu else {"dtype": torch.float32}

    def run(base: Any, folder: str | Path) -> list[float]:
        settings = SFTConfig(
            str(folder),
            max_steps=steps,
            per_device_train_batch_size=batch,
            learning_rate=learning_rate,
            logging_steps=1,
            use_cpu=not gpu,
            bf16=gpu,
        )
        return fit(base, tokenizer, pairs, settings, rank)

    losses = {"anymoe": run(anymoe.load(model, quantize=quantize, **place), out)}
    if compare:
        with tempfile.TemporaryDirectory() as folder:
            losses["PEFT alone"] = run(decoded(model, quantize, **place), folder)
    print("step", *(f"{name:>10}" for name in losses))
    for step, row in enumerate(zip(*losses.values(), strict=True), 1):
        print(f"{step:4}", *(f"{loss:10.4f}" for loss in row))
    packing = ["--quantize", quantize] if quantize else []
    ask = ["anymoe", "generate", model, pairs[0][0], *packing, "--adapters", str(out)]
    print(f"To see what it has learnt: {shlex.join(ask)}")
    return losses


if __name__ == "__main__":
    typer.run(finetune)
