"""Our KV memory, inside the DynamicCache that transformers passes around.

A page holds one token, and a table says which page each column of each row has. Beams and cropping then change
the table alone. Whoever asks a layer for its tensors, as the stock forward does, gets the stock layout back.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from atb_py.models.decoder import KVSpec
from atb_py.tiling.base.platform import power_of_two

PADDING = -1  # in the table, for a column that has no page
_MIN_PAGES = 256


class Pages:
    def __init__(self, spec: KVSpec, device: torch.device, rows: int) -> None:
        self.spec = spec
        self.table = np.empty((rows, 0), np.int32)
        self.memory = torch.empty(spec.layers, 2, 0, 1, spec.kv_heads, spec.head_dim, dtype=spec.dtype, device=device)
        self.dense: list[list[Any]] | None = None  # once asked for: each layer's K and V, [B, heads, S, width]
        self._used = 0

    def take(self, count: int) -> np.ndarray:
        """New pages. The table may be renumbered."""
        if self._used + count > self.memory.shape[2]:
            self._compact(count)
        self._used += count
        return np.arange(self._used - count, self._used, dtype=np.int32)

    def _compact(self, room: int) -> None:
        """Moves the pages that are still in the table to a memory with room to spare."""
        held = self.table != PADDING
        live, renumbered = np.unique(self.table[held], return_inverse=True)
        shape = list(self.memory.shape)
        shape[2] = max(power_of_two(len(live) * 3 // 2 + room), _MIN_PAGES)
        memory = self.memory.new_empty(shape)
        memory[:, :, : len(live)] = self.memory[:, :, torch.from_numpy(live)]
        self.table[held] = renumbered
        self.memory, self._used = memory, len(live)

    def fill(self, layers: list[Any]) -> None:
        rows, _, length, _ = layers[0].keys.shape
        self.table = self.take(rows * length).reshape(rows, length)
        for memory, layer in zip(self.memory, layers, strict=True):
            for part, tensor in zip(memory, (layer.keys, layer.values), strict=True):
                part[: rows * length, 0] = tensor.detach().transpose(1, 2).flatten(0, 1)

    def as_dense(self) -> list[list[Any]]:
        if self.dense is None:
            table = torch.from_numpy(self.table).to(self.memory.device)
            pages, padding = table.clamp(min=0), (table == PADDING)[:, :, None, None]
            self.dense = [
                [part[pages, 0].masked_fill(padding, 0).transpose(1, 2) for part in layer] for layer in self.memory
            ]
            self.memory = self.memory.new_empty(0)
        return self.dense


def _tensor(part: int) -> Any:
    def get(self: "PagedLayer") -> Any:
        return self.pages.as_dense()[self.index][part]

    def put(self: "PagedLayer", tensor: Any) -> None:
        self.pages.as_dense()[self.index][part] = tensor

    return property(get, put)


class PagedLayer(DynamicLayer):
    """The layers of a cache share their pages, so the first rearranges the table for all."""

    keys, values = _tensor(0), _tensor(1)

    def __init__(self, pages: Pages, index: int) -> None:
        self.pages, self.index = pages, index
        self.device, self.is_initialized = pages.memory.device, True

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.pages.dense else int(self.pages.table.shape[1])

    def _rearrange(self, change: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        """False if the tensors have been taken out, and the stock method has to do it."""
        if not self.pages.dense and self.index == 0:
            self.pages.table = change(torch.from_numpy(self.pages.table)).numpy()
        return not self.pages.dense

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if not self._rearrange(lambda table: table[beam_idx.cpu()]):
            super().reorder_cache(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if not self._rearrange(lambda table: table[torch.as_tensor(indices).cpu()]):
            super().batch_select_indices(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if not self._rearrange(lambda table: table.repeat_interleave(repeats, 0)):
            super().batch_repeat_interleave(repeats)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0 or not self._rearrange(lambda table: table[:, : int(tokens_to_remove) or None]):
            super().crop(tokens_to_remove)


def _own_pages(cache: DynamicCache, spec: KVSpec, rows: int) -> Pages | None:
    pages = getattr(cache.layers[0], "pages", None) if len(cache.layers) == spec.layers else None
    fits = pages and not pages.dense and pages.spec == spec and len(pages.table) == rows
    return pages if fits and all(getattr(layer, "pages", None) is pages for layer in cache.layers) else None


def can_adopt(cache: Any, spec: KVSpec, rows: int) -> bool:
    """Whether it is a DynamicCache that is empty, or that still has all of its tokens."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    if _own_pages(cache, spec, rows):
        return True
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, PagedLayer) for layer in cache.layers):
        return False
    layers: list[Any] = cache.layers
    if not any(layer.get_seq_length() for layer in layers):
        return True
    shape = (rows, spec.kv_heads, cache.get_seq_length(), spec.head_dim)
    return len(layers) == spec.layers and all(layer.is_initialized and layer.keys.shape == shape for layer in layers)


def adopt(cache: DynamicCache, spec: KVSpec, device: torch.device, rows: int) -> Pages:
    if pages := _own_pages(cache, spec, rows):
        return pages
    pages = Pages(spec, device, rows)
    if cache.get_seq_length():
        pages.fill(cache.layers)
    cache.layers = [PagedLayer(pages, i) for i in range(spec.layers)]
    return pages
