"""Fetches only the headers of a checkpoint on the hub, so that it can be refused before its weights are downloaded."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_url, is_offline_mode, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers

from anymoe.limits import FILES, HEADER_BYTES
from anymoe.models.checkpoint.folder import Folder, check_name
from anymoe.models.checkpoint.room import Room
from anymoe.models.checkpoint.weight import Entry


def fetch_headers(
    folder: Folder, arguments: dict[str, Any], named: str | None, extra: Sequence[str], room: Room
) -> dict[str, Entry]:
    """The tensors by key. Empty if nothing is to be downloaded, or if the hub does not give every header: the download
    then meets the same fault, and names it. `named` is the config's choice of file, and `extra` are the family's."""
    if folder.local or arguments.get("local_files_only") or is_offline_mode() or arguments["use_safetensors"] is False:
        return {}
    prefix = f"{subfolder}/" if (subfolder := arguments.get("subfolder")) else ""
    place = {name: arguments.get(name) for name in ("cache_dir", "revision")}
    names = _file_names(folder, arguments.get("variant"), named, room)
    if all(isinstance(try_to_load_from_cache(folder.source, prefix + name, **place), str) for name in names):
        return {}

    def fetch(name: str) -> tuple[int, list[Entry]] | None:
        url = hf_hub_url(folder.source, prefix + name, revision=place["revision"])
        try:
            header = _read_header(url, arguments.get("token"))
            tensors = ((key, tensor) for key, tensor in json.loads(header).items() if key != "__metadata__")
            return len(header), [
                Entry(key, str(tensor["dtype"]), tuple(map(int, tensor["shape"])), folder.name(name), None)
                for key, tensor in tensors
            ]
        except Exception:  # each release of the hub's client has errors of another library
            return None

    entries: dict[str, Entry] = {}
    pool = ThreadPoolExecutor(8)
    try:
        for name, found in zip([*names, *extra], pool.map(fetch, [*names, *extra]), strict=True):
            if found:
                room.take_header(folder.name(name), found[0])
                room.take_tensors(folder.name(name), [entry.key for entry in found[1]])
                entries |= {entry.key: entry for entry in found[1]}
            elif name not in extra:
                return {}
    finally:
        pool.shutdown(cancel_futures=True)
    return entries


def _file_names(folder: Folder, variant: str | None, named: Any, room: Room) -> list[str]:
    """Empty where `Folder.weights` will refuse the config or the index."""
    variant = f".{variant}" if variant else ""
    single, index = f"model{variant}.safetensors", f"model.safetensors.index{variant}.json"
    if named is not None:
        if not str(named).endswith((".safetensors", ".safetensors.index.json")):
            return []
        single = index = check_name(named, (".safetensors", ".json"), folder.name("config.json"))
    if not index.endswith(".json") or (saved := folder.read(index, room.index)) is None:
        return [single]
    places = saved.get("weight_map")
    names = set(map(str, places.values())) if isinstance(places, dict) else set()
    return [check_name(name, (".safetensors",), folder.name(index)) for name in sorted(names)] * (len(names) <= FILES)


def _read_header(url: str, token: str | bool | None) -> bytes:
    """As a stream that we leave early, since a mirror may ignore the range and send the whole file."""
    headers, data = build_hf_headers(token=token) | {"Range": f"bytes=0-{HEADER_BYTES + 7}"}, bytearray()
    with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        response.raise_for_status()
        for chunk in response.iter_bytes(1 << 16):
            data += chunk
            if (size := int.from_bytes(data[:8], "little")) > HEADER_BYTES or len(data) >= 8 + size:
                break
    return bytes(data[8 : 8 + size])
