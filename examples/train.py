"""Train a small model in the style of DeepSeek-V3 to predict the bytes of a text.

    python examples/train.py --checkpoints runs/first
    torchrun --nproc-per-node 4 examples/train.py --checkpoints runs/first --steps 2000 --text book.txt --accumulate 2

The batches do not depend on the number of ranks, and a run may resume on another number. The text's last tenth, or
32 KiB if that is less, is kept for validation. Without `--text` it reads Python's documentation as it ships for
`help()` (copyright Python Software Foundation, PSF License).
"""

import math
import os
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any, Literal

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from anymoe.nn import MoE, RMSNorm
from anymoe.parallel import shard_experts

HEADS, EXPERTS, PADDING, BALANCE_WEIGHT = 4, 16, -1, 1e-3
GO_BACK = "move that step's folder away to resume from the one before"


def rotate(x: Tensor) -> Tensor:
    """Rotary positions for [..., tokens, width]."""
    tokens, half = x.shape[-2], x.shape[-1] // 2
    angles = torch.arange(tokens, device=x.device)[:, None] * 1e4 ** -(torch.arange(half, device=x.device) / half)
    first, second = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


class LatentAttention(nn.Module):
    """Keys and values come from one narrow vector a token, and all heads share the part of the key that rotates."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head, self.rotary, self.latent = width // HEADS, width // HEADS // 2, width // 2
        self.query = nn.Linear(width, HEADS * (self.head + self.rotary), bias=False)
        self.compress = nn.Linear(width, self.latent + self.rotary, bias=False)
        self.norm = RMSNorm(self.latent)
        self.expand = nn.Linear(self.latent, HEADS * 2 * self.head, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        latent, shared = self.compress(x).split([self.latent, self.rotary], -1)
        q, kv = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in (self.query(x), self.expand(self.norm(latent))))
        k, v = kv.chunk(2, -1)
        q = torch.cat([q[..., : self.head], rotate(q[..., self.head :])], -1)
        k = torch.cat([k, rotate(shared)[:, None].expand(-1, HEADS, -1, -1)], -1)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, options: dict[str, Any]) -> None:
        super().__init__()
        self.first_norm, self.attention, self.second_norm = RMSNorm(width), LatentAttention(width), RMSNorm(width)
        routing = {"score": "sigmoid", "renormalize": True, "groups": 4, "top_groups": 2, "scale": 2.5}
        self.moe = MoE(
            width, width // 2, EXPERTS, 4, shared_intermediate=width, selection_bias=True, **routing | options
        )

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        normed, x = self.second_norm(self.attention(self.first_norm(x)), x)
        y, routing = self.moe(
            normed, mask=mask, capacity_factor=None if self.training else math.inf, return_routing=True
        )
        return x + y, routing.balance_loss


class Model(nn.Module):
    def __init__(self, width: int, layers: int, recompute: bool, **options: Any) -> None:
        super().__init__()
        self.embedding, self.recompute = nn.Embedding(256, width), recompute
        self.blocks = nn.ModuleList(Block(width, options) for _ in range(layers))
        self.head = nn.Sequential(RMSNorm(width), nn.Linear(width, 256, bias=False))

    def forward(self, text: Tensor, padded: bool = False) -> tuple[Tensor, Tensor]:
        """The summed cross-entropy of each next byte of [sequences, bytes], and the layers' summed balance loss."""
        x, targets, balance = self.embedding(text[:, :-1].clamp(min=0)), text[:, 1:], 0
        mask = targets != PADDING if padded else None
        for block in self.blocks:
            x, loss = checkpoint(block, x, mask, use_reentrant=False) if self.recompute else block(x, mask)
            balance = balance + loss
        logits = self.head(x).float().flatten(0, 1)
        return F.cross_entropy(logits, targets.flatten(), ignore_index=PADDING, reduction="sum"), balance


