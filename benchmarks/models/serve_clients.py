"""Has lm-eval and LangChain use `anymoe serve`, and compares lm-eval's scores with those of its transformers back end.

    pip install "lm-eval[api]" langchain-openai
    python benchmarks/models/serve_clients.py [--model NAME]

The task is a few questions in a local file. Any GPU or a CPU will do.
"""

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import lm_eval
import torch
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a large onion"], "label": 0},
    {"text": "Two plus two makes", "choices": ["seventeen", "four"], "label": 1},
]


class City(BaseModel):
    """A city."""

    name: str
    in_europe: bool


def scores(back_end, arguments, file):
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = lm_eval.simple_evaluate(back_end, arguments, tasks=[task], batch_size=2, device=device, bootstrap_iters=0)
    return [tuple(score) for sample in results["samples"]["local"] for score in sample["filtered_resps"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    model = parser.parse_args().model
    os.environ["ANYMOE_API_KEY"] = os.environ["OPENAI_API_KEY"] = secrets.token_hex()
    os.environ["no_proxy"] = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))
    command = [sys.executable, "-m", "anymoe", "serve", model, "--port", "0"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
    ):
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+/v1", line)))
            (file := Path(folder, "questions.json")).write_text(json.dumps(QUESTIONS))
            arguments = {"model": model, "base_url": f"{url}/completions", "tokenizer_backend": "huggingface"}
            ours = scores("local-completions", arguments, file)
            chat = ChatOpenAI(model=model, base_url=url, temperature=0, max_tokens=64, timeout=900, max_retries=0)
            for method in ("json_schema", "function_calling"):
                city = chat.with_structured_output(City, method=method).invoke("What is the capital of France?")
                print(f"LangChain, {method}: {city!r}", flush=True)
                assert isinstance(city, City)
        finally:
            server.terminate()
            server.wait()
        theirs = scores("hf", {"pretrained": model}, file)
    for (served, greedy), (own, own_greedy) in zip(ours, theirs, strict=True):
        print(f"log-likelihood {served:9.4f} served, {own:9.4f} by transformers; greedy {greedy} and {own_greedy}")


if __name__ == "__main__":
    main()
