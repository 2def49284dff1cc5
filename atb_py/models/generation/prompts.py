"""Checks what callers give as prompts and conversations, and makes token ids of them."""

import dataclasses
import operator
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from atb_py.errors import AtbError, expect
from atb_py.models.families.definition import Definition
from atb_py.models.text.tokenizer import Text

Prompt = str | Sequence[int] | torch.Tensor
Messages = Sequence[Mapping[str, Any]]

# Arguments of transformers' that would not reach the template, but change what comes back.
_NOT_FOR_TEMPLATES = {"tokenize", "return_dict", "return_tensors", "padding", "truncation", "max_length", "tools"}
_TEXT_PARTS = {"text", "input_text", "output_text", "thinking", "reasoning", "refusal", "tool_use", "tool_result"}
_MEDIA = re.compile("(input_)?(image|video|audio)")


def listed(prompts: object) -> list[Any]:
    if isinstance(prompts, str):
        return [prompts]
    with suppress(TypeError):  # a tensor without axes only claims to be iterable
        if isinstance(prompts, Iterable) and not isinstance(prompts, Mapping):
            return list(prompts)
    raise AtbError(f"prompts: expected a string or a list of prompts, got {type(prompts).__name__}")


def is_conversation(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and _is_message(value[0])


def is_many_conversations(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(one, str | list | tuple) for one in value)


def _is_message(value: object) -> bool:
    """The `openai` client's messages are pydantic models."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump") or dataclasses.is_dataclass(value)


class Prompts:
    def __init__(self, config: Definition, text: Text) -> None:
        self._config, self._text = config, text

    def token_ids(self, prompt: Any) -> list[int]:
        ids = self._text.encode(prompt) if isinstance(prompt, str) else self._integers(prompt)
        expect(ids, "prompt", "at least one token", "none")
        vocabulary = self._config.vocab_size
        for token in (min(ids), max(ids)):
            expect(0 <= token < vocabulary, "prompt", f"token ids in [0, {vocabulary})", token)
        return ids

    def chat_ids(self, messages: Any, tools: Any = None, extra: Any = None) -> list[int]:
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        valid = isinstance(messages, Sequence) and messages
        expect(valid, "messages", "a string or a list of messages", reprlib.repr(messages))
        expect(isinstance(tools, list | tuple | None), "tools", "a list of schemas or functions", type(tools).__name__)
        expect(isinstance(extra, Mapping | None), "chat_template_kwargs", "a dict", type(extra).__name__)
        for name in _NOT_FOR_TEMPLATES.intersection(extra or ()):
            raise AtbError(f"chat_template_kwargs: {name} is not a variable of the template")
        return self.token_ids(self._text.encode_chat([*map(_message, messages)], tools and list(tools), extra or {}))

    def _integers(self, prompt: Any) -> list[int]:
        context = self._config.context_length
        with suppress(TypeError):
            if not isinstance(prompt, bytes | bytearray | Mapping):  # which would pass for ids
                head = prompt[: context + 1].tolist() if isinstance(prompt, torch.Tensor) and prompt.dim() else prompt
                ids = [operator.index(token) for token in islice(head, context + 1)]
                if len(ids) > context:
                    limit = f"the model's context of {context} (max_position_embeddings in config.json)"
                    raise AtbError(f"the prompt's tokens exceed {limit}")
                return ids
        raise AtbError(f"prompt: expected a string or a list of token ids, got {type(prompt).__name__}")


def _message(message: Any) -> dict[str, Any]:
    if _is_message(message) and not isinstance(message, Mapping | type):
        message = (
            message.model_dump(exclude_none=True) if hasattr(message, "model_dump") else dataclasses.asdict(message)
        )
    valid = isinstance(message, Mapping) and "role" in message and len(message) > 1
    valid = valid and ("content" in message or message["role"] == "assistant")  # which may only call a tool
    expect(valid, "messages", "dicts with a role and a content", reprlib.repr(message))
    for kind in _media_in(message):
        raise AtbError(f"messages: expected text, got {kind}; of a multimodal model, only the text model runs")
    return dict(message)


def _media_in(message: Mapping[str, Any]) -> Iterator[str]:
    """A template would drop such a part, or put a placeholder for it that nothing fills."""
    yield from (f"the field {key!r}" for key, value in message.items() if _MEDIA.match(str(key)) and value is not None)
    content, is_result = message.get("content"), message["role"] == "tool"  # which may be any JSON
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            kind = str(part.get("type") or ("" if is_result else next(iter(part), "")))
            if _MEDIA.match(kind) or not (is_result or kind in _TEXT_PARTS or part is content):
                yield f"a part of the type {reprlib.repr(kind)}"
        elif not isinstance(part, str | int | float | list | None):
            yield type(part).__name__
