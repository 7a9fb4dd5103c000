"""The routing that travels with each token to the ranks of its experts."""

import torch
from torch import Tensor


def pack_routing(ids: Tensor, weights: Tensor, held: int, ranks: int, slots: Tensor | None) -> tuple[Tensor, Tensor]:
    ids = ids.long().where((ids.long() >= 0) & (ids.long() < held * ranks), -1).int()
    owners, everyone = ids // held, torch.arange(ranks, dtype=torch.int32, device=ids.device)
    matches = owners[:, :, None] == everyone
    if slots is not None:
        slots += matches.sum((0, 1))
    if ranks <= ids.shape[1]:
        visits = everyone.where(matches.any(1), -1)
    else:
        visits = owners.masked_fill((owners[:, :, None] == owners[:, None, :]).tril_(-1).any(2), -1)
    return visits, torch.cat([ids, weights.float().contiguous().view(torch.int32)], 1)


def unpack_routing(routing: Tensor, received: Tensor | None, first: int) -> tuple[Tensor, Tensor]:
    ids, weights = (half.clone(memory_format=torch.contiguous_format) for half in routing.tensor_split(2, 1))
    if received is not None:
        ids[int(received.sum()) :], weights[int(received.sum()) :] = -1, 0
    return ids - first, weights.view(torch.float32)


def scatter_rows(rows: Tensor, places: Tensor, out: Tensor) -> Tensor:
    return out.index_copy_(0, places.long(), rows)
