"""Picks the few experts that stand for all, since judging each of a large model's 300,000 tensors takes seconds."""

from collections import Counter, defaultdict
from typing import NamedTuple

from anymoe.models.checkpoint.weight import Entry

MANY = 20_000  # tensors, from which on a sample is judged first
_KINDS = 8  # of experts in a layer. Real checkpoints have one or two, and junk may have as many as there are experts
EXPERTS = ".experts."


class Sample(NamedTuple):
    entries: dict[str, Entry]
    others: dict[str, list[int]]  # the numbers of the experts that are left out, by what precedes EXPERTS in their keys


def take_sample(entries: dict[str, Entry]) -> Sample:
    """Of a layer's experts whose tensors are alike in name, type and shape, the first and the last. And all else."""
    sample, experts = Sample({}, defaultdict(list)), defaultdict(list)
    for key, dtype, shape, _, _ in entries.values():
        layer, _, rest = key.partition(EXPERTS)
        number, _, part = rest.partition(".")
        if not number.isdecimal():
            part, _, rest = rest.partition(".")  # some exports put the number second
            number, _, rest = rest.partition(".")
            part = f"{part}.*.{rest}"
        if number.isdecimal() and len(number) < 10:
            experts[layer, number].append((part, dtype, shape, key))
        else:
            sample.entries[key] = entries[key]
    alike = defaultdict(list)
    for (layer, number), tensors in experts.items():
        parts, dtypes, shapes, keys = zip(*tensors, strict=True)
        alike[layer, parts, dtypes, shapes].append((int(number), keys))
    kinds = Counter[str]()
    for (layer, *_), group in alike.items():
        group.sort()
        kinds[layer] += 1
        if kinds[layer] <= _KINDS:
            sample.entries.update((key, entries[key]) for key in group[0][1] + group[-1][1])
            group = group[1:-1]
        sample.others[layer] += [number for number, _ in group]
    return sample
