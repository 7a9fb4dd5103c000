"""Other libraries' experts on four-bit weights, with the steps that vLLM puts around them. SwiGLU without biases only.

Each function repacks two `Packed` stacks, and returns a function of `(x, ids, weights)` for int32 ids.
"""

import json
import sys
import types

import torch

_SCHEMAS = {"mxfp4": {"quant_method": "mxfp4"}, "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"}}
_INDEXED = json.dumps({"gemm_type": "indexed", "use_batch_invariant": False, "use_f16_accum": False})


class _HummingStack:
    def __init__(self, packed):
        from humming.config import GemmType
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        self.experts, self.width, depth = packed.shape
        with packed.device:
            schema = _SCHEMAS[packed.format]
            self.layer = HummingLayer(self.width, depth, schema, num_experts=self.experts, torch_dtype=torch.bfloat16)
        parts = {"weight": packed.codes, "weight_scale": packed.scales}
        if packed.format == "nvfp4":
            parts["weight_scale_2"] = packed.global_scales[:, 0].contiguous()
        for name, part in parts.items():
            slot = getattr(self.layer, name).data
            slot.copy_(part.view(slot.dtype).view_as(slot))
        self.layer.transform()
        self.tiles = get_heuristics_config(layer_config=self.layer.humming_config, gemm_type=GemmType.INDEXED)

    def multiply(self, rows, ids, sorts):
        """`sorts` keeps the slots as sorted for each height of tile, so that the two products can share one."""
        from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

        slots = ids.numel()
        (tile,) = [tile for least, most, tile in self.tiles if least < slots <= most]
        if (height := tile["block_shape"][0]) not in sorts:
            sorts[height] = moe_align_block_size(ids, height, self.experts, ignore_invalid_experts=True)
        order, owners, padded = sorts[height]
        return self.layer(
            rows, rows.new_empty(slots, self.width), top_k=slots // len(rows), valid_shape_m=slots, sorted_ids=order,
            expert_ids=owners, num_tokens_padded=padded, compute_config=_INDEXED, tuning_config=json.dumps(tile),
        )  # fmt: skip


def humming(gate_up, down):
    """NVFP4, with one global scale an expert, or MXFP4."""
    from humming.forward import may_process_input
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    first, second = _HummingStack(gate_up), _HummingStack(down)

    def experts(x, ids, weights):
        pre = first.multiply(x, ids, sorts := {})
        activated, *_ = may_process_input(
            second.layer.humming_config, inputs=pre, outputs=x.new_empty(len(pre), down.shape[2]),
            activation_type="binary_split", activation_impl="__fdividef(a, 1.f + __expf(-a)) * b",
        )  # fmt: skip
        return moe_fused_mul_sum(second.multiply(activated, ids, sorts).unflatten(0, ids.shape), weights)

    return experts


def marlin(gate_up, down):
    """INT4 without zero points."""
    sys.modules["humming"] = None  # vLLM would import it, and knows only an earlier release
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    def repacked(packed):
        count, width, depth = packed.shape
        words, unsorted = packed.codes.view(torch.int32).mT.contiguous(), packed.codes.new_empty(count, 0).int()
        return types.SimpleNamespace(
            words=ops.gptq_marlin_moe_repack(words, unsorted, depth, width, 4),
            scales=marlin_utils.marlin_moe_permute_scales(packed.scales.mT.contiguous(), depth, width, packed.block),
        )

    first, second = repacked(gate_up), repacked(down)
    options = {
        "workspace": marlin_utils.marlin_make_workspace_new(down.device, 4),
        "moe_sum": lambda rows, y, *_: (ops.moe_sum(rows, y), y)[1],
    }
    stacks = first.words, second.words, None, None, first.scales, second.scales
    return lambda x, ids, weights: fused_marlin_moe(x, *stacks, weights, ids, scalar_types.uint4b8.id, **options)


PEERS = {"nvfp4": humming, "mxfp4": humming, "int4": marlin}
