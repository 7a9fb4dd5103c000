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
CONFIGS["awq"] = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
CONFIGS["gptq"] = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
CONFIGS["gptq-v2"] = CONFIGS["gptq"] | {"checkpoint_format": "gptq_v2"}
CONFIGS["gptq-symmetric"] = CONFIGS["gptq"] | {"sym": True}
CONFIGS["gptq-row"] = CONFIGS["gptq"] | {"group_size": -1, "desc_act": True}
CONFIGS["gptq-ragged"] = CONFIGS["gptq"] | {"group_size": 128}
CONFIGS["gptq-v2-auto-round"] = {
    "quant_method": "auto-round",
    "packing_format": "auto_round",
    "bits": 4,
    "group_size": 32,
}
CONFIGS["gptq-auto-round"] = CONFIGS["gptq-v2-auto-round"] | {"packing_format": "auto_round:auto_gptq"}
CONFIGS["gptq-auto-round"]["extra_config"] = {"lm_head": {"bits": 16, "data_type": "float"}}
CONFIGS["autofp8"] = {"quant_method": "fp8", "activation_scheme": "static"}
CONFIGS["modelopt-tensor"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
CONFIGS["modelopt-row"] = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
CONFIGS["modelopt-mxfp8"] = {"quant_method": "modelopt", "quant_algo": "MXFP8", "group_size": 32}
CONFIGS["mxfp8"] = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
CONFIGS["quark"] = {
    "quant_method": "quark",
    "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}},
    "layer_quant_config": {"*attn*": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}}},
    "export": {"pack_method": "reorder", "weight_format": "real_quantized"},
}
CONFIGS["quark-row"] = CONFIGS["quark"]
CONFIGS["deepseek-fp4"] = CONFIGS["deepseek-fp8"] = CONFIGS["ue8m0"]
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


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


def words(fields, order=range(8)):
    """Eight neighbours of the last dimension in each int32."""
    return sum(fields[..., n::8].long() << 4 * i for i, n in enumerate(order)).to(torch.int32)


def fields(words, order=range(8)):
    return torch.stack([words >> 4 * list(order).index(n) & 15 for n in range(8)], -1).flatten(-2)


def int4(codes, zeros, scales, group):
    zeros, scales = (part.repeat_interleave(group, -1)[..., : codes.shape[-1]] for part in (zeros, scales))
    return (codes.double() - zeros) * scales.double()


