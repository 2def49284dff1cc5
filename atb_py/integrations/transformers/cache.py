"""Our KV memory, inside the DynamicCache that transformers passes around.

A page holds one token, and a table says which page each column of each row has. Beams and cropping then change
the table alone. Whoever asks a layer for its tensors, as the stock forward does, gets the stock layout back.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from atb_py.integrations.transformers import states
from atb_py.models.families.step import LayerSpec
from atb_py.tiling.base.platform import power_of_two

PADDING = -1  # in the table, for a column that has no page
_MIN_PAGES = 256


class Layout:
    """Tensors of one shape lie in one stack, as each argument costs every step some checks."""

    def __init__(self, specs: Sequence[LayerSpec], latent: int | None) -> None:
        """transformers keeps a latent's first `latent` columns as its keys, and the rest as its values."""
        self.specs, self._latent = specs, latent
        self.paged = [i for i, spec in enumerate(specs) if spec.paged]
        self.stacks = Counter(heads for spec in specs for heads in spec.paged)
        self.dtype = specs[self.paged[0]].dtype

    def by_layer(self, memory: Sequence[Tensor]) -> list[list[Tensor]]:
        tensors = {heads: iter(stack.unbind()) for heads, stack in zip(self.stacks, memory, strict=True)}
        return [[next(tensors[heads]) for heads in spec.paged] for spec in self.specs]

    def as_pair(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensors[0][..., : self._latent], tensors[0][..., self._latent :]] if len(tensors) == 1 else tensors

    def pair_shapes(self, layer: int, rows: int, length: int) -> list[torch.Size]:
        like = [torch.empty(rows, heads, length, width, device="meta") for heads, width in self.specs[layer].paged]
        return [tensor.shape for tensor in self.as_pair(like)]


class Pages:
    def __init__(self, layout: Layout, device: torch.device, rows: int) -> None:
        self.layout, self.device = layout, device
        self.table = np.empty((rows, 0), np.int32)
        self.memory = self._new_memory(0)
        self.dense: list[list[Any]] | None = None  # once asked for: each layer's K and V, [B, heads, S, width]
        self._used = 0

    def _new_memory(self, pages: int) -> list[Tensor]:
        stacks, dtype = self.layout.stacks.items(), self.layout.dtype
        return [torch.empty(count, pages, 1, *heads, dtype=dtype, device=self.device) for heads, count in stacks]

    def take(self, count: int) -> np.ndarray:
        """New pages. The table may be renumbered."""
        if self._used + count > self.memory[0].shape[1]:
            self._compact(count)
        self._used += count
        return np.arange(self._used - count, self._used, dtype=np.int32)

    def _compact(self, room: int) -> None:
        """Moves the pages that are still in the table to a memory with room to spare."""
        held = self.table != PADDING
        live, renumbered = np.unique(self.table[held], return_inverse=True)
        memory = self._new_memory(max(power_of_two(len(live) * 3 // 2 + room), _MIN_PAGES))
        for new, old in zip(memory, self.memory, strict=True):
            new[:, : len(live)] = old[:, torch.from_numpy(live)]
        self.table[held] = renumbered
        self.memory, self._used = memory, len(live)

    def fill(self, layers: list[Any]) -> None:
        rows, _, length, _ = layers[self.layout.paged[0]].keys.shape
        self.table = self.take(rows * length).reshape(rows, length)
        own = self.layout.by_layer(self.memory)
        for i in self.layout.paged:
            for part, tensor in zip(self.layout.as_pair(own[i]), (layers[i].keys, layers[i].values), strict=True):
                part[: rows * length, 0] = tensor.detach().transpose(1, 2).flatten(0, 1)

    def as_dense(self) -> list[list[Any]]:
        if self.dense is None:
            table = torch.from_numpy(self.table).to(self.device)
            pages, padding = table.clamp(min=0), (table == PADDING)[:, :, None, None]
            self.dense = [
                self.layout.as_pair([part[pages, 0].masked_fill(padding, 0).transpose(1, 2) for part in layer])
                for layer in self.layout.by_layer(self.memory)
            ]
            self.memory = self._new_memory(0)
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
        self.device, self.is_initialized = pages.device, True

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.pages.dense else int(self.pages.table.shape[1])

    def _rearrange(self, change: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        """False if the tensors have been taken out, and the stock method has to do it."""
        if not self.pages.dense and self.index == self.pages.layout.paged[0]:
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


def _own_pages(cache: DynamicCache, layout: Layout, rows: int) -> Pages | None:
    pages, *others = (getattr(cache.layers[i], "pages", None) for i in layout.paged)
    fits = pages and not pages.dense and pages.layout.specs == layout.specs and len(pages.table) == rows
    return pages if fits and all(other is pages for other in others) else None


def can_adopt(cache: Any, layout: Layout, rows: int) -> bool:
    """Whether it is a DynamicCache that is empty, or that still has all of its tokens."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    layers: list[Any] = cache.layers
    if len(layers) != len(layout.specs):  # it makes its layers as they are asked for
        return not layers
    if not all(states.can_hold(layer) for layer, spec in zip(layers, layout.specs, strict=True) if spec.states):
        return False
    if _own_pages(cache, layout, rows):
        return True
    paged = {i: layers[i] for i in layout.paged}
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, PagedLayer) for layer in paged.values()):
        return False
    length = max(layer.get_seq_length() for layer in paged.values())
    return not length or all(
        layer.is_initialized and [layer.keys.shape, layer.values.shape] == layout.pair_shapes(i, rows, length)
        for i, layer in paged.items()
    )


def adopt(cache: DynamicCache, config: Any, layout: Layout, device: torch.device, rows: int) -> Pages:
    cache.layers = cache.layers or DynamicCache(config=config).layers
    if pages := _own_pages(cache, layout, rows):
        return pages
    pages = Pages(layout, device, rows)
    if cache.get_seq_length():
        pages.fill(cache.layers)
    for i in layout.paged:
        cache.layers[i] = PagedLayer(pages, i)
    return pages
