"""Compares the files' headers with the model that the config describes, before any weight is read.

transformers allocates and fills with random numbers what it does not find, and drops what it does not expect.
"""

import copy
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from anymoe.models.checkpoint.schemes import UNUSED_KEYS
from anymoe.models.checkpoint.weight import Weight
from anymoe.models.interface import projections
from anymoe.models.patch import find_experts
from anymoe.models.private import (
    IGNORED_IF_MISSING,
    IGNORED_IF_STORED,
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from anymoe.nn.stacks import ADAPTER

_QUANTIZER_KEY = re.compile(r"[._](scales?|scale_inv|scale_2|packed|blocks|qweight|qzeros|zero_point|g_idx)$")
_LEARNED = re.compile(r"[._](weight|bias|proj)$")  # unlike the buffers and notes that tools leave in files
_LAYER = re.compile(r"(.*?)\.(\d+)\.")
EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_DRAFTING = re.compile(r"\b(eh_proj|enorm|hnorm|mtp)\b")  # parts of a layer for multi-token prediction
_DRAFTING_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


class Destination(NamedTuple):
    """Where in the model a weight of the files goes, and by which conversion."""

    target: str
    converter: Any
    pattern: str | None


class Destinations:
    """Finds them as transformers does. `by_parts` adds the names of experts that only we read."""

    def __init__(self, model: Any, conversions: list[Any], by_parts: bool) -> None:
        self.state, self._prefix = model.state_dict(), model.base_model_prefix
        self._renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._stacked: dict[str, Destination] = {}  # by a name without its expert's number
        self._numbered = any(map(EXPERT.search, self.state))
        modules = find_experts(model).values() if by_parts else ()
        if modules and all(getattr(module, "is_concatenated", True) for module in modules):
            # Quantizing tools work on `nn.Linear`s, and so write these names even for families that store stacks.
            gated = all(getattr(module, "has_gate", True) for module in modules)
            for names in (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")):  # the second for Granite in vLLM
                gate, up, down = (rf"\.experts\.\d+\.{name}\.weight$" for name in names)
                stack, join = MergeModulelist(0), Concatenate(1)
                first = (
                    ([gate, up], ".experts.gate_up_proj", [stack, join]) if gated else (up, ".experts.up_proj", [stack])
                )
                self._converters += [WeightConverter(*first), WeightConverter(down, ".experts.down_proj", [stack])]

    def __call__(self, name: str) -> Destination:
        """A large model has 100,000 names, but all experts of a stack go the same way, or all go nowhere."""
        if not (found := self._stacked.get(like := EXPERT.sub("*", name))):
            found = self._find(name)
            if like != name and not (self._numbered and EXPERT.search(found.target)):
                self._stacked[like] = found
        return found

    def _find(self, name: str) -> Destination:
        target, pattern = rename_source_key(name, self._renamings, self._converters, self._prefix, self.state)
        if target not in self.state and name in self.state:
            return Destination(name, None, None)
        return Destination(target, next((c for c in self._converters if pattern in c.source_patterns), None), pattern)


_Group = list[tuple[Weight, Destination]]


def check_fit(
    source: str, model: Any, weights: list[Weight], conversions: list[Any], *, by_parts: bool, cut: bool, sampled: bool
) -> None:
    """Refuse files that do not hold this model. `Manifest` judges quantized weights, and the experts if `by_parts`.

    Args:
        cut: whether the caller has asked for fewer layers than the checkpoint has.
        sampled: whether most experts are left out, so that their stacks' shapes cannot be known.
    """
    find = Destinations(model, conversions, by_parts)
    experts = {f"{name}.{part}" for name, module in find_experts(model).items() for part in projections(module)}
    groups: dict[str, _Group] = defaultdict(list)
    for weight in weights:
        destination = find(weight.name)
        groups[destination.target].append((weight, destination))

    shapes: dict[str, Any] = dict.fromkeys(experts if by_parts else ())  # None where it is not ours to compare
    known: dict[Any, Any] = {}
    for target, group in groups.items():
        if target in find.state and target not in shapes:
            if sampled and any(EXPERT.search(weight.name) for weight, _ in group):
                shapes |= _unknown(target, group)
                continue
            try:
                shapes |= _converted(model, target, find.state[target].shape, group, known)
            except ValueError as error:
                raise ValueError(f"{source} {error} (see {_file(group)} and config.json)") from error

    for copied, original in model.all_tied_weights_keys.items():  # either name may be the stored one
        if copied in shapes:
            shapes.setdefault(original, None)
    tied = {copied for copied, original in model.all_tied_weights_keys.items() if original in shapes}
    spare = {weight.name for weight in gptq_biases(weights)}
    unexpected = [key for key, group in groups.items() if key not in find.state and group[0][0].name not in spare]
    by_design = [*(getattr(model, IGNORED_IF_STORED) or ()), *[UNUSED_KEYS] * bool(weights[0].scheme)]
    unexpected = _except(unexpected, by_design)
    report = {
        "missing_keys": _except(find.state.keys() - shapes.keys() - tied, getattr(model, IGNORED_IF_MISSING)),
        "unexpected_keys": unexpected,
        "dropped_keys": [] if cut else _dropped(model, unexpected),
        "mismatched_keys": [
            (key, shape, find.state[key].shape)
            for key, shape in shapes.items()
            if shape is not None and key in find.state and shape != find.state[key].shape
        ],
    }
    check_report(source, report, {target: _file(group) for target, group in groups.items()})


def gptq_biases(weights: list[Weight]) -> list[Weight]:
    """Some GPTQ tools give a bias of zeros to every layer that has none."""
    if not ((scheme := weights[0].scheme) and scheme.has_qweights):
        return []
    names = {weight.name.removesuffix("weight") + "bias" for weight in weights if ".qweight" in weight.entries}
    return [weight for weight in weights if weight.name in names]


def _unknown(target: str, group: _Group) -> dict[str, Any]:
    """No shape for each weight of the model that the group makes."""
    names = converter.target_patterns if (converter := group[0][1].converter) else [target]
    return dict.fromkeys(target.replace(names[0], name) for name in names)


def _converted(model: Any, target: str, needed: torch.Size, group: _Group, known: dict[Any, Any]) -> dict[str, Any]:
    """The shapes that these weights will have in the model. `known` saves converting each layer's again."""
    converter, unknown = group[0][1].converter, _unknown(target, group)
    if any(weight.scheme and weight.quantized for weight, _ in group):
        return unknown
    if not converter:
        return {target: group[-1][0].shape}

    group = sorted(group, key=lambda pair: (len(pair[0].name), pair[0].name))  # expert 9 before expert 10
    numbers = defaultdict(set)
    for weight, destination in group:
        if number := EXPERT.search(weight.name):
            numbers[destination.pattern].add(int(number[0]))
    if len(unknown) == 1 and (key := (id(converter), needed, *((d.pattern, w.shape) for w, d in group))) in known:
        shapes = {target: known[key]}
    else:
        converter = copy.deepcopy(converter)
        for weight, destination in group:
            converter.add_tensor(target, weight.name, destination.pattern, torch.empty(weight.shape, device="meta"))
        try:
            values = converter.convert(target, model=model, config=model.config)
        except Exception as error:
            if "meta" in str(error).lower():  # it needs the values, so this is left for transformers to find
                return unknown
            raise ValueError(f"has weights that do not fit together in {target}: {error}") from error
        shapes = {name: (value[0] if isinstance(value, list) else value).shape for name, value in values.items()}
        if len(unknown) == 1:
            known[key] = shapes.get(target)
    for found in numbers.values():  # transformers stacks them in order, whatever their numbers
        if max(found) >= len(found) and shapes.get(target) == needed:
            raise ValueError(f"lacks weights: expert {min(set(range(len(found))) - found)} of {target}")
    return shapes


def _file(group: _Group) -> str:
    return os.path.basename(next(iter(group[0][0].entries.values())).path)


def _except(keys: Iterable[str], patterns: Iterable[str] | None) -> list[str]:
    either = re.compile("|".join(f"({pattern})" for pattern in patterns or ()) or "(?!)")
    return [key for key in keys if not either.search(key)]


def _dropped(model: Any, unexpected: list[str]) -> list[str]:
    """Those that belong to the model's layers, unlike another task's head or the layers for drafting tokens."""
    lists = {name: len(module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    # A checkpoint and the class that opens it may differ by the base model's prefix.
    prefix, text = f"{model.base_model_prefix}.", model.config.get_text_config(decoder=True)
    lists = {name.removeprefix(prefix): length for name, length in lists.items()}
    spare = max(count if isinstance(count := getattr(text, name, 0), int) else 0 for name in _DRAFTING_LAYERS)
    layers = defaultdict(list)
    for key in unexpected:
        if (match := _LAYER.match(key.removeprefix(prefix))) and match[1] in lists:
            layers[match[1], int(match[2]) - lists[match[1]]].append(key)
    return [
        key
        for (_, beyond), keys in layers.items()
        if beyond < 0 or not (beyond < spare or any(map(_DRAFTING.search, keys)))
        for key in keys
        if _LEARNED.search(key) and not re.search(UNUSED_KEYS, key)
    ]


def check_report(source: str, report: dict[str, Any], files: dict[str, str] | None = None) -> None:
    """Raise the first fault in a report like `from_pretrained`'s. `files` says where each weight is stored."""
    unexpected = report["unexpected_keys"]
    faults: dict[str, dict[str, str]] = {
        "holds adapters, which must be in a file of their own, as anymoe.nn.save_adapters writes it": {
            key: "" for key in unexpected if key.endswith(f".{ADAPTER}.down_a")
        },
        "has quantized weights that its config does not declare": {
            key: "" for key in unexpected if _QUANTIZER_KEY.search(key)
        },
        "has weights of the wrong shape": {
            key: f" is {list(got)} and must be {list(needed)}" for key, got, needed in report["mismatched_keys"]
        },
        "lacks weights": dict.fromkeys(report["missing_keys"], ""),
        "has weights that its config leaves out of the model": dict.fromkeys(report.get("dropped_keys", ()), ""),
    }
    for fault, details in faults.items():
        if keys := sorted(details):
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            see = " and ".join(filter(None, ((files or {}).get(keys[0]), "config.json")))
            raise ValueError(f"{source} {fault}: {', '.join(key + details[key] for key in keys[:3])}{more} (see {see})")