def read_text(path: Path | None, context: int) -> tuple[Tensor, Tensor]:
    """The bytes for training, and for validation. A byte-order mark and the kind of line end make no difference."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())
    except UnicodeDecodeError as error:
        raise typer.BadParameter(f"{path} must be UTF-8 text: {error}") from None
    data = bytearray(text.encode())
    if len(data) - (held := min(max(len(data) // 10, 2), 2**15)) <= context:
        raise typer.BadParameter(f"the text has {len(data)} bytes, but must have more than {context + held}")
    return torch.frombuffer(data, dtype=torch.uint8).split([len(data) - held, held])


@torch.no_grad()
def validate(model: Model, text: Tensor, sequences: int, context: int) -> float:
    """The mean loss of every byte but the first. Padding fills the last pass, since all ranks take part in each."""
    filled = F.pad(text.long(), (0, (1 - len(text)) % (sequences * context)), value=PADDING)
    passes = filled.unfold(0, context + 1, context).split(sequences)
    model.eval()
    total = sum(model(rows.chunk(dist.get_world_size())[dist.get_rank()], padded=True)[0] for rows in passes)
    model.train().reshard()  # FSDP2 keeps the root's weights whole until a backward pass
    dist.all_reduce(total)
    return total.item() / (len(text) - 1)


def describe_load(model: Model) -> str:
    """For each layer, the tokens of its idlest and its busiest expert in this step, as multiples of the mean."""
    dist.all_reduce(load := torch.stack([block.moe.router.load for block in model.blocks]))
    return " ".join(f"{row.min():.2f}-{row.max():.2f}" for row in (load / load.float().mean(1, keepdim=True)).cpu())


def distribute(model: Model, device: torch.device, expert_ranks: int, **exchange: Any) -> None:
    """Experts are dealt out along "ep". FSDP2 shards them further along "dp", and everything else along "ep"."""
    shape = (dist.get_world_size() // expert_ranks, expert_ranks)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "ep"))
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, reduce_dtype=torch.float32)
    shard_experts(model, mesh["ep"], **exchange)
    for block in model.blocks:
        # The routing weights are inputs of this module, and stay in fp32.
        uncast = MixedPrecisionPolicy(policy.param_dtype, policy.reduce_dtype, cast_forward_inputs=False)
        fully_shard(block.moe.experts, mesh=mesh["dp"], mp_policy=uncast)
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)


def first_not_finite(state: dict[str, Any]) -> str | None:
    """The name of a tensor that holds NaN or infinity on some rank. All ranks get the same answer."""
    tensors = dict(state["model"])
    for name, moments in state["optimizer"]["state"].items():
        tensors |= {f"{name}'s {kind}": moment for kind, moment in moments.items()}
    shares = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors.values())
    device = next(iter(tensors.values())).device
    finite = torch.stack([share.isfinite().all().to(device, torch.int32) for share in shares])
    dist.all_reduce(finite, dist.ReduceOp.MIN)
    return next((name for name, good in zip(tensors, finite.tolist(), strict=True) if not good), None)


def save(folder: Path, model: Model, optimizer: torch.optim.Optimizer) -> None:
    """Into a folder of its own, which counts only once every rank has written its part: `.metadata` comes last."""
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if name := first_not_finite(state):
        raise FloatingPointError(f"{name} holds NaN or infinity, so {folder} is not written")
    dcp.save(state, checkpoint_id=folder)


def read_header(folder: Path) -> dict[str, torch.Size]:
    """The shapes of a checkpoint's weights, having seen that its files are as long as its `.metadata` says."""
    try:
        metadata = dcp.FileSystemReader(folder).read_metadata()
        entries, pieces = metadata.state_dict_metadata, metadata.storage_data.values()
    except Exception as error:  # a damaged pickle can raise anything
        raise typer.BadParameter(f"{folder / '.metadata'} is damaged ({error!r}): {GO_BACK}") from None
    for piece in pieces:
        if not (path := folder / piece.relative_path).is_file() or path.stat().st_size < piece.offset + piece.length:
            raise typer.BadParameter(f"{path} is missing or cut short: {GO_BACK}")
    return {key.removeprefix("model."): entry.size for key, entry in entries.items() if key.startswith("model.")}


