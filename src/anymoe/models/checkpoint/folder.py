"""Finds a checkpoint's files, in a folder or on the hub, and judges each before transformers reads it."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from anymoe.limits import FILES, SETTINGS, read_json
from anymoe.models.checkpoint.schemes import ADVICE
from anymoe.models.private import cached_files, file_or_none

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_copies: list[tempfile.TemporaryDirectory[str]] = []  # until exit: offloaded weights and tokenizers go back to them


@contextmanager
def blaming(fault: str) -> Iterator[None]:
    """transformers meets a senseless field with whatever error its arithmetic gives, and names no file."""
    try:
        yield
    except (OSError, ImportError, MemoryError):
        raise
    except KeyError as error:  # an activation or a kind of rotary embedding, for instance
        raise ValueError(f"{fault}: it lacks or names {error}, which is required or unknown") from error
    except Exception as error:
        raise ValueError(f"{fault}: {error}") from error


class Folder:
    """A local folder or a hub name, with the arguments of `from_pretrained` that say where its files are."""

    def __init__(self, source: str, arguments: dict[str, Any]) -> None:
        if re.search(r"(?i)\.gguf$|gguf:", source) and not (os.path.isdir(source) or arguments.get("gguf_file")):
            raise OSError(f"{source} names a GGUF file, but anymoe does not read GGUF: {ADVICE}")
        if os.path.isfile(source):
            raise NotADirectoryError(f"{source} is a file, but must be the checkpoint's folder")
        self.source, self.local = source, os.path.isdir(source)
        if not self.local and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
            raise FileNotFoundError(f"{source!r} is neither a folder nor a hub name like 'owner/model'")
        self.hub_arguments = {key: arguments[key] for key in HUB_ARGUMENTS if key in arguments}
        self._subfolder = arguments.get("subfolder") or ""
        self._texts: set[Path] = set()

    def name(self, file: str) -> str:
        return os.path.join(self.source, self._subfolder, file)

    def find(self, file: str) -> Path | None:
        """Downloads it, if the hub has it."""
        if self.local:
            found = self.name(file) if os.path.isfile(self.name(file)) else None
        else:
            found = file_or_none(self.source, file, **self.hub_arguments)
        if found and file.endswith((".json", ".jinja", ".txt")) and "/" not in file:
            self._texts.add(Path(found))
        return Path(found) if found else None

    def read(self, file: str, limits: tuple[int, int] = SETTINGS) -> dict[str, Any] | None:
        return read_json(path, limits) if (path := self.find(file)) else None

    def weights(
        self, arguments: dict[str, Any], named: str | None, limits: tuple[int, int]
    ) -> tuple[list[str], Callable[[str], str | None]]:
        """The files that transformers will choose, and the one that their index gives for a key.

        `named` is the config's choice of file, and `limits` are the index's.
        """
        safe, variant = arguments["use_safetensors"], f".{arguments['variant']}" if arguments.get("variant") else ""
        kinds = [("model", ".safetensors")] * (safe is not False) + [("pytorch_model", ".bin")] * (not safe)
        names = [name for a, b in kinds for name in (f"{a}{variant}{b}", f"{a}{b}.index{variant}.json")]
        if named is not None:
            endings = tuple(b + more for _, b in kinds for more in ("", ".index.json"))
            names = [check_name(named, endings, self.name("config.json"))]
        for name in names:
            if path := self.find(name):
                if name.endswith(".json"):
                    return self._shards(path, ".safetensors" if ".safetensors.index" in name else ".bin", limits)
                return [str(path)], lambda key: None
        return [], lambda key: None

    def _shards(
        self, path: Path, ending: str, limits: tuple[int, int]
    ) -> tuple[list[str], Callable[[str], str | None]]:
        index = read_json(path, limits)
        places = index.get("weight_map")
        if not (places and isinstance(places, dict) and isinstance(index.get("metadata"), dict)):
            raise OSError(f"{path} is a damaged or incomplete index: it must have a metadata and a weight_map object")
        if set(map(type, places.values())) != {str}:
            raise OSError(f"{path} is a damaged index: its weight_map must give a file's name for each weight")
        if len(names := set(places.values())) > FILES:
            raise OSError(f"{path} lists {len(names):,} files, but must list at most {FILES:,}")
        paths = {}
        for name in sorted(names):
            paths[name] = self.name(check_name(name, (ending,), path))
            if self.local and not os.path.isfile(paths[name]):
                raise FileNotFoundError(f"{paths[name]} is missing, but {path.name} lists it")
        if not self.local:
            paths = dict(zip(paths, cached_files(self.source, list(paths), **self.hub_arguments), strict=True))
        return list(paths.values()), lambda key: paths.get(places.get(key))

    def readable(self) -> str:
        """What to give transformers. It reads only plain UTF-8, so if a file found so far is in another encoding or
        has a byte order mark, this is a temporary folder with a clean copy of that file and links to the others."""
        encodings = {}
        for path in self._texts:
            with path.open("rb") as file:
                if (encoding := json.detect_encoding(file.read(4))) != "utf-8":
                    encodings[path] = encoding
        if not encodings:
            return self.source
        _copies.append(temporary := tempfile.TemporaryDirectory(prefix="anymoe-"))
        (copy := Path(temporary.name, self._subfolder)).mkdir(parents=True, exist_ok=True)
        for path in next(iter(encodings)).parent.iterdir():
            if path in encodings:
                with blaming(f"{path} must be text"):
                    (copy / path.name).write_text(path.read_text(encodings[path]), "utf-8")
            else:
                (copy / path.name).symlink_to(path.absolute())
        return temporary.name


def check_name(name: Any, endings: tuple[str, ...], where: Path | str) -> str:
    """A name that one file gives for another. It is judged as written: the hub's cache links to files outside."""
    if isinstance(name, str) and name.endswith(endings):
        parts = PureWindowsPath(name)  # which knows both kinds of separator
        if not parts.anchor and ".." not in parts.parts:
            return name
    raise OSError(f"{where} names {name!r}, but must name a {endings[0]} file within its own folder")
