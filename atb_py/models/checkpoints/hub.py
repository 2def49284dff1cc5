"""Finds the folder of a model or an adapter. A hub name is downloaded, and huggingface_hub judges its own cache."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from atb_py.errors import AtbError, expect
from atb_py.models.checkpoints.config import ModelConfig
from atb_py.models.checkpoints.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    is_index,
    read_index,
    read_json,
    weights_names,
)

Name = str | os.PathLike[str]

# Nothing that runs: no pickle, and no Python.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    ADAPTER_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_OLDER_TOKENIZERS = ("tokenizer.model", "vocab.json", "merges.txt", "tekken.json")


def is_local(name: Name) -> bool:
    return os.path.isdir(os.path.expanduser(name))


def find_folder(name: Name, revision: str | None = None, *, argument: str = "model") -> Path:
    """For a hub name, the snapshot, which is named after its commit. Without a network the cache serves."""
    expect(isinstance(name, str | os.PathLike) and name, argument, "a hub name or a folder", repr(name))
    expect(isinstance(revision, str | None), "revision", "a branch, a tag or a commit", repr(revision))
    path = Path(os.path.expanduser(name))
    if is_local(name):
        expect(revision is None, "revision", f"none, as {name} is a folder", repr(revision))
        return path.absolute()  # the tokenizer is read later, perhaps from another directory
    if not isinstance(name, str) or os.path.exists(path) or name.startswith((".", "/", "~")):
        found = "a file" if os.path.exists(path) else "no such path"
        raise AtbError(f"{name}: expected a model's folder, got {found}")
    try:
        return _download(name, revision)
    except AtbError:
        raise
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        reason = " ".join(str(error).strip().splitlines()[:3])
        raise AtbError(f"{name}: not a folder here, and not to be had from the hub: {reason}") from error


def _download(name: str, revision: str | None) -> Path:
    folder = _download_small(name, revision, _SMALL_FILES)
    if (folder / ADAPTER_CONFIG).exists():
        _download_first(name, folder, [ADAPTER_WEIGHTS])
        if not (folder / "config.json").exists():
            return folder
    ModelConfig.parse(read_json(folder / "config.json"))  # what we cannot run is refused before gigabytes arrive
    if not (folder / "tokenizer.json").exists():
        _download_small(name, folder.name, ("config.json", *_OLDER_TOKENIZERS))
    weights = _download_first(name, folder, weights_names(folder))
    if weights and is_index(weights):
        for shard in sorted(set(read_index(folder / weights).values())):
            _download_first(name, folder, [shard])
    return folder


def _download_small(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):  # type: ignore[misc]
        """Or every load of a cached model would draw bars."""

        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "disable": True})

    return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=Silent))


def _download_first(name: str, folder: Path, files: Sequence[str]) -> str | None:
    """The first of the files that the snapshot's commit has. If it has none, whoever reads the folder says so."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for file in files:
        with suppress(EntryNotFoundError):
            hf_hub_download(name, file, revision=folder.name)
            return file
    return None
