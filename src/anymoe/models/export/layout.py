"""Gives a model's weights the names that its family's checkpoints have, and keeps count for the config."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from anymoe.formats import Packed
from anymoe.models.export.schemes import Scheme, State, declare, exact_schemes, stored
from anymoe.models.interface import projections
from anymoe.models.overriding import replaced
from anymoe.models.patch import find_experts
from anymoe.models.private import CONVERSIONS, revert_weight_conversion

UNCONVERTED = (AttributeError, KeyError, RuntimeError, ValueError)  # from a conversion that lacks some of its weights
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_GRANITE = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # the engines load Granite as they do Mixtral
_GPT_OSS = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def each_expert(stack: Packed) -> Iterator[Packed]:
    return (stack.select(slice(number, number + 1)) for number in range(stack.shape[0]))


class Layout:
    """Quantized experts are stored one matrix at a time, as compressed-tensors has it.

    Attributes:
        stacks: the module of each stack of experts, by the stack's key.
        blocks: whether gate and up alternate, as in gpt-oss, whose own layout is then the only one that is read.
    """

    def __init__(self, model: Any, experts: dict[str, int] | None = None) -> None:
        """`experts` says how many there are in the modules that hold only a share."""
        self._model = model
        modules: dict[str, Any] = find_experts(model)
        self.stacks = {f"{name}.{part}": module for name, module in modules.items() for part in projections(module)}
        self.blocks = not all(getattr(module, "is_concatenated", True) for module in modules.values())
        self._quantized: dict[str, Scheme] = {}
        self._plain: list[str] = []
        counts = {name: module.down_proj.shape[0] for name, module in modules.items()} | (experts or {})
        self._apart = self._find_names({key: counts[key.rpartition(".")[0]] for key in self.stacks})

    def revert(self, state: State) -> State:
        """As transformers would save a new model, whatever layout this one was read from."""
        with replaced(self._model, **{CONVERSIONS: None}):
            return revert_weight_conversion(self._model, state)

    def plain(self, state: State) -> State:
        """Weights that are not quantized, under their stored names."""
        return self._count(self.revert(state))

    def is_apart(self, key: str) -> bool:
        """Whether the family stores this stack one matrix at a time even when it is not quantized."""
        return key in self._apart

    def schemes(self, key: str, packed: Packed) -> list[Scheme]:
        """Those in which this stack, or this linear layer's weight, can be stored as it is."""
        if self.blocks:
            return exact_schemes(packed) if key in self.stacks and packed.format == "mxfp4" else []
        if key in self.stacks:
            return exact_schemes(packed, len(_PARTS[key.rpartition(".")[2]]))
        return exact_schemes(packed) if self._name(key, packed.shape[1:]) else []

    def linear(self, key: str, packed: Packed, scheme: Scheme) -> State:
        return self._matrix(self._name(key, packed.shape[1:]) or key, packed, scheme)

    def experts(self, key: str, experts: Iterable[Any], scheme: Scheme | None) -> Iterator[State]:
        """Takes each expert of a stack as a `Packed` [1,N,K] or, with no scheme, as a tensor [N,K]."""
        if self.blocks:
            [name], held = self.revert({key: torch.empty(0)}), list(experts)
            codes, scales = torch.cat([one.codes for one in held]), torch.cat([one.scales for one in held])
            self._quantized[name] = Scheme("mxfp4", "group", 32)
            yield {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
            return
        like = None if key in self._apart else self._made_up(key)
        for number, expert in enumerate(experts):
            names = self._apart[key][number] if like is None else [name.format(number) for name in like]
            if scheme is None:
                yield self._count(dict(zip(names, expert.chunk(len(names)), strict=True)))
                continue
            height = expert.shape[1] // len(names)
            for part, name in enumerate(names):
                yield self._matrix(name, expert.select(rows=slice(part * height, (part + 1) * height)), scheme)

    def quantization_config(self) -> dict[str, Any] | None:
        """For all that has passed through."""
        if not self._quantized:
            return None
        if self.blocks:
            return {"quant_method": "mxfp4", "modules_to_not_convert": _GPT_OSS}
        return declare(self._quantized, self._plain)

    def _matrix(self, name: str, matrix: Packed, scheme: Scheme) -> State:
        self._quantized[layer := name.removesuffix(".weight")] = scheme
        return {f"{layer}.{part}": tensor for part, tensor in stored(matrix, scheme).items()}

    def _count(self, state: State) -> State:
        for name, tensor in state.items():
            if tensor.ndim == 3 and (stack := re.match(r"(.*)\.(experts\.\w+|\w+_linear\.weight)$", name)):
                self._plain.append(f"{stack[1]}.experts.0.down_proj")
            elif tensor.ndim > 1 and name.endswith(".weight"):
                self._plain.append(name.removesuffix(".weight"))
        return state

    def _name(self, key: str, shape: torch.Size) -> str | None:
        """A linear layer's, unless the family splits, joins or reorders its weight."""
        blank = torch.empty(shape, device="meta")
        try:
            [(name, value)] = self.revert({key: blank}).items()
        except UNCONVERTED:
            return None
        return name if value is blank and name.endswith(".weight") else None

    def _made_up(self, key: str) -> list[str]:
        """Where the family stores stacks: the names of an `nn.Linear` for each matrix, as quantizing tools write."""
        module, _, attribute = key.rpartition(".")
        [name] = self.revert({f"{module}.@": torch.empty(0)})
        parts = [_GRANITE[part] if ".block_sparse_moe." in name else part for part in _PARTS[attribute]]
        return [name.replace("@", f"{{}}.{part}.weight") for part in parts]

    def _find_names(self, counts: dict[str, int]) -> dict[str, list[list[str]]]:
        """By stack, expert and part. Each matrix is stood in for by 2x2 copies of a number, and found by it."""
        numbers, total = {}, 0
        for key, count in counts.items():
            size = count * len(_PARTS[key.rpartition(".")[2]])
            numbers[key], total = torch.arange(total, total + size, device="cpu").view(count, -1), total + size
        probes = {key: grid.repeat_interleave(2, 1)[..., None].repeat(1, 1, 2) for key, grid in numbers.items()}
        try:
            names = {int(value[0, 0]): name for name, value in self.revert(probes).items() if _is_matrix(name, value)}
            return {key: [[names[number] for number in row] for row in grid.tolist()] for key, grid in numbers.items()}
        except UNCONVERTED:
            return {}


def _is_matrix(name: str, value: Tensor) -> bool:
    return value.shape == (2, 2) and name.endswith(".weight")
