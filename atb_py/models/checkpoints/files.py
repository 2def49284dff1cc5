"""Finds a model's folder, and reads the small files in it."""

import json
import os
from pathlib import Path
from typing import Any

from atb_py.errors import AtbError, expect, naming
from atb_py.models.checkpoints.config import ModelConfig

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Weights as safetensors and nothing that runs: no pickle, no Python.
_DOWNLOADED = ["*.json", "model*.safetensors", "chat_template.jinja"]


def find_folder(model: str | os.PathLike[str]) -> Path:
    """A folder, or a hub name. A model that is whole in the local cache needs no network."""
    expect(isinstance(model, str | os.PathLike) and model, "model", "a hub name or a folder", repr(model))
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path
    if not isinstance(model, str) or path.exists() or model.startswith((".", "/", "~")):
        raise AtbError(f"{model}: expected a model's folder, got {'a file' if path.exists() else 'no such path'}")

    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "tokenizer.json")
        if isinstance(cached, str) and _is_whole(Path(cached).parent):
            return Path(cached).parent
        # A model that we cannot run is refused before gigabytes of it arrive.
        ModelConfig.parse(read_json(Path(snapshot_download(model, allow_patterns=["config.json"]), "config.json")))
        return Path(snapshot_download(model, allow_patterns=_DOWNLOADED))
    except AtbError:
        raise
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        reason = " ".join(str(error).strip().splitlines()[:3])
        raise AtbError(f"{model}: not a folder here, and not to be had from the hub: {reason}") from error


def _is_whole(folder: Path) -> bool:
    weights = weight_files(folder)
    return bool(weights) and all(
        p.exists() for p in (folder / "config.json", folder / "tokenizer_config.json", *weights)
    )


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        return []
    shards: Any = read_json(folder / INDEX).get("weight_map")
    expect(isinstance(shards, dict) and shards, f"{folder / INDEX}: weight_map", "each tensor's file", repr(shards))
    return [folder / name for name in sorted(set(map(str, shards.values())))]


def unreadable(path: Path, problem: str) -> AtbError:
    if not path.is_file():
        return AtbError(f"{path}: no such file")
    with path.open("rb") as file:
        if file.read(40).startswith(b"version https://git-lfs"):
            return AtbError(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")
    return AtbError(f"{path}: {problem}")


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (FileNotFoundError, UnicodeError):
        raise unreadable(path, "not valid UTF-8") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        with naming(str(path)):
            content = json.loads(path.read_bytes(), object_pairs_hook=_unambiguous)
    except (FileNotFoundError, ValueError) as error:
        raise unreadable(path, f"not valid JSON: {error}") from None
    expect(isinstance(content, dict), str(path), "a JSON object", type(content).__name__)
    return dict(content)


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON lets the last of a key win, which would undo a setting pasted in above the original."""
    content = dict(pairs)
    for key, value in pairs:
        if value is not content[key] and value != content[key]:
            raise AtbError(f"{key} is given twice, as {json.dumps(value)} and as {json.dumps(content[key])}; keep one")
    return content
