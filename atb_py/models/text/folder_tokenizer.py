"""transformers' tokenizer for a model's folder."""

import os
import reprlib
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from atb_py.errors import AtbError, expect, one_line
from atb_py.models.checkpoints.files import check_file, read_json
from atb_py.models.checkpoints.hub import Name

TEMPLATE = "chat_template.jinja"

# Without one of these, transformers makes up a tokenizer that knows nothing but its special tokens.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def has_tokenizer(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _VOCABULARIES)


def load_tokenizer(folder: Path, hub_name: Name | None) -> Any:
    """transformers mends the tokenizers of some hub models, and knows those by their names."""
    if not has_tokenizer(folder):
        raise AtbError(f"{folder / _VOCABULARIES[0]}: no such file; give the model token ids")
    names = (*_SETTINGS, TEMPLATE, *_VOCABULARIES, "config.json")  # a large vocabulary has it read the last too
    files = [path for name in names if os.path.lexists(path := folder / name)]
    for path in files:
        check_file(path)

    from transformers import AutoTokenizer

    name, options = (hub_name, {"revision": folder.name}) if hub_name else (folder, {})
    try:
        with _without_marks(files) as copy:
            tokenizer = AutoTokenizer.from_pretrained(
                copy or name,
                config=_model_config(folder, name),
                local_files_only=True,
                trust_remote_code=False,
                **options,
            )
        tokenizer.encode("")  # switches off a saved truncation, which threads could not do side by side
    except Exception as error:  # tokenizers raises nothing narrower
        for path in files:
            _check_text(path)
        raise AtbError(f"{folder}: transformers cannot load its tokenizer: {one_line(error)}") from error
    if isinstance(several := tokenizer.chat_template, dict):  # all but the default lie in a folder of their own
        tokenizer.chat_template = {name: str(text).removeprefix("\ufeff") for name, text in several.items()}
    return tokenizer


def _model_config(folder: Path, name: Name) -> Any:
    """What transformers chooses a tokenizer by. It could not read every config.json that we can."""
    from transformers import AutoConfig, PreTrainedConfig

    raw = read_json(folder / "config.json", optional=True)
    known = {key: raw[key] for key in ("model_type", "model_name", "tokenizer_class") if key in raw}
    settings = read_json(folder / _SETTINGS[0], optional=True)
    # The family's own class takes a second to import, and counts only if no built-in tokenizer is named.
    named = settings.get("tokenizer_class") and "auto_map" not in settings
    make: Any = PreTrainedConfig if named else AutoConfig.for_model
    return make(**known, name_or_path=str(name)) if known else None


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
