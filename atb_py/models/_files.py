"""Finds a model's folder, and reads the small files in it."""

import json
import os
from pathlib import Path
from typing import Any

from atb_py.tiling._errors import AtbError, expect

_INDEX = "model.safetensors.index.json"
# Weights as safetensors and nothing that runs: no pickle, no Python.
_DOWNLOADED = ["*.json", "model*.safetensors", "chat_template.jinja"]


def find_folder(model: str | os.PathLike[str]) -> Path:
    """A folder, or a hub name. A model that is whole in the local cache needs no network."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if not isinstance(model, str) or path.exists() or model.startswith((".", "/", "~")):
        raise AtbError(f"{model}: expected a model's folder, got {'a file' if path.exists() else 'no such path'}")

    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "tokenizer.json")
        if isinstance(cached, str) and _is_whole(Path(cached).parent):
            return Path(cached).parent
        return Path(snapshot_download(model, allow_patterns=_DOWNLOADED))
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        reason = str(error).strip().partition("\n")[0]
        raise AtbError(f"{model}: not a folder here, and not to be had from the hub: {reason}") from error


def _is_whole(folder: Path) -> bool:
    files = [folder / "config.json", folder / "tokenizer_config.json", *weight_files(folder)]
    return all(file.exists() for file in files)


def weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    if single.exists() or not (folder / _INDEX).exists():
        return [single]
    shards = read_json(folder / _INDEX).get("weight_map")
    expect(isinstance(shards, dict), f"{folder / _INDEX}: weight_map", "an object", repr(shards))
    return [folder / name for name in sorted(set(map(str, dict(shards or {}).values())))]


def unreadable(path: Path, error: Exception) -> AtbError:
    if not path.exists():
        return AtbError(f"{path}: no such file")
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            return AtbError(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")
    return AtbError(f"{path}: damaged or truncated: {error}")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise unreadable(path, error) from None
    expect(isinstance(content, dict), str(path), "a JSON object", type(content).__name__)
    return dict(content)
