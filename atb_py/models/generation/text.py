"""A model's tokenizer and chat template. Both load on first use: token ids need neither."""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from atb_py.errors import AtbError, expect
from atb_py.models.checkpoints.files import read_json, read_text, unreadable

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Text:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.has_tokenizer = (folder / "tokenizer.json").exists()

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        path = self._folder / "tokenizer.json"
        text = read_text(path)
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise unreadable(path, f"damaged or truncated: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _config(self) -> dict[str, Any]:
        special = read_json(self._folder / "special_tokens_map.json", optional=True)
        return special | read_json(self._folder / "tokenizer_config.json", optional=True)

    @cached_property
    def chat_template(self) -> str | None:
        path = self._folder / "chat_template.jinja"
        template = read_text(path) if path.exists() else self._config.get("chat_template")
        if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
            template = {entry.get("name"): entry.get("template") for entry in template}.get("default")
        # An empty file, or a template's name in place of the template, would drop the prompt.
        valid = template is None or (isinstance(template, str) and "messages" in template)
        place = path.name if path.exists() else "tokenizer_config.json: chat_template"
        expect(valid, place, "a Jinja template that reads `messages`", reprlib.repr(template))
        return template

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise AtbError(f"prompt: not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids)))

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Pieces that join up to `decode`'s text, and never end within a character."""
        from tokenizers.decoders import DecodeStream

        stream, seen, length = DecodeStream(skip_special_tokens=True), [], 0
        for token in ids:
            seen.append(token)
            if piece := stream.step(self._tokenizer, token):
                length += len(piece)
                yield piece
        if rest := self.decode(seen)[length:]:
            yield rest

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if self.chat_template is None:
            raise AtbError(f"{self._folder}: the model has no chat template; give it a plain prompt")

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        # A template is a stranger's code, so it runs in Jinja's sandbox.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        tokens = {name: value for name, value in self._config.items() if name.endswith("_token") and value}
        tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
        helpers = {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
        try:
            # transformers' own tag marks text for training, and changes nothing in it.
            source = re.sub(r"(?<={%)([-+]?\s*(?:end)?)generation\b", r"\1with", self.chat_template)
            template = jinja.from_string(source)
            text = template.render(messages=messages, add_generation_prompt=True, tools=None, **tokens, **helpers)
        except Exception as error:  # whatever its expressions raise
            raise AtbError(f"the chat template failed: {error}") from None
        return self.encode(text, add_special_tokens=False)
