"""The sampler, with the kernel's noise."""

import torch
from torch import Tensor

from anymoe.operands import SPLITMIX, Steering


def _noise(index: Tensor) -> Tensor:
    """PyTorch shifts no unsigned integers, so the copies of the sign are masked off."""
    step, first, second = (number - 2**64 for number in SPLITMIX)
    bits = index * step
    bits = (bits ^ (bits >> 30) & 2**34 - 1) * first
    bits = (bits ^ (bits >> 27) & 2**37 - 1) * second
    uniform = (((bits >> 33) & 2**31 - 1).float() + 0.5) * 2.0**-31
    return -uniform.clamp(max=1 - 2.0**-24).neg().log1p()


def _choose(score: Tensor, settings: list[float], seed: int, steering: Steering) -> int:
    temperature, k, p, least, repetition, frequency, presence, slot = settings
    if slot >= 0:
        bias, seen, allowed = (table[int(slot)] for table in steering)
        score = score + bias
        score = score.where(seen == 0, torch.where(score < 0, score * repetition, score / repetition))
        score = (score - (frequency * (seen // 2) + presence * (seen > 1))).clamp(min=-1e9)
        score = score.masked_fill(allowed == 0, -torch.inf)
    if not (top := score.max()).isfinite():
        return -1
    if temperature == 0:
        return int(score.argmax())
    weights = ((score - top) / temperature).exp()
    if k > 0 or p < 1:
        ranked = weights.topk(min(int(k) or len(weights), len(weights))).values
        enough = ranked.cumsum(0) >= p * weights[weights >= ranked[-1]].sum()
        least = max(least, float(ranked[min(int((~enough).sum()), len(ranked) - 1) if p < 1 else -1]))
    tokens = (weights >= least).nonzero()[:, 0]
    return int(tokens[(weights[tokens] / _noise(seed + tokens)).argmax()])


def sample(logits: Tensor, settings: Tensor, seeds: Tensor, steering: Steering) -> Tensor:
    rows = zip(logits, settings.tolist(), seeds.tolist(), strict=True)
    return logits.new_tensor([_choose(row.float(), own, seed, steering) for row, own, seed in rows], dtype=torch.int32)
