"""Reads the small files of a model's folder, and finds those that hold its weights."""

import json
import os
import reprlib
from pathlib import Path
from typing import Any

import torch

from atb_py.errors import AtbError, expect, naming, one_line

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_MAX_JSON_BYTES = 256 << 20
_MAX_JSON_DEPTH = 64
_MAX_NAME = 1024


def weights_names(folder: Path) -> list[str]:
    """The files that may hold or index the weights. The first that exists counts."""
    named = read_json(config := folder / "config.json").get("transformers_weights")
    return [WEIGHTS, INDEX] if named is None else [_inside(f"{config}: transformers_weights", named)]


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's file."""
    shards: Any = read_json(path).get("weight_map")
    expect(isinstance(shards, dict) and shards, f"{path}: weight_map", "each tensor's file", reprlib.repr(shards))
    return {tensor: _inside(f"{path}: weight_map", name) for tensor, name in shards.items()}


def is_name(name: object) -> bool:
    """Of a tensor or a file. Messages show such names, and patterns are tried on them."""
    return isinstance(name, str) and 0 < len(name) <= _MAX_NAME and name.isprintable()


def check_tensor_name(name: str) -> None:
    expect(is_name(name), "damaged: a tensor's name", f"1 to {_MAX_NAME} printable characters", reprlib.repr(name))


def _inside(place: str, name: Any) -> str:
    """Judged by its spelling, as the files of the hub's cache are all links that lead out of their folder."""
    valid = is_name(name) and not os.path.isabs(name) and ".." not in Path(name).parts
    expect(valid, place, "a file within the model's folder", reprlib.repr(name))
    return str(name)


def weight_files(folder: Path) -> tuple[list[Path], dict[str, Path]]:
    """The safetensors files, and where their index, if they have one, says that each tensor is."""
    names = weights_names(folder)
    name = next((name for name in names if os.path.exists(folder / name)), None)
    if name is None:
        wanted = f"neither {names[0]} nor {names[1]}" if len(names) > 1 else f"no {names[0]}"
        raise AtbError(f"{folder}: has {wanted}; pickles (.bin, .pt) are never loaded{gguf_advice(folder)}")
    if not is_index(name):
        return [folder / name], {}
    index = {tensor: folder / shard for tensor, shard in read_index(folder / name).items()}
    return sorted(set(index.values())), index


def gguf_advice(folder: Path) -> str:
    gguf = min(folder.glob("*.gguf"), default=None)
    return f"; name a GGUF file itself, such as {gguf}" if gguf else ""


def check_file(path: Path) -> None:
    """Names what keeps a file from being read at all. A pipe, for one, would never end."""
    if not os.path.isfile(path):
        raise AtbError(f"{path}: {'not a plain file' if os.path.exists(path) else 'no such file'}")
    try:
        with path.open("rb") as file:
            start = file.read(40)
    except OSError as error:
        raise AtbError(f"{path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise AtbError(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")


def mapped(path: Path, start: int, end: int, alignment: int = 1) -> torch.Tensor:
    """Those bytes, in a fresh mapping: its pages leave memory with the tensor, and unread ones cost none."""
    try:
        data = torch.from_file(str(path), shared=False, size=end, dtype=torch.uint8, device="cpu")[start:]
    except (MemoryError, RuntimeError) as error:  # no room to map it, or it has shrunk
        raise AtbError(f"{path}: {error}") from None
    return data.clone() if start % alignment else data


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not os.path.lexists(path):
        return {}
    check_file(path)
    size = path.stat().st_size
    expect(size <= _MAX_JSON_BYTES, str(path), f"at most {_MAX_JSON_BYTES} bytes", size)
    try:
        with naming(str(path)):
            content = json.loads(path.read_bytes(), object_pairs_hook=_unambiguous)
    except (RecursionError, ValueError) as error:
        raise AtbError(f"{path}: not valid JSON: {error}") from None
    expect(isinstance(content, dict), str(path), "a JSON object", type(content).__name__)
    expect(_is_shallow(content), str(path), f"at most {_MAX_JSON_DEPTH} levels of nesting", "more")
    return dict(content)


def _is_shallow(content: Any) -> bool:
    """Copying and comparing recurse."""
    level = [content]
    for _ in range(_MAX_JSON_DEPTH):
        items = (item for owner in level for item in (owner.values() if isinstance(owner, dict) else owner))
        level = [item for item in items if isinstance(item, dict | list)]
    return not level


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON lets the last of a key win, which would undo a setting pasted in above the original."""
    content = dict(pairs)
    for key, value in pairs:
        if value is not content[key] and value != content[key]:
            first, last = (one_line(json.dumps(given), 100) for given in (value, content[key]))
            raise AtbError(f"{one_line(key)} is given twice, as {first} and as {last}; keep one")
    return content
