"""Other libraries' routed experts, each behind the arguments of `anymoe.experts`. SwiGLU without biases only.

The full tile searches of SonicMoE and Liger take minutes a shape. Each is cut to a few likely winners.
"""

import functools
import os
import types

import torch
import torch.nn.functional as F

from anymoe.bench.baseline import pytorch_experts

# (rows, columns, ping-pong). The first is SonicMoE's default on Hopper.
SONIC_TILES = [(128, 192, True), (128, 256, False), (256, 128, False), (128, 128, True), (192, 128, True)]


@functools.cache
def _import_sonic():
    os.environ["QUACK_COMPILE_WORKERS"] = "1"  # its workers start one after another, which costs more than they save
    from quack import gemm_interface
    from sonicmoe import functional
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel

    def likely(config):
        tile = (config.tile_m, config.tile_n, config.pingpong)
        return tile in SONIC_TILES and config.cluster_m == 2 and not config.swap_ab

    for tuner in (gemm_interface.gemm_tuned, gemm_interface.gemm_gated_tuned, gemm_interface.gemm_dgated_tuned):
        tuner.configs = [choice for choice in tuner.configs if likely(choice.kwargs["config"])]
    _keep(token_gather_sum_kernel, BLOCK_H=(1024, 2048), BLOCK_K=(1, 2), num_warps=(4,))
    return functional


def _keep(tuner, **allowed):
    tuner.configs = [c for c in tuner.configs if all(c.all_kwargs()[name] in among for name, among in allowed.items())]


def sonic(x, ids, weights, gate_up, down, **_):
    """What SonicMoE's layer runs after its router."""
    moe = _import_sonic()
    (tokens, top_k), experts, slots = ids.shape, len(down), ids.numel()
    counts, offsets, *maps = (ids.new_empty(n, dtype=torch.int32) for n in (experts, experts + 1, *[slots] * 3))
    moe.TC_topk_router_metadata_triton(ids.int(), experts, counts, offsets, *maps)
    common = (top_k, *maps, None, False, moe.ActivationType.SWIGLU)
    inference = not torch.is_grad_enabled()
    hidden = moe._UpProjection.apply(x, gate_up.permute(1, 2, 0), None, offsets, slots, *common, inference, True)
    return moe._DownProjection.apply(*hidden, down.permute(1, 2, 0), None, weights, offsets, tokens, *common)


@functools.cache
def _import_liger():
    from liger_kernel.ops import fused_moe, fused_moe_kernels

    for name in ("fused_up_proj_swiglu", "fused_down_proj", "moe_bwd_down_proj", "moe_bwd_dX_expanded"):
        _keep(getattr(fused_moe_kernels, f"_{name}_kernel"), BLOCK_N=(128,), BLOCK_K=(64,), num_stages=(3, 4))
    for name in ("dW1", "dW2"):
        _keep(getattr(fused_moe_kernels, f"_moe_bwd_{name}_kernel"), BLOCK_M=(128,), BLOCK_N=(128,), BLOCK_K=(32,))
    _keep(fused_moe_kernels._token_gather_weighted_sum_kernel, BLOCK_H=(512,), BLOCK_K=(2, 8), num_warps=(4,))
    return fused_moe.LigerFusedMoEFunction


def liger(x, ids, weights, gate_up, down, **_):
    return _import_liger().apply(x, gate_up, down, ids.int(), weights.to(x.dtype))


def _swiglu(pre):
    gate, up = pre.chunk(2, -1)
    return F.silu(gate) * up


def _transformers(back_end, x, ids, weights, gate_up, down, **_):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    flags = {"has_gate": True, "has_bias": False, "is_transposed": False, "has_post_expert_norm": False}
    module = types.SimpleNamespace(
        gate_up_proj=gate_up,
        down_proj=down,
        num_experts=len(down),
        _apply_gate=_swiglu,
        _is_expert_parallel=False,
        **flags,
    )
    return ALL_EXPERTS_FUNCTIONS[back_end](module, x, ids, weights.to(x.dtype))


PEERS = {
    "SonicMoE": sonic,
    "torch.compile": torch.compile(pytorch_experts, dynamic=False, fullgraph=True),
    "Liger": liger,
    "transformers grouped_mm": functools.partial(_transformers, "grouped_mm"),
    "transformers batched_mm": functools.partial(_transformers, "batched_mm"),
}
