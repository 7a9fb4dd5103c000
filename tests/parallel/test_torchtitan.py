"""torchtitan's DeepSeek-V3 debug model, set up as its trainer does it, with our overrides and without."""

import dataclasses
import importlib.util
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import ranks

if importlib.util.find_spec("torchtitan") is None:
    pytest.skip("needs torchtitan", allow_module_level=True)

ROOT = Path(__file__).parents[2]
TOKENS, LAYERS = 24, 2  # the dense layer and one of the five with experts


def import_torchtitan():
    """Version 0.4.0 is written for GPUs and PyTorch 2.15. Older ones lack some names, none of which computes."""
    from torch.distributed import pipelining

    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(pipelining).setdefault(name, None)
    vars(torch._C).setdefault("_set_storage_data_ptr_access_error_msg", lambda *_: None)
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        import torchtitan.tools.utils  # noqa: F401


def causal_attention(self, q, k, v, *, scale=None, **_):
    """torchtitan's attention kernels have no backward on a CPU."""
    heads = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads, is_causal=True, scale=scale).transpose(0, 1)


def train(overrides, context):
    """Two steps' losses, the first one's gradients, and the modules that come from anymoe."""
    from torchtitan.config import OverrideConfig, TrainingConfig, apply_overrides
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed.activation_remat import DefaultActivationRematConfig
    from torchtitan.models.deepseek_v3.flavors import build_model_config

    world, device = dist.get_world_size(), "cpu"
    parallelism = ParallelismConfig(data_parallel_shard_degree=world, expert_parallel_degree=context.ep)
    config = build_model_config("debugmodel", parallelism=parallelism, seq_len=TOKENS)
    config = dataclasses.replace(config, layers=config.layers[:LAYERS])
    apply_overrides(OverrideConfig(imports=overrides), config)
    with context.activate_spmd(), torch.device("meta"):
        model = config.build()
    model._apply_fsdp = lambda **_: None  # torchtitan's use of FSDP2 needs a later PyTorch
    model.parallelize(
        parallelism_context=context,
        training=TrainingConfig(),
        parallelism=parallelism,
        local_compile_regions=[],
        activation_remat=DefaultActivationRematConfig(),
        dump_folder="",
    )
    torch.manual_seed(0)
    with context.activate_spmd(), torch.no_grad():
        model.to_empty(device=device)
        model.init_weights(buffer_device=None)
    text = torch.randint(config.vocab_size, (world, TOKENS + 1), device=device)[dist.get_rank()]
    optimizer, losses, grads = torch.optim.SGD(model.parameters(), 0.3, foreach=False), [], None
    for _ in range(2):
        optimizer.zero_grad()
        with context.activate_spmd():
            inputs, labels, keywords, _ = model.preprocess_inputs(
                {"input": text[:-1], "labels": text[1:], "positions": torch.arange(TOKENS, device=device)},
                parallelism_context=context,
                parallelism=parallelism,
                global_routing_token_counts=torch.tensor([world * TOKENS], device=device),
            )
            loss = F.cross_entropy(model(inputs, **keywords).float(), labels)
            (loss / world).backward()
        losses.append(loss.item())
        grads = grads or {name: weight.grad for name, weight in model.named_parameters()}
        optimizer.step()
    ours = {type(module).__name__ for module in model.modules() if "anymoe" in type(module).__module__}
    return losses, grads, ours


def compare(ep, cases):
    import_torchtitan()
    from torchtitan.distributed import ParallelismContext
    from torchtitan.models.common.attention import VarlenInnerAttention

    context = ParallelismContext(1, 2, 1, 1, 1, ep, world_size=2, enable_sequence_parallel=True)
    attention = mock.patch.object(VarlenInnerAttention, "forward", causal_attention)
    all_to_all = runpy.run_path(str(ROOT / "examples/titan/on_cpus.py"))["all_to_all"]
    with attention, mock.patch.object(dist, "all_to_all", all_to_all):
        stock_losses, stock_grads, _ = train([], context)
        assert stock_losses[1] < stock_losses[0] - 0.1
        for names, modules in cases:
            losses, grads, ours = train([f"anymoe.torchtitan.{name}" for name in names], context)
            assert ours == modules
            assert losses == pytest.approx(stock_losses, rel=2e-3)
            assert grads.keys() == stock_grads.keys()
            for name, grad in stock_grads.items():
                assert (grads[name] - grad).norm() < 0.03 * grad.norm(), name


FUSED = ["experts", "rms_norm"], {"_Experts", "_Dispatcher", "_RMSNorm"}
DISPATCHED = ["dispatcher"], {"_Dispatcher"}


@pytest.mark.parametrize(("ep", "cases"), [(2, [FUSED, DISPATCHED]), (1, [FUSED])], ids=["ep2", "ep1"])
def test_losses_and_gradients_are_the_stock_ones(ep, cases):
    ranks.run(2, compare, ep, cases, timeout=400)


def run_trainer(folder, *overrides):
    """Each step's loss and gradient norm, and the log."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nproc-per-node 4"
    command += " -m examples.titan.on_cpus --module examples.titan.recipe --config debug"
    command += "".join(f" --override anymoe.torchtitan.{name}" for name in overrides)
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    arguments = [sys.executable, *command.split(), "--output-dir", folder]
    done = subprocess.run(arguments, cwd=ROOT, env=hidden, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-5000:]
    steps = set(re.findall(r"step: +(\d+) .*?loss: +([\d.]+) .*?grad_norm: +([\d.]+)", done.stdout))
    return torch.tensor(sorted([*map(float, step)] for step in steps))[:, 1:], done.stdout


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@pytest.mark.skipif(torch.__version__ < "2.15", reason="torchtitan's trainer needs a later PyTorch")
def test_its_own_trainer_takes_the_stock_steps_with_fsdp_and_compiled_regions(tmp_path):
    pytest.importorskip("grain", reason="needs torchtitan's own dependencies")
    (stock, _), (ours, log) = run_trainer(tmp_path), run_trainer(tmp_path, "experts", "rms_norm")
    assert all(words in log for words in ("-> _Experts.Config", "-> _RMSNorm.Config", "Applied FSDP", "ep=2"))
    assert len(ours) == 10
    assert ours[-1, 0] < ours[0, 0] - 2
    torch.testing.assert_close(ours[:, 0], stock[:, 0], rtol=0.01, atol=0)
    torch.testing.assert_close(ours[:3, 1], stock[:3, 1], rtol=0.01, atol=0)


def refuse():
    import_torchtitan()
    from torchtitan.config import OverrideConfig, apply_overrides
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.common.activation import ClampedSwiGLU
    from torchtitan.models.deepseek_v3.flavors import build_model_config

    config = build_model_config("debugmodel", parallelism=ParallelismConfig())
    with pytest.raises(ValueError, match="capacity is 0"):
        apply_overrides(OverrideConfig(imports=[("anymoe.torchtitan.dispatcher", {"capacity": 0})]), config)
    config.layers[1].feed_forward.routed_experts.activation_fn = ClampedSwiGLU.Config()
    with pytest.raises(ValueError, match=r"activation_fn is a ClampedSwiGLU\.Config"):
        apply_overrides(OverrideConfig(imports=["anymoe.torchtitan.experts"]), config)


def test_a_bad_capacity_and_experts_with_another_formula_are_refused():
    ranks.run(2, refuse)
