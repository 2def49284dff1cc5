"""One prompt's answer: how each of its tokens is chosen, and when it ends."""

import time
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from atb_py.errors import AtbError
from atb_py.models.families.lora import Adapter
from atb_py.models.generation.chain import Chain
from atb_py.models.generation.grammar import Grammar
from atb_py.models.generation.options import Settings
from atb_py.models.generation.penalties import Penalizer, Penalties
from atb_py.models.generation.sampling import Logits, check_finite, logprobs
from atb_py.models.text.continuation import Continuation
from atb_py.ops.sampling.choose import Draw

FinishReason = Literal["stop", "length"]

_NO_PENALTIES = Penalties()
_NUMBERS_AHEAD = 64


@dataclass(frozen=True)
class Result:
    text: str  # what the new tokens add to the prompt, up to a stop string; empty if the model has no tokenizer
    token_ids: list[int]  # the new ones, with the end token if one came
    finish_reason: FinishReason = "length"
    logprobs: list[dict[int, float]] | None = None  # for each new token, its own and those of the likeliest


@dataclass(eq=False, kw_only=True)
class Request(Chain):
    """Its tokens are the prompt, and then what is generated. Only the thread that runs a step changes it."""

    limit: int  # of all tokens
    settings: Settings = field(default_factory=Settings)
    random: np.random.Generator = field(default_factory=np.random.default_rng)
    end_tokens: frozenset[int] = frozenset()
    adapter: Adapter | None = None
    grammar: Grammar | None = None
    text: Continuation | None = None
    streamed: bool = False
    scores: torch.Tensor | None = None  # if given, it takes the logits of every prompt token, and nothing is generated

    finish_reason: FinishReason | None = None
    error: Exception | None = None
    abandoned: bool = False  # by its caller; any thread may set this
    certain_text: str = ""  # of a stream
    began: float = 0.0  # when its first token came, by `time.perf_counter`

    def __post_init__(self) -> None:
        self.prompt_length, self.salt = len(self.tokens), self.adapter.identity if self.adapter else b""
        self._logprobs: list[dict[int, float]] = []
        self._uniforms: list[float] = []
        penalties = self.settings.penalties
        self._penalizer = None if penalties == _NO_PENALTIES else Penalizer(penalties, self.tokens)
        self._decoded = self.prompt_length  # the tokens that the text has been given
        if self.grammar and self.grammar.complete:
            self.finish_reason = "stop"
        elif self.limit == self.prompt_length and self.scores is None:
            self.finish_reason = "length"

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason or self.error or self.abandoned)

    @property
    def is_decoding(self) -> bool:
        return self.prompt_length <= self.cached == len(self.tokens) - 1

    def has_generated(self, count: int) -> bool:
        return len(self.tokens) >= self.prompt_length + count

    def draw(self, position: int) -> Draw | None:
        """How a device can choose the token at this position. None if that needs the logits here."""
        if position < len(self.tokens):
            return Draw()
        plain = not (self._penalizer or self.grammar) and self.settings.logprobs is None
        return self.settings.sampling.as_draw(self._uniform(position)) if plain else None

    def _uniform(self, position: int) -> float:
        """Each position has its own random number, so a token is the same however its logits were come by."""
        while self.prompt_length + len(self._uniforms) <= position:
            self._uniforms += self.random.random(_NUMBERS_AHEAD).tolist()
        return self._uniforms[position - self.prompt_length]

    def advance(self, outcome: int | Logits) -> None:
        """Adds a token, or chooses one to add."""
        token = outcome if isinstance(outcome, int) else self._choose(outcome)
        if self.settings.logprobs is not None:
            assert not isinstance(outcome, int)
            self._logprobs.append(logprobs(outcome, token, self.settings.logprobs))
        self.began = self.began or time.perf_counter()
        self.tokens.append(token)
        if token in self.end_tokens:
            self._decode(len(self.tokens) - 1)
            self.finish_reason = "stop"
            return
        for follower in (self._penalizer, self.grammar):
            if follower:
                follower.add(token)
        complete, full = self.grammar and self.grammar.complete, len(self.tokens) == self.limit
        if complete or full or self.streamed or self.settings.ending.stop:
            self._decode(len(self.tokens))
        if complete or (self.text and self.text.stopped):
            self.finish_reason = "stop"
        elif full:
            self.finish_reason = "length"

    def _choose(self, logits: Logits) -> int:
        if self._penalizer or self.grammar:
            check_finite(logits.max())
            logits = logits.copy()  # logprobs are the model's own
            for rule in (self.grammar, self._penalizer):
                if rule:
                    rule.apply(logits)
            if logits.max() == -np.inf:
                raise AtbError("no token is left to choose: logit_bias, json_schema or regex rule out every one")
        return self.settings.sampling.choose(logits, self._uniform(len(self.tokens)))

    def _decode(self, end: int) -> None:
        if self.text and end > self._decoded:
            self.text.add(self.tokens[self._decoded : end])
            self._decoded = end
            if self.streamed:
                self.certain_text = self.text.certain

    def result(self) -> Result:
        assert self.finish_reason
        wanted = None if self.settings.logprobs is None else self._logprobs
        return Result(
            self.text.whole if self.text else "", self.tokens[self.prompt_length :], self.finish_reason, wanted
        )
