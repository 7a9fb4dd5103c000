"""torchtitan's DeepSeek-V3 debug model for its own trainer, with expert parallelism, FSDP2 and its compiled regions.

    torchrun --nproc-per-node 4 -m torchtitan.train --module examples.titan.recipe --config debug \
        --override anymoe.torchtitan.experts --override anymoe.torchtitan.rms_norm

torchtitan's wheel has neither the text nor the tokenizer of its recipe. This one reads the bytes of Python's
documentation as it ships for `help()` (copyright Python Software Foundation, PSF License).
"""

import math
import os
from dataclasses import dataclass
from pydoc_data.topics import topics

from torchtitan.components.data import ConcatThenSplitPackingConfig, SingleDatasetConfig
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel

CONTEXT, END = 64, 256


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config: Config, *, tokenizer_path: str) -> None:
        super().__init__()
        self.eos_id = END

    def encode(self, text: str, **_: bool) -> list[int]:
        return [*text.encode(), END]

    def decode(self, tokens: list[int]) -> str:
        return bytes(token for token in tokens if token < END).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return END + 1


class Manual:
    def build(self) -> list[dict[str, str]]:
        return [{"text": text} for text in topics.values()]


def debug() -> Trainer.Config:
    """Two ranks share out the experts, and FSDP2 shards those over the pairs."""
    parallelism = ParallelismConfig(expert_parallel_degree=math.gcd(int(os.environ["WORLD_SIZE"]), 2))
    config = deepseek_v3_debugmodel(CONTEXT, parallelism=parallelism)
    config.training.disable_cuda_graphs = True  # or torchtitan refuses expert parallelism with any but its HybridEP
    config.training.num_tokens_per_microbatch_per_dp_rank = 2 * CONTEXT
    config.debug.seed = 0
    config.tokenizer, config.hf_assets_path = Bytes.Config(), "."
    text = SingleDatasetConfig(source=Manual(), processor=TextProcessor.Config())
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=text)
    return config
