"""Refuses a checkpoint before any weight is read: by its config, then by its headers, on the hub and on disk."""

from typing import Any

from transformers import PreTrainedConfig

from anymoe.limits import without_gc
from anymoe.models.checkpoint import sample
from anymoe.models.checkpoint.config import build_empty, check_generation_config, read_config, refuse_gguf
from anymoe.models.checkpoint.files import gather_weights, list_entries
from anymoe.models.checkpoint.fit import EXPERT, Destinations, check_fit
from anymoe.models.checkpoint.folder import Folder, blaming
from anymoe.models.checkpoint.hub import fetch_headers
from anymoe.models.checkpoint.manifest import Manifest
from anymoe.models.checkpoint.room import Room
from anymoe.models.checkpoint.schemes import Scheme, declared, find_scheme, read_modelopt_file
from anymoe.models.checkpoint.weight import Entry, Weight
from anymoe.models.private import get_model_conversion_mapping
from anymoe.nn.stacks import ADAPTER

_EXPANDED = ("fp8", "mxfp4")  # the methods that transformers can expand


class Judge:
    """Making one judges the config. `arguments` are those of `from_pretrained`.

    The methods take `by_parts`: whether anymoe is to read the experts one matrix at a time, in transformers' place.

    Attributes:
        scheme: how the files are packed.
        expands: whether the caller has asked transformers to expand them.
        loader: the class that opens the checkpoint.
        empty: its model on the meta device.
    """

    def __init__(self, folder: Folder, arguments: dict[str, Any], quantize: str | None = None) -> None:
        self._folder, self._arguments, self._quantize = folder, arguments, quantize
        self.config = config = read_config(folder, arguments)
        self.scheme, self.expands = _read_scheme(folder, config, arguments)
        self.loader, self.empty = build_empty(folder.name("config.json"), config, arguments["trust_remote_code"])
        if arguments.get("generation_config") is None:
            check_generation_config(folder)
        self._cut = _is_cut(folder, config, arguments)
        self._named = getattr(config, "transformers_weights", None)
        self._extra = type(config).extra_files

    @without_gc()
    def check_before_download(self, by_parts: bool) -> None:
        if self._folder.local:
            return
        room = Room(self.empty, self._cut)
        if entries := fetch_headers(self._folder, self._arguments, self._named, self._extra, room):
            self._check_sample(entries, by_parts, assemble=by_parts)
            self._check(entries, by_parts, assemble=by_parts)

    @without_gc()
    def check_files(self, by_parts: bool, assemble: bool = False) -> list[Weight]:
        """Downloads them, and returns their weights. If there are none, transformers says which files it looked for.

        With `assemble`, experts that `Manifest` will refuse may be refused here already.
        """
        folder, room = self._folder, Room(self.empty, self._cut)
        paths, index = folder.weights(self._arguments, self._named, room.index)
        if not paths:
            refuse_gguf(folder)
            return []
        pickled = not paths[0].endswith(".safetensors")
        if pickled and self._arguments.get("weights_only") is False:
            return []
        extra = [str(path) for path in map(folder.find, self._extra) if path]
        if not (entries := list_entries(paths + extra, index, room)):
            raise OSError(f"{paths[0]} holds no tensors, but must hold the model's weights")
        self._check_sample(entries, by_parts, assemble=assemble and not pickled)
        return self._check(entries, by_parts, assemble=False)

    def adapters_among(self, weights: list[Weight]) -> dict[str, Weight]:
        """What `add_adapters` made and `save_pretrained` wrote among the weights, by name in the model."""
        if not (found := [w for w in weights if is_adapter_key(w.name) and w.codes.path.endswith(".safetensors")]):
            return {}
        find = Destinations(self.empty, self._conversions(), False)
        return {key: weight for weight in found if (key := find(weight.name).target) not in find.state}

    def _conversions(self) -> list[Any]:
        return get_model_conversion_mapping(self.empty, self._arguments.get("key_mapping"))

    def _check_sample(self, entries: dict[str, Entry], by_parts: bool, assemble: bool) -> None:
        """Finds the faults of a large checkpoint sooner. Where each expert is a module, none stands for another."""
        if len(entries) >= sample.MANY and not any(map(EXPERT.search, self.empty.state_dict())):
            taken = sample.take_sample(entries)
            self._check(taken.entries, by_parts, assemble, taken)

    def _check(
        self, entries: dict[str, Entry], by_parts: bool, assemble: bool, taken: sample.Sample | None = None
    ) -> list[Weight]:
        source, weights = self._folder.source, gather_weights(entries, self.scheme)
        adapters = {weight.name for weight in self.adapters_among(weights).values()}
        plain = [weight for weight in weights if weight.name not in adapters] or weights
        check_fit(source, self.empty, plain, self._conversions(), by_parts=by_parts, cut=self._cut, sampled=bool(taken))
        if assemble:
            try:
                Manifest(self.empty, weights, self._conversions(), self._quantize, taken)
            except ValueError as error:
                raise ValueError(f"{source} {error}") from None
        return weights


def is_adapter_key(key: str) -> bool:
    return key.endswith(("_a", "_b", ".scale")) and key.split(".")[-2:-1] == [ADAPTER]


def _read_scheme(folder: Folder, config: PreTrainedConfig, arguments: dict[str, Any]) -> tuple[Scheme | None, bool]:
    with blaming(named := folder.name("config.json")):
        saved = declared(config)
    if not saved and (path := folder.find("hf_quant_config.json")):
        saved, named = read_modelopt_file(path), str(path)
    if not saved:
        return None, False
    dequantize = getattr(arguments.get("quantization_config"), "dequantize", False)
    with blaming(named):
        if dequantize and saved.get("quant_method") in _EXPANDED:
            return Scheme(saved["quant_method"]), True
        return find_scheme(saved), False


def _is_cut(folder: Folder, config: PreTrainedConfig, arguments: dict[str, Any]) -> bool:
    """Whether the caller's arguments, or a config of their own, ask for fewer layers than config.json has."""
    if "num_hidden_layers" in arguments:
        return True
    saved = folder.read("config.json") or {}
    text = saved["text_config"] if isinstance(saved.get("text_config"), dict) else saved
    layers, wanted = text.get("num_hidden_layers"), getattr(config.get_text_config(), "num_hidden_layers", None)
    return not saved or (isinstance(layers, int) and isinstance(wanted, int) and wanted < layers)
