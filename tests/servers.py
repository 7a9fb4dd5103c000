"""Runs a server on a thread of this process, on a free loopback port."""

import contextlib
import json
import socket
import threading
import urllib.request

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


@contextlib.contextmanager
def running(server, key="none"):
    openai = pytest.importorskip("openai")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            http = openai.DefaultHttpxClient(trust_env=False, verify=False)  # no TLS, so no certificates to load
            with openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=http) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


def send(client, path, body=None, **headers):
    """The status and the text, for what the client itself would not send."""
    body = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    url = f"http://127.0.0.1:{client.base_url.port}{path}"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"} | headers)
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPHandler())
    with opener.open(request, timeout=60) as response:
        return response.status, response.read().decode()


def byte_tokenizer(template, special, plain=()):
    """A token for each byte, and then these. The first special one ends an answer."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    tokens.pre_tokenizer, tokens.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokens.add_special_tokens(list(special))
    tokens.add_tokens([AddedToken(text, normalized=False) for text in plain])
    return PreTrainedTokenizerFast(tokenizer_object=tokens, chat_template=template, eos_token=special[0])
