"""A model's text, as transformers reads and writes it. The tokenizer loads on first use."""

import reprlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from atb_py.errors import AtbError, expect, one_line
from atb_py.models.checkpoints.gguf.model import GgufModel
from atb_py.models.checkpoints.hub import Name, is_local
from atb_py.models.checkpoints.sources import Source
from atb_py.models.text import templates
from atb_py.models.text.folder_tokenizer import TEMPLATE, has_tokenizer, load_tokenizer

MAX_CHARACTERS = 1 << 24

_PIECE = 1 << 16  # characters of a long text that are counted at a time
_SEAM = 64  # more tokens than cutting a text in two could add


@dataclass(eq=False)
class Text:
    has_tokenizer: bool
    _load: Callable[[], Any]
    _path: Path
    _template_place: str  # within that folder or file
    _context_length: int

    @cached_property
    def tokenizer(self) -> Any:
        return self._load()

    @cached_property
    def skipped(self) -> frozenset[int]:
        """The tokens that decoding leaves out."""
        return frozenset(id for id, token in self.tokenizer.added_tokens_decoder.items() if token.special)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Loads the tokenizer while the caller does other work. A failure shows when the tokenizer is used."""

        def load() -> None:
            with suppress(AtbError):
                _ = self.tokenizer

        thread = threading.Thread(target=load, daemon=True)
        thread.start()
        yield
        thread.join()

    def encode(self, text: str) -> list[int]:
        self._check(text)
        return list(self.tokenizer.encode(text, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def encode_chat(self, messages: Sequence[Any], tools: Sequence[Any] | None, extra: Mapping[str, Any]) -> list[int]:
        tokenizer = self.tokenizer
        if tokenizer.chat_template is None:
            raise AtbError(f"{self._path}: the model has no chat template; give it a plain prompt")
        options = {"tools": tools, "add_generation_prompt": not extra.get("continue_final_message"), **extra}
        try:
            template = tokenizer.get_chat_template(options.get("chat_template"), tools)
            self._check_template(template, tools)
            templates.try_out(template, {**tokenizer.special_tokens_map, **options, "messages": messages})
            plain = {"sanitize_control_tokens": False} if "sanitize_control_tokens" in options else {}
            self._check(tokenizer.apply_chat_template(messages, **options | plain, tokenize=False))
            quiet = {"tokenizer_kwargs": {"verbose": False}}
            return list(tokenizer.apply_chat_template(messages, **options | quiet, return_dict=False))
        except AtbError:
            raise
        except Exception as error:  # whatever its expressions raise
            raise AtbError(f"the chat template failed: {one_line(error)}") from None

    def _check_template(self, template: object, tools: Sequence[Any] | None) -> None:
        """An empty file, or a template's name in place of the template, would drop the prompt."""
        place = f"{self._path}: {self._template_place}"
        valid = isinstance(template, str) and "messages" in template
        expect(valid, place, "a Jinja template that reads `messages`", reprlib.repr(template))
        if tools and "tools" not in str(template):
            warnings.warn("the model's chat template does not read `tools`; describe them in a message", stacklevel=5)

    def _check(self, text: str) -> None:
        """Tokenizing takes a hundred times a text's size in memory, so a long one is first counted in pieces."""
        expect(len(text) <= MAX_CHARACTERS, "prompt", f"at most {MAX_CHARACTERS} characters", len(text))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise AtbError(f"prompt: not valid Unicode at character {error.start}") from None
        count = 0
        for start in range(0, len(text), _PIECE) if len(text) > _PIECE else ():
            count += len(self.tokenizer.encode(text[start : start + _PIECE], verbose=False)) - _SEAM
            if count > self._context_length:
                limit = f"the model's context of {self._context_length} tokens (max_position_embeddings in config.json)"
                raise AtbError(f"a prompt of {len(text)} characters exceeds {limit}")


def text_of(name: Name, source: Source, context_length: int) -> Text:
    path = source.path
    if isinstance(source, GgufModel):
        load = partial(_gguf_tokenizer, source)
        return Text(source.vocabulary.exists, load, path, "tokenizer.chat_template", context_length)
    place = TEMPLATE if (path / TEMPLATE).exists() else "tokenizer_config.json: chat_template"
    load = partial(load_tokenizer, path, None if is_local(name) else name)
    return Text(has_tokenizer(path), load, path, place, context_length)


def _gguf_tokenizer(model: GgufModel) -> Any:
    if not model.vocabulary.exists:
        raise AtbError(f"{model.path}: has no vocabulary; give the model token ids")

    from atb_py.models.text.gguf_tokenizer import build_tokenizer

    try:
        return build_tokenizer(model.vocabulary)
    except Exception as error:  # tokenizers raises nothing narrower
        raise AtbError(f"{model.path}: its vocabulary makes no tokenizer: {one_line(error)}") from error
