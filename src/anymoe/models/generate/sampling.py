"""How the next token is chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

_COLDEST = 1e-5  # dividing by less can overflow the logits, and chooses the best token anyway


@dataclass(frozen=True)
class Sampling:
    """None leaves a setting to the model's generation config."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def options(self, defaults: GenerationConfig, *, sample: bool = False) -> dict[str, Any]:
        """Keywords for `generate`. It is greedy at temperature 0, or unless `sample` or a setting asks otherwise."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.temperature is not None and self.temperature < _COLDEST:
            sample = False
        elif given.keys() - {"repetition_penalty"}:
            sample = True
        if not sample:
            return {"do_sample": False} | {name: given[name] for name in given.keys() & {"repetition_penalty"}}
        return {"do_sample": True, "top_k": defaults.top_k or 0} | given  # or transformers would keep the best 50


def count_penalty(prompt_tokens: int, frequency: float, presence: float) -> Callable[[Tensor, Tensor], Tensor]:
    """A logits processor for OpenAI's two penalties, which transformers lacks. They count the answer's tokens only."""

    def penalize(ids: Tensor, scores: Tensor) -> Tensor:
        answer = ids[:, prompt_tokens:]
        counts = scores.new_zeros(scores.shape).scatter_add_(1, answer, scores.new_ones(answer.shape))
        return scores - frequency * counts - presence * (counts > 0)

    return penalize
