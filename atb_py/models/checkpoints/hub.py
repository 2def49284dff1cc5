"""Finds the folder of a model or an adapter. A hub name is downloaded, and huggingface_hub judges its own cache."""

import fnmatch
import os
import reprlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from atb_py.errors import AtbError, expect, one_line
from atb_py.models.checkpoints.config import read_config
from atb_py.models.checkpoints.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    is_index,
    read_index,
    read_json,
    weights_names,
)
from atb_py.models.checkpoints.gguf.hub import models_among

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
)
_TEMPLATES = "additional_chat_templates/*.jinja"
_OLDER_TOKENIZERS = ("tokenizer.model", "vocab.json", "merges.txt", "tekken.json")


def is_local(name: Name) -> bool:
    return os.path.isdir(os.path.expanduser(name))


def is_hub_name(name: Name) -> bool:
    return isinstance(name, str) and not name.startswith((".", "/", "~")) and not os.path.exists(name)


def check_name(name: Name, revision: str | None, argument: str) -> None:
    valid = isinstance(name, str | os.PathLike) and name and "\0" not in str(name)
    expect(valid, argument, "a hub name or a folder", reprlib.repr(name))
    expect(isinstance(revision, str | None), "revision", "a branch, a tag or a commit", repr(revision))


def find_folder(name: Name, revision: str | None = None, *, argument: str = "model") -> Path:
    """For a hub name, the snapshot, which is named after its commit. Without a network the cache serves."""
    check_name(name, revision, argument)
    path = Path(os.path.expanduser(name))
    if is_local(name):
        expect(revision is None, "revision", f"none, as {name} is a folder", repr(revision))
        return path.absolute()  # the tokenizer is read later, perhaps from another directory
    if not is_hub_name(name):
        found = "a file" if os.path.exists(path) else "no such path"
        raise AtbError(f"{name}: expected a model's folder, got {found}")
    return from_hub(_download, str(name), revision)


def from_hub(download: Callable[[str, str | None], Path], name: str, revision: str | None) -> Path:
    try:
        return download(name, revision)
    except AtbError:
        raise
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        reason = one_line(" ".join(str(error).strip().splitlines()[:3]))
        raise AtbError(f"{name}: not a folder here, and not to be had from the hub: {reason}") from error


def _download(name: str, revision: str | None) -> Path:
    """File by file. Where a mirror has no tree listings, `snapshot_download` takes any partial snapshot for whole."""
    from huggingface_hub import constants, hf_hub_download, model_info

    try:
        info = model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:
        if cached := _cached(name, revision):
            return cached
        raise
    listed = [file.rfilename for file in info.siblings or ()]
    if (gguf := models_among(listed)) and not any(file.endswith(".safetensors") for file in listed):
        raise AtbError(f"{name}: has only GGUF files; name one by its ending, as in {name}:Q4_K_M: {', '.join(gguf)}")
    # By the revision's own name, which the cache thus learns. All else comes from that commit.
    first = "config.json" if "config.json" in listed or ADAPTER_CONFIG not in listed else ADAPTER_CONFIG
    folder = Path(hf_hub_download(name, first, revision=revision)).parent

    def fetch(files: Iterable[str]) -> None:
        for file in files:
            if file in listed:  # whoever reads the folder names what is missing
                hf_hub_download(name, file, revision=folder.name)

    if first == "config.json":
        read_config(read_json(folder / first))  # what we cannot run is refused before gigabytes arrive
    fetch([*_SMALL_FILES, *fnmatch.filter(listed, _TEMPLATES), ADAPTER_WEIGHTS])
    if "tokenizer.json" not in listed:
        fetch(_OLDER_TOKENIZERS)
    if first == "config.json" and (weights := next((file for file in weights_names(folder) if file in listed), None)):
        fetch([weights])
        fetch(sorted(set(read_index(folder / weights).values())) if is_index(weights) else ())
    return folder


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    with suppress(LocalEntryNotFoundError):
        return Path(snapshot_download(name, revision=revision, allow_patterns=[*_SMALL_FILES], local_files_only=True))
    return None
