"""What a GGUF file tells of its tokenizer."""

import reprlib
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from atb_py.errors import expect
from atb_py.ops.base.param import validating


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class Splitting(NamedTuple):
    """How text is cut into the words that byte pairs are merged within. A file gives only the name of this."""

    patterns: tuple[str, ...]
    composes: bool = False  # the text is put in Unicode's NFC first
    whole_words: bool = False  # a word that is a token is taken without merging
    begins: bool = False  # with its first token, where the file does not say


def _words(digits: str) -> str:
    letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    return letters + "|" + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_THREE_DIGITS = _words(r"\p{N}{1,3}")

SPLITTINGS = {
    "gpt-2": Splitting((_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitting((_THREE_DIGITS,), whole_words=True, begins=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting((_THREE_DIGITS,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting((_words(r"\p{N}"),), composes=True)),
    "tekken": Splitting((_TEKKEN,), whole_words=True, begins=True),
}

# A file names one end token, and a chat model often has several. llama.cpp, too, knows the others by their text.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>")
_TEMPLATE = "tokenizer.chat_template"


class Vocabulary(BaseModel):
    """The keys under tokenizer.ggml."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    model: str = "none"
    pre: str = "default"
    tokens: list[str] = Field([], fail_fast=True)
    token_type: list[int] = Field([], fail_fast=True)
    scores: list[float] = Field([], fail_fast=True)
    merges: list[str] = Field([], fail_fast=True)
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | None = None
    eot_token_id: NonNegativeInt | None = None
    eom_token_id: NonNegativeInt | None = None
    unknown_token_id: NonNegativeInt | None = None
    padding_token_id: NonNegativeInt | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    remove_extra_whitespaces: bool = False
    precompiled_charsmap: Any = None
    templates: dict[str, str] = {}

    @classmethod
    def parse(cls, metadata: Mapping[str, Any], size: int) -> Self:
        fields = _under("tokenizer.ggml.", metadata)
        default = {"default": metadata[_TEMPLATE]} if _TEMPLATE in metadata else {}
        with validating("tokenizer.ggml"):
            parsed = cls.model_validate(fields | {"templates": default | _under(f"{_TEMPLATE}.", metadata)})
        count = len(parsed.tokens)
        expect(count <= size, "tokenizer.ggml.tokens", f"at most the embedding's {size}", count)
        for name in ("token_type", "scores"):
            length = len(getattr(parsed, name))
            expect(length in (0, count), f"tokenizer.ggml.{name}", f"one for each of {count} tokens", length)
        if parsed.exists:
            parsed._check_tokenizer()
        return parsed

    @property
    def exists(self) -> bool:
        return self.model not in ("none", "no_vocab")

    def _check_tokenizer(self) -> None:
        key = "tokenizer.ggml."
        expect(self.model in ("gpt2", "llama"), f"{key}model", "gpt2 or llama", reprlib.repr(self.model))
        known = self.model == "llama" or self.pre in SPLITTINGS
        expect(known, f"{key}pre", f"one of {', '.join(SPLITTINGS)}", reprlib.repr(self.pre))
        for name in ("remove_extra_whitespaces", "precompiled_charsmap"):
            expect(not getattr(self, name), key + name, "none", "one")
        for name, token in self:
            if name.endswith("_token_id") and token is not None:
                expect(token < len(self.tokens), key + name, f"one of the {len(self.tokens)} tokens", token)

    def end_tokens(self) -> frozenset[int]:
        named = {self.eos_token_id, self.eot_token_id, self.eom_token_id}
        named |= {i for i, kind in enumerate(self.token_type) if kind == TokenType.CONTROL and self.tokens[i] in _ENDS}
        return frozenset(token for token in named if token is not None)


def _under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
