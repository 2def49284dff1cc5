"""What a GGUF file tells of its tokenizer."""

import reprlib
from collections.abc import Mapping
from enum import IntEnum
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from atb_py.errors import expect
from atb_py.models.checkpoints.gguf.splittings import SPLITTINGS
from atb_py.ops.base.param import validating


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


# A file names one end token, and a chat model often has several. llama.cpp, too, knows the others by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma's
    *("<|return|>", "<|call|>"),  # gpt-oss's
}
_MAX_TOKEN = 4096  # characters; finding merges takes the square of that
_MODELS = ("gpt2", "llama", "gemma4")
_TEMPLATE = "tokenizer.chat_template"


class Vocabulary(BaseModel):
    """The keys under tokenizer.ggml."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    model: str = "none"
    pre: str = "default"
    tokens: list[Annotated[str, Field(max_length=_MAX_TOKEN)]] = Field([], fail_fast=True)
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
    suppress_tokens: Any = None
    templates: dict[str, str] = {}
    architecture: str = ""

    @classmethod
    def parse(cls, metadata: Mapping[str, Any], size: int) -> Self:
        fields = _under("tokenizer.ggml.", metadata)
        default = {"default": metadata[_TEMPLATE]} if _TEMPLATE in metadata else {}
        fields["architecture"] = metadata.get("general.architecture", "")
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
        expect(self.model in _MODELS, f"{key}model", f"one of {', '.join(_MODELS)}", reprlib.repr(self.model))
        known = self.model != "gpt2" or self.pre in SPLITTINGS
        expect(known, f"{key}pre", f"one of {', '.join(SPLITTINGS)}", reprlib.repr(self.pre))
        if self.model != "llama" and not self.merges:  # text would fall apart into letters
            normal = (
                token for token, kind in zip(self.tokens, self.token_type, strict=False) if kind == TokenType.NORMAL
            )
            expect(all(len(token) == 1 for token in normal), f"{key}merges", "those that make its tokens", "none")
        for name in ("remove_extra_whitespaces", "precompiled_charsmap", "suppress_tokens"):
            expect(not getattr(self, name), key + name, "none", "one")
        for name, token in self:
            if name.endswith("_token_id") and token is not None:
                expect(token < len(self.tokens), key + name, f"one of the {len(self.tokens)} tokens", token)

    def end_tokens(self) -> frozenset[int]:
        added = (i for i, kind in enumerate(self.token_type) if kind in (TokenType.CONTROL, TokenType.USER_DEFINED))
        ends = {self.tokens[i]: i for i in added if self.tokens[i] in _ENDS}
        if "<|return|>" in ends:
            ends.pop("<|end|>", None)  # there it closes the reasoning, and the answer follows
        named = {self.eos_token_id, self.eot_token_id, self.eom_token_id, *ends.values()}
        return frozenset(token for token in named if token is not None)


def _under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
