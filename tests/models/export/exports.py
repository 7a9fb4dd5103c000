"""What the tests of saving and exporting share."""

import json

import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import anymoe
from anymoe.cli import app
from anymoe.formats import Packed

TOKENS = torch.arange(3, 19).view(2, 8)
WIDE = {"hidden_size": 64, "intermediate_size": 32}


def export(*arguments, status=0):
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS.to(model.device)).logits


def distance(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_of(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def formats(model):
    return {name: module.format for name, module in model.named_modules() if isinstance(module, Packed)}


def decoded(folder):
    """anymoe's reading of each weight, in fp32 and under the model's own names."""
    model = anymoe.load(folder, dtype=torch.float32)
    state = dict(model.named_parameters())
    for name in formats(model):
        values, owner = model.get_submodule(name).unpack(torch.float32), model.get_submodule(name.rpartition(".")[0])
        if name.endswith(".packed"):
            state[name.replace(".packed", ".weight")] = values[0]
        else:
            state[name] = values.mT if getattr(owner, "is_transposed", True) else values
    return state


def read_by_compressed_tensors(folder):
    """Its own reader follows the config, and fails if a scale is left over or missing."""
    from compressed_tensors.entrypoints.convert.converters import CompressedTensorsDequantizer

    tensors = CompressedTensorsDequantizer(folder, dtype=torch.float32).validate(tensors_of(folder))
    assert not [key for key, value in tensors.items() if value.itemsize == 1 or "weight_" in key]
    return tensors


def assert_compressed_tensors_agrees(folder):
    """It decodes in bf16. The names are those of the families that store each matrix apart."""
    theirs, ours = read_by_compressed_tensors(folder), decoded(folder)
    for key, value in ours.items():
        if value.ndim < 3:
            matrices = theirs.pop(key)
        else:
            stem, parts = key.rpartition(".")[0], key.rpartition(".")[2].split("_")[:-1]
            rows = [theirs.pop(f"{stem}.{e}.{part}_proj.weight") for e in range(len(value)) for part in parts]
            matrices = torch.cat(rows).view(value.shape)
        torch.testing.assert_close(matrices.float(), value, rtol=2**-6, atol=0, msg=lambda text, k=key: f"{k}: {text}")
    assert not theirs
