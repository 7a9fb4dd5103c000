"""`anymoe export`: merges adapters, and quantizes or decodes, one layer at a time."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from anymoe.formats import Packed
from anymoe.formats.codes import find_format
from anymoe.models.checkpoint.assemble import Assembly
from anymoe.models.checkpoint.folder import Folder
from anymoe.models.checkpoint.weight import dense
from anymoe.models.export.adapters import Adapters, check_mergeable
from anymoe.models.export.encode import choose_scheme, encode
from anymoe.models.export.folder import check_free, copy_companions, whole_folder, write_config
from anymoe.models.export.layout import Layout, each_expert
from anymoe.models.export.schemes import Scheme, State
from anymoe.models.export.shards import write_shards
from anymoe.models.export.source import Source, find_base
from anymoe.models.interface import transposed

_FILE_BYTES = 2**32
_CPU = torch.device("cpu")


def convert(
    name: str,
    out: Path,
    adapters: Path | None = None,
    quantize: str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> list[str]:
    """Writes the folder, and returns what there is to say of it."""
    check_free(out := out.expanduser(), overwrite)
    folder, lora = find_base(name)
    merged = [os.path.expanduser(source) for source in (lora, adapters) if source]
    if lora and adapters:
        raise ValueError(f"{name} is a folder of adapters already, so --adapters must be left out")
    for each in merged:
        check_mergeable(each)
    source = Source(folder, trust_remote_code)
    layout = Layout(source.model)
    if quantize:
        _check_format(source, layout, quantize)
    source.open(by_parts=bool(quantize))
    conversion = _Conversion(source, layout, Adapters(source.empty(), source.adapters, merged), quantize)

    with torch.no_grad(), whole_folder(out, overwrite) as stage:
        tuned = [Folder(each, {}) for each in merged if not os.path.isfile(each)]
        has_tokenizer = copy_companions(folder, tuned, stage)
        layer = max(source.size(keys) for name, keys in source.layers.items() if name.endswith("."))
        write_shards(stage, conversion.states(), min(layer * source.dtype.itemsize, _FILE_BYTES))
        saved = folder.read("config.json") or {}
        write_config(stage, saved, source.dtype, layout.quantization_config(), conversion.untied)
        size = sum(path.stat().st_size for path in stage.glob("*.safetensors"))

    plain = _name(source.dtype)
    how = f"the routed experts in {quantize} and the rest in {plain}" if quantize else f"all weights in {plain}"
    notes = [f"Wrote {out}: {size / 1e9:.3g} GB, with {how}."]
    notes += [share.describe(*what) for what, share in conversion.survival.items() if share.update]
    if conversion.kept:
        notes.append(f"{conversion.kept} of {len(source.stacks)} stacks of experts kept their codes and scales.")
    if source.left_out:
        notes.append(f"Left out {len(source.left_out)} weights that the model does not use, as {min(source.left_out)}.")
    if not has_tokenizer:
        notes.append(f"{folder.source} has no tokenizer files, so neither has {out}.")
    return notes


def _check_format(source: Source, layout: Layout, quantize: str) -> None:
    multiple, name = find_format(quantize, "--quantize").multiple, source.folder.source
    if layout.blocks and quantize != "mxfp4":
        raise ValueError(
            f"--quantize is {quantize}, but must be mxfp4 or left out, since other tools read the experts of {name} "
            "in no other layout. For anymoe alone, call save_pretrained on what anymoe.load has quantized"
        )
    for key, module in layout.stacks.items():
        width = source.model.get_parameter(key).shape[1 if transposed(module) else 2]
        if width % multiple:
            raise ValueError(f"{name} has rows of {width} in {key}, but {quantize} needs a multiple of {multiple}")


@dataclass
class _Survival:
    """Sums of products over all weights that were updated."""

    update: float = 0
    along: float = 0
    error: float = 0

    def add(self, update: Tensor, moved: Tensor, error: Tensor) -> None:
        """`moved` is how the stored weights differ from those that would be stored without the update."""
        self.update += update.square().sum().item()
        self.along += (moved * update).sum().item()
        self.error += error.square().sum().item()

    def describe(self, weights: str, format: str) -> str:
        share, error = self.along / self.update, (self.error / self.update) ** 0.5
        return (
            f"The update to the {weights}: {share:.0%} survives in {format}, beside errors {error:.2g} times its size."
        )


class _Conversion:
    """Memory holds a layer's other weights and one expert, or one stack if the family stores them whole."""

    def __init__(self, source: Source, layout: Layout, adapters: Adapters, quantize: str | None) -> None:
        self.source, self.layout, self.adapters, self.quantize = source, layout, adapters, quantize
        self.device = torch.device("cuda") if torch.cuda.is_available() and quantize else _CPU
        self.survival: dict[tuple[str, str], _Survival] = defaultdict(_Survival)
        self.untied, self.kept = False, 0

    def states(self) -> Iterator[State]:
        source = self.source
        total = sum(map(source.size, source.layers.values()))
        with logging.tqdm(total=total, desc="Exporting", unit=" weights", unit_scale=True) as progress:
            for keys in source.layers.values():
                state, modules = self._others(keys), defaultdict(list)
                for key in keys:
                    if key in source.stacks:
                        modules[key.rpartition(".")[0]].append(source.stacks[key])
                for first, down in modules.values():
                    yield from self._experts([first, down], state)
                yield self.layout.plain(state)
                del state
                progress.update(source.size(keys))

    def _others(self, keys: list[str]) -> State:
        state = self.source.read(keys)
        merged = self.adapters.merge({key: value for key, value in state.items() if key not in self.layout.stacks})
        for key in state.keys() & self.layout.stacks.keys():
            turn = (lambda stack: stack.mT) if transposed(self.layout.stacks[key]) else (lambda stack: stack)
            if (saved := self.adapters.saved(key)) is not None:
                merged[key] = saved
            for b, a in self.adapters.factors(key):
                merged[key] = merged.get(key, state[key]).float() + turn(b @ a)
        for key, new in merged.items():
            old = state[key]
            state[key] = _finite(key, new.to(old.dtype))
            if old.is_floating_point():
                share, stored = self.survival["other weights", _name(self.source.dtype)], state[key].float()
                share.add(new - old.float(), stored - old.float(), stored - new)
        tied = {copied: original for copied, original in self.source.tied.items() if copied in state}
        if not all(state[copied].equal(state[original]) for copied, original in tied.items()):
            self.untied = True
            return state | {copied: state[copied].clone() for copied in tied}
        return {key: value for key, value in state.items() if key not in tied}

    def _experts(self, stacks: list[Assembly], state: State) -> Iterator[State]:
        """One module's. Stacks that the family stores whole go into `state`."""
        if self.quantize:
            scheme = choose_scheme(self.quantize, *stacks[1].shape[1:])
            kept, scheme = self._kept(stacks, scheme) or (None, scheme)
            for number, stack in enumerate(stacks):
                experts = kept[number] if kept else self._rounded(stack, scheme)
                yield from self.layout.experts(stack.name, experts, scheme)
            return
        for stack in stacks:
            if self.layout.is_apart(stack.name):
                yield from self.layout.experts(stack.name, self._rounded(stack, None), None)
                continue
            state[stack.name] = whole = torch.empty(stack.blank.shape, dtype=self.source.dtype, device=_CPU)
            for place, expert in zip(whole, self._rounded(stack, None), strict=True):
                place.copy_(expert.T if stack.transposed else expert)

    def _kept(self, stacks: list[Assembly], scheme: Scheme) -> tuple[list[Iterator[Packed]], Scheme] | None:
        """The experts as they are stored, if that will do: their maker may have calibrated them."""
        for stack in stacks:
            changed = self.adapters.factors(stack.name) or self.adapters.saved(stack.name) is not None
            if changed or stack.format != scheme.format:
                return None
        packed: list[Any] = [stack.read(slice(None), _CPU) for stack in stacks]
        first, down = (self.layout.schemes(stack.name, one) for stack, one in zip(stacks, packed, strict=True))
        common = [each for each in first if each in down and (each.strategy != "block" or each == scheme)]
        shared = (scales := packed[0].global_scales) is None or (scales == scales[:, :1]).all()  # by gate and up
        if not (common and shared):
            return None
        self.kept += len(stacks)
        return [each_expert(one) for one in packed], scheme if scheme in common else common[0]

    def _rounded(self, stack: Assembly, scheme: Scheme | None) -> Iterator[Any]:
        """Each expert with its update, quantized or else in the model's dtype."""

        def store(weight: Tensor) -> Any:
            return encode(weight, scheme) if scheme else weight.to(self.source.dtype)[None]

        factors, saved = self.adapters.factors(stack.name), self.adapters.saved(stack.name)
        for number in range(stack.shape[0]):
            old = stack.read(slice(number, number + 1), _CPU).to(self.device)
            old = old.mT if stack.transposed and isinstance(old, Tensor) else old
            new = old = _finite(stack.name, dense(old, torch.float32)[0])
            if saved is not None:
                new = (saved[number].T if stack.transposed else saved[number]).to(old)
            for b, a in factors:
                new = new + b[number].to(old) @ a[number].to(old)
            stored = store(new)
            if new is not old:
                after = _finite(stack.name, dense(stored, torch.float32)[0])
                share = self.survival["experts", self.quantize or _name(self.source.dtype)]
                share.add(new - old, after - dense(store(old), torch.float32)[0], after - new)
            yield stored.to(_CPU) if scheme else stored[0]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _finite(key: str, weight: Tensor) -> Tensor:
    if weight.is_floating_point() and not all(bound.isfinite() for bound in torch.aminmax(weight)):
        raise ValueError(f"{key} holds NaN or infinity, but must be finite")
    return weight