def resume(folder: Path, model: Model, optimizer: torch.optim.Optimizer) -> int:
    """The step of the latest checkpoint, which is loaded. A save that never ended has no `.metadata`."""
    try:  # find out now, and not at the first save
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise typer.BadParameter(f"{folder} must be a folder that can be written to: {error.strerror}") from None
    names = (re.fullmatch(r"step-(\d{6,})", path.parent.name) for path in folder.glob("*/.metadata"))
    if done := max((int(name[1]) for name in names if name), default=0):
        latest, (weights, moments) = folder / f"step-{done:06}", get_state_dict(model, optimizer)
        if read_header(latest) != {key: weight.shape for key, weight in weights.items()}:  # `load` would drop layers
            raise typer.BadParameter(f"{latest} holds a model of another --width, --cosine or number of --layers")
        try:
            dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=latest)
        except dcp.CheckpointException as error:
            raise typer.BadParameter(f"{latest} cannot be read: {GO_BACK}. {error}") from None
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return done


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(
    text: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A UTF-8 file; read whole.")] = None,
    checkpoints: Annotated[Path | None, typer.Option(file_okay=False, help="Where to save and resume.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="In all, earlier runs included.")] = 300,
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 100,
    validate_every: Annotated[int, typer.Option(min=1, help="Steps between validations.")] = 100,
    batch: Annotated[int, typer.Option(min=1, help="Sequences a step, over all ranks and passes.")] = 24,
    accumulate: Annotated[int, typer.Option(min=1, help="Passes a step.")] = 1,
    context: Annotated[int, typer.Option(min=1, help="Bytes in a sequence.")] = 128,
    width: Annotated[int, typer.Option(min=16, help="A multiple of 16.")] = 128,
    layers: Annotated[int, typer.Option(min=1)] = 2,
    expert_ranks: Annotated[int | None, typer.Option(min=1, help="By default, as many as divide the experts.")] = None,
    overlap: Annotated[int, typer.Option(min=1, max=64, help="Chunks: one travels while another is multiplied.")] = 1,
    ranks_per_machine: Annotated[int | None, typer.Option(min=1, help="Of the expert ranks; torchrun knows.")] = None,
    balance: Annotated[Literal["sequence", "global"], typer.Option(help="What the balance loss covers.")] = "sequence",
    noise: Annotated[float, typer.Option(min=0, help="On the routers' logits; each rank draws its own.")] = 0.0,
    cosine: Annotated[int | None, typer.Option(min=1, help="The width of a cosine gate.")] = None,
    capacity_factor: Annotated[float | None, typer.Option(min=0.01, help="Drop the lowest scores in training.")] = None,
    fp8: Annotated[bool, typer.Option(help="Run the routed experts in FP8.")] = False,
    recompute: Annotated[bool, typer.Option(help="Activation checkpointing.")] = False,
) -> dict[int, float]:
    """Train a small MoE model to predict the bytes of a text, alone or under torchrun."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    expert_ranks = expert_ranks or math.gcd(ranks, EXPERTS)
    needs = {"--batch": (batch, ranks * accumulate), "--width": (width, 16)}
    needs |= {"the number of ranks": (ranks, expert_ranks), "--expert-ranks": (expert_ranks, ranks_per_machine or 1)}
    for name, (value, factor) in needs.items():
        if value % factor:
            raise typer.BadParameter(f"{name} is {value}, but must be a multiple of {factor}")
    device = torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
    training, validation = read_text(text, context)
    windows = training.unfold(0, context + 1, 1)

    torch.manual_seed(0)  # every rank builds the same model, and keeps its share
    options = {"balance": balance, "noise": noise, "cosine": cosine, "capacity_factor": capacity_factor}
    model = Model(width, layers, recompute, precision="fp8_rowwise" if fp8 else None, priority="score", **options)
    distribute(model.to(device), device, expert_ranks, overlap=overlap, ranks_per_machine=ranks_per_machine)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    done, losses = resume(checkpoints, model, optimizer) if checkpoints else 0, {}

    for step in range(done + 1, steps + 1):
        chosen = torch.randint(len(windows), (batch,), generator=torch.Generator().manual_seed(step))
        torch.manual_seed(step * ranks + rank)  # so that a resumed run draws the same noise
        totals = torch.zeros(2, device=device)
        for rows in chosen.chunk(accumulate):
            summed, uneven = model(windows[rows.chunk(ranks)[rank]].to(device).long())
            parts = torch.stack([summed * ranks / (batch * context), uneven / accumulate])
            (parts[0] + BALANCE_WEIGHT * parts[1]).backward()
            totals += parts.detach() / ranks
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 5e-3 * min(step / 20, (20 / step) ** 0.5)
        optimizer.step()
        optimizer.zero_grad()

        if step % 10 == 0 or step in (done + 1, steps):
            dist.all_reduce(totals)
            losses[step], norm, load = totals[0].item(), norm.full_tensor().item(), describe_load(model)
            report = f"gradient norm {norm:.4f}, balance {totals[1] / layers:.3f}, experts' load {load}"
            say(f"step {step}: loss {losses[step]:.4f}, {report}")
        for block in model.blocks:
            block.moe.router.update_bias()
        if step % validate_every == 0 or step == steps:
            held_out = validate(model, validation.to(device), batch // accumulate, context)
            say(f"step {step}: validation loss {held_out:.4f}")
        if checkpoints and (step % save_every == 0 or step == steps):
            save(checkpoints / f"step-{step:06}", model, optimizer)
    if not losses:
        say(f"{checkpoints} is already at step {done}: raise --steps to go on")
    return losses


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", **alone)
    try:
        typer.run(train)
    finally:
        dist.destroy_process_group()
