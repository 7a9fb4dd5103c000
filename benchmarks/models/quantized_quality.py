"""A real model's perplexity on real text, as it was saved and with its experts packed in each format.

    python benchmarks/models/quantized_quality.py --out FILE

The default text is Python's documentation as it ships for `help()` (copyright Python Software Foundation, PSF License).
Windows are taken evenly from all of it, and each is scored alone. A CPU computes in fp32, on the same bf16 weights.
"""

import json
import platform
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import typer
from transformers import AutoTokenizer

import anymoe
from anymoe.bench.measure import describe


def read_windows(name, text, count, context):
    if text:
        words = text.read_text("utf-8-sig")
    else:
        words = "\n\n".join(dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n")))
    tokens = AutoTokenizer.from_pretrained(name)(words, return_tensors="pt").input_ids[0]
    if len(tokens) < count * (context + 1):
        raise typer.BadParameter(f"the text has {len(tokens)} tokens, but must have {count * (context + 1)}")
    return tokens.unfold(0, context + 1, len(tokens) // count)[:count]


@torch.no_grad()
def predict(name, format, windows, device, dtype):
    """The log-probabilities [tokens, vocabulary] of what follows each token."""
    model = anymoe.load(name, quantize=format, dtype=dtype, device_map=device)
    batches = windows.split(8)
    return torch.cat(
        [model(batch[:, :-1].to(device)).logits.flatten(0, 1).float().log_softmax(1).cpu() for batch in batches]
    )


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    text: Path | None = None,
    out: Path = Path("quantized_quality.json"),
    windows: int = 8,
    context: int = 512,
):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tokens, results, base = read_windows(model, text, windows, context), {}, None
    for format in (None, "fp8_block", "mxfp8", "int4", "nvfp4", "mxfp4"):
        predicted = predict(model, format, tokens, device, dtype)
        base = predicted if base is None else base
        results[format or "bf16"] = {
            "perplexity": round(F.nll_loss(predicted, tokens[:, 1:].flatten()).exp().item(), 3),
            "kl_from_bf16": round(F.kl_div(predicted, base, reduction="batchmean", log_target=True).item(), 4),
            "same_top_token": round((predicted.argmax(1) == base.argmax(1)).float().mean().item(), 4),
        }
        print(format or "bf16", results[format or "bf16"], flush=True)
    method = {
        "model": model,
        "text": text.name if text else f"pydoc_data.topics of Python {platform.python_version()}",
        "windows": windows,
        "context": context,
        "computed_in": str(dtype),
    }
    out.write_text(json.dumps(describe(device) | method | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