def decode_sample(sample, folder):
    """The sample as an unquantized checkpoint."""
    saved, plain = load_file(sample / "model.safetensors"), {}
    for key, value in saved.items():
        name = key.removesuffix("_packed")
        if key.endswith(".qweight"):
            stem, awq = key.removesuffix("qweight"), "awq" in sample.name
            codes = fields(value, AWQ_ORDER).T if awq else fields(value.T)
            zeros = fields(saved[f"{stem}qzeros"], AWQ_ORDER) if awq else fields(saved[f"{stem}qzeros"]) + 1
            plain[f"{stem}weight"] = int4(codes, zeros.T, saved[f"{stem}scales"].T, codes.shape[1] // len(zeros))
        elif f"{name}_shape" in saved:
            scales = saved[f"{name}_scale"]
            plain[name] = int4(fields(value), torch.full(scales.shape, 8), scales, 32)
        elif f"{name}_scale_inv" in saved:
            plain[name] = fp8(value, saved[f"{name}_scale_inv"])
        elif f"{name}_scale_2" in saved:
            plain[name] = fp4(value, saved[f"{name}_scale"].double(), 16) * saved[f"{name}_scale_2"]
        elif f"{name}_global_scale" in saved:
            plain[name] = fp4(value, saved[f"{name}_scale"].double(), 16) / saved[f"{name}_global_scale"]
        elif f"{name}_scale" in saved:
            plain[name] = value.double() * saved[f"{name}_scale"]
        elif not re.search("scale|qzeros|g_idx|_shape", key):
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
    if maker.startswith(("awq", "gptq")):
        return invent_int4(maker, name.removesuffix("weight"), N, K)
    if maker in ("quark", "deepseek-fp4"):
        scales = torch.randint(120, 124, (N, K // 32), dtype=torch.uint8)
        tensors = {name: codes, f"{name}_scale": scales}
        if maker != "quark":
            tensors = {name: codes.view(torch.int8), f"{name[:-6]}scale": scales.view(torch.float8_e8m0fnu)}
        return tensors, fp4(codes, 2.0 ** (scales.double() - 127), 32)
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
    stem = name if name.endswith(".weight") else f"{name}_weight"
    if maker.endswith("mxfp8"):
        scales = torch.randint(116, 119, (*lead, N, K // 32), dtype=torch.uint8)
        tensors = {name: turn(codes), f"{name}_scale_inv" if maker == "mxfp8" else f"{stem}_scale": turn(scales)}
        return tensors, turn(codes.double() * 2.0 ** (scales.double() - 127).repeat_interleave(32, -1))
    if maker.endswith(("autofp8", "-tensor", "-row")):
        scales = (1 + torch.rand((*lead, N) if maker.endswith("-row") else lead)) / 1e3
        spread = scales[..., None] if maker.endswith("-row") else scales[..., None, None]
        tensors = {name: turn(codes), f"{stem}_scale": turn(spread) if flipped and maker.endswith("-row") else scales}
        return tensors | {stem.removesuffix("weight") + "input_scale": torch.ones([])}, turn(codes.double() * spread)
    scales = (1 + torch.rand(*lead, -(-N // 128), -(-K // 128))) / 1e3
    if maker in ("ue8m0", "deepseek-fp8"):
        scales = torch.randint(116, 119, scales.shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    if maker == "deepseek-fp8":
        return {name: codes, f"{name[:-6]}scale": scales}, fp8(codes, scales)
    suffix = "_scale" if maker == "compressed-fp8" else "_scale_inv"
    return {name: turn(codes), name + suffix: turn(scales)}, turn(fp8(codes, scales))


def invent_int4(maker, stem, N, K):
    """Half of the scales are negative, and the zero points take every value that the maker can store."""
    group = CONFIGS[maker]["group_size"] if maker != "gptq-row" else K
    codes, stored = torch.randint(16, (N, K)), torch.randint(16, (N, -(-K // group)))
    stored = torch.full_like(stored, 7) if maker == "gptq-symmetric" else stored
    scales = ((1 + torch.rand(stored.shape)) * torch.randn(stored.shape).sign() / 64).half()
    tensors = {"qweight": words(codes).T, "qzeros": words(stored.T), "g_idx": torch.arange(K).int() // group}
    if maker == "awq":
        tensors = {"qweight": words(codes.T, AWQ_ORDER), "qzeros": words(stored.T, AWQ_ORDER)}
    tensors = {stem + key: value for key, value in (tensors | {"scales": scales.T}).items()}
    return tensors, int4(codes, stored + (not maker.startswith(("awq", "gptq-v2"))), scales, group)


def compress(model, root, presets):
    """As `quantize`, but compressed-tensors writes the one and decodes the other. `presets` has its names for schemes,
    or those with changes to their weights' arguments, by a pattern of names."""
    from compressed_tensors import compressors, quantization
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    schemes = {}
    for pattern, preset in presets.items():
        preset, changes = (preset, {}) if isinstance(preset, str) else preset
        scheme = schemes[pattern] = quantization.preset_name_to_scheme(preset, [f"re:{pattern}"])
        scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
        scheme.format = infer_module_format(torch.nn.Linear, scheme)

    def encode(name, value):
        if not (scheme := next((s for pattern, s in schemes.items() if re.search(pattern, name)), None)):
            return None
        how, (N, K), state = scheme.weights, value.shape, {"weight": value}
        sides = {"tensor": (N, K), "channel": (1, K)}.get(how.strategy) or how.block_structure or (1, how.group_size)
        largest = (torch.nn.functional.max_pool2d(part[None], sides, ceil_mode=True)[0] for part in (-value, value))
        low, high = (part.flatten() if how.strategy == "tensor" else part for part in largest)
        if how.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(value.min(), value.max())
        scales, zeros = calculate_qparams(-low, high, how, state.get("weight_global_scale"))
        compressor = compressors.BaseCompressor.get_value_from_registry(scheme.format.value)
        state = compressor.compress(state | {"weight_scale": scales, "weight_zero_point": zeros}, scheme)
        tensors = {name.removesuffix("weight") + key: tensor for key, tensor in state.items()}
        return tensors, compressor.decompress(state, scheme)["weight"]

    formats = {scheme.format.value for scheme in schemes.values()}
    config = quantization.QuantizationConfig(
        config_groups=schemes, format=formats.pop() if len(formats) == 1 else "mixed-precision"
    )
    return rewrite(model, root, encode, config.model_dump(mode="json"))


def rewrite(model, root, encode, config):
    """Two checkpoints, from what `encode` gives for a matrix: None, or its tensors and the values they stand for."""
    packed, plain = root / "packed", root / "plain"
    model.save_pretrained(plain)
    shutil.copytree(plain, packed)
    values, tensors = load_file(plain / "model.safetensors"), {}
    for name, value in values.items():
        new, values[name] = (value.ndim == 2 and encode(name, value)) or ({name: value}, value)
        tensors |= new
    write(plain, values)
    write(packed, tensors)
    edit_config(packed, quantization_config=config)
    return packed, plain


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
