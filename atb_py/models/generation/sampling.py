"""Chooses the next token from a row of logits, by vLLM's rules: temperature, min-p, top-k and then top-p."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from atb_py.errors import AtbError
from atb_py.ops.sampling.choose import Draw

Logits = NDArray[np.float32]

_HOTTEST = 1e30  # within fp32


@dataclass(frozen=True)
class Sampling:
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 keep all
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self == _UNSET

    def as_draw(self, uniform: float) -> Draw:
        if self.greedy:
            return Draw()
        temperature, top_k = min(self.temperature or 1, _HOTTEST), min(max(self.top_k or 0, 0), 1 << 31)
        return Draw(temperature, self.min_p or 0, top_k, self.top_p or 1, uniform)

    def choose(self, logits: Logits, uniform: float) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        check_finite(logits[best])
        if self.greedy:
            return best
        ids, weights = self.candidates(logits, float(logits[best]))
        totals = weights.cumsum(dtype=np.float64)
        return int(ids[totals.searchsorted(uniform * totals[-1], side="right")])

    def candidates(self, logits: Logits, peak: float) -> tuple[NDArray[np.intp], Logits]:
        """The tokens that may be drawn, and their weights. Sorts only the few that could be among them."""
        if self.top_k and 0 < self.top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[ids]
        else:
            ids = np.arange(len(logits))
        weights = np.exp((logits - peak) / np.float32(max(self.temperature or 1, 1e-30)))
        if self.min_p:  # the likeliest token's weight is 1
            likely = weights >= np.float32(self.min_p)
            ids, weights = ids[likely], weights[likely]
        if self.top_p is None or self.top_p == 1:
            return ids, weights
        total = weights.sum(dtype=np.float64)
        # Tokens below this cannot, all together, make up the share that is cut off.
        heavy = np.flatnonzero(weights >= np.float32((1 - self.top_p) * total / len(weights) / 2))
        heavy = heavy[np.argsort(-weights[heavy])]
        kept = heavy[: weights[heavy].cumsum(dtype=np.float64).searchsorted(self.top_p * total) + 1]
        return ids[kept], weights[kept]


_UNSET = Sampling()


def check_finite(peak: float) -> None:
    if not math.isfinite(peak):
        raise AtbError(f"the model's logits hold {peak}: its weights are damaged, or its dtype too narrow")


def logprobs(logits: Logits, token: int, count: int) -> dict[int, float]:
    """Of the token, and then of the `count` likeliest, in order."""
    shifted = logits - logits.max()
    total = math.log(np.exp(shifted).sum(dtype=np.float64))
    likeliest = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    likeliest.sort(key=lambda other: (-shifted[other], other))
    return {other: float(shifted[other]) - total for other in (token, *likeliest)}
