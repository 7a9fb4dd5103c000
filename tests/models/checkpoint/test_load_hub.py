"""What cannot be opened is refused before its weights are downloaded, from a hub on loopback."""

import contextlib
import hashlib
import json
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import constants
from models.makers import SAMPLES, edit_config, edit_weights, write
from safetensors.torch import load_file

import anymoe
from anymoe.models.export.convert import convert

TOKENS = torch.arange(3, 19).view(2, 8)
COMMIT = "a" * 40
UP = "model.layers.0.mlp.experts.1.up_proj"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `folder` under any name. `sent` has the files that were asked for whole."""
    state = SimpleNamespace(folder=shutil.copytree(SAMPLES / "int4-gptq", tmp_path / "hub"), sent=[], ranges=True)
    state.asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, files = 200, {"X-Repo-Commit": COMMIT}, sorted(state.folder.iterdir())
            state.asked.append(self.path)
            path = state.folder / self.path.rpartition("/")[2]
            if "/tree/" in self.path:
                listed = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": COMMIT} for f in files]
                data = json.dumps(listed).encode()
            elif self.path.startswith("/api/"):
                data = json.dumps(
                    {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": f.name} for f in files]}
                ).encode()
            elif not path.exists():
                status, data, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
            else:
                headers["ETag"] = hashlib.sha1(data := path.read_bytes()).hexdigest()
                if not (part := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))):
                    state.sent += [path.name] * (self.command == "GET")
                elif state.ranges:
                    status, data = 206, data[: int(part[1]) + 1]
                elif state.ranges is None:
                    status, data = 416, b""
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def only_loopback(host, *more, **options):
        if host != "127.0.0.1":
            pytest.fail(f"it asks for {host}")
        return resolve(host, *more, **options)

    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # which keeps its first endpoint
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        state.load = lambda name="a/b", **more: anymoe.load(name, cache_dir=tmp_path / "cache", token=False, **more)
        yield state
        server.shutdown()


def weights_sent(hub):
    return [name for name in hub.sent if not name.endswith(".json")]


@pytest.mark.parametrize(("shards", "ranges"), [(1, True), (2, None)])
def test_a_good_checkpoint_is_downloaded_once_even_if_its_headers_are_withheld(hub, shards, ranges):
    write(hub.folder, load_file(hub.folder / "model.safetensors"), shards)
    hub.ranges = ranges
    assert hub.load()(TOKENS).logits.equal(anymoe.load(hub.folder)(TOKENS).logits)
    assert len(weights_sent(hub)) == shards


@pytest.mark.parametrize(
    ("changes", "arguments", "shards", "ranges", "message"),
    [
        ({f"{UP}.qweight": torch.zeros(32, 64).int()}, {}, 1, True, r"qweight is \[32, 64\] and must be \[16, 64\]"),
        ({f"{UP}.qzeros": None}, {}, 3, False, f"lacks {UP}.qzeros"),  # a mirror that knows no ranges
        ({"model.norm.weight": None}, {}, 2, True, "lacks weights: model.norm.weight"),
        ({}, {"quantize": "nvfp4"}, 1, True, "is already in int4"),
    ],
)
def test_faults_in_the_headers(hub, changes, arguments, shards, ranges, message):
    edit_weights(hub.folder, changes)
    write(hub.folder, load_file(hub.folder / "model.safetensors"), shards)
    hub.ranges = ranges
    with pytest.raises(ValueError, match=f"a/b .*{message}"):
        hub.load(**arguments)
    assert not weights_sent(hub)


def test_an_export_takes_every_file_from_the_revision_that_the_adapter_names(hub, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(anymoe.load(hub.folder), peft.LoraConfig(target_modules=["q_proj"]))
    vars(adapted.peft_config["default"]).update(base_model_name_or_path="a/b", revision="v1")
    adapted.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    convert(str(tmp_path / "tuned"), tmp_path / "out")
    assert weights_sent(hub) == ["model.safetensors"]
    assert not [path for path in hub.asked if "/main" in path or path.endswith("/a/b")]


def test_an_adapter_whose_model_is_in_another_working_directory(hub, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    adapted = peft.get_peft_model(anymoe.load("hub"), peft.LoraConfig(target_modules=["q_proj"]))
    adapted.save_pretrained("tuned", save_embedding_layers=False)
    (hub.folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"^hub, which .* has no config\.json"):
        anymoe.load("tuned")
    monkeypatch.chdir("tuned")
    with pytest.raises(
        FileNotFoundError, match=r"^hub, which .* is no folder in .*tuned, and was not found on the hub"
    ):
        hub.load(".")


def test_bitsandbytes(hub):
    edit_config(hub.folder, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(ValueError, match=r'bitsandbytes.* made from, with quantize="int4"'):
        hub.load()
    assert not weights_sent(hub)


@pytest.mark.parametrize("config", [True, False])
def test_gguf(hub, config):
    (hub.folder / "model.safetensors").rename(hub.folder / "model-Q4_K_M.gguf")
    if not config:
        (hub.folder / "config.json").unlink()
    for name in ("a/b-GGUF", "a/b-GGUF:Q4_K_M", hub.folder, hub.folder / "model-Q4_K_M.gguf"):
        with pytest.raises(OSError, match=r'does not read GGUF.* made from, with quantize="int4"'):
            hub.load(name)
    assert not weights_sent(hub)


def test_a_model_type_that_transformers_lacks_and_the_way_that_is_named(hub):
    edit_config(hub.folder, model_type="kimi_k9")
    with pytest.raises(ValueError, match=r"'kimi_k9', which transformers .* lacks.*Qwen3MoeConfig\.from_pre.*upgrade"):
        hub.load()
    assert not weights_sent(hub)
    model = hub.load(config=transformers.Qwen3MoeConfig.from_pretrained(hub.folder))
    assert model(TOKENS).logits.equal(anymoe.load(SAMPLES / "int4-gptq")(TOKENS).logits)
