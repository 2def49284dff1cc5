"""The rotary frequencies of a model, with its scaling for long contexts."""

import math
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat

from atb_py.errors import expect


class RopeConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True, defer_build=True)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: Annotated[float, Field(gt=1)] = 10000.0
    factor: Annotated[float, Field(gt=0, le=1 << 31)] | None = None
    original_max_position_embeddings: Annotated[int, Field(gt=0, le=1 << 31)]
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: float | None = None
    beta_fast: NonNegativeFloat | None = None
    beta_slow: NonNegativeFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    divisors: tuple[PositiveFloat, ...] | None = (
        None  # one for each frequency, which is how GGUF holds llama3's scaling
    )

    def _needed(self, name: str) -> float:
        value: float = getattr(self, name)
        expect(value, f"rope_scaling.{name}", f"a value, as rope_type is {self.rope_type}", value)
        return value

    def frequencies(self, width: int) -> torch.Tensor:
        """Radians for each position, [width / 2]. Made in fp32, as those that the models were trained with."""
        if self.divisors is None:
            return self._scaled(width)
        expect(len(self.divisors) == width // 2, "rope_scaling.divisors", width // 2, len(self.divisors))
        return self._scaled(width) / torch.tensor(self.divisors, dtype=torch.float32, device="cpu")

    def _scaled(self, width: int) -> torch.Tensor:
        base = 1 / self.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
        if self.rope_type == "default":
            expect(self.factor in (None, 1), "rope_scaling.rope_type", "linear, llama3 or yarn with a factor", "none")
            return base
        stretched = self._stretched_share(base, width)
        return base / self._needed("factor") * stretched + base * (1 - stretched)

    def _stretched_share(self, base: torch.Tensor, width: int) -> torch.Tensor:
        """0 for fast frequencies, which keep their pace; 1 for slow ones, which cover the longer context."""
        if self.rope_type == "linear":
            return torch.ones_like(base)
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * base / math.tau
            low, high = self._needed("low_freq_factor"), self._needed("high_freq_factor")
            return ((high - turns) / max(high - low, 1e-9)).clamp(0, 1)

        def pair_that_turns(times: float) -> float:
            return width / 2 * math.log(self.original_max_position_embeddings / (math.tau * times), self.rope_theta)

        first, last = pair_that_turns(self.beta_fast or 32), pair_that_turns(self.beta_slow or 1)
        first, last = (math.floor(first), math.ceil(last)) if self.truncate else (first, last)
        first, last = max(first, 0), min(last, width - 1)
        return ((torch.arange(len(base), device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)

    def amplitude(self) -> float:
        """YaRN also sharpens attention, by scaling both tables."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * max(math.log(self._needed("factor")), 0)
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth
