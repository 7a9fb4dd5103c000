"""Keeps `anymoe serve` busy with good requests, hang-ups and bad requests at once, on a tiny model with a small cache.

    python benchmarks/models/serve_soak.py [--minutes 10] [--out FILE]

Each good answer must be the one that its request got alone. The server's memory is printed every minute.
"""

import collections
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import typer

from anymoe.bench.measure import describe
from random_models import DEVICE, TINY, random_model
from serve import letters_tokenizer

BAD = [b"{", b'{"prompt": [999]}', b'{"prompt": [1], "max_tokens": 1000000}', b'{"prompt": [1], "top_p": "x"}']


def post(port, body, hang_up_after=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    try:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        if hang_up_after is not None:
            return time.sleep(hang_up_after)
        reply = connection.getresponse()
        return reply.status, [choice["text"] for choice in json.load(reply).get("choices", [])]
    finally:
        connection.close()


def request(dice):
    starts = random.Random(dice.randrange(4)).choices(range(256), k=dice.choice([0, 70, 200]))
    body = {"prompt": starts + dice.choices(range(256), k=dice.randint(1, 90)), "max_tokens": dice.randint(1, 24)}
    more = [{}, {"temperature": 1, "top_p": 0.9, "n": 2}, {"frequency_penalty": 1}, {"echo": True, "logprobs": 2}]
    return body | {"seed": dice.randrange(99)} | dice.choice(more)


def client(port, seed, known, until, counts):
    dice = random.Random(seed)
    while time.monotonic() < until:
        kind = dice.choice(["good", "good", "hang-up", "bad"])
        try:
            if kind == "good":
                body, expected = dice.choice(known)
                assert post(port, body) == expected
            elif kind == "bad":
                assert post(port, dice.choice(BAD))[0] == 400
            else:
                body = request(dice) | {"max_tokens": 400, "stream": dice.random() < 0.5}
                post(port, json.dumps(body), dice.random() / 2)
        except Exception:
            kind += ", lost"
        counts[seed][kind] += 1


def main(minutes: int = 10, out: Path | None = None):
    megabytes = []
    with tempfile.TemporaryDirectory() as folder:
        random_model(TINY | {"initializer_range": 0.2}).float().save_pretrained(folder)
        letters_tokenizer(256).save_pretrained(folder)
        command = [sys.executable, "-m", "anymoe", "serve", folder, "--port", "0", "--cache-tokens", "1024"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                port = int(next(found[1] for line in server.stderr if (found := re.search(r":(\d+)/v1", line))))
                threading.Thread(target=lambda: sys.stderr.writelines(server.stderr), daemon=True).start()
                bodies = [json.dumps(request(random.Random(seed))) for seed in range(60)]
                known, counts = (
                    [(body, post(port, body)) for body in bodies],
                    [collections.Counter() for _ in range(12)],
                )
                assert {status for _, (status, _) in known} == {200}
                until = time.monotonic() + 60 * minutes
                threads = [
                    threading.Thread(target=client, args=(port, seed, known, until, counts)) for seed in range(12)
                ]
                for thread in threads:
                    thread.start()
                for minute in range(1, minutes + 1):
                    time.sleep(60)
                    megabytes.append(round(psutil.Process(server.pid).memory_info().rss / 1e6))
                    print(f"minute {minute}: {megabytes[-1]} MB", flush=True)
                for thread in threads:
                    thread.join()
            finally:
                server.terminate()
    print(total := dict(sum(counts, collections.Counter())))
    if out:
        out.write_text(json.dumps(describe(DEVICE) | {"requests": total, "memory_mb": megabytes}) + "\n")
    sys.exit(any("lost" in kind for kind in total))


if __name__ == "__main__":
    typer.run(main)
