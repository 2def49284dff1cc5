"""What changes the logits before a token is chosen: biases, and the penalties on tokens that have come before."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import Field

from atb_py.models.generation.sampling import Logits

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_MAX_BIAS = 1e30


@dataclass(frozen=True)
class Penalties:
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(le=_MAX_BIAS)]] = field(default_factory=dict)  # -inf bans a token


class Penalizer:
    """One sequence's. It touches only the tokens that have come, not the whole vocabulary."""

    def __init__(self, penalties: Penalties, prompt: Sequence[int]) -> None:
        self._penalties = penalties
        self._biased = np.array(list(penalties.logit_bias), np.intp)
        self._biases = np.array(list(penalties.logit_bias.values())).clip(-_MAX_BIAS).astype(np.float32)
        self._biases[self._biases <= np.float32(-_MAX_BIAS)] = -np.inf
        self._seen = np.unique(prompt)  # in the prompt or the answer
        self._counts = np.zeros(len(self._seen), np.float32)  # in the answer alone

    def apply(self, logits: Logits) -> None:
        penalties = self._penalties
        logits[self._biased] += self._biases
        seen, factor = logits[self._seen], np.float32(penalties.repetition_penalty)
        seen = np.where(seen > 0, seen / factor, seen * factor)
        seen -= np.float32(penalties.frequency_penalty) * self._counts
        logits[self._seen] = seen - np.float32(penalties.presence_penalty) * (self._counts > 0)

    def add(self, token: int) -> None:
        at = self._seen.searchsorted(token)
        if at == len(self._seen) or self._seen[at] != token:
            self._seen, self._counts = np.insert(self._seen, at, token), np.insert(self._counts, at, 0)
        self._counts[at] += 1
