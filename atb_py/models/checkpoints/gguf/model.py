"""A model in one GGUF file, or split over several."""

import copy
import os
import re
import reprlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from atb_py.errors import AtbError, expect, naming
from atb_py.models.checkpoints.files import check_file, mapped
from atb_py.models.checkpoints.gguf.architectures.table import ARCHITECTURES, architecture_of
from atb_py.models.checkpoints.gguf.header import Entry, Header, library, read_header
from atb_py.models.checkpoints.gguf.keys import Keys
from atb_py.models.checkpoints.gguf.kinds import stored_as
from atb_py.models.checkpoints.gguf.tensors import FileTensors
from atb_py.models.checkpoints.gguf.vocabulary import Vocabulary
from atb_py.models.families.choosing import define
from atb_py.models.stored import Stored, Tensors

_PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Files in caches are often named by their hash."""
    if path.suffix.lower() == ".gguf":
        return not os.path.isdir(path)
    try:
        return os.path.isfile(path) and bytes(mapped(path, 0, 4)) == b"GGUF"
    except AtbError:
        return False


def part_names(name: str) -> list[str]:
    """All the parts of a split model, from the name of any."""
    count = int(match[2]) if (match := _PART.search(name)) else 0
    return [_PART.sub(rf"-{i + 1:05}-of-\2", name) for i in range(count)] or [name]


def local_header(path: Path) -> Header:
    check_file(path)
    with naming(str(path)), path.open("rb") as file:
        return read_header(file, path.stat().st_size)


class GgufModel:
    """Its keys, its vocabulary and its tensors' names are checked. No tensor is read, but for a rope's factors."""

    def __init__(self, path: Path, remote_header: Callable[[Path], Header] | None = None) -> None:
        """With `remote_header`, this only judges files that are not here yet."""
        library()
        paths, header_of = [path.with_name(name) for name in part_names(path.name)], remote_header or local_header
        self.path, first = paths[0], header_of(paths[0])
        with naming(str(self.path)):
            name = architecture_of(first.metadata)
        headers = [first, *map(header_of, paths[1:])]
        with naming(str(self.path)):
            found = FileTensors(_tensors_of(dict(zip(paths, headers, strict=True))), has_values=not remote_header)
            self._config, self._tensors = ARCHITECTURES[name](Keys(first.metadata, name), found).read()
            self.vocabulary = Vocabulary.parse(first.metadata, self._config["vocab_size"])
            define(self._config, "its metadata")

    def config(self) -> dict[str, Any]:
        return copy.deepcopy(self._config)

    def tensors(self) -> Tensors:
        return self._tensors

    def end_tokens(self) -> frozenset[int]:
        return self.vocabulary.end_tokens()


def _tensors_of(parts: dict[Path, Header]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for index, (path, header) in enumerate(parts.items()):
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            part = f"split.no {reprlib.repr(number)} and split.count {reprlib.repr(count)}"
            raise AtbError(f"{path.name} has {part}; a split model needs all its parts, as NAME-00001-of-0000N.gguf")
        for name, entry in header.entries.items():
            with naming(repr(name)):
                expect(name not in found, path.name, "each tensor in one part", "this one again")
                found[name] = stored_as(entry.kind, entry.shape, partial(_read_bytes, path, entry))
    # Nothing else would show the loss of a head or of a rope's factors, as a model may have neither.
    stated = next(iter(parts.values())).metadata.get("split.tensors.count") or len(found)
    expect(stated == len(found), "split.tensors.count", f"{len(found)}, as its parts have", reprlib.repr(stated))
    return found


def _read_bytes(path: Path, entry: Entry) -> torch.Tensor:
    return mapped(path, entry.start, entry.end, alignment=4).view(*entry.shape[:-1], entry.row_bytes)
