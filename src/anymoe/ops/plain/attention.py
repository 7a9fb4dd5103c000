"""Attention over a paged cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.operands import Pages, Rotation, Sight

_SCORES = 2**24  # held at once


def _turned(x: Tensor, gain: Tensor | None, rotation: Rotation) -> Tensor:
    y = x.float() if gain is None else F.rms_norm(x.float(), gain.shape, gain.float(), rotation.eps)
    if rotation.cos is not None and rotation.sin is not None:
        cos, sin, half = rotation.cos[:, None].float(), rotation.sin[:, None].float(), rotation.cos.shape[1]
        left, right, rest = y.tensor_split([half, 2 * half], 2)
        y = torch.cat([left * cos - right * sin, right * cos + left * sin, rest], 2)
    return x.new_empty(x.shape).copy_(y)


def store_keys(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, keys: Tensor, values: Tensor, rotation: Rotation
) -> Tensor:
    real = slots >= 0
    page, place = slots[real] // keys.shape[2], slots[real] % keys.shape[2]
    keys[page, :, place], values[page, :, place] = _turned(k, rotation.k_gain, rotation)[real], v[real]
    return _turned(q, rotation.q_gain, rotation)


def attend(q: Tensor, keys: Tensor, values: Tensor, pages: Pages, sight: Sight) -> Tensor:
    (_, pairs, size, _), heads = keys.shape, q.shape[1]
    out = q.new_zeros(len(q), heads, values.shape[3])
    for row, rows, length, first in pages.requests.tolist():
        if not rows or not length:
            continue
        own = pages.table[first : first - (-length // size)]
        key, value = (cache[own].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (keys, values))
        for tokens in torch.arange(rows, device=q.device).split(max(1, _SCORES // (heads * length))):
            position, other = (length - rows + tokens)[:, None], torch.arange(length, device=q.device)
            hidden = other > position
            if sight.window:
                hidden |= other < (
                    position // sight.window * sight.window if sight.chunked else position - sight.window + 1
                )
            query = q[row + tokens].float().transpose(0, 1).reshape(pairs, -1, q.shape[2])
            scores = (query @ key.mT).view(heads, -1, length).mul_(sight.scale).masked_fill_(hidden, -torch.inf)
            total = scores.logsumexp(2, keepdim=True)
            if sight.sinks is not None:
                total = total.logaddexp(sight.sinks.float()[:, None, None])
            weights = scores.sub_(total).exp_().view(pairs, -1, length)
            out[row + tokens] = (weights @ value).view(heads, len(tokens), -1).transpose(0, 1).to(q.dtype)
    return out
