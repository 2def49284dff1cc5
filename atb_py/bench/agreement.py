"""Checks an engine's greedy text before it is timed, so that a broken export cannot win."""

from functools import cache

import torch

from atb_py.bench.engines import Engine
from atb_py.errors import AtbError
from atb_py.models.llm import LLM

# Two, so that an engine which mixes up a batch is caught.
_PROMPTS = ("The three largest cities of France are", "Water boils at a temperature of about")
_STEPS = 5

# Rounding may turn a near tie, and the texts then part. So each of the engine's tokens must be our best after the
# engine's own text, to within so many standard deviations of our logits. A random token is about five below.
# At 4 bits engines differ more: in how they round the weights, or for Q4_K_M the activations.
_TOLERANCES, _TOLERANCE_AT_4_BITS = {"16-bit": 0.1, "int8": 0.4, "Q8_0": 0.4}, 1.5


class Judge:
    def __init__(self, llm: LLM, weights: str) -> None:
        self._llm, self._tolerance = llm, _TOLERANCES.get(weights, _TOLERANCE_AT_4_BITS)
        self._logits = cache(llm.logits)  # most engines write the same text
        prompts = [llm._prompts.token_ids(prompt) for prompt in _PROMPTS]
        self.prompts = [prompt[: min(map(len, prompts))] for prompt in prompts]

    def check(self, name: str, engine: Engine) -> None:
        tokens = engine.prefill(self.prompts, _STEPS).tokens + engine.decode(_STEPS).tokens
        if len(tokens) != (count := len(self.prompts) * (1 + _STEPS)):
            raise AtbError(f"{name} wrote {len(tokens)} tokens, not {count}")
        for sequence, prompt in enumerate(self.prompts):
            self._check_text(name, prompt, tokens[sequence :: len(self.prompts)])

    def _check_text(self, name: str, prompt: list[int], tokens: list[int]) -> None:
        logits = self._logits((*prompt, *tokens[:-1]))[-len(tokens) :]
        if not (gap := shortfall(logits, tokens)) <= self._tolerance:
            text = self._llm._text.decode(prompt + tokens)
            raise AtbError(f"{name} wrote {text!r}, with a token {gap:.2f} standard deviations below our best")


def shortfall(logits: torch.Tensor, tokens: list[int]) -> float:
    """How far the worst of the tokens lies below the top of its row."""
    return float(((logits.amax(1) - logits[range(len(tokens)), tokens]) / logits.std(1)).max())
