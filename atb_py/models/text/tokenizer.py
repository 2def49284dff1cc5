"""A model's text, as transformers reads and writes it. The tokenizer loads on first use."""

import os
import reprlib
import threading
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from atb_py.errors import AtbError, expect
from atb_py.models.checkpoints.files import check_file, read_json
from atb_py.models.checkpoints.gguf.model import GgufModel
from atb_py.models.checkpoints.hub import Name, is_local
from atb_py.models.checkpoints.sources import Source
from atb_py.models.text import templates

MAX_CHARACTERS = 1 << 24

# Without one of these, transformers makes up a tokenizer that knows nothing but its special tokens.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE = "chat_template.jinja"
_PIECE = 1 << 16  # characters of a long text that are counted at a time
_SEAM = 64  # more tokens than cutting a text in two could add


def has_tokenizer(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _VOCABULARIES)


class Text:
    def __init__(self, name: Name, folder: Path, context_length: int) -> None:
        self._folder, self._context_length = folder, context_length
        # transformers mends the tokenizers of some hub models, and knows those by their names.
        self._source = (folder, {}) if is_local(name) else (name, {"revision": folder.name})
        self.has_tokenizer = has_tokenizer(folder)

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise AtbError(f"{self._folder / _VOCABULARIES[0]}: no such file; give the model token ids")
        names = (*_SETTINGS, _TEMPLATE, *_VOCABULARIES, "config.json")  # a large vocabulary has it read the last too
        files = [path for name in names if os.path.lexists(path := self._folder / name)]
        for path in files:
            check_file(path)

        from transformers import AutoTokenizer

        name, options = self._source
        try:
            with _without_marks(files) as copy:
                tokenizer = AutoTokenizer.from_pretrained(
                    copy or name, config=self._model_config(), local_files_only=True, trust_remote_code=False, **options
                )
            tokenizer.encode("")  # switches off a saved truncation, which threads could not do side by side
        except Exception as error:  # tokenizers raises nothing narrower
            for path in files:
                _check_text(path)
            raise AtbError(f"{self._folder}: transformers cannot load its tokenizer: {_brief(error)}") from error
        return tokenizer

    def _model_config(self) -> Any:
        """What transformers chooses a tokenizer by. It could not read every config.json that we can."""
        from transformers import AutoConfig, PreTrainedConfig

        raw = read_json(self._folder / "config.json", optional=True)
        known = {key: raw[key] for key in ("model_type", "model_name", "tokenizer_class") if key in raw}
        settings = read_json(self._folder / _SETTINGS[0], optional=True)
        # The family's own class takes a second to import, and counts only if no built-in tokenizer is named.
        named = settings.get("tokenizer_class") and "auto_map" not in settings
        make: Any = PreTrainedConfig if named else AutoConfig.for_model
        return make(**known, name_or_path=str(self._source[0])) if known else None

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
            raise AtbError(f"{self._folder}: the model has no chat template; give it a plain prompt")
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
            raise AtbError(f"the chat template failed: {_brief(error)}") from None

    def _template_place(self) -> str:
        return _TEMPLATE if (self._folder / _TEMPLATE).exists() else "tokenizer_config.json: chat_template"

    def _check_template(self, template: object, tools: Sequence[Any] | None) -> None:
        """An empty file, or a template's name in place of the template, would drop the prompt."""
        place = self._template_place()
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


class _GgufText(Text):
    def __init__(self, model: GgufModel, context_length: int) -> None:
        self._folder, self._context_length = model.path, context_length
        self._vocabulary, self.has_tokenizer = model.vocabulary, model.vocabulary.exists

    @cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise AtbError(f"{self._folder}: has no vocabulary; give the model token ids")

        from atb_py.models.text.gguf_tokenizer import build_tokenizer

        try:
            return build_tokenizer(self._vocabulary)
        except Exception as error:  # tokenizers raises nothing narrower
            raise AtbError(f"{self._folder}: its vocabulary makes no tokenizer: {_brief(error)}") from error

    def _template_place(self) -> str:
        return "tokenizer.chat_template"


def text_of(name: Name, source: Source, context_length: int) -> Text:
    if isinstance(source, GgufModel):
        return _GgufText(source, context_length)
    return Text(name, source.path, context_length)


@contextmanager
def _without_marks(files: Sequence[Path]) -> Iterator[Path | None]:
    """A clean folder, if need be: transformers fails on an editor's byte order mark, or puts it in the prompt."""
    marked = {path for path in files if _begins_with_mark(path)}
    if not marked:
        yield None
        return
    with TemporaryDirectory() as folder:
        for path in files[0].parent.iterdir():
            if path in marked:
                Path(folder, path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            else:
                Path(folder, path.name).symlink_to(path)
        yield Path(folder)


def _begins_with_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(BOM_UTF8)) == BOM_UTF8


def _check_text(path: Path) -> None:
    """transformers does not say which file it failed on."""
    if path.suffix == ".json":
        length = read_json(path).get("model_max_length")
        expect(isinstance(length, int | float | None), f"{path}: model_max_length", "a number", reprlib.repr(length))
    if path.suffix != ".model":
        try:
            path.read_text("utf-8")
        except UnicodeError:
            raise AtbError(f"{path}: not valid UTF-8") from None


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:500] or type(error).__name__
