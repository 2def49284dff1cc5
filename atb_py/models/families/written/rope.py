"""The rotary frequencies of a model, with its scaling for long contexts."""

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from atb_py.errors import expect
from atb_py.models.families.limits import MAX_LENGTH
from atb_py.models.families.rope_keys import check_unread

_Type = Literal["default", "linear", "llama3", "yarn"]
_Factor = Annotated[float, Field(ge=1 / MAX_LENGTH, le=MAX_LENGTH)]
_Scale = Annotated[float, Field(ge=0, le=MAX_LENGTH)]
_NEEDS = {"linear": ("factor",), "llama3": ("factor", "low_freq_factor", "high_freq_factor")}


def is_written(raw: Mapping[str, Any]) -> bool:
    """Whether RopeConfig has the config's type of rope."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters")
    return not isinstance(given, Mapping) or _type_of(given) in get_args(_Type)


def _type_of(given: Mapping[str, Any]) -> Any:
    return given.get("rope_type") or given.get("type") or "default"


def rope_fields(raw: Mapping[str, Any], default_theta: float) -> dict[str, Any]:
    """Older configs have rope_theta and rope_scaling, and call rope_type `type`; newer ones have rope_parameters."""
    older, newer = raw.get("rope_scaling") or {}, raw.get("rope_parameters") or {}
    for name, given in (("rope_scaling", older), ("rope_parameters", newer)):
        expect(isinstance(given, Mapping), name, "an object", reprlib.repr(given))
    fields = {name: value for name, value in (older or newer).items() if value is not None}
    fields["rope_type"] = kind = _type_of(fields)
    read = RopeConfig.model_fields.keys() - ({"factor"} if kind == "default" else set())
    check_unread({name: value for name, value in fields.items() if name not in read})
    for name in _NEEDS.get(kind, ()):
        expect(name in fields, f"the rope's {name}", f"a value, as rope_type is {kind}", "none")
    fields.setdefault("rope_theta", raw.get("rope_theta", default_theta))
    longest, trained = raw["max_position_embeddings"], "original_max_position_embeddings"
    fields[trained] = raw.get(trained) or fields.get(trained, longest)
    if kind == "yarn" and "factor" not in fields:
        with suppress(ArithmeticError, TypeError):  # validation names the length that is no number
            fields["factor"] = longest / fields[trained]
    return fields


class RopeConfig(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True, defer_build=True)

    rope_type: _Type
    rope_theta: Annotated[float, Field(gt=1)]
    factor: _Factor = 1.0
    original_max_position_embeddings: Annotated[int, Field(gt=0, le=MAX_LENGTH)]
    low_freq_factor: _Factor = 1.0
    high_freq_factor: _Factor = 1.0
    attention_factor: _Scale | None = None
    beta_fast: _Scale = 0  # 0 is YaRN's own
    beta_slow: _Scale = 0
    mscale: _Scale = 0
    mscale_all_dim: _Scale = 0
    truncate: bool = True
    divisors: tuple[PositiveFloat, ...] | None = None  # one for each frequency: GGUF's form of llama3's scaling

    def frequencies(self, width: int) -> torch.Tensor:
        """Radians for each position, [width / 2]. Made in fp32, as those that the models were trained with."""
        scaled = self._scaled(width)
        return scaled / torch.tensor(self.divisors, dtype=torch.float32, device="cpu") if self.divisors else scaled

    def _scaled(self, width: int) -> torch.Tensor:
        base = 1 / self.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)
        if self.rope_type == "default":
            return base
        stretched = self._stretched_share(base, width)
        return base / self.factor * stretched + base * (1 - stretched)

    def _stretched_share(self, base: torch.Tensor, width: int) -> torch.Tensor:
        """0 for fast frequencies, which keep their pace; 1 for slow ones, which cover the longer context."""
        if self.rope_type == "linear":
            return torch.ones_like(base)
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * base / math.tau
            low, high = self.low_freq_factor, self.high_freq_factor
            return ((high - turns) / max(high - low, 1e-9)).clamp(0, 1)

        def pair_that_turns(times: float) -> float:
            log_pace = math.log(self.original_max_position_embeddings / math.tau) - math.log(times)
            return width / 2 * log_pace / math.log(self.rope_theta)

        first, last = pair_that_turns(self.beta_fast or 32), pair_that_turns(self.beta_slow or 1)
        first, last = (math.floor(first), math.ceil(last)) if self.truncate else (first, last)
        first, last = float(max(first, 0)), float(min(last, width - 1))
        return ((torch.arange(len(base), device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)

    def amplitude(self) -> float:
        """YaRN also sharpens attention, by scaling both tables."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * max(math.log(self.factor), 0)
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth
