"""Attention and sampling as loops that share no code with the package."""

import math

import torch


def attention(
    q, k, v, slots, keys, values, table, requests, *, decoding, window=0, chunked=False, sinks=None, cos=None, sin=None,
    q_gain=None, k_gain=None, eps=0.0,
):  # fmt: skip
    def turned(x, gain):
        if gain is not None:
            x = (x.double() / (x.double().square().mean(2, keepdim=True) + eps).sqrt() * gain).to(x.dtype)
        if cos is None:
            return x
        n, c, s = cos.shape[1], cos[:, None], sin[:, None]
        a, b = x[..., :n], x[..., n : 2 * n]
        return torch.cat([a * c - b * s, b * c + a * s, x[..., 2 * n :]], 2)

    q, k, group = turned(q, q_gain), turned(k, k_gain), q.shape[1] // k.shape[1]
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    for row, rows, length, first in requests.tolist():
        if not length:
            continue
        own, past = slice(row, row + rows), torch.arange(length - rows, device=q.device)
        place = table[first + past // keys.shape[2]], slice(None), past % keys.shape[2]
        key, value = (
            torch.cat([old[place], new[own]]).repeat_interleave(group, 1) for old, new in ((keys, k), (values, v))
        )
        other = torch.arange(length, device=q.device)
        position = other[length - rows :, None]
        seen = other <= position
        if window:
            seen &= other // window == position // window if chunked else position - other < window
        scores = (torch.einsum("thd,shd->hts", q[own], key) / 8).masked_fill(~seen, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(-1, rows, 1)], 2)
        out[own] = torch.einsum("hts,shd->thd", scores.softmax(2)[..., :length], value)
    return out


def exponential(index):
    z = index * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return -math.log1p(-((z >> 33) + 0.5) / 2**31)


def sampler(logits, settings, seeds, bias, seen, allowed):
    chosen = []
    for scores, own, seed in zip(logits.tolist(), settings.tolist(), seeds.tolist(), strict=True):
        temperature, k, p, min_p, repetition, frequency, presence, slot = own
        tables = zip(*(table[int(slot)].tolist() for table in (bias, seen, allowed)), strict=True) if slot >= 0 else ()
        for token, (more, times, free) in enumerate(tables):
            score = scores[token] + more
            score *= 1 if not times else repetition if score < 0 else 1 / repetition
            scores[token] = score - times // 2 * frequency - (times > 1) * presence if free else -math.inf
        top = max(scores)
        if not temperature:
            chosen.append(scores.index(top))
            continue
        weights = [math.exp((score - top) / temperature) for score in scores]
        ranked = sorted(weights, reverse=True)
        ranked = [weight for weight in ranked if not k or weight >= ranked[min(int(k), len(ranked)) - 1]]
        missing = p * sum(ranked)
        for least in ranked:
            if (missing := missing - least) <= 0 and p < 1:
                break
        tokens = [token for token, weight in enumerate(weights) if weight >= max(least, min_p)]
        chosen.append(max(tokens, key=lambda token: weights[token] / exponential(seed + token)))
    return torch.tensor(chosen, dtype=torch.int32, device=logits.device)
