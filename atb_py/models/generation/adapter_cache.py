"""The adapters that calls have named, read once."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import torch

from atb_py.errors import expect
from atb_py.models.checkpoints.adapters import find_adapter, has_adapter, identify, read_adapter
from atb_py.models.checkpoints.hub import Name, is_local
from atb_py.models.decoder import Decoder
from atb_py.models.families.definition import Definition
from atb_py.models.families.lora import Adapter
from atb_py.ops.collectives.collective import Ranks

_KEPT = 16


class AdapterCache:
    def __init__(self, decoder: Decoder, folder: Path) -> None:
        """An adapter in the model's own folder serves the prompts that name no other."""
        self._read = lru_cache(_KEPT)(partial(_read, decoder._config, decoder._ranks, decoder._dtype))
        self._downloaded: dict[Name, Path] = {}
        self.default = self._read(folder, identify(folder)) if has_adapter(folder) else None

    def for_each(self, lora: Name | Sequence[Name | None] | None, prompts: int) -> list[Adapter | None]:
        if not isinstance(lora, list | tuple):
            return [self._find(lora)] * prompts  # type: ignore[arg-type]
        expect(len(lora) == prompts, "lora", f"one adapter, or one for each of the {prompts} prompts", len(lora))
        return [self._find(name) for name in lora]

    def _find(self, name: Name | None) -> Adapter | None:
        if name is None:
            return self.default
        folder = self._downloaded.get(name) if isinstance(name, str) else None
        if folder is None:
            folder = find_adapter(name)
            if not is_local(name):
                self._downloaded[name] = folder
        return self._read(folder, identify(folder))


def _read(model: Definition, ranks: Ranks, dtype: torch.dtype, folder: Path, _identity: bytes) -> Adapter:
    """The identity is there for the cache, which thus misses when an adapter has been saved again."""
    return read_adapter(folder, model, ranks, dtype)
