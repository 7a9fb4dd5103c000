"""Writes and decodes checkpoints in the makers' formats, by hand and with none of anymoe's code."""

import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

SAMPLES = Path(__file__).parent / "checkpoints"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
CONFIGS = {
    maker: json.loads((SAMPLES / sample / "config.json").read_text())["quantization_config"]
    for maker, sample in [
        ("modelopt", "nvfp4-modelopt"),
        ("compressed", "nvfp4-compressed-tensors"),
        ("fp8", "fp8-block"),
    ]
}
CONFIGS["mxfp4"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
CONFIGS["ue8m0"] = CONFIGS["fp8"] | {"scale_fmt": "ue8m0"}
CONFIGS["compressed-fp8"] = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"0": {"weights": {"num_bits": 8, "type": "float", "block_structure": [128, 128]}}},
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, changes):
    """None removes a tensor."""
    write(folder, load_file(folder / "model.safetensors") | changes)


def write(folder, tensors, shards=1):
    """Shards are dealt key by key, which parts codes from their scales."""
    tensors = {key: value.contiguous().clone() for key, value in tensors.items() if value is not None}
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    files = {key: names[n % shards] if shards > 1 else "model.safetensors" for n, key in enumerate(tensors)}
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    for name in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == name}, folder / name, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def fp4(codes, scales, block):
    return FP4[torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()] * scales.repeat_interleave(block, -1)


def fp8(codes, scales):
    scales = scales.double().repeat_interleave(128, -2).repeat_interleave(128, -1)
    return codes.double() * scales[..., : codes.shape[-2], : codes.shape[-1]]


def decode_sample(sample, folder):
    """The sample as an unquantized checkpoint."""
    saved, plain = load_file(sample / "model.safetensors"), {}
    for key, value in saved.items():
        name = key.removesuffix("_packed")
        if f"{name}_scale_inv" in saved:
            plain[name] = fp8(value, saved[f"{name}_scale_inv"])
        elif f"{name}_scale_2" in saved:
            plain[name] = fp4(value, saved[f"{name}_scale"].double(), 16) * saved[f"{name}_scale_2"]
        elif f"{name}_global_scale" in saved:
            plain[name] = fp4(value, saved[f"{name}_scale"].double(), 16) / saved[f"{name}_global_scale"]
        elif "scale" not in key:
            plain[name] = value
    config = json.loads((sample / "config.json").read_text())
    del config["quantization_config"]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write(folder, plain)
    return folder


def invent(maker, name, shape, flipped=False):
    """Random tensors for a weight [...,N,K], and the values they stand for. `flipped` weights are [...,K,N]."""
    *lead, N, K = (*shape[:-2], shape[-1], shape[-2]) if flipped else shape
    turn = (lambda tensor: tensor.mT) if flipped else (lambda tensor: tensor)
    codes = torch.randint(256, (*lead, N, K // 2), dtype=torch.uint8)
    if maker == "mxfp4":
        scales = torch.randint(120, 124, (*lead, N, K // 32), dtype=torch.uint8)
        tensors = {f"{name}_blocks": codes.view(*lead, N, -1, 16), f"{name}_scales": scales}
        return tensors, turn(fp4(codes, 2.0 ** (scales.double() - 127), 32))
    if maker in ("modelopt", "compressed"):
        scales, factor = (64 + 384 * torch.rand(*lead, N, K // 16)).to(torch.float8_e4m3fn), (1 + torch.rand([])) / 1e4
        stem = name if name.endswith(".weight") else f"{name}_weight"
        tensors = {f"{stem}_scale": turn(scales), stem.removesuffix("weight") + "input_scale": torch.ones([])}
        if maker == "modelopt":
            tensors |= {name: turn(codes), f"{stem}_scale_2": factor}
        else:
            tensors |= {f"{name}_packed": turn(codes), f"{stem}_global_scale": 1 / factor[None]}
        return tensors, turn(fp4(codes, scales.double(), 16) * factor)
    codes = (64 * torch.randn(*lead, N, K)).to(torch.float8_e4m3fn)
    scales = (1 + torch.rand(*lead, -(-N // 128), -(-K // 128))) / 1e3
    if maker == "ue8m0":
        scales = torch.randint(116, 119, scales.shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    suffix = "_scale" if maker == "compressed-fp8" else "_scale_inv"
    return {name: turn(codes), name + suffix: turn(scales)}, turn(fp8(codes, scales))


def quantize(model, root, maker, pattern, flipped=False, apart=False, shards=1):
    """Two checkpoints of the model: one with the weights that match `pattern` quantized, and the same decoded.

    `apart` writes stacks one `nn.Linear` at a time, as the tools do for Granite and Llama 4.
    """
    packed, plain = root / "packed", root / "plain"
    model.save_pretrained(plain)
    shutil.copytree(plain, packed)
    values, tensors = load_file(plain / "model.safetensors"), {}
    for name, value in values.items():
        turned = flipped and value.ndim == 3
        if value.ndim < 2 or not re.search(pattern, name):
            tensors[name] = value
        elif apart and value.ndim == 3:
            stem, kind = re.fullmatch(r"(.*)\.(experts\.\w+|\w+_linear\.weight)", name).groups()
            parts = ["gate", "up"] if re.search("gate_up|input", kind) else ["down"]
            value, matrices = value.mT if turned else value, []
            for expert in range(len(value)):
                for part in parts:
                    shape = (value.shape[1] // len(parts), value.shape[2])
                    new, matrix = invent(maker, f"{stem}.experts.{expert}.{part}_proj.weight", shape)
                    tensors |= new
                    matrices.append(matrix)
            stack = torch.cat(matrices).view(value.shape)
            values[name] = stack.mT if turned else stack
        else:
            new, values[name] = invent(maker, name, value.shape, turned)
            tensors |= new
    write(plain, values)
    write(packed, tensors, shards)
    edit_config(packed, quantization_config=CONFIGS[maker])
    return packed, plain


def stock(folder, dtype=torch.float32):
    """The checkpoint on transformers' own code."""
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=dtype, experts_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]
    return model
