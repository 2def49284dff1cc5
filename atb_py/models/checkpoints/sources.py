"""Where a model comes from: a folder of safetensors files, or GGUF."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from atb_py.errors import AtbError, expect
from atb_py.models.checkpoints.files import gguf_advice, read_json, weight_files
from atb_py.models.checkpoints.gguf.hub import download_gguf
from atb_py.models.checkpoints.gguf.model import GgufModel, is_gguf
from atb_py.models.checkpoints.hub import Name, check_name, find_folder, from_hub, is_hub_name
from atb_py.models.checkpoints.safetensors_files import read_tensors
from atb_py.models.stored import Tensors
from atb_py.ops.base.param import validating


@dataclass(frozen=True)
class Folder:
    path: Path

    def config(self) -> dict[str, Any]:
        if not os.path.lexists(self.path / "config.json") and (advice := gguf_advice(self.path)):
            raise AtbError(f"{self.path}: has no config.json{advice}")
        return read_json(self.path / "config.json")

    def tensors(self) -> Tensors:
        return read_tensors(*weight_files(self.path))

    def end_tokens(self) -> frozenset[int]:
        """A tuned model often names its turn's end in one file, and the base model's end in the other."""
        config = read_json(self.path / "config.json", optional=True)
        owners = {
            "generation_config.json": read_json(self.path / "generation_config.json", optional=True),
            "config.json": config,
            "config.json: text_config": config.get("text_config"),
        }
        found = set[int]()
        for name, owner in owners.items():
            if isinstance(owner, dict) and (ids := owner.get("eos_token_id")) is not None:
                with validating(f"{self.path / name}: eos_token_id"):
                    found |= TypeAdapter(set[int]).validate_python(ids if isinstance(ids, list) else [ids])
        return frozenset(found)


Source = Folder | GgufModel


def find_source(name: Name, revision: str | None = None, *, argument: str = "model") -> Source:
    path = find_gguf(name, revision, argument=argument)
    return GgufModel(path) if path else Folder(find_folder(name, revision, argument=argument))


def find_gguf(name: Name, revision: str | None = None, *, argument: str = "model") -> Path | None:
    """The file, if the name is that of one, here or on the hub."""
    check_name(name, revision, argument)
    if is_hub_name(name) and ":" in str(name):
        return from_hub(download_gguf, str(name), revision)
    if not is_gguf(path := Path(os.path.expanduser(name))):
        return None
    # Some repositories' names end in .gguf too.
    if is_hub_name(name) and str(name).count("/") == 1 and not os.path.isdir(path.parent):
        return None
    expect(revision is None, "revision", f"none, as {name} is a file", repr(revision))
    return path.absolute()
