"""Holds an answer to a JSON schema or a regular expression, through llguidance."""

import json
import reprlib
from collections.abc import Collection, Mapping
from copy import copy
from typing import Any

import numpy as np
from pydantic import BaseModel

from atb_py.errors import AtbError, expect
from atb_py.models.generation.sampling import Logits

# With free whitespace, a model that is unsure what to write may go on with line breaks for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_END = "<|no end|>"


class Grammar:
    """How far one answer has come in its grammar."""

    def __init__(self, matcher: Any, argument: str, banned: list[int]) -> None:
        self._matcher, self._argument, self._banned = matcher, argument, banned

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._argument, self._banned)

    @property
    def complete(self) -> bool:
        """Whether nothing more could follow."""
        return bool(self._matcher.is_stopped())

    def apply(self, logits: Logits) -> None:
        forbidden = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0
        self.check()
        forbidden[self._banned] = True
        np.putmask(logits, forbidden[: len(logits)], -np.inf)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.check()

    def check(self) -> None:
        if self._matcher.is_error():
            raise AtbError(f"{self._argument}: {' '.join(self._matcher.get_error().split())[:500]}")


class Grammars:
    """Compiles them for one vocabulary, which takes llguidance a moment to learn."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        try:
            import llguidance
        except ImportError:
            raise AtbError('json_schema and regex need llguidance: pip install "atb-py[structured]"') from None
        expect(
            tokenizer.is_fast, "json_schema and regex", "a tokenizer that `tokenizers` runs", type(tokenizer).__name__
        )
        backend, self._banned = copy(tokenizer.backend_tokenizer), list[int]()
        ends = sorted(token for token in end_tokens if 0 <= token < len(tokenizer))
        if not ends:  # llguidance would take an ordinary token for the end
            backend.add_special_tokens([_NO_END])
            ends = self._banned = [backend.token_to_id(_NO_END)]
        size = max(vocabulary, backend.get_vocab_size())
        try:
            self._tokenizer = llguidance.LLTokenizer(backend.to_str(), n_vocab=size, eos_token=ends)
        except ValueError as error:
            raise AtbError(f"llguidance cannot read the model's tokenizer: {error}") from None
        self._matcher: Any = llguidance.LLMatcher

    def compile(self, json_schema: object, regex: object) -> Grammar:
        expect(json_schema is None or regex is None, "json_schema and regex", "one of them", "both")
        if regex is None:
            argument, source = "json_schema", self._from_schema(json_schema)
        else:
            argument, source = "regex", self._from_regex(regex)
        grammar = Grammar(self._matcher(self._tokenizer, source, log_level=0), argument, self._banned)
        grammar.check()
        return grammar

    def _from_regex(self, regex: object) -> Any:
        try:
            return self._matcher.grammar_from_regex(regex)
        except (TypeError, ValueError):
            raise AtbError(f"regex: expected a string of valid Unicode, got {reprlib.repr(regex)}") from None

    def _from_schema(self, schema: object) -> Any:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        wanted = "a dict, its JSON text or a pydantic model"
        expect(isinstance(schema, str | Mapping), "json_schema", wanted, type(schema).__name__)
        try:
            text = schema.removeprefix("\ufeff") if isinstance(schema, str) else json.dumps(schema, default=dict)
            return self._matcher.grammar_from_json_schema(text, defaults=_JSON_LAYOUT)
        except (RecursionError, TypeError, ValueError) as error:
            raise AtbError(f"json_schema: not valid JSON: {error}") from None
