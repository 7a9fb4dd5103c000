"""Record which experts the real Granite model chooses for real text, so that benchmarks can run on a real skew.

    python benchmarks/ops/record_routing.py

The text is the part of Python's documentation that ships with the interpreter for `help()`: mostly the Language
Reference, copyright Python Software Foundation, under the PSF License. Only expert ids are saved, none of the text.
"""

import platform
from pathlib import Path
from pydoc_data.topics import topics

import torch
import typer
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
OUT = Path(__file__).parents[1] / "data" / "granite_routing.safetensors"


@torch.inference_mode()
def main(layer: int = 11, sequences: int = 8, length: int = 2048, out: Path = OUT) -> None:
    """Save the ids that one layer's router chooses, as uint8 [sequences * length, 8] under the key "ids"."""
    # Topics repeat one another's paragraphs; keep the first copy of each, unwrapped.
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n\n".join(paragraphs), return_tensors="pt").input_ids[0]
    if len(tokens) < sequences * length:
        raise typer.BadParameter(f"sequences * length is {sequences * length}, but the text has {len(tokens)} tokens")

    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=layer + 1)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    chosen = []
    experts = model.layers[layer].block_sparse_moe.experts
    experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].cpu()))
    for sequence in tokens[: sequences * length].view(sequences, 1, length):
        model(sequence.to(model.device), use_cache=False)

    ids = torch.cat(chosen)
    load = ids.flatten().bincount(minlength=experts.num_experts).float()
    metadata = {
        "model": MODEL,
        "layer": str(layer),
        "text": f"Python {platform.python_version()} documentation (pydoc_data.topics), (c) PSF, PSF License",
        "sequence_length": str(length),
        "max_over_mean_load": f"{load.max() / load.mean():.2f}",
    }
    out.parent.mkdir(exist_ok=True)
    save_file({"ids": ids.to(torch.uint8)}, out, metadata)
    print(metadata)


if __name__ == "__main__":
    typer.run(main)
