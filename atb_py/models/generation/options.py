"""What a call may ask of a generation, and the checks on it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, TypedDict, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeInt, TypeAdapter

from atb_py.errors import AtbError, expect
from atb_py.models.generation.penalties import Penalties
from atb_py.models.generation.sampling import Sampling
from atb_py.ops.base.param import validating

_T = TypeVar("_T")
_Folder = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The names and meanings are vLLM's. Generation is greedy unless an option of the second group is given."""

    max_new_tokens: int | None  # by default 256, or as many as the context has room for
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None

    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None

    logprobs: int | None
    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    lora: _Folder | Sequence[_Folder | None] | None  # one for all prompts, or one for each


_Stop = Annotated[str, Field(min_length=1, max_length=1024)]


@dataclass(frozen=True)
class Ending:
    max_new_tokens: NonNegativeInt | None = None
    stop: Annotated[
        tuple[_Stop, ...], Field(max_length=1024), BeforeValidator(lambda one: [one] if isinstance(one, str) else one)
    ] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False


@dataclass(frozen=True)
class Settings:
    """The options that a call's prompts share, checked."""

    sampling: Sampling = field(default_factory=Sampling)
    penalties: Penalties = field(default_factory=Penalties)
    ending: Ending = Ending()
    logprobs: NonNegativeInt | None = None


def check_options(options: Mapping[str, Any], vocabulary: int) -> Settings:
    for name in options.keys() - Options.__optional_keys__:
        raise AtbError(f"{name}: not an option; expected {', '.join(Options.__annotations__)}")
    given = {name: value for name, value in options.items() if value is not None}
    sampling, penalties, ending = _read(Sampling, given), _read(Penalties, given), _read(Ending, given)
    for name, tokens in (("stop_token_ids", ending.stop_token_ids), ("logit_bias", penalties.logit_bias)):
        for token in tokens:
            expect(0 <= token < vocabulary, name, f"token ids in [0, {vocabulary})", token)
    logprobs = _read(Settings, given).logprobs
    expect((logprobs or 0) <= vocabulary, "logprobs", f"at most the {vocabulary} tokens of the vocabulary", logprobs)
    return Settings(sampling, penalties, ending, logprobs)


def _read(kind: type[_T], options: Mapping[str, Any]) -> _T:
    """Takes the options that `kind` has fields for."""
    with validating("generate"):
        checked: _T = _validator(kind).validate_python(options)  # type: ignore[arg-type]
    return checked


_validator = cache(TypeAdapter[Any])
